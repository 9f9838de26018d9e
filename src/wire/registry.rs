//! From a frame to a typed submission.

use std::collections::HashMap;
use std::fmt::{self, Debug};
use std::marker::PhantomData;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::header::reply_codec;
use super::peer::IdInFlight;
use super::reply::{ReplyTo, error_frame};
use super::{Envelope, Frame, Id, SubmitEnvelope, bad_frame, excerpt};
use crate::contain::contain;
use crate::engine::Engine;
use crate::{Error, Job, StartError, Submit};

/// The jobs that frames may name, for [`Builder::jobs`](crate::Builder::jobs).
pub struct JobRegistry<S = ()> {
    jobs: HashMap<String, fn(Request, SubmitEnvelope)>,
    registered_twice: Option<String>,
    state: PhantomData<fn(&mut S)>,
}

impl<S> JobRegistry<S> {
    /// A registry with no jobs.
    pub fn new() -> Self {
        JobRegistry { jobs: HashMap::new(), registered_twice: None, state: PhantomData }
    }

    /// Lets frames run `J` under `name`. A frame's payload is the job's value.
    #[must_use]
    pub fn register<J>(mut self, name: impl Into<String>) -> Self
    where
        J: Job<State = S> + Serialize + DeserializeOwned,
        J::Output: Serialize + DeserializeOwned,
    {
        let name = name.into();
        if self.jobs.insert(name.clone(), Request::admit::<J>).is_some() {
            self.registered_twice = Some(name);
        }
        self
    }

    pub(crate) fn check(&self) -> Result<(), StartError> {
        self.registered_twice.as_ref().map_or(Ok(()), |name| {
            Err(StartError::Setting { setting: "jobs", problem: format!("registers {name:?} twice") })
        })
    }

    /// Admits the job in `frame`, or answers with the reason not to.
    pub(crate) fn admit(&self, engine: Arc<Engine>, frame: Frame, reply: Option<oneshot::Sender<Frame>>) {
        let envelope = frame.read(engine.settings.frames);
        let request = Request { engine, frame, reply };
        let not_a_request = || bad_frame("the pool address takes only envelopes of type \"submit\"");
        match envelope {
            Ok(Envelope::Submit(submit)) => match self.jobs.get(&submit.job) {
                Some(admit) => admit(request, submit),
                None => request.refuse(Some(submit.id), Error::UnknownJob { name: excerpt(&submit.job) }),
            },
            Ok(Envelope::Result { id, .. }) => request.refuse(Some(id), not_a_request()),
            Ok(Envelope::Error { id, .. }) => request.refuse(id, not_a_request()),
            Err(rejection) => request.refuse(rejection.id, rejection.error),
        }
    }
}

impl<S> Default for JobRegistry<S> {
    fn default() -> Self {
        JobRegistry::new()
    }
}

impl<S> Debug for JobRegistry<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.jobs.keys()).finish()
    }
}

struct Request {
    engine: Arc<Engine>,
    frame: Frame,
    reply: Option<oneshot::Sender<Frame>>,
}

impl Request {
    fn admit<J>(self, envelope: SubmitEnvelope)
    where
        J: Job + Serialize + DeserializeOwned,
        J::Output: Serialize + DeserializeOwned,
    {
        let prepared = contain(|| self.prepare::<J>(&envelope))
            .unwrap_or_else(|panic| Err(bad_frame(format!("reading the payload panicked: {panic}"))));
        let (submit, in_flight) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return self.refuse(Some(envelope.id), error),
        };
        let reply_to = ReplyTo {
            codec: reply_codec(self.frame.as_bytes()),
            raw: envelope.payload.as_raw().is_some(),
            id: envelope.id,
            limits: self.engine.settings.frames,
            _in_flight: in_flight,
        };
        self.engine.admit_mailed(submit, reply_to, self.reply);
    }

    fn prepare<J>(&self, envelope: &SubmitEnvelope) -> Result<(Submit<J>, Option<IdInFlight>), Error>
    where
        J: Job + Serialize + DeserializeOwned,
        J::Output: Serialize + DeserializeOwned,
    {
        let peer = self.frame.peer.as_ref();
        let in_flight = peer.map(|peer| peer.claim(&envelope.id)).transpose()?;
        let mut submit = Submit::new(envelope.payload.decode::<J>()?);
        // It waits decoded, and one byte on the wire can be a whole `String` or `Vec` by then.
        let decoded = envelope.payload.items.saturating_mul(size_of::<String>());
        submit.basics.weight = submit.basics.weight.max(self.frame.as_bytes().len()).max(decoded);
        submit.basics.priority = envelope.priority;
        submit.basics.timeout = envelope.timeout;
        if let Some(key) = &envelope.key {
            submit = submit.idempotency_key(key);
            if let Some(scope) = peer.and_then(|peer| peer.scope) {
                submit = submit.key_scope_digest(scope);
            }
        }
        Ok((submit, in_flight))
    }

    fn refuse(self, id: Option<Id>, error: Error) {
        let error = self.engine.count_refusal(error);
        if let Some(reply) = self.reply {
            let codec = reply_codec(self.frame.as_bytes());
            _ = reply.send(error_frame(id, (&error).into(), codec, self.engine.settings.frames));
        }
    }
}
