//! Where outcomes go.

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use super::brief_lock::BriefLock;
use tokio::sync::oneshot;
use tokio::task::unconstrained;

use super::courier::{RelayId, Wake};
use super::{Departure, Engine};
use crate::error::Outcome;
use crate::queue::Place;

pub(crate) trait Caller<T, E>: Send + Sync + 'static {
    /// Whether `answer` returns any wake that is needed, where others make it themselves.
    const LEAVES_WAKING: bool;

    /// Delivers the first outcome and drops any other. May run user code, but not under a lock.
    /// Returns the wake that it leaves to be made.
    fn answer(&self, outcome: Outcome<T, E>) -> Option<Wake>;

    /// Whether `answer` would hand the outcome over without dropping or encoding it.
    fn takes_promptly(&self) -> bool;
}

/// The caller that holds a handle.
pub(crate) struct Slot<T, E> {
    state: BriefLock<SlotState<T, E>>,
    /// Whether `state` is `Awaited`, for those who need no more than that.
    is_awaited: AtomicBool,
}

enum SlotState<T, E> {
    Awaited(Option<Wake>),
    Filled(Outcome<T, E>),
    /// The outcome was taken, or the handle dropped.
    Closed,
}

/// Lets a handle reach its slot, in the job's allocation, without knowing the job's type.
pub(crate) trait SlotOwner<T, E>: Send + Sync {
    fn slot(&self) -> &Slot<T, E>;
}

impl<T, E> Slot<T, E> {
    pub(crate) fn new() -> Self {
        Slot { state: BriefLock::new(SlotState::Awaited(None)), is_awaited: AtomicBool::new(true) }
    }

    pub(crate) fn poll(&self, cx: &Context<'_>, relay: RelayId) -> Poll<Outcome<T, E>> {
        let mut state = self.state.lock();
        if let SlotState::Awaited(wake) = &mut *state {
            if !wake.as_ref().is_some_and(|wake| wake.relay == relay && wake.waker.will_wake(cx.waker())) {
                let replaced = wake.replace(Wake { waker: cx.waker().clone(), relay });
                drop(state);
                drop(replaced);
            }
            return Poll::Pending;
        }
        match mem::replace(&mut *state, SlotState::Closed) {
            SlotState::Filled(outcome) => Poll::Ready(outcome),
            _ => panic!("a job's outcome was awaited twice"),
        }
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.is_awaited.load(Ordering::Acquire)
    }

    /// Drops any outcome here, on the handle's thread, and says whether one was still to come.
    pub(crate) fn close(&self) -> bool {
        self.is_awaited.store(false, Ordering::Release);
        let state = mem::replace(&mut *self.state.lock(), SlotState::Closed);
        matches!(state, SlotState::Awaited(_))
    }
}

impl<T: Send + 'static, E: Send + 'static> Caller<T, E> for Slot<T, E> {
    const LEAVES_WAKING: bool = true;

    fn answer(&self, outcome: Outcome<T, E>) -> Option<Wake> {
        let mut state = self.state.lock();
        let SlotState::Awaited(wake) = &mut *state else { return None };
        let wake = wake.take();
        *state = SlotState::Filled(outcome);
        self.is_awaited.store(false, Ordering::Release);
        wake
    }

    fn takes_promptly(&self) -> bool {
        self.is_awaited()
    }
}

/// The caller that sent a message to the pool address. `F` makes its reply, of type `R`.
pub(crate) struct Mailed<R, F> {
    /// `None` for `do_send`, and once answered.
    reply: BriefLock<Option<(oneshot::Sender<R>, F)>>,
    prompt: bool,
}

impl<R, F> Mailed<R, F> {
    pub(crate) fn new(sender: Option<oneshot::Sender<R>>, convert: F, converts_promptly: bool) -> Self {
        let prompt = converts_promptly && sender.is_some();
        Mailed { reply: BriefLock::new(sender.map(|sender| (sender, convert))), prompt }
    }

    /// Makes dropping the actix `Request` act like dropping a handle's future: the channel wakes
    /// a waker when its receiver goes, and this waker leaves the pool.
    pub(super) fn leave_when_dropped(&self, engine: Arc<Engine>, place: Place) {
        let mut reply = self.reply.lock();
        let Some((sender, _)) = &mut *reply else { return };
        let waker = Waker::from(Arc::new(Leave { engine, place }));
        // Out of budget, tokio would wake the waker with the receiver still there.
        let is_dropped = pin!(unconstrained(sender.closed())).poll(&mut Context::from_waker(&waker)).is_ready();
        drop(reply);
        if is_dropped {
            waker.wake();
        }
    }
}

struct Leave {
    engine: Arc<Engine>,
    place: Place,
}

impl std::task::Wake for Leave {
    fn wake(self: Arc<Self>) {
        self.engine.leave(self.place, Departure::Dropped);
    }
}

impl<T, E, R, F> Caller<T, E> for Mailed<R, F>
where
    R: Send + 'static,
    F: FnOnce(Outcome<T, E>) -> R + Send + 'static,
{
    const LEAVES_WAKING: bool = false;

    fn answer(&self, outcome: Outcome<T, E>) -> Option<Wake> {
        let (sender, convert) = self.reply.lock().take()?;
        _ = sender.send(convert(outcome));
        None
    }

    fn takes_promptly(&self) -> bool {
        self.prompt
    }
}
