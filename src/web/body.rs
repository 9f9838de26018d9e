//! Reading request bodies within a limit.

use std::io::{self, Read};

use actix_web::dev::Payload;
use actix_web::http::StatusCode;
use actix_web::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderMap};
use actix_web::web;
use bytes::{Bytes, BytesMut};
use futures_lite::StreamExt;
use tokio::sync::Semaphore;

use super::problem::Problem;
use crate::Error;

pub(super) fn declared_len(headers: &HeaderMap) -> Option<usize> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()
}

fn check_len(len: usize, limit: usize) -> Result<(), Problem> {
    if len <= limit { Ok(()) } else { Err(Error::TooLarge { cause: format!("the body is over {limit} bytes") }.into()) }
}

/// The body as it was sent. Memory follows the bytes received, not the length declared.
pub(super) async fn read(headers: &HeaderMap, mut payload: Payload, limit: usize) -> Result<Bytes, Problem> {
    check_len(declared_len(headers).unwrap_or(0), limit)?;
    let mut body = BytesMut::new();
    while let Some(chunk) = payload.next().await {
        let chunk = chunk.map_err(|error| Problem::bad_request(format!("the body cannot be read: {error}")))?;
        check_len(body.len() + chunk.len(), limit)?;
        body.extend_from_slice(&chunk);
    }
    Ok(body.freeze())
}

/// Undoes the body's `Content-Encoding`, and stops at `limit` however far the body would expand.
pub(super) async fn decompress(headers: &HeaderMap, body: Bytes, limit: usize) -> Result<Bytes, Problem> {
    let coding = headers.get(CONTENT_ENCODING).map(|coding| String::from_utf8_lossy(coding.as_bytes()).to_lowercase());
    let Some(coding) = coding.filter(|coding| !matches!(coding.as_str(), "" | "identity") && !body.is_empty()) else {
        return Ok(body);
    };
    off_thread(move || {
        let bad =
            |error: &dyn std::error::Error| Problem::bad_request(format!("the body is not valid {coding}: {error}"));
        let decoder: Box<dyn Read> = match coding.as_str() {
            "gzip" | "x-gzip" => Box::new(flate2::read::MultiGzDecoder::new(&body[..])),
            "deflate" => Box::new(flate2::read::ZlibDecoder::new(&body[..])),
            "br" => Box::new(brotli_decompressor::Decompressor::new(&body[..], 4096)),
            "zstd" => Box::new(zstd::Decoder::with_buffer(&body[..]).map_err(|error| bad(&error))?),
            _ => return Err(unsupported("Content-Encoding must be gzip, deflate, br or zstd")),
        };
        let mut plain = Vec::new();
        decoder
            .take((limit as u64).saturating_add(1))
            .read_to_end(&mut plain)
            .map_err(|error: io::Error| bad(&error))?;
        check_len(plain.len(), limit).map(|()| plain.into())
    })
    .await
}

pub(super) fn unsupported(detail: &str) -> Problem {
    Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", detail)
}

/// For work that would hold up the HTTP worker's other connections.
pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    // A short body can expand to the limit, so only a few may at once.
    static AT_ONCE: Semaphore = Semaphore::const_new(4);
    let permit = AT_ONCE.acquire().await;
    web::block(move || (work(), permit).0)
        .await
        .unwrap_or_else(|error| Err(Error::WorkerLost { cause: error.to_string() }.into()))
}
