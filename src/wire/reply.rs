//! The frame that answers a request.

use std::fmt::Display;
use std::sync::Arc;

use serde::Serialize;

use super::peer::{IdInFlight, Restrictions};
use super::registry::ErrorCodec;
use super::{Area, Codec, Directions, Envelope, Frame, Id, Limits, cbor, excerpt};
use crate::clock::{self, Time};
use crate::contain::{contain, discard};
use crate::engine::MakeReply;
use crate::error::Outcome;
use crate::{Error, Failure};

pub(super) struct ReplyTo {
    pub(super) id: Id,
    pub(super) codec: Codec,
    /// The request's payload was raw, so an output that is a byte string goes back raw too.
    pub(super) raw: bool,
    pub(super) limits: Limits,
    /// With these, the sender is not told what only the host should know, such as a panic's text.
    pub(super) restrictions: Option<Restrictions>,
    /// When a worker process started the job.
    pub(super) started: Option<Time>,
    /// For a long result from a worker process.
    pub(super) area: Option<Arc<dyn Area>>,
    /// Dropped before the reply is sent, so the peer may use the id again as soon as it has that.
    pub(super) _in_flight: Option<IdInFlight>,
}

/// With the way to send the job's own error as a value, if there is one.
impl<T: Serialize, E: Display + 'static> MakeReply<T, E> for (ReplyTo, Option<ErrorCodec<E>>) {
    type Reply = Frame;
    const IS_PROMPT: bool = false;

    fn make_reply(self, outcome: Outcome<T, E>) -> Frame {
        let (reply_to, error_codec) = self;
        reply_to.frame(outcome, error_codec)
    }
}

impl ReplyTo {
    fn frame<T: Serialize, E: Display>(self, outcome: Outcome<T, E>, error_codec: Option<ErrorCodec<E>>) -> Frame {
        let encoded = match &outcome {
            Ok(output) => contain(|| self.result(output))
                .unwrap_or_else(|cause| Err(Error::BadOutput { cause }))
                .map_err(|error| self.failure(&error)),
            Err(error) => {
                let failure = self.failure(error);
                let own = if let Error::Failed(own) = error { error_codec.zip(Some(own)) } else { None };
                let typed = own.and_then(|(codec, own)| {
                    let envelope = Envelope::Error { id: Some(self.id.clone()), failure: failure.clone() };
                    contain(|| (codec.write)(&envelope, own, self.codec, self.limits)).ok()?.ok()
                });
                typed.ok_or(failure)
            }
        };
        discard(outcome);
        encoded.unwrap_or_else(|failure| error_frame(Some(self.id), failure, self.codec, self.limits))
    }

    fn failure<E: Display>(&self, error: &Error<E>) -> Failure {
        if self.restrictions.is_some() { Failure::for_clients(error) } else { error.into() }
    }

    pub(super) fn result<T: Serialize>(&self, output: &T) -> Result<Frame, Error> {
        let as_cbor = self.raw.then(|| Codec::Cbor.to_vec(output).ok()).flatten();
        let id = self.id.clone();
        let written = match as_cbor.as_deref().and_then(cbor::byte_string) {
            Some(payload) => Frame::write_raw(&Envelope::Result { id, payload }, self.codec, self.limits),
            None => {
                let envelope = Envelope::Result { id, payload: output };
                let timed =
                    |started| Directions { run_ns: Some(clock::now().nanos_since(started)), ..Directions::default() };
                let (mut written, with) = (envelope.written(), self.started.map(timed));
                written.with = with.as_ref();
                Frame::write(&written, self.codec, self.limits, self.area.as_deref())
            }
        };
        let within_budget = |frame: Frame| {
            let spent = self.restrictions.as_ref().map(|limits| limits.spend_on_reply(frame.as_bytes().len()));
            spent.unwrap_or(Ok(())).map(|()| frame)
        };
        written.and_then(within_budget).map_err(|error| match error {
            Error::BadFrame { cause } | Error::TooLarge { cause } => Error::BadOutput { cause },
            other => other,
        })
    }
}

pub(crate) fn error_frame(id: Option<Id>, mut failure: Failure, codec: Codec, limits: Limits) -> Frame {
    // JSON may write six bytes for each.
    if failure.message.len() > limits.bytes.min(u32::MAX as usize) / 8 {
        failure.message = excerpt(&failure.message);
    }
    Frame::encode(&Envelope::<()>::Error { id, failure }, codec).expect("a short message always encodes")
}
