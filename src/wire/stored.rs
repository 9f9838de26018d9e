//! Outcomes as the ledger stores them: the frames that would answer the request.

use std::fmt::Display;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::reply::{ReplyTo, error_frame};
use super::{Codec, Envelope, Frame, Id, Limits};
use crate::{Error, Failure};

/// Each repeat has an id of its own, so the stored one means nothing.
const ID: Id = Id::Integer(0);

pub(crate) fn output<T: Serialize>(output: &T) -> Result<Bytes, Error> {
    ReplyTo {
        id: ID,
        codec: Codec::Cbor,
        raw: false,
        limits: Limits::NONE,
        restrictions: None,
        started: None,
        area: None,
        _in_flight: None,
    }
    .result(output)
    .map(Frame::into_bytes)
}

pub(crate) fn failure(failure: Failure) -> Bytes {
    error_frame(Some(ID), failure, Codec::Cbor, Limits::NONE).into_bytes()
}

/// The stored output, or `key_spent` with the stored failure.
pub(crate) fn replay<T: DeserializeOwned>(stored: &Bytes) -> Result<T, Error> {
    match Frame::new(stored.clone()).decode_within(Limits::NONE).map_err(unreadable)? {
        Envelope::Result { payload, .. } => payload.decode().map_err(unreadable),
        Envelope::Error { failure, .. } => Err(Error::KeySpent(Some(Box::new(failure)))),
        Envelope::Submit(_) => Err(unreadable("it is not an outcome")),
    }
}

pub(crate) fn unreadable(cause: impl Display) -> Error {
    let error: Error = Error::BadOutput { cause: format!("what was stored does not read back: {cause}") };
    Error::KeySpent(Some(Box::new((&error).into())))
}
