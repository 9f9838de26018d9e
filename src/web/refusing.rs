//! Middleware that refuses a request before its body is read.

use std::fmt::{self, Debug};
use std::future::{Ready, ready};
use std::sync::Arc;

use actix_web::body::EitherBody;
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready};
use futures_util::TryFutureExt;
use futures_util::future::Either;

use super::body::declared_len;
use super::idempotency::Passed;
use super::nothing_happened;
use crate::Pool;
use crate::engine::Engine;

/// Middleware that answers 503 without reading the body, if the pool
/// [has no room](Pool::check_room) for a job as heavy as the request's `Content-Length`.
#[derive(Clone)]
pub struct RefuseWhenFull(Arc<Engine>);

impl RefuseWhenFull {
    /// For routes whose requests each become a job in `pool`.
    pub fn new<S>(pool: &Pool<S>) -> Self {
        RefuseWhenFull(pool.engine.clone())
    }
}

impl Debug for RefuseWhenFull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RefuseWhenFull").field(&self.0.settings.name).finish()
    }
}

impl<S, B> Transform<S, ServiceRequest> for RefuseWhenFull
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = actix_web::Error>,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = actix_web::Error;
    type Transform = RefusingService<S>;
    type InitError = ();
    type Future = Ready<Result<RefusingService<S>, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(RefusingService { engine: self.0.clone(), service }))
    }
}

/// The service that [`RefuseWhenFull`] makes.
#[allow(unreachable_pub, reason = "it is the middleware's associated type")]
pub struct RefusingService<S> {
    engine: Arc<Engine>,
    service: S,
}

impl<S, B> Service<ServiceRequest> for RefusingService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = actix_web::Error>,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = actix_web::Error;
    type Future = Either<Passed<S::Future, B>, Ready<Result<Self::Response, Self::Error>>>;

    forward_ready!(service);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        match self.engine.check_room(declared_len(request.headers()).unwrap_or(0)) {
            Ok(()) => Either::Left(self.service.call(request).map_ok(ServiceResponse::map_into_left_body)),
            Err(error) => {
                nothing_happened(request.request());
                Either::Right(ready(Ok(request.error_response(error).map_into_right_body())))
            }
        }
    }
}
