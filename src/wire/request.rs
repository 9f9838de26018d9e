//! From a frame to a typed submission.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::peer::IdInFlight;
use super::reply::{ReplyTo, error_frame};
use super::{
    Area, Codec, Directions, Envelope, Frame, Id, Incoming, Payload, Peer, Rejection, SubmitEnvelope, bad_frame,
};
use crate::contain::contain;
use crate::engine::{Admitted, Callback, Engine, Mail};
use crate::submit::Gate;
use crate::{Error, Job, Submit, clock};

pub(crate) enum ReplyBy {
    Mail(Mail<Frame>),
    /// For a connection, whose peer is trusted with directions unless it has restrictions.
    Callback(Callback<Frame>),
}

/// A frame that asks for a job.
pub(crate) struct Request {
    engine: Arc<Engine>,
    codec: Codec,
    wire_len: usize,
    peer: Option<Peer>,
    directions: Option<Payload>,
    leased: Option<Leased>,
    area: Option<Arc<dyn Area>>,
    reply: ReplyBy,
}

/// What the durable queue knows of a job besides its frame.
pub(crate) struct Leased {
    pub(crate) id: String,
    pub(crate) attempt: u32,
    pub(crate) priority: Option<i32>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) gate: Option<Gate>,
}

impl Frame {
    /// Admits the job in this frame, or answers with the reason not to.
    pub(crate) fn admit(self, engine: Arc<Engine>, mail: Mail<Frame>) {
        let incoming = self.read(engine.settings.frames);
        Request::new(engine, &self, ReplyBy::Mail(mail)).admit(incoming);
    }
}

impl Request {
    pub(crate) fn new(engine: Arc<Engine>, frame: &Frame, reply: ReplyBy) -> Self {
        Request {
            engine,
            codec: frame.codec(),
            wire_len: frame.as_bytes().len(),
            peer: frame.peer.clone(),
            directions: None,
            leased: None,
            area: None,
            reply,
        }
    }

    pub(crate) fn leased(self, leased: Leased) -> Self {
        Request { leased: Some(leased), ..self }
    }

    pub(crate) fn replying_through(self, area: Arc<dyn Area>) -> Self {
        Request { area: Some(area), ..self }
    }

    /// `incoming` is what the frame was read as. A mailed job is not given back.
    pub(crate) fn admit(mut self, incoming: Result<Incoming, Rejection>) -> Option<Admitted> {
        let not_a_request = || bad_frame("the pool takes only envelopes of type \"submit\"");
        let (id, error) = match incoming {
            Ok(Incoming::Envelope(Envelope::Submit(submit), directions)) => match self.engine.jobs.get(&submit.job) {
                Ok(job) => {
                    let is_restricted = self.peer.as_ref().is_some_and(|peer| peer.restrictions.is_some());
                    self.directions =
                        directions.filter(|_| !is_restricted && matches!(self.reply, ReplyBy::Callback(_)));
                    return (job.admit_frame)(self, submit);
                }
                Err(error) => (Some(submit.id), error),
            },
            Ok(Incoming::Envelope(Envelope::Result { id, .. }, _)) => (Some(id), not_a_request()),
            Ok(Incoming::Envelope(Envelope::Error { id, .. }, _)) => (id, not_a_request()),
            Ok(Incoming::Control(_)) => (None, not_a_request()),
            Err(Rejection { id, error }) => (id, error),
        };
        self.refuse(id, error)
    }

    pub(super) fn admit_as<J>(mut self, envelope: SubmitEnvelope) -> Option<Admitted>
    where
        J: Job<Output: Serialize + DeserializeOwned> + Serialize + DeserializeOwned,
    {
        let began = clock::now();
        let (submit, in_flight) = match self.prepare::<J>(&envelope) {
            Ok(prepared) => prepared,
            Err(error) => return self.refuse(Some(envelope.id), error),
        };
        let reply_to = ReplyTo {
            codec: self.codec,
            raw: envelope.payload.as_raw().is_some(),
            id: envelope.id,
            limits: self.engine.settings.frames,
            restrictions: self.peer.and_then(|peer| peer.restrictions),
            started: submit.options.as_ref().and_then(|options| options.origin).map(|_| began),
            area: self.area,
            _in_flight: in_flight,
        };
        let maker = (reply_to, self.engine.jobs.portable::<J>().and_then(|portable| portable.error));
        match self.reply {
            ReplyBy::Callback(callback) => return self.engine.admit_with_callback(submit, maker, callback),
            ReplyBy::Mail(mail) => self.engine.admit_mailed(submit, maker, mail),
        }
        None
    }

    fn prepare<J>(&mut self, envelope: &SubmitEnvelope) -> Result<(Submit<J>, Option<IdInFlight>), Error>
    where
        J: Job<Output: Serialize + DeserializeOwned> + Serialize + DeserializeOwned,
    {
        let peer = self.peer.as_ref();
        let in_flight = peer.map(|peer| peer.claim(&envelope.id)).transpose()?;
        let mut submit = envelope.payload.to_submit::<J>(self.wire_len)?;
        (submit.basics.priority, submit.basics.timeout) = (envelope.priority, envelope.timeout);
        if let Some(restrictions) = peer.and_then(|peer| peer.restrictions.as_ref()) {
            restrictions.spend_on_reply(0)?;
            restrictions.check(envelope.priority, envelope.key.is_some()).map_err(bad_frame)?;
            submit.basics.timeout = envelope.timeout.or(Some(restrictions.timeout));
        }
        let durable_id = self.leased.take().map(|Leased { id, attempt, priority, timeout, gate }| {
            submit.basics.priority = priority;
            (submit.basics.timeout, submit.options().earlier_attempts, submit.options().gate) =
                (timeout, attempt - 1, gate);
            Id::Text(id)
        });
        let mut directions =
            self.directions.as_ref().map(Payload::decode::<Directions>).transpose()?.unwrap_or_default();
        directions.id = directions.id.or(durable_id);
        // Taking a key serializes the job.
        let with_options = || match (&envelope.key, peer.and_then(|peer| peer.scope), directions.apply(submit)) {
            (Some(key), Some(scope), submit) => submit.idempotency_key(key).key_scope_digest(scope),
            (Some(key), None, submit) => submit.idempotency_key(key),
            (None, _, submit) => submit,
        };
        Ok((contain(with_options).map_err(|panic| unreadable(&panic))?, in_flight))
    }

    fn refuse(self, id: Option<Id>, error: Error) -> Option<Admitted> {
        let error = self.engine.count_refusal(error);
        let frame = || error_frame(id, (&error).into(), self.codec, self.engine.settings.frames);
        match self.reply {
            ReplyBy::Callback(callback) => callback(frame(), Some(error.kind())),
            ReplyBy::Mail(mail) => _ = mail.sender.map(|sender| sender.send(frame())),
        }
        None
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
