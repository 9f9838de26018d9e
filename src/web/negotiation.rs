//! What a request's headers and query ask for.

use std::borrow::Cow;

use actix_web::http::header::{self, HeaderValue};
use actix_web::web::Query;
use actix_web::{HttpMessage, HttpRequest};
use bytes::Bytes;
use encoding_rs::Encoding;
use serde::de::DeserializeOwned;

use super::access::is_cross_site;
use super::problem::Problem;
use crate::wire::Codec;

pub(super) fn query<T: DeserializeOwned>(request: &HttpRequest) -> Result<T, Problem> {
    Query::from_query(request.query_string()).map(Query::into_inner).map_err(Problem::bad_request)
}

pub(super) fn media_type(codec: Codec) -> &'static str {
    match codec {
        Codec::Json => "application/json",
        Codec::Cbor => "application/cbor",
    }
}

/// What clients send when they are not told a type, and any page can send without the server's leave.
fn has_default_type(request: &HttpRequest) -> bool {
    let defaults = ["", "text/plain", "application/x-www-form-urlencoded", "multipart/form-data"];
    defaults.iter().any(|default| request.content_type().eq_ignore_ascii_case(default))
}

pub(super) fn refuse_forms_from_other_sites(request: &HttpRequest) -> Result<(), Problem> {
    match has_default_type(request) && is_cross_site(request) {
        true => Err(Problem::forbidden("a request from another site must name its Content-Type")),
        false => Ok(()),
    }
}

pub(super) fn codec_of(request: &HttpRequest) -> Result<Codec, Problem> {
    let subtype = request.content_type().rsplit(['/', '+']).next().unwrap_or_default();
    match subtype {
        _ if subtype.eq_ignore_ascii_case("json") => Ok(Codec::Json),
        _ if subtype.eq_ignore_ascii_case("cbor") => Ok(Codec::Cbor),
        _ if has_default_type(request) && !subtype.eq_ignore_ascii_case("form-data") => {
            refuse_forms_from_other_sites(request).map(|()| Codec::Json)
        }
        _ => Err(Problem::unsupported("Content-Type must be application/json or application/cbor")),
    }
}

pub(super) fn to_utf8(request: &HttpRequest, body: Bytes) -> Result<Bytes, Problem> {
    // By hand, because the `mime` crate refuses the space that HTTP allows before a semicolon.
    let content_type =
        request.headers().get(header::CONTENT_TYPE).map_or(&b""[..], HeaderValue::as_bytes).to_ascii_lowercase();
    let label =
        content_type.split(|&byte| byte == b';').find_map(|parameter| parameter.trim_ascii().strip_prefix(b"charset="));
    let label: Vec<u8> = label.unwrap_or(b"utf-8").iter().copied().filter(|&byte| byte != b'"').collect();
    let charset =
        Encoding::for_label(&label).ok_or_else(|| Problem::unsupported("the Content-Type's charset is unknown"))?;
    match charset.decode(&body) {
        (_, charset, true) => Err(Problem::bad_request(format!("the body is not valid {}", charset.name()))),
        (Cow::Borrowed(text), ..) => Ok(body.slice_ref(text.trim_ascii_end().as_bytes())),
        (Cow::Owned(text), ..) => Ok(text.into()),
    }
}

pub(super) fn prefers_async(request: &HttpRequest) -> bool {
    let preferences =
        request.headers().get_all("prefer").flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    let mut names = preferences.filter_map(|preference| preference.split(|byte| b";=".contains(byte)).next());
    names.any(|name| name.trim_ascii().eq_ignore_ascii_case(b"respond-async"))
}
