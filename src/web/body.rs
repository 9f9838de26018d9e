//! Reading request bodies within a limit.

use std::io::{self, Read};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use actix_web::dev::Payload;
use actix_web::http::StatusCode;
use actix_web::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderMap};
use brotli_decompressor::BrotliDecoderParameter::BROTLI_DECODER_PARAM_LARGE_WINDOW;
use bytes::{Bytes, BytesMut};
use futures_lite::StreamExt;
use tokio::time::timeout;

use super::off_thread::off_thread;
use super::problem::Problem;
use crate::Error;
use crate::engine::Engine;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// So that short requests get through however many long ones are arriving.
const FREE_BYTES: usize = 64 * 1024;
/// RFC 9659 allows a zstd body a window of 8 MiB.
const LARGEST_WINDOW_LOG: u32 = 23;

/// One body's part of a pool's count of the bytes that are arriving.
struct Share<'a> {
    of: &'a AtomicUsize,
    bytes: usize,
}

impl Share<'_> {
    /// Gives the total.
    fn grow_to(&mut self, bytes: usize) -> usize {
        let more = bytes - std::mem::replace(&mut self.bytes, bytes);
        self.of.fetch_add(more, Relaxed) + more
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.of.fetch_sub(self.bytes, Relaxed);
        }
    }
}

pub(super) fn declared_len(headers: &HeaderMap) -> Option<usize> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()
}

pub(super) fn check_len(len: usize, limit: usize) -> Result<(), Problem> {
    if len <= limit { Ok(()) } else { Err(Error::TooLarge { cause: format!("the body is over {limit} bytes") }.into()) }
}

/// The body as it was sent. Memory follows the bytes received, not the length declared.
pub(super) async fn read(
    engine: &Engine,
    headers: &HeaderMap,
    mut payload: Payload,
    limit: usize,
) -> Result<Bytes, Problem> {
    check_len(declared_len(headers).unwrap_or(0), limit)?;
    let (mut body, mut share) = (BytesMut::new(), Share { of: &engine.bytes_arriving, bytes: 0 });
    let stalled = |_| Problem::new(StatusCode::REQUEST_TIMEOUT, "bad_request", "the body stopped arriving");
    while let Some(chunk) = timeout(LONGEST_PAUSE, payload.next()).await.map_err(stalled)? {
        let chunk = chunk.map_err(|error| Problem::bad_request(format!("the body cannot be read: {error}")))?;
        check_len(body.len() + chunk.len(), limit)?;
        body.extend_from_slice(&chunk);
        if body.len() > FREE_BYTES && share.grow_to(body.len()) > engine.settings.queue.bytes.max(limit) {
            return Err(Error::QueueFull { retry_after: Duration::from_secs(1) }.into());
        }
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
            "br" => {
                let mut decoder = brotli_decompressor::Decompressor::new(&body[..], 4096);
                // It is no part of HTTP's brotli, and lets a few bytes claim a gigabyte.
                decoder.set_parameter(BROTLI_DECODER_PARAM_LARGE_WINDOW, 0);
                Box::new(decoder)
            }
            "zstd" => {
                let mut decoder = zstd::Decoder::with_buffer(&body[..]).map_err(|error| bad(&error))?;
                decoder.window_log_max(LARGEST_WINDOW_LOG).map_err(|error| bad(&error))?;
                Box::new(decoder)
            }
            _ => return Err(Problem::unsupported("Content-Encoding must be gzip, deflate, br or zstd")),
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
