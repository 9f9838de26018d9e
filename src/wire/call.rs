//! From a job's name and a bare payload to a typed submission.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Codec, Payload, cbor, json};
use crate::engine::{Encoded, Engine, OnEnd};
use crate::{Error, Job, JobHandle, Submit};
#[cfg(feature = "redis")]
use crate::{ledger::KeyDigest, redis::Enqueue};

pub(crate) type Admit = fn(Call, &Arc<Engine>) -> Result<JobHandle<Bytes, String>, Error>;

#[cfg(feature = "redis")]
pub(crate) type Store = fn(Call, &Engine, KeyDigest) -> Result<Enqueue, Error>;

/// A request to run a registered job, whose output is to come back in the same codec.
pub(crate) struct Call {
    pub(crate) codec: Codec,
    /// One value. If empty, it stands for null.
    pub(crate) body: Bytes,
    pub(crate) priority: Option<i32>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) on_end: Option<OnEnd>,
}

impl Call {
    pub(super) fn admit_as<J>(self, engine: &Arc<Engine>) -> Result<JobHandle<Bytes, String>, Error>
    where
        J: Job<Output: Serialize> + DeserializeOwned,
    {
        engine.admit_encoded(self.to_submit::<J>(engine)?, Encoded::new(self.codec, self.on_end))
    }

    #[cfg(feature = "redis")]
    pub(super) fn store_as<J: Job + DeserializeOwned>(self, engine: &Engine, id: KeyDigest) -> Result<Enqueue, Error> {
        Enqueue::new(engine, &self.to_submit::<J>(engine)?, id, self.codec)
    }

    fn to_submit<J: Job + DeserializeOwned>(&self, engine: &Engine) -> Result<Submit<J>, Error> {
        let submit = self.payload(engine).and_then(|payload| payload.to_submit::<J>(self.body.len()));
        let mut submit = submit.map_err(|error| engine.count_refusal(error))?;
        (submit.basics.priority, submit.basics.timeout) = (self.priority, self.timeout);
        Ok(submit)
    }

    fn payload(&self, engine: &Engine) -> Result<Payload, Error> {
        let (body, limits) = (&self.body, engine.settings.frames);
        let (bytes, items) = match self.codec {
            _ if body.is_empty() => (Bytes::from_static(self.codec.null()), 1),
            Codec::Json => (body.clone(), json::scan(body, limits)?),
            Codec::Cbor => cbor::scan(body, limits).map(|(value, items)| (body.slice_ref(value), items))?,
        };
        Ok(Payload { codec: Some(self.codec), bytes, items })
    }
}
