//! Registered jobs over HTTP.

use std::fmt::{self, Debug};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use actix_web::dev::{HttpServiceFactory, Payload};
use actix_web::http::header::{self, HeaderValue};
use actix_web::middleware::DefaultHeaders;
use actix_web::web::{self, Data, Path};
use actix_web::{FromRequest, HttpRequest, HttpResponse};
use bytes::{Bytes, BytesMut};
use serde::Deserialize;
use tokio::sync::oneshot;
use tokio_util::codec::Decoder;

use super::idempotency::KeyIsHeld;
use super::negotiation::{codec_of, media_type, prefers_async, query, refuse_forms_from_other_sites, to_utf8};
use super::off_thread::off_thread;
use super::problem::Problem;
use super::results::{self, Reservation};
use super::{Idempotency, KeyScope, body, nothing_happened};
use crate::engine::{Engine, Home, Mail};
use crate::wire::{
    Call, Codec, Envelope, Frame, FrameCodec, LONGEST_DECODED_INLINE, Peer, ReplyBy, Request, Restrictions, StreamError,
};
use crate::{Error, Pool, Reply};

const FRAMES: &str = "application/vnd.actix-workpool.frames";
const MOST_REPLY_BYTES: usize = 256 << 20;
const MOST_FRAMES: usize = 10_000;

/// Runs the pool's [registered jobs](crate::Builder::jobs) for HTTP clients. It authenticates nobody:
/// put it behind the application's own middleware.
///
/// | Route | Takes | Gives |
/// |---|---|---|
/// | `POST /{name}?priority=0&timeout_ms=500` | The job's value, as JSON or CBOR | Its output, in the same format |
/// | The same with `Prefer: respond-async` | | 202 and a `Location` |
/// | `GET` that location | | 202 until the job ends, and then what the direct call would |
/// | `DELETE` that location | | 204, having cancelled the job |
/// | `POST /` | One or more frames | A frame for each, in order |
///
/// It honours `Idempotency-Key` as [`Idempotency`] does, and frees the key of a job that never started.
#[must_use]
pub struct JobEndpoint<S: 'static = ()> {
    pool: Pool<S>,
    scope: KeyScope,
    restrictions: Restrictions,
    max_body_bytes: usize,
}

/// Unlike the name of any segment in a scope that the endpoint is mounted in.
#[derive(Deserialize)]
struct Named {
    workpool_job: String,
}

#[derive(Default, Deserialize)]
struct Options {
    priority: Option<i32>,
    timeout_ms: Option<u64>,
}

impl<S> JobEndpoint<S> {
    /// `scope` is for `Idempotency-Key`, and for the keys in frames.
    pub fn new(pool: &Pool<S>, scope: KeyScope) -> Self {
        let settings = &pool.engine.settings;
        let priorities = settings.default_priority..=settings.default_priority;
        let restrictions = Restrictions {
            priorities,
            timeout: Duration::from_secs(30),
            may_use_keys: true,
            reply_bytes: Arc::default(),
        };
        JobEndpoint { pool: pool.clone(), scope, restrictions, max_body_bytes: settings.frames.bytes }
    }

    /// The priorities that clients may ask for. Default: only the pool's default priority.
    pub fn priorities(mut self, priorities: RangeInclusive<i32>) -> Self {
        self.restrictions.priorities = priorities;
        self
    }

    /// The timeout of a job that asks for none, unless it is asynchronous. Default: 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.restrictions.timeout = timeout;
        self
    }

    /// The longest request body, both as sent and decompressed. Default: the pool's
    /// [`max_frame_bytes`](crate::Builder::max_frame_bytes).
    pub fn max_body_bytes(self, max_body_bytes: usize) -> Self {
        JobEndpoint { max_body_bytes, ..self }
    }

    /// The service for `App::service`, under a path such as `/jobs`.
    pub fn at(self, path: &str) -> impl HttpServiceFactory + use<S> {
        let keys = Idempotency::new(&self.pool, self.scope.clone())
            .max_body_bytes(self.max_body_bytes)
            .max_response_bytes(self.pool.engine.settings.frames.bytes);
        let result = web::resource("/results/{workpool_result}")
            .get(async |this: Data<Self>, request: HttpRequest| {
                results::get(this.engine(), id(&request), request.path()).await
            })
            .delete(async |this: Data<Self>, request: HttpRequest| results::cancel(this.engine(), id(&request)).await)
            .wrap(DefaultHeaders::new().add((header::CACHE_CONTROL, "no-store")));
        let call = async |this: Data<Self>, request: HttpRequest, body: web::Payload| {
            this.call(&request, body.into_inner()).await.inspect_err(|problem| free_key(&request, problem))
        };
        let frames = async |this: Data<Self>, request: HttpRequest, body: web::Payload| {
            this.frames(&request, body.into_inner()).await.inspect_err(|problem| free_key(&request, problem))
        };
        web::scope(path.trim_end_matches('/'))
            .app_data(Data::new(self))
            .service(web::resource("/{workpool_job}").wrap(keys.clone()).post(call))
            .service(web::resource(["", "/"]).wrap(keys).post(frames))
            .service(result)
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.pool.engine
    }

    async fn read_body(&self, request: &HttpRequest, payload: Payload) -> Result<Bytes, Problem> {
        let headers = request.headers();
        let len = body::declared_len(headers).unwrap_or(0);
        if (LONGEST_DECODED_INLINE < len || headers.contains_key(header::CONTENT_ENCODING))
            && len <= self.max_body_bytes
        {
            self.engine().check_room(len)?;
        }
        let sent = body::read(self.engine(), headers, payload, self.max_body_bytes).await?;
        body::decompress(headers, sent, self.max_body_bytes).await
    }

    async fn call(&self, request: &HttpRequest, payload: Payload) -> Result<HttpResponse, Problem> {
        let (engine, Named { workpool_job: name }) =
            (self.engine(), Path::<Named>::extract(request).await.map_err(Problem::bad_request)?.into_inner());
        let job = engine.jobs.get(&name).map_err(|error| engine.count_refusal(error))?;
        let Options { priority, timeout_ms } = query(request)?;
        self.restrictions.check(priority, false).map_err(Problem::bad_request)?;
        let codec = codec_of(request)?;
        let body = self.read_body(request, payload).await?;
        let body = if codec == Codec::Json { to_utf8(request, body)? } else { body };
        body::check_len(body.len(), self.max_body_bytes)?;

        #[cfg(feature = "redis")]
        if let Some(redis) = engine.redis.get().filter(|_| prefers_async(request)) {
            let call = Call { codec, body, priority, timeout: timeout_ms.map(Duration::from_millis), on_end: None };
            let (id, engine) = (crate::secret::random_id(), engine.clone());
            let key = results::key_of(&id);
            let stored = off_thread(move || (job.store_call)(call, &engine, key).map_err(about_the_body)).await?;
            redis.enqueue(stored).await?;
            return Ok(results::just_accepted(&id, request.path()));
        }
        let (reservation, on_end) = prefers_async(request)
            .then(|| Reservation::new(engine, codec, KeyIsHeld::of(request)))
            .transpose()?
            .unzip();
        let timeout = timeout_ms.map(Duration::from_millis).or(on_end.is_none().then_some(self.restrictions.timeout));
        let (is_long, call) = (body.len() > LONGEST_DECODED_INLINE, Call { codec, body, priority, timeout, on_end });
        // As a `Reply` at once, so that a disconnect cancels the job wherever it has got to.
        let submit = move |engine: &Arc<Engine>| Ok(Reply((job.admit_call)(call, engine).map_err(about_the_body)?));
        let reply = match is_long {
            true => {
                off_thread({
                    let engine = engine.clone();
                    move || submit(&engine)
                })
                .await?
            }
            false => submit(engine)?,
        };
        let Some(reservation) = reservation else {
            // A request with a key outlasts its client, so its job must outlast the server's workers too.
            let outcome = if KeyIsHeld::of(request).is_some() { reply.into_handle().await } else { reply.await };
            let output = outcome.map_err(|error| Problem::of(&error))?;
            let content_type = (header::CONTENT_TYPE, HeaderValue::from_static(media_type(codec)));
            return Ok(HttpResponse::Ok().insert_header(content_type).body(output));
        };
        reservation.attach(&reply.0);
        reply.detach();
        Ok(results::just_accepted(&reservation.id, request.path()))
    }

    async fn frames(&self, request: &HttpRequest, payload: Payload) -> Result<HttpResponse, Problem> {
        refuse_forms_from_other_sites(request)?;
        let (body, engine, scope) =
            (self.read_body(request, payload).await?, self.engine().clone(), self.scope.of(request));
        let reply_bytes = Arc::new(AtomicUsize::new(MOST_REPLY_BYTES.max(engine.settings.frames.bytes)));
        let restrictions = Restrictions { may_use_keys: scope.is_ok(), reply_bytes, ..self.restrictions.clone() };
        let peer = Peer { scope: scope.ok().flatten(), restrictions: Some(restrictions), ..Peer::new() };
        let (is_long, is_keyed) = (body.len() > LONGEST_DECODED_INLINE, KeyIsHeld::of(request).is_some());
        let submit = move || {
            let admit = |frame: Frame| {
                let (sender, reply) = oneshot::channel();
                let by = match is_keyed {
                    true => ReplyBy::Callback(Box::new(|frame, _| _ = sender.send(frame))),
                    false => ReplyBy::Mail(Mail { sender: Some(sender), home: Home::of_this_thread() }),
                };
                let frame = frame.sent_by(&peer);
                Request::new(engine.clone(), &frame, by).admit(frame.read(engine.settings.frames));
                reply
            };
            Ok(split(body, &engine).map_err(|error| engine.count_refusal(error))?.into_iter().map(admit).collect())
        };
        let replies: Vec<_> = if is_long { off_thread(submit).await } else { submit() }?;
        let (mut answer, mut none_started) = (BytesMut::new(), true);
        for reply in replies {
            let frame = reply.await.map_err(|error| Error::WorkerLost { cause: error.to_string() })?;
            let is_refusal = || matches!(frame.decode(), Ok(Envelope::Error { failure, .. }) if !failure.started);
            none_started = none_started && frame.as_bytes().len() <= LONGEST_DECODED_INLINE && is_refusal();
            answer.extend_from_slice(frame.as_bytes());
        }
        if none_started {
            nothing_happened(request);
        }
        Ok(HttpResponse::Ok().content_type(FRAMES).body(answer))
    }
}

fn id(request: &HttpRequest) -> &str {
    request.match_info().query("workpool_result")
}

fn free_key(request: &HttpRequest, problem: &Problem) {
    if !problem.failure.started {
        nothing_happened(request);
    }
}

/// A bare body is no frame, though its error has the same code.
fn about_the_body(error: Error) -> Problem {
    let mut problem = Problem::of(&error);
    if let Error::BadFrame { cause } = error {
        problem.failure.message = cause;
    }
    problem
}

/// All of the frames, so that none runs if the body breaks off.
fn split(body: Bytes, engine: &Engine) -> Result<Vec<Frame>, Error> {
    let (mut rest, mut codec) = (BytesMut::from(body), FrameCodec::new(engine.settings.frames));
    let frames = std::iter::from_fn(|| codec.decode_eof(&mut rest).transpose()).take(MOST_FRAMES + 1);
    match frames.collect::<Result<Vec<_>, _>>() {
        Ok(frames) if frames.is_empty() => Err(Error::BadFrame { cause: "the body is empty".to_owned() }),
        Ok(frames) if frames.len() > MOST_FRAMES => {
            Err(Error::TooLarge { cause: format!("over {MOST_FRAMES} frames") })
        }
        Ok(frames) => Ok(frames),
        Err(StreamError::Frame(error)) => Err(error),
        Err(StreamError::Io(_)) => unreachable!("cutting a buffer does no I/O"),
    }
}

impl<S> Clone for JobEndpoint<S> {
    fn clone(&self) -> Self {
        let JobEndpoint { pool, scope, restrictions, max_body_bytes } = self;
        JobEndpoint {
            pool: pool.clone(),
            scope: scope.clone(),
            restrictions: restrictions.clone(),
            max_body_bytes: *max_body_bytes,
        }
    }
}

impl<S> Debug for JobEndpoint<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobEndpoint").field("pool", &self.pool).field("scope", &self.scope).finish_non_exhaustive()
    }
}
