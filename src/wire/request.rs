//! From a frame to a typed submission.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::header::reply_codec;
use super::peer::IdInFlight;
use super::reply::{ReplyTo, error_frame};
use super::{Envelope, Frame, Id, Payload, SubmitEnvelope, bad_frame};
use crate::contain::contain;
use crate::engine::Engine;
use crate::{Error, Job, Submit};

impl Frame {
    /// Admits the job in this frame, or answers with the reason not to.
    pub(crate) fn admit(self, engine: Arc<Engine>, reply: Option<oneshot::Sender<Frame>>) {
        let envelope = self.read(engine.settings.frames);
        let request = Request { engine, frame: self, reply };
        let not_a_request = || bad_frame("the pool takes only envelopes of type \"submit\"");
        match envelope {
            Ok(Envelope::Submit(submit)) => match request.engine.jobs.get(&submit.job) {
                Ok(job) => (job.admit_frame)(request, submit),
                Err(error) => request.refuse(Some(submit.id), error),
            },
            Ok(Envelope::Result { id, .. }) => request.refuse(Some(id), not_a_request()),
            Ok(Envelope::Error { id, .. }) => request.refuse(id, not_a_request()),
            Err(rejection) => request.refuse(rejection.id, rejection.error),
        }
    }
}

pub(super) struct Request {
    engine: Arc<Engine>,
    frame: Frame,
    reply: Option<oneshot::Sender<Frame>>,
}

impl Request {
    pub(super) fn admit<J>(self, envelope: SubmitEnvelope)
    where
        J: Job + Serialize + DeserializeOwned,
        J::Output: Serialize + DeserializeOwned,
    {
        let (submit, in_flight) = match self.prepare::<J>(&envelope) {
            Ok(prepared) => prepared,
            Err(error) => return self.refuse(Some(envelope.id), error),
        };
        let reply_to = ReplyTo {
            codec: reply_codec(self.frame.as_bytes()),
            raw: envelope.payload.as_raw().is_some(),
            id: envelope.id,
            limits: self.engine.settings.frames,
            is_restricted: self.frame.peer.as_ref().is_some_and(|peer| peer.restrictions.is_some()),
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
        let mut submit = envelope.payload.to_submit::<J>(self.frame.as_bytes().len())?;
        (submit.basics.priority, submit.basics.timeout) = (envelope.priority, envelope.timeout);
        if let Some(restrictions) = peer.and_then(|peer| peer.restrictions.as_ref()) {
            restrictions.check(envelope.priority, envelope.key.is_some()).map_err(bad_frame)?;
            submit.basics.timeout = envelope.timeout.or(Some(restrictions.timeout));
        }
        if let Some(key) = &envelope.key {
            submit = contain(|| submit.idempotency_key(key)).map_err(|panic| unreadable(&panic))?;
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

impl Payload {
    /// The job that this is the value of, which took `wire_len` bytes to send.
    pub(super) fn to_submit<J: Job + DeserializeOwned>(&self, wire_len: usize) -> Result<Submit<J>, Error> {
        let mut submit = contain(|| self.decode().map(Submit::<J>::new)).map_err(|panic| unreadable(&panic))??;
        // It waits decoded, and one byte on the wire can be a whole `String` or `Vec` by then.
        submit.basics.weight = submit.basics.weight.max(wire_len).max(self.items.saturating_mul(size_of::<String>()));
        Ok(submit)
    }
}

/// The panic's text goes to the log, since the sender may be anyone.
fn unreadable(panic: &str) -> Error {
    tracing::error!(panic, "a job's serde code panicked");
    bad_frame("reading the payload panicked")
}
