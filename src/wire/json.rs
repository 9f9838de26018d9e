//! JSON envelopes, held to the same limits as CBOR.

use std::{fmt, iter};

use serde::Deserializer as _;
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::codec::whole_number;
use super::fields::Fields;
use super::{Limits, bad_frame};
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

/// serde_json refuses `5.0` for an integer, which Python writes. So that is tried again as `5`.
pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    serde_json::from_slice(body)
        .or_else(|error| serde_json::from_slice(&with_whole_numbers(body)).map_err(|_| error.to_string()))
}

fn with_whole_numbers(body: &[u8]) -> Vec<u8> {
    let (mut rewritten, mut done) = (Vec::with_capacity(body.len()), 0);
    for (start, byte) in outside_strings(body) {
        if start >= done && matches!(byte, b'-' | b'0'..=b'9') {
            let len = body[start..].iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
            let whole = serde_json::from_slice(&body[start..][..len]).ok().and_then(whole_number);
            rewritten.extend_from_slice(&body[done..if whole.is_some() { start } else { start + len }]);
            rewritten.extend(whole.into_iter().flat_map(|whole| whole.to_string().into_bytes()));
            done = start + len;
        }
    }
    rewritten.extend_from_slice(&body[done..]);
    rewritten
}

/// Each byte with its position.
fn outside_strings(body: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let mut bytes = body.iter().copied().enumerate();
    iter::from_fn(move || {
        let next = bytes.next()?;
        while next.1 == b'"'
            && let Some((_, b'\\')) = bytes.find(|(_, byte)| matches!(byte, b'"' | b'\\'))
        {
            bytes.next();
        }
        Some(next)
    })
}

/// Fails with the position at which a limit is passed.
fn count_items(body: &[u8], limits: Limits) -> Result<usize, (usize, Error)> {
    let (mut depth, mut items) = (0usize, 1);
    for (position, byte) in outside_strings(body) {
        match byte {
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
