//! The pool in an actix-web service.
//!
//! - [`Error`](crate::Error) is a `ResponseError`, so `pool.send(..).await?` answers with the right
//!   status and a problem body. [`OrInternal`] adapts a job whose own error is not one.
//! - [`Idempotency`] is middleware for the `Idempotency-Key` header, and [`RefuseWhenFull`] turns a
//!   request away before its body is read.
//! - [`JobEndpoint`] runs registered jobs over HTTP.
//! - [`Monitor`] serves the dashboard and the tree, beside [`metrics`], [`liveness`] and [`readiness`].
//!
//! ```
//! use actix_web::{App, HttpServer, web};
//! use actix_workpool::Pool;
//! use actix_workpool::web::{Access, Monitor};
//!
//! async fn checksum(pool: web::Data<Pool>, body: web::Bytes) -> actix_web::Result<String> {
//!     Ok(pool.run(move || body.iter().fold(0, |sum, byte| sum ^ byte)).await?.to_string())
//! }
//!
//! # #[actix_web::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool: Pool = Pool::builder().start().await?;
//! let server = HttpServer::new(move || {
//!     App::new()
//!         .app_data(web::Data::new(pool.clone()))
//!         .route("/checksum", web::post().to(checksum))
//!         .service(Monitor::new(&pool, Access::token("a long random secret")).at("/pool"))
//! });
//! # Ok(()) }
//! ```

mod access;
mod body;
mod endpoint;
mod idempotency;
mod key_header;
mod monitor;
mod negotiation;
mod off_thread;
mod probes;
mod problem;
mod refusing;
mod response;
mod results;

pub use self::access::Access;
pub use self::endpoint::JobEndpoint;
pub use self::idempotency::{Idempotency, KeyScope, nothing_happened};
pub use self::monitor::Monitor;
pub use self::probes::{liveness, metrics, readiness};
pub use self::problem::{Internal, OrInternal};
pub use self::refusing::RefuseWhenFull;
