//! Values to and from bytes, in either codec.

use std::fmt::{self, Debug};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::sink::Sink;
use super::{bad_frame, cbor, json, typing};
use crate::Error;

/// The deepest nesting in a frame, counting the envelope itself. Decoding recurses, and this
/// fits a small stack.
const MAX_DEPTH: usize = 64;

/// How an envelope is encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Codec {
    /// CBOR, codec byte 3.
    #[default]
    Cbor,
    /// JSON in UTF-8, codec byte 0.
    Json,
}

impl Codec {
    pub(crate) fn to_vec<T: Serialize + ?Sized>(self, value: &T) -> Result<Vec<u8>, String> {
        let mut sink = Sink::new(None);
        self.encode(value, &mut sink).map(|()| sink.into_buffer())
    }

    pub(super) fn encode<T: Serialize + ?Sized>(self, value: &T, out: &mut Sink<'_>) -> Result<(), String> {
        match self {
            Codec::Cbor => cbor::encode(value, out),
            Codec::Json => serde_json::to_writer(out, value).map_err(|error| error.to_string()),
        }
    }

    /// `bytes` must have passed this codec's scan.
    pub(super) fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, String> {
        match self {
            Codec::Cbor => typing::decode(bytes, self),
            Codec::Json => json::decode(bytes),
        }
    }

    pub(super) fn null(self) -> &'static [u8] {
        match self {
            Codec::Cbor => &[cbor::NULL],
            Codec::Json => b"null",
        }
    }
}

/// What a decoder accepts. Nesting is always limited to 64 levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The longest body, checked on the header. Default: 64 MiB.
    pub bytes: usize,
    /// The most values in an envelope, counting map keys. One byte on the wire can become dozens
    /// in memory, and this bounds the total. Default: 8,388,608.
    pub items: usize,
}

impl Limits {
    pub(crate) const NONE: Limits = Limits { bytes: usize::MAX, items: usize::MAX };

    /// These limits with another longest body.
    pub fn with_bytes(self, bytes: usize) -> Self {
        Limits { bytes, ..self }
    }

    /// These limits with another count of values.
    pub fn with_items(self, items: usize) -> Self {
        Limits { items, ..self }
    }

    /// Checks a scan's progress: it has met `items` values, and is `depth` levels down.
    #[inline]
    pub(super) fn check_scan(self, depth: usize, items: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(bad_frame(format!("values are nested more than {MAX_DEPTH} levels deep")));
        }
        if items > self.items {
            return Err(Error::TooLarge { cause: format!("the message holds more than {} values", self.items) });
        }
        Ok(())
    }
}

impl Default for Limits {
    fn default() -> Self {
        Limits { bytes: 64 << 20, items: 8 << 20 }
    }
}

/// A decoded envelope's payload: well-formed and within limits, but not yet given a type.
#[derive(Clone, PartialEq, Eq)]
pub struct Payload {
    /// `None` is the body of a raw frame.
    pub(super) codec: Option<Codec>,
    pub(crate) bytes: Bytes,
    /// No fewer than the values that it holds.
    pub(super) items: usize,
}

impl Payload {
    /// The payload as a `T`. A raw payload reads as a byte string, so it fills `Bytes`, `Vec<u8>`
    /// or a newtype of either.
    ///
    /// # Errors
    ///
    /// `bad_frame` if the payload does not fit `T` exactly.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let decoded = match self.codec {
            Some(codec) => codec.decode(&self.bytes),
            None => typing::decode_byte_string(&self.bytes),
        };
        decoded.map_err(|cause| bad_frame(format!("the payload does not fit: {cause}")))
    }

    /// The payload's bytes, if it came in a raw frame.
    pub fn as_raw(&self) -> Option<&Bytes> {
        self.codec.is_none().then_some(&self.bytes)
    }
}

impl Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Payload").field("codec", &self.codec).field("len", &self.bytes.len()).finish()
    }
}
