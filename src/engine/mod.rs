//! What the handles and the actors share, and the one place where the queue's effects happen.

mod admit;
mod bell;
mod brief_lock;
mod caller;
mod courier;
mod keyed;
mod mailed;
mod submission;
mod turn;

use std::any::Any;
use std::sync::Arc;

use atomic_waker::AtomicWaker;
use tokio::sync::Notify;

pub(crate) use self::bell::Bell;
pub(crate) use self::caller::{Slot, SlotOwner};
use self::courier::Courier;
pub(crate) use self::courier::RelayId;
use self::keyed::Joiner;
pub(crate) use self::mailed::{MakeReply, Unchanged};
pub(crate) use self::turn::Turn;
use crate::Error;
use crate::clock;
use crate::ledger::KeyTable;
use crate::queue::{Effect, Interruption, Look, Next, Place, Queue, SharedQueue};
use crate::settings::Settings;

/// A job of any type, as the queue holds it.
pub(crate) trait Task: Any + Send + Sync {
    fn name(&self) -> &'static str;
    fn is_cancelled(&self) -> bool;
    /// Runs the job, calls [`Turn::finish`] and delivers the outcome.
    fn run(self: Arc<Self>, state: &mut dyn Any, turn: &mut Turn<'_>);
    /// Delivers `error` in place of the job's output.
    fn fail(&self, engine: &Engine, error: Error);
}

pub(crate) type SharedTask = Arc<dyn Task>;

/// Why a caller stops waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Departure {
    Dropped,
    TimedOut,
    Cancelled,
}

impl Departure {
    fn interruption(self) -> Interruption {
        match self {
            Departure::TimedOut => Interruption::Timeout,
            Departure::Dropped | Departure::Cancelled => Interruption::Cancelled,
        }
    }
}

pub(crate) struct Engine {
    pub(crate) settings: Settings,
    pub(crate) keys: KeyTable<Arc<dyn Joiner>>,
    queue: SharedQueue<dyn Task>,
    /// One for each seat.
    pub(crate) worker_wakers: Box<[AtomicWaker]>,
    pub(crate) scheduler_bell: Arc<Bell>,
    pub(crate) supervisor_bell: Arc<Bell>,
    pub(crate) ledger_bell: Arc<Bell>,
    pub(crate) courier: Courier,
    became_idle: Notify,
}

impl Engine {
    pub(crate) fn new(settings: Settings) -> Self {
        let max_workers = settings.max_workers();
        // Even with a minimum of none, one worker starts, to prove that the factory works.
        let queue = Queue::new(settings.queue, settings.min_workers.max(1), max_workers);
        Engine {
            keys: KeyTable::new(settings.ledger),
            queue: SharedQueue::new(queue),
            worker_wakers: (0..max_workers).map(|_| AtomicWaker::new()).collect(),
            scheduler_bell: Arc::default(),
            supervisor_bell: Arc::default(),
            ledger_bell: Arc::default(),
            courier: Courier::default(),
            became_idle: Notify::new(),
            settings,
        }
    }

    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Queue<SharedTask>) -> R) -> R {
        self.apply(self.queue.update(change))
    }

    /// Reads the queue together with the number of submissions that it has seen.
    pub(crate) fn inspect<R>(&self, read: impl FnOnce(&mut Queue<SharedTask>, u64) -> R) -> R {
        self.apply(self.queue.inspect(read))
    }

    #[inline(always)]
    fn apply<R>(&self, (value, effects): (R, Vec<Effect<SharedTask>>)) -> R {
        if !effects.is_empty() {
            self.carry_out(effects);
        }
        value
    }

    fn carry_out(&self, effects: Vec<Effect<SharedTask>>) {
        // Signals first: the rest runs user code, which may be slow.
        for effect in &effects {
            match effect {
                Effect::Wake(seat) => self.worker_wakers[*seat].wake(),
                Effect::ResetTimer => self.scheduler_bell.ring(),
                Effect::Supervise => self.supervisor_bell.ring(),
                Effect::Fail(..) | Effect::Expire(_) | Effect::Idle => {}
            }
        }
        for effect in effects {
            match effect {
                Effect::Fail(task, error) => task.fail(self, error),
                Effect::Expire(caller) => self.leave_key(caller, Departure::TimedOut),
                Effect::Idle => {
                    self.became_idle.notify_waiters();
                    self.supervisor_bell.ring();
                }
                Effect::Wake(_) | Effect::ResetTimer | Effect::Supervise => {}
            }
        }
    }

    /// A caller stops waiting. Does nothing if its outcome is already decided.
    pub(crate) fn leave(&self, place: Place, departure: Departure) {
        match place {
            Place::Job(ticket) => _ = self.update(|queue| queue.interrupt(ticket, departure.interruption())),
            Place::Key(caller) => self.leave_key(caller, departure),
        }
    }

    /// Resolves once nothing waits or runs.
    pub(crate) async fn idle(&self) {
        // A loop, because the notice may be a late one from before the newest job.
        loop {
            let became_idle = self.became_idle.notified();
            if self.update(Queue::watch_idle) {
                return;
            }
            became_idle.await;
        }
    }

    pub(crate) fn take(&self, seat: usize, look: Look) -> Next<SharedTask> {
        self.apply(self.queue.take(seat, clock::now(), look))
    }

    pub(crate) fn seems_to_have_jobs(&self) -> bool {
        self.queue.seems_to_have_jobs()
    }
}
