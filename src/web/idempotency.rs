//! Middleware for the `Idempotency-Key` header.

use std::fmt::{self, Debug};
use std::future::{Ready, poll_fn, ready};
use std::mem;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_web::body::{BodySize, BodyStream, BoxBody, EitherBody, MessageBody};
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready};
use actix_web::error::InternalError;
use actix_web::http::header::HeaderName;
use actix_web::http::{Method, StatusCode};
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use bytes::{Bytes, BytesMut};
use futures_util::future::{Either, LocalBoxFuture, MapOk};
use futures_util::{FutureExt, StreamExt, TryFutureExt, stream};
use parking_lot::Mutex;
use tracing::Instrument;
use xxhash_rust::xxh3::Xxh3Default;

use super::problem::Problem;
use super::response::Response;
use super::{body, key_header};
use crate::engine::{Engine, Lease, Leasing};
use crate::ledger::{Fingerprint, KeyDigest};
use crate::{Error, Pool};

const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
const DEFAULT_LIMIT: usize = 16 << 20;

type UserOf = dyn Fn(&HttpRequest) -> Option<KeyDigest> + Send + Sync;

/// Whose keys a request's key is compared with. One user's response is never replayed to another.
#[derive(Clone)]
pub struct KeyScope(Option<Arc<UserOf>>);

impl KeyScope {
    /// Each user has keys of their own. `user_of` must give an identity that has been
    /// authenticated, for a replay never reaches the handler. A request with a key and no user gets 403.
    pub fn per_user<U: AsRef<[u8]>>(user_of: impl Fn(&HttpRequest) -> Option<U> + Send + Sync + 'static) -> Self {
        KeyScope(Some(Arc::new(move |request| user_of(request).map(|user| KeyDigest::of(user.as_ref())))))
    }

    /// All clients share one set of keys, and so can read each other's responses.
    pub fn shared() -> Self {
        KeyScope(None)
    }

    /// The user's digest, or `None` if keys are shared.
    pub(super) fn of(&self, request: &HttpRequest) -> Result<Option<KeyDigest>, Problem> {
        let unknown = || Problem::forbidden("an idempotency key needs a known user");
        self.0.as_ref().map(|user_of| user_of(request).ok_or_else(unknown)).transpose()
    }
}

impl Debug for KeyScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "KeyScope::per_user(..)" } else { "KeyScope::shared()" })
    }
}

/// In the extensions of a request whose key is held.
#[derive(Clone)]
pub(super) struct KeyIsHeld {
    engine: Arc<Engine>,
    key: KeyDigest,
    fate: Arc<Mutex<Fate>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Open,
    Stored,
    Freed,
}

impl KeyIsHeld {
    pub(super) fn of(request: &HttpRequest) -> Option<KeyIsHeld> {
        request.extensions().get().cloned()
    }

    /// Frees the key, even if the response has been stored since.
    pub(super) fn free(&self) {
        if mem::replace(&mut *self.fate.lock(), Fate::Freed) == Fate::Stored {
            self.engine.forget_key(self.key);
        }
    }

    fn settle(&self, lease: Lease, envelope: Bytes) {
        let mut fate = self.fate.lock();
        match *fate {
            Fate::Freed => lease.release(),
            Fate::Open | Fate::Stored => {
                *fate = Fate::Stored;
                lease.settle(envelope);
            }
        }
    }
}

/// Says that this request has had no effects, so its response is not stored, and a retry with the
/// same key runs again. It does nothing to a request without a key.
pub fn nothing_happened(request: &HttpRequest) {
    KeyIsHeld::of(request).inspect(KeyIsHeld::free);
}

/// Middleware that runs a request at most once for each `Idempotency-Key`, and replays its status,
/// headers and body, marked `Idempotent-Replayed: true`. Keys live in the pool's ledger.
///
/// Once the handler has been entered, it runs to its end even if the client disconnects, and its
/// response is stored unless it calls [`nothing_happened`]. Safe methods such as GET pass through.
///
/// ```
/// use actix_web::{App, HttpMessage, web};
/// use actix_workpool::Pool;
/// use actix_workpool::web::{Idempotency, KeyScope};
///
/// /// Put there by the authentication middleware.
/// struct UserId(String);
///
/// let pool: Pool = Pool::builder().start().wait()?;
/// let users = KeyScope::per_user(|request| request.extensions().get::<UserId>().map(|user| user.0.clone()));
/// let orders = web::resource("/orders").wrap(Idempotency::new(&pool, users).required()).post(async || "placed");
/// let app = App::new().service(orders);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Idempotency {
    engine: Arc<Engine>,
    scope: KeyScope,
    is_required: bool,
    max_body_bytes: usize,
    max_response_bytes: usize,
}

impl Idempotency {
    /// Middleware that honours a key where a request has one.
    pub fn new<S>(pool: &Pool<S>, scope: KeyScope) -> Self {
        let (engine, max_body_bytes, max_response_bytes) = (pool.engine.clone(), DEFAULT_LIMIT, DEFAULT_LIMIT);
        Idempotency { engine, scope, is_required: false, max_body_bytes, max_response_bytes }
    }

    /// Answers a POST or PATCH that has no key with 400.
    pub fn required(self) -> Self {
        Idempotency { is_required: true, ..self }
    }

    /// The longest body of a request with a key, which is held in memory to be compared. A longer
    /// one gets 413. Default: 16 MiB.
    pub fn max_body_bytes(self, max_body_bytes: usize) -> Self {
        Idempotency { max_body_bytes, ..self }
    }

    /// The longest response body that is stored. A longer one is sent, and repeats get 410.
    /// Default: 16 MiB.
    pub fn max_response_bytes(self, max_response_bytes: usize) -> Self {
        Idempotency { max_response_bytes, ..self }
    }

    fn applies_to(&self, request: &ServiceRequest) -> bool {
        let needs_key = self.is_required && matches!(*request.method(), Method::POST | Method::PATCH);
        (needs_key || request.headers().contains_key(key_header::NAME))
            && !request.method().is_safe()
            && !request.extensions().contains::<KeyIsHeld>()
    }

    async fn claim(&self, request: &mut ServiceRequest) -> Result<Leasing, Problem> {
        let missing = || Error::BadKey { cause: "this request needs an Idempotency-Key header".to_owned() };
        let key = KeyDigest::of(&key_header::read(request.headers())?.ok_or_else(missing)?);
        let key = self.scope.of(request.request())?.map_or(key, |user| key.within(user)).apart("request");
        let payload = request.take_payload();
        let sent = body::read(&self.engine, request.headers(), payload, self.max_body_bytes).await?;
        request.set_payload(sent.clone().into());
        // A client may compress the same body differently each time. If it cannot be read, the handler decides.
        let plain = body::decompress(request.headers(), sent.clone(), self.max_body_bytes).await.unwrap_or(sent);
        Ok(self.engine.lease_everywhere(key, fingerprint(request, &plain)).await?)
    }
}

fn fingerprint(request: &ServiceRequest, body: &[u8]) -> Fingerprint {
    let mut hasher = Xxh3Default::new();
    let mut add =
        |part: &[u8]| [&(part.len() as u64).to_le_bytes(), part].iter().for_each(|bytes| hasher.update(bytes));
    [request.method().as_str(), request.path(), request.query_string()]
        .map(str::as_bytes)
        .into_iter()
        .for_each(&mut add);
    // Clients choose a new boundary for each attempt at a multipart body.
    let mime = request.mime_type().ok().flatten().filter(|mime| mime.type_() == "multipart");
    let boundary = mime.as_ref().and_then(|mime| mime.get_param("boundary")).map(|boundary| format!("--{boundary}"));
    let mut start = 0;
    for (end, boundary) in
        boundary.iter().flat_map(|boundary| memchr::memmem::find_iter(body, boundary).map(move |at| (at, boundary)))
    {
        add(&body[start..end]);
        start = end + boundary.len();
    }
    add(&body[start..]);
    Fingerprint(hasher.digest())
}

impl Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency")
            .field("scope", &self.scope)
            .field("is_required", &self.is_required)
            .finish_non_exhaustive()
    }
}

impl<S, B> Transform<S, ServiceRequest> for Idempotency
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = actix_web::Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = actix_web::Error;
    type Transform = IdempotentService<S>;
    type InitError = ();
    type Future = Ready<Result<IdempotentService<S>, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(IdempotentService { settings: Rc::new(self.clone()), service: Rc::new(service) }))
    }
}

/// The service that [`Idempotency`] makes.
#[allow(unreachable_pub, reason = "it is the middleware's associated type")]
pub struct IdempotentService<S> {
    settings: Rc<Idempotency>,
    service: Rc<S>,
}

pub(super) type Passed<F, B> = MapOk<F, fn(ServiceResponse<B>) -> ServiceResponse<EitherBody<B>>>;

impl<S, B> Service<ServiceRequest> for IdempotentService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = actix_web::Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = actix_web::Error;
    type Future = Either<Passed<S::Future, B>, LocalBoxFuture<'static, Result<Self::Response, Self::Error>>>;

    forward_ready!(service);

    fn call(&self, mut request: ServiceRequest) -> Self::Future {
        if !self.settings.applies_to(&request) {
            return Either::Left(self.service.call(request).map_ok(ServiceResponse::map_into_left_body));
        }
        let (settings, service) = (self.settings.clone(), self.service.clone());
        let answer = async move {
            let answer = match settings.claim(&mut request).await {
                Ok(Leasing::Granted(lease)) => {
                    // A task of its own, which a disconnect does not drop.
                    let run = run_once(service, request, lease, settings.max_response_bytes);
                    let answer = actix_rt::spawn(run.in_current_span()).await.unwrap_or_else(|_| Err(lost().into()));
                    // Or a retry on another replica could find the key still held.
                    settings.engine.flush_shared().await;
                    return answer;
                }
                Ok(Leasing::Held) => Err(Problem::new(
                    StatusCode::CONFLICT,
                    "in_progress",
                    "the first request with this key is still running",
                )
                .started()
                .retry_after(Duration::from_secs(1))),
                Ok(Leasing::Settled(envelope)) => Response::from_envelope(&envelope).map_err(Problem::from),
                Err(problem) => Err(problem),
            };
            Ok(match answer {
                Ok(stored) => request.into_response(HttpResponse::from(stored.with(REPLAYED, "true"))),
                Err(problem) => request.error_response(problem),
            })
        };
        Either::Right(answer.map_ok(ServiceResponse::map_into_right_body).boxed_local())
    }
}

fn lost() -> Problem {
    Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "panicked", "the handler panicked").started()
}

async fn run_once<S, B>(
    service: Rc<S>,
    request: ServiceRequest,
    lease: Lease,
    limit: usize,
) -> actix_web::Result<ServiceResponse>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = actix_web::Error>,
    B: MessageBody + 'static,
{
    let held = KeyIsHeld { engine: lease.engine.clone(), key: lease.id.key, fate: Arc::new(Mutex::new(Fate::Open)) };
    request.extensions_mut().insert(held.clone());
    let handled = AssertUnwindSafe(async { service.call(request).await }).catch_unwind().await;
    let handled = handled.unwrap_or_else(|_| Err(lost().into())).map(ServiceResponse::map_into_boxed_body);
    if *held.fate.lock() == Fate::Freed {
        lease.release();
        return handled;
    }
    let settle = |envelope| held.settle(lease, envelope);
    match handled {
        Ok(response) => {
            let (request, response) = response.into_parts();
            Ok(ServiceResponse::new(request, store(response, settle, limit).await))
        }
        // Some errors give their response only once.
        Err(error) => {
            let response = store(error.error_response(), settle, limit).await;
            Err(InternalError::from_response(error, response).into())
        }
    }
}

/// Settles the key with a copy of the response, and gives the response back.
async fn store(response: HttpResponse, settle: impl FnOnce(Bytes), limit: usize) -> HttpResponse {
    let (head, mut body) = response.into_parts();
    let too_long = || {
        let problem =
            Problem::new(StatusCode::GONE, "key_spent", "the first request ran, but its response could not be stored");
        problem.started().to_response().to_envelope()
    };
    if matches!(body.size(), BodySize::Sized(len) if len > limit as u64) {
        settle(too_long());
        return head.set_body(body);
    }
    let mut read = BytesMut::new();
    while let Some(chunk) = poll_fn(|cx| Pin::new(&mut body).poll_next(cx)).await {
        match chunk {
            Ok(chunk) if read.len() + chunk.len() <= limit => read.extend_from_slice(&chunk),
            last => {
                settle(too_long());
                let rest = stream::poll_fn(move |cx| Pin::new(&mut body).poll_next(cx));
                return head
                    .set_body(BoxBody::new(BodyStream::new(stream::iter([Ok(read.freeze()), last]).chain(rest))));
            }
        }
    }
    let read: Bytes = read.freeze();
    settle(Response::copy_of(head.status(), head.headers(), read.clone()).to_envelope());
    head.set_body(BoxBody::new(read))
}
