//! Work that would hold up an HTTP worker's other connections.

use actix_web::web;
use tokio::sync::Semaphore;

use super::problem::Problem;
use crate::Error;

pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    // A short body can expand to the limit, so only a few may at once.
    static AT_ONCE: Semaphore = Semaphore::const_new(4);
    let permit = AT_ONCE.acquire().await;
    web::block(move || (work(), permit).0)
        .await
        .unwrap_or_else(|error| Err(Error::WorkerLost { cause: error.to_string() }.into()))
}
