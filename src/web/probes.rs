//! Routes for Prometheus and for an orchestrator's probes.

use std::future::ready;

use actix_web::error::ErrorInternalServerError;
use actix_web::http::StatusCode;
use actix_web::http::header::CACHE_CONTROL;
use actix_web::{HttpRequest, HttpResponse, Route, guard, web};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};

use super::Access;
use crate::{Health, Pool};

/// A GET route for everything in `registry`, in Prometheus's text format.
pub fn metrics(registry: &Registry, access: Access) -> Route {
    let registry = registry.clone();
    web::get().to(move |request: HttpRequest| {
        ready(match access.check(&request) {
            Ok(()) => TextEncoder
                .encode_to_string(&registry.gather())
                .map(|text| HttpResponse::Ok().content_type(TEXT_FORMAT).body(text))
                .map_err(ErrorInternalServerError),
            Err(refusal) => Ok(refusal.into()),
        })
    })
}

/// A GET route that answers 503 once the pool has closed. It tells anyone the pool's [`Health`] in
/// one word. Workers that seem stuck pass, since their jobs may only be long, and a restart would lose them.
pub fn liveness<S>(pool: &Pool<S>) -> Route {
    probe(pool, |health| *health != Health::Closed)
}

/// A GET route that answers 503 while jobs should go elsewhere: the pool is closing, has no worker,
/// or has every worker stuck. It tells anyone the pool's [`Health`] in one word.
pub fn readiness<S>(pool: &Pool<S>) -> Route {
    probe(pool, |health| matches!(health, Health::Ready | Health::Paused))
}

fn probe<S>(pool: &Pool<S>, passes: fn(&Health) -> bool) -> Route {
    let pool = pool.clone();
    web::route().guard(guard::Any(guard::Get()).or(guard::Head())).to(move || {
        let health = pool.health();
        let status = if passes(&health) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        // Without the cause of an outage.
        let body = serde_json::json!({ "status": serde_json::json!(health)["status"] });
        ready(HttpResponse::build(status).insert_header((CACHE_CONTROL, "no-store")).json(body))
    })
}
