//! The futures that give a job's outcome.

use std::convert::Infallible;
use std::fmt::{self, Debug};
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::Error;
use crate::engine::{Departure, Engine, RelayId, SlotOwner};
use crate::pending::block_on;
use crate::queue::Place;

/// How often a caller whose outcome is imminent yields to its executor before it lets the thread
/// sleep: a few microseconds in all, less than the sleep and the wake would cost.
const YIELDS: u8 = 32;

/// A submitted job, from [`Pool::submit`](crate::Pool::submit). Await it for the outcome.
/// Dropping it detaches the job, which runs all the same.
pub struct JobHandle<T, E = Infallible> {
    owner: Arc<dyn SlotOwner<T, E>>,
    /// `None` if the outcome was decided at admission.
    place: Option<(Arc<Engine>, Place)>,
    relay: RelayId,
    yields_left: u8,
    taken: bool,
}

impl<T, E> JobHandle<T, E> {
    #[inline(always)]
    pub(crate) fn new(
        owner: Arc<dyn SlotOwner<T, E>>,
        engine: &Arc<Engine>,
        place: Option<Place>,
        is_imminent: bool,
    ) -> Self {
        JobHandle {
            owner,
            place: place.map(|place| (engine.clone(), place)),
            relay: RelayId::default(),
            yields_left: if is_imminent { YIELDS } else { 0 },
            taken: false,
        }
    }

    /// Cancels the job, unless it has ended. A waiting job never starts. A running one sees
    /// [`JobContext::is_cancelled`](crate::JobContext::is_cancelled), and the handle gives
    /// `cancelled` without waiting for it. A keyed job is cancelled for all of its callers.
    pub fn cancel(&self) {
        self.leave(Departure::Cancelled);
    }

    /// Whether awaiting the handle would return at once.
    pub fn is_finished(&self) -> bool {
        !self.owner.slot().is_awaited()
    }

    /// Blocks this thread until the outcome is there.
    pub fn wait(self) -> Result<T, Error<E>> {
        block_on(self)
    }

    fn leave(&self, departure: Departure) {
        if let Some((engine, place)) = &self.place {
            engine.leave(*place, departure);
        }
    }
}

impl<T, E> Future for JobHandle<T, E> {
    type Output = Result<T, Error<E>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let relay = mem::replace(&mut self.relay, RelayId::of_this_thread());
        if self.yields_left > 0 && !self.is_finished() {
            self.yields_left -= 1;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let outcome = ready!(self.owner.slot().poll(cx, self.relay));
        if let Some((engine, _)) = &self.place {
            engine.courier.relay(relay);
        }
        self.taken = true;
        Poll::Ready(outcome)
    }
}

impl<T, E> Drop for JobHandle<T, E> {
    fn drop(&mut self) {
        if !self.taken {
            self.owner.slot().close();
        }
    }
}

impl<T, E> Debug for JobHandle<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobHandle").field("is_finished", &self.is_finished()).finish()
    }
}

/// The outcome of [`Pool::send`](crate::Pool::send) or [`Pool::run`](crate::Pool::run).
/// Dropping it cancels the job.
#[must_use = "dropping a reply cancels the job; use `Pool::submit` to detach it"]
pub struct Reply<T, E = Infallible>(pub(crate) JobHandle<T, E>);

impl<T, E> Reply<T, E> {
    /// Blocks this thread until the outcome is there.
    pub fn wait(self) -> Result<T, Error<E>> {
        block_on(self)
    }
}

impl<T, E> Future for Reply<T, E> {
    type Output = Result<T, Error<E>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx)
    }
}

impl<T, E> Drop for Reply<T, E> {
    fn drop(&mut self) {
        if !self.0.taken && self.0.owner.slot().close() {
            self.0.leave(Departure::Dropped);
        }
    }
}

impl<T, E> Debug for Reply<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reply").field(&self.0).finish()
    }
}
