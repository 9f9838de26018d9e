//! A whole response as plain data, which can cross threads and be stored.

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use actix_web::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::wire::stored;

/// They describe one transmission, and the server writes them anew for each.
const NOT_STORED: [HeaderName; 4] =
    [header::CONNECTION, header::CONTENT_LENGTH, header::DATE, header::TRANSFER_ENCODING];

#[derive(Serialize, Deserialize)]
pub(super) struct Response {
    status: u16,
    headers: Vec<(String, Bytes)>,
    body: Bytes,
}

impl Response {
    pub(super) fn new(status: StatusCode, content_type: &'static str, body: Bytes) -> Self {
        Response { status: status.as_u16(), headers: Vec::new(), body }.with(header::CONTENT_TYPE, content_type)
    }

    pub(super) fn copy_of(status: StatusCode, headers: &HeaderMap, body: Bytes) -> Self {
        let kept = headers.iter().filter(|(name, _)| !NOT_STORED.contains(name));
        let headers = kept.map(|(name, value)| (name.to_string(), Bytes::copy_from_slice(value.as_bytes())));
        Response { status: status.as_u16(), headers: headers.collect(), body }
    }

    pub(super) fn with(mut self, name: HeaderName, value: impl Into<Bytes>) -> Self {
        self.headers.push((name.to_string(), value.into()));
        self
    }

    /// As the ledger stores it.
    pub(super) fn to_envelope(&self) -> Bytes {
        stored::output(self).unwrap_or_else(|error| stored::failure((&error).into()))
    }

    pub(super) fn from_envelope(envelope: &Bytes) -> Result<Self, Error> {
        stored::replay(envelope)
    }
}

impl From<Response> for HttpResponse {
    fn from(Response { status, headers, body }: Response) -> Self {
        let mut response =
            HttpResponse::build(StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR));
        for (name, value) in headers {
            response
                .append_header((name, HeaderValue::from_maybe_shared(value).unwrap_or(HeaderValue::from_static(""))));
        }
        response.body(body)
    }
}
