//! The `web` feature, over real sockets.

mod browser;
mod dashboard;
mod endpoint;
mod handlers;
mod idempotency;
mod monitor;
mod server;
#[allow(dead_code, reason = "shared with the other suites")]
#[path = "../pool/support.rs"]
mod support;
