//! Errors as RFC 9457 problem bodies.

use std::fmt::{self, Debug, Display};
use std::time::Duration;

use actix_web::http::{StatusCode, header};
use actix_web::{HttpResponse, ResponseError};
use serde_json::json;

use super::response::Response;
use crate::{ControlError, Error, Failure, ItemError, Job, Refused};

/// A closed pool's successor, or a pool that retries its workers, has no rate to go by.
const WHEN_CLOSED: Duration = Duration::from_secs(1);
const WHEN_UNAVAILABLE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("{failure}")]
pub(super) struct Problem {
    status: StatusCode,
    pub(super) failure: Failure,
    retry_after: Option<Duration>,
}

impl Problem {
    /// A refusal of a request that has had no effect.
    pub(super) fn new(status: StatusCode, code: &str, detail: impl Display) -> Self {
        let failure = Failure { code: code.to_owned(), message: detail.to_string(), started: false };
        Problem { status, failure, retry_after: None }
    }

    pub(super) fn bad_request(detail: impl Display) -> Self {
        Problem::new(StatusCode::BAD_REQUEST, "bad_request", detail)
    }

    pub(super) fn forbidden(detail: impl Display) -> Self {
        Problem::new(StatusCode::FORBIDDEN, "forbidden", detail)
    }

    pub(super) fn unsupported(detail: impl Display) -> Self {
        Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", detail)
    }

    pub(super) fn started(mut self) -> Self {
        self.failure.started = true;
        self
    }

    pub(super) fn retry_after(self, delay: Duration) -> Self {
        Problem { retry_after: Some(delay), ..self }
    }

    pub(super) fn of<E: Display>(error: &Error<E>) -> Self {
        let retry_after = match error {
            Error::QueueFull { retry_after } | Error::Evicted { retry_after } => Some(*retry_after),
            Error::Closed { .. } => Some(WHEN_CLOSED),
            Error::Unavailable { .. } | Error::LedgerFull | Error::NoSuchWorker { .. } => Some(WHEN_UNAVAILABLE),
            _ => None,
        };
        let status = match error {
            _ if retry_after.is_some() => StatusCode::SERVICE_UNAVAILABLE,
            Error::Timeout { .. } => StatusCode::GATEWAY_TIMEOUT,
            Error::KeyReused => StatusCode::UNPROCESSABLE_ENTITY,
            Error::Cancelled { .. } | Error::DuplicateId => StatusCode::CONFLICT,
            Error::KeySpent(None) => StatusCode::GONE,
            Error::BadKey { .. } | Error::BadFrame { .. } => StatusCode::BAD_REQUEST,
            Error::UnknownJob { .. } | Error::UnknownResult => StatusCode::NOT_FOUND,
            Error::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Problem { status, failure: Failure::for_clients(error), retry_after }
    }

    pub(super) fn to_response(&self) -> Response {
        let Failure { code, message, started } = &self.failure;
        let (status, title) = (self.status.as_u16(), self.status.canonical_reason());
        let body = json!({
            "type": "about:blank", "title": title, "status": status, "detail": message, "code": code, "started": started,
        });
        let response = Response::new(self.status, "application/problem+json", body.to_string().into());
        self.retry_after
            .into_iter()
            .fold(response, |response, delay| response.with(header::RETRY_AFTER, delay.as_secs().to_string()))
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Problem::of(&error)
    }
}

impl From<ControlError> for Problem {
    fn from(error: ControlError) -> Self {
        match error {
            ControlError::Closed => Error::Closed { started: false }.into(),
            ControlError::NoSuchWorker(_) => Problem::new(StatusCode::NOT_FOUND, "no_such_worker", error),
            ControlError::BadSize(_) | ControlError::TooManySubscribers => Problem::bad_request(error),
        }
    }
}

impl ResponseError for Problem {
    fn status_code(&self) -> StatusCode {
        self.status
    }

    fn error_response(&self) -> HttpResponse {
        self.to_response().into()
    }
}

/// The job's own error keeps its own response. Any other becomes a problem body.
impl<E: ResponseError> ResponseError for Error<E> {
    fn status_code(&self) -> StatusCode {
        if let Error::Failed(own) = self { own.status_code() } else { Problem::of(self).status }
    }

    fn error_response(&self) -> HttpResponse {
        match self {
            Error::Failed(own) => own.error_response(),
            Error::FailedElsewhere { message } => Internal(message).error_response(),
            other => Problem::of(other).error_response(),
        }
    }
}

/// The failed item's own response.
impl<E: ResponseError> ResponseError for ItemError<E> {
    fn status_code(&self) -> StatusCode {
        self.error.status_code()
    }

    fn error_response(&self) -> HttpResponse {
        self.error.error_response()
    }
}

impl<J: Job> From<Refused<J>> for actix_web::Error {
    fn from(refused: Refused<J>) -> Self {
        refused.error.into()
    }
}

/// A job's own error as a 500. Its text goes to the logs, and not to the client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Internal<E>(pub E);

impl<E: Display> Display for Internal<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<E: Debug + Display> ResponseError for Internal<E> {
    fn error_response(&self) -> HttpResponse {
        tracing::error!(error = self.to_string(), "a job failed, and its client gets a 500");
        Problem::of(&Error::Failed("the job failed")).error_response()
    }
}

/// Lets `?` answer for a job whose own error is not a `ResponseError`:
/// `pool.send(job).await.or_internal()?`.
pub trait OrInternal<T, E> {
    /// Makes the job's own error a 500, and leaves the pool's errors as they are.
    ///
    /// # Errors
    ///
    /// Whichever the outcome held.
    fn or_internal(self) -> Result<T, Error<Internal<E>>>;
}

impl<T, E> OrInternal<T, E> for Result<T, Error<E>> {
    fn or_internal(self) -> Result<T, Error<Internal<E>>> {
        self.map_err(|error| error.map(Internal))
    }
}
