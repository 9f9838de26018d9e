//! The dashboard, its data and its controls.

use std::fmt::{self, Debug};
use std::future::ready;
use std::rc::Rc;

use actix_web::dev::{HttpServiceFactory, Service};
use actix_web::http::header::{self, ContentType};
use actix_web::middleware::DefaultHeaders;
use actix_web::web::{self, Data};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::future::Either;
use serde::Deserialize;
use serde_json::json;

use super::Access;
use super::negotiation::query;
use super::problem::Problem;
use crate::engine::Engine;
use crate::history::millis;
use crate::secret::random_id;
use crate::{Pool, clock};

const PAGE: &str = include_str!("dashboard/page.html");
const STYLE: &str = include_str!("dashboard/page.css");
const SCRIPT: &str = concat!(
    include_str!("dashboard/text.js"),
    include_str!("dashboard/charts.js"),
    include_str!("dashboard/tree.js"),
    include_str!("dashboard/page.js"),
);

/// A live dashboard of one pool, with its tree and its dump as JSON. It never shows a payload or a
/// key, and it answers however busy the workers are.
///
/// | Route | Gives or does |
/// |---|---|
/// | `GET /` | The dashboard |
/// | `GET /tree`, `/stats`, `/dump` | The [`Tree`](crate::Tree), [`Stats`](crate::Stats) or [`Dump`](crate::Dump) |
/// | `POST /pause`, `/resume`, `/resize?min=1&max=4`, `/restart?worker=0` | Only with [`controls`](Self::controls) |
#[must_use]
pub struct Monitor<S: 'static = ()> {
    pool: Pool<S>,
    access: Access,
    has_controls: bool,
}

impl<S> Monitor<S> {
    /// From now on the pool samples itself each second that it has work, and keeps 900 samples.
    pub fn new(pool: &Pool<S>, access: Access) -> Self {
        pool.engine.history.start_sampling();
        pool.engine.supervisor_bell.ring();
        Monitor { pool: pool.clone(), access, has_controls: false }
    }

    /// Lets those with access pause, resume and resize the pool, and restart a worker. A page of
    /// another site cannot. With [`Access::public`], a browser must open the dashboard by its IP
    /// address or as `localhost` to use them.
    pub fn controls(self) -> Self {
        Monitor { has_controls: true, ..self }
    }

    /// The service for `App::service`, under a path such as `/pool`.
    pub fn at(self, path: &str) -> impl HttpServiceFactory + use<S> {
        let access = Rc::new(self.access.clone());
        let headers = [(header::CACHE_CONTROL, "no-store"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        web::scope(path.trim_end_matches('/'))
            .app_data(Data::new(self))
            .service(web::resource(["", "/"]).get(page))
            .service(web::resource("/tree").get(Self::tree))
            .service(web::resource("/stats").get(async |this: Data<Self>| web::Json(this.pool.stats())))
            .service(web::resource("/dump").get(async |this: Data<Self>| web::Json(this.pool.dump())))
            .service(web::resource("/state").get(Self::state))
            .service(web::resource("/{control:pause|resume|resize|restart}").post(Self::control))
            .wrap_fn(move |request, routes| match access.check(request.request()) {
                Ok(()) => Either::Left(routes.call(request)),
                Err(refusal) => Either::Right(ready(Ok(request.into_response(HttpResponse::from(refusal))))),
            })
            .wrap(headers.into_iter().fold(DefaultHeaders::new(), DefaultHeaders::add))
    }

    async fn tree(this: Data<Self>) -> actix_web::Result<HttpResponse> {
        Ok(HttpResponse::Ok().json(this.pool.tree().await?))
    }

    /// All that the page shows.
    async fn state(this: Data<Self>, request: HttpRequest) -> Result<HttpResponse, Problem> {
        #[derive(Deserialize)]
        struct Seen {
            after_ms: Option<u64>,
        }
        let (Seen { after_ms }, engine, now) = (query(&request)?, &this.pool.engine, clock::now());
        let samples = engine.update(|queue| engine.history.samples_after(after_ms, queue, now));
        Ok(HttpResponse::Ok().json(json!({
            "pool": this.pool.name(),
            "has_controls": this.has_controls,
            "now_ms": millis(now),
            "stuck_after": engine.settings.stuck_after.as_secs_f64(),
            "tree": this.pool.tree().await.ok(),
            "stats": this.pool.stats(),
            "shared": shared(engine).await,
            "samples": samples,
            "events": engine.history.notes(),
        })))
    }

    async fn control(this: Data<Self>, request: HttpRequest) -> Result<HttpResponse, Problem> {
        #[derive(Deserialize)]
        struct Size {
            min: usize,
            max: usize,
        }
        #[derive(Deserialize)]
        struct Which {
            worker: usize,
        }
        if !this.has_controls {
            return Err(Problem::forbidden("this monitor's controls are off"));
        }
        if this.access.may_be_forged(&request) {
            return Err(Problem::forbidden("another site may have sent this request"));
        }
        match request.match_info().query("control") {
            "pause" => this.pool.pause(),
            "resume" => this.pool.resume(),
            "resize" => query(&request).map(|Size { min, max }| this.pool.resize(min..=max))??,
            _ => query(&request).map(|Which { worker }| this.pool.restart_worker(worker))??,
        }
        Ok(HttpResponse::NoContent().finish())
    }
}

/// What the replicas share. A dead letter's message may quote its payload, so it is left out.
#[cfg(feature = "redis")]
async fn shared(engine: &Engine) -> Option<serde_json::Value> {
    let redis = engine.redis.get()?;
    let both = futures_util::future::try_join(redis.overview(), redis.dead_letters(10));
    Some(match tokio::time::timeout(std::time::Duration::from_secs(1), both).await {
        Ok(Ok((stats, letters))) => {
            let letters = letters
                .iter()
                .map(|letter| json!({ "id": letter.id, "job": letter.job, "code": letter.code, "age": letter.age }));
            json!({ "stats": stats, "dead_letters": letters.collect::<Vec<_>>() })
        }
        Ok(Err(error)) => json!({ "outage": error.to_string() }),
        Err(_) => json!({ "outage": "Redis is slow to answer" }),
    })
}

#[cfg(not(feature = "redis"))]
async fn shared(_: &Engine) -> Option<serde_json::Value> {
    None
}

async fn page() -> HttpResponse {
    let nonce = random_id();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let page = PAGE.replace("{nonce}", &nonce).replace("{style}", STYLE).replace("{script}", SCRIPT);
    HttpResponse::Ok()
        .content_type(ContentType::html())
        .insert_header((header::CONTENT_SECURITY_POLICY, policy))
        .body(page)
}

impl<S> Clone for Monitor<S> {
    fn clone(&self) -> Self {
        Monitor { pool: self.pool.clone(), access: self.access.clone(), has_controls: self.has_controls }
    }
}

impl<S> Debug for Monitor<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").field("pool", &self.pool).field("access", &self.access).finish_non_exhaustive()
    }
}
