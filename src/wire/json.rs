//! JSON envelopes, held to the same limits as CBOR.

use std::fmt;

use serde::Deserializer as _;
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_transcode::Transcoder;

use super::fields::Fields;
use super::{Codec, Limits, bad_frame, typing};
use crate::Error;

/// Checks that `body` is one well-formed object within `limits`, and notes where its fields are.
pub(super) fn split<'a>(body: &'a [u8], limits: Limits, fields: &mut Fields<'a>) -> Result<(), Error> {
    let excess = count_items(body, limits).map(|items| fields.items = items).err();
    // What comes before the excess may hold the id, which the error reply needs.
    let within_limits = &body[..excess.as_ref().map_or(body.len(), |(position, _)| *position)];
    let mut parser = serde_json::Deserializer::from_slice(within_limits);
    let parsed = parser.deserialize_map(Split(fields)).and_then(|()| parser.end());
    match excess {
        Some((_, error)) => Err(error),
        None => parsed.map_err(|error| bad_frame(format!("bad JSON envelope: {error}"))),
    }
}

/// Checks that `body` is within `limits`, and counts the values in it. Its decoder checks the rest.
pub(super) fn scan(body: &[u8], limits: Limits) -> Result<usize, Error> {
    count_items(body, limits).map_err(|(_, error)| error)
}

/// serde_json refuses `5.0` for an integer, which Python writes. So what it refuses is tried again as CBOR.
pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    let as_cbor = || {
        let mut parser = serde_json::Deserializer::from_slice(body);
        let cbor = Codec::Cbor.to_vec(&Transcoder::new(&mut parser)).ok().filter(|_| parser.end().is_ok())?;
        typing::decode(&cbor, Codec::Json).ok()
    };
    serde_json::from_slice(body).or_else(|error| as_cbor().ok_or_else(|| error.to_string()))
}

/// Fails with the position at which a limit is passed.
fn count_items(body: &[u8], limits: Limits) -> Result<usize, (usize, Error)> {
    let (mut depth, mut items) = (0usize, 1);
    let mut bytes = body.iter().enumerate();
    while let Some((position, byte)) = bytes.next() {
        match byte {
            b'"' => {
                while let Some((_, b'\\')) = bytes.find(|(_, byte)| matches!(byte, b'"' | b'\\')) {
                    bytes.next();
                }
            }
            b'[' | b'{' => (depth, items) = (depth + 1, items + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' | b':' => items += 1,
            _ => continue,
        }
        limits.check_scan(depth, items).map_err(|error| (position, error))?;
    }
    Ok(items)
}

struct Split<'f, 'a>(&'f mut Fields<'a>);

impl<'a> Visitor<'a> for Split<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            self.0.set(name.as_bytes(), value.get().as_bytes()).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}
