//! Futures that synchronous callers can wait for too.

use std::fmt::{self, Debug};
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::engine::here;

/// The result of an operation on the pool that is already under way. Await it on any runtime,
/// or [`wait`](Pending::wait) for it. Dropping one that stands for jobs, such as a batch's, cancels them.
#[must_use = "await it or call `wait`; dropping it cancels any jobs that it stands for"]
pub struct Pending<T>(Pin<Box<dyn Future<Output = T> + Send>>);

impl<T> Pending<T> {
    pub(crate) fn new(future: impl Future<Output = T> + Send + 'static) -> Self {
        Pending(Box::pin(future))
    }

    /// Blocks this thread until the result is there.
    pub fn wait(self) -> T {
        block_on(self)
    }
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.0.as_mut().poll(cx)
    }
}

impl<T> Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let _blocking = here::block();
    // Inside a tokio task that is out of budget, a channel would never be polled to its end.
    futures_lite::future::block_on(tokio::task::unconstrained(future))
}
