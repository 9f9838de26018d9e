//! From a job's name and a bare payload to a typed submission.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Codec, Payload, Registered, cbor, json};
use crate::engine::{Encoded, Engine, OnEnd};
use crate::{Error, Job, JobHandle};

pub(crate) type Admit = fn(Call, &Arc<Engine>) -> Result<JobHandle<Bytes, String>, Error>;

/// A request to run a registered job, whose output is to come back in the same codec.
pub(crate) struct Call {
    pub(crate) codec: Codec,
    /// One value. If empty, it stands for null.
    pub(crate) body: Bytes,
    pub(crate) priority: Option<i32>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) on_end: Option<OnEnd>,
}

impl Registered {
    /// The way to admit a call of the job with this name.
    pub(crate) fn callable(&self, name: &str) -> Result<Admit, Error> {
        self.get(name).map(|job| job.admit_call)
    }
}

impl Call {
    pub(super) fn admit_as<J>(self, engine: &Arc<Engine>) -> Result<JobHandle<Bytes, String>, Error>
    where
        J: Job<Output: Serialize> + DeserializeOwned,
    {
        let submit = self.payload(engine).and_then(|payload| payload.to_submit::<J>(self.body.len()));
        let mut submit = submit.map_err(|error| engine.count_refusal(error))?;
        (submit.basics.priority, submit.basics.timeout) = (self.priority, self.timeout);
        engine.admit_encoded(submit, Encoded::new(self.codec, self.on_end))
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
