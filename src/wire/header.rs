//! The six bytes that start every frame.

use super::{Codec, Limits, bad_frame};
use crate::Error;

/// The protocol version, the first byte of every frame.
pub const VERSION: u8 = 1;

pub(crate) const HEADER_LEN: usize = 6;

const JSON: u8 = 0;
const RAW: u8 = 2;
const CBOR: u8 = 3;

#[derive(Clone, Copy)]
pub(super) struct Header {
    /// `None` is a raw frame.
    pub(super) codec: Option<Codec>,
    pub(super) body_len: usize,
}

impl Header {
    /// Reads the header at the start of `bytes`, or returns `None` if it is not all there yet.
    pub(super) fn read(bytes: &[u8], limits: Limits) -> Result<Option<Header>, Error> {
        if let Some(version) = bytes.first().filter(|&&version| version != VERSION) {
            return Err(bad_frame(format!("unknown protocol version {version}; this pool speaks version {VERSION}")));
        }
        let Some(&[_, codec, length @ ..]) = bytes.first_chunk::<HEADER_LEN>() else { return Ok(None) };
        let codec = match codec {
            JSON => Some(Codec::Json),
            CBOR => Some(Codec::Cbor),
            RAW => None,
            other => return Err(bad_frame(format!("unknown codec {other}; 3 is CBOR, 0 JSON and 2 raw bytes"))),
        };
        let header = Header { codec, body_len: u32::from_le_bytes(length) as usize };
        header.check_length(limits).map(|_| Some(header))
    }

    pub(super) fn write(self, limits: Limits) -> Result<[u8; HEADER_LEN], Error> {
        let [a, b, c, d] = self.check_length(limits)?.to_le_bytes();
        Ok([VERSION, self.codec.map_or(RAW, Codec::byte), a, b, c, d])
    }

    pub(super) fn frame_len(self) -> usize {
        HEADER_LEN.saturating_add(self.body_len)
    }

    fn check_length(self, limits: Limits) -> Result<u32, Error> {
        let limit = u32::try_from(limits.bytes).unwrap_or(u32::MAX);
        u32::try_from(self.body_len).ok().filter(|&length| length <= limit).ok_or_else(|| Error::TooLarge {
            cause: format!("the frame's body is {} bytes, and the limit is {limit}", self.body_len),
        })
    }
}

impl Codec {
    pub(super) fn byte(self) -> u8 {
        match self {
            Codec::Json => JSON,
            Codec::Cbor => CBOR,
        }
    }
}

/// The length of the frame that has this header.
pub(crate) fn frame_len(header: &[u8; HEADER_LEN], limits: Limits) -> Result<usize, Error> {
    Header::read(header, limits).map(|header| header.map_or(HEADER_LEN, Header::frame_len))
}

/// The codec to answer `frame` in, even if it is bad.
pub(super) fn reply_codec(frame: &[u8]) -> Codec {
    if frame.get(1) == Some(&JSON) { Codec::Json } else { Codec::Cbor }
}
