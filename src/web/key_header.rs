//! The `Idempotency-Key` header.

use actix_web::http::header::{HeaderMap, HeaderName};

use crate::Error;

pub(super) const NAME: HeaderName = HeaderName::from_static("idempotency-key");
const LONGEST: usize = 255;

/// The key, whether it is bare or quoted as RFC 9651 writes a string.
pub(super) fn read(headers: &HeaderMap) -> Result<Option<Vec<u8>>, Error> {
    let mut values = headers.get_all(NAME);
    let Some(value) = values.next() else { return Ok(None) };
    let key = if values.all(|other| other == value) { parse(value.as_bytes()) } else { Err("there are several") };
    key.map(Some).map_err(|cause| Error::BadKey { cause: cause.to_owned() })
}

fn parse(value: &[u8]) -> Result<Vec<u8>, &'static str> {
    let value = value.trim_ascii();
    if !value.iter().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err("it must be printable ASCII");
    }
    let key = value.strip_prefix(b"\"").map_or_else(|| Ok(value.to_vec()), unquote)?;
    match key.len() {
        0 => Err("it is empty"),
        1..=LONGEST => Ok(key),
        _ => Err("it is longer than 255 characters"),
    }
}

/// Reads on from the opening quote.
fn unquote(rest: &[u8]) -> Result<Vec<u8>, &'static str> {
    let (mut key, mut bytes) = (Vec::new(), rest.iter().copied());
    loop {
        match bytes.next().ok_or("its quote is not closed")? {
            b'"' => return bytes.next().map_or(Ok(key), |_| Err("something follows its closing quote")),
            b'\\' => key.push(bytes.next().filter(|byte| b"\"\\".contains(byte)).ok_or("it has a bad escape")?),
            byte => key.push(byte),
        }
    }
}
