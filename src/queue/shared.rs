//! The queue, shared between threads.
//!
//! Submitters and workers would fight over one lock, so each side has its own. Submitters
//! append to the *intake* as long as the queue's [`Allowance`] covers their job. Workers take
//! from the queue as long as it has jobs. Everything else goes through [`SharedQueue::update`],
//! which holds both locks and first moves the intake into the queue: to it, there is no intake.
//!
//! No wake-up is lost, because an allowance is given only while some worker is searching or
//! there is none to wake, and only an `update` can end either of those.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::admission::Allowance;
use super::fifo::KEPT_CAPACITY;
use super::{Effect, Ending, Entry, Interruption, Look, Next, Queue, Route, Ticket};
use crate::Error;
use crate::clock::Time;
use crate::error::Code;
use crate::prefetch::Spot;

/// So many jobs ahead are fetched into the worker's cache.
const PREFETCHED_JOBS: usize = 4;

/// A value, with effects that must be carried out once no lock is held.
pub(crate) type WithEffects<R, T> = (R, Vec<Effect<Arc<T>>>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Accepted {
    pub(crate) ticket: Ticket,
    /// The outcome is likely to come sooner than the caller's thread could go to sleep.
    pub(crate) is_imminent: bool,
}

struct Intake<T: ?Sized> {
    arrivals: Vec<Entry<Arc<T>>>,
    allowance: Allowance,
    /// Submissions so far, which is also the next ticket's number.
    submitted: u64,
}

impl<T: ?Sized> Intake<T> {
    #[inline]
    fn issue_ticket(&mut self, entry: &mut Entry<Arc<T>>) -> Ticket {
        entry.terms.ticket.number = self.submitted;
        self.submitted += 1;
        entry.terms.ticket
    }
}

pub(crate) struct SharedQueue<T: ?Sized> {
    /// Locked before `intake`.
    queue: CachePadded<Mutex<Queue<Arc<T>>>>,
    intake: CachePadded<Mutex<Intake<T>>>,
    /// Lets a spinning worker watch for jobs without touching either lock. Only a hint.
    has_jobs: CachePadded<AtomicBool>,
}

impl<T: ?Sized> SharedQueue<T> {
    pub(crate) fn new(queue: Queue<Arc<T>>) -> Self {
        let intake = Intake { arrivals: Vec::new(), allowance: Allowance::default(), submitted: 0 };
        SharedQueue {
            queue: Mutex::new(queue).into(),
            intake: Mutex::new(intake).into(),
            has_jobs: AtomicBool::new(false).into(),
        }
    }

    /// Numbers the entry's ticket, and admits or refuses it.
    #[inline(always)]
    pub(crate) fn offer(&self, mut entry: Entry<Arc<T>>, route: Route) -> WithEffects<Result<Accepted, Error>, T> {
        let mut intake = self.intake.lock();
        if intake.allowance.spend(&entry.terms) {
            let ticket = intake.issue_ticket(&mut entry);
            let is_first = intake.arrivals.is_empty();
            intake.arrivals.push(entry);
            Spot::after(&intake.arrivals).prefetch();
            if is_first {
                self.has_jobs.store(true, Relaxed);
            }
            return (Ok(Accepted { ticket, is_imminent: is_first && intake.allowance.is_imminent }), Vec::new());
        }
        drop(intake);
        self.offer_to_queue(entry, route)
    }

    #[inline(never)]
    fn offer_to_queue(&self, mut entry: Entry<Arc<T>>, route: Route) -> WithEffects<Result<Accepted, Error>, T> {
        self.update_locked(self.queue.lock(), |queue, intake| {
            let ticket = intake.issue_ticket(&mut entry);
            queue.offer(entry, route).map(|()| Accepted { ticket, is_imminent: false })
        })
    }

    /// Counts a submission that was refused before it reached the queue.
    pub(crate) fn count_refusal(&self, code: Code) {
        let mut queue = self.queue.lock();
        queue.count_refusal(code);
        self.intake.lock().submitted += 1;
    }

    pub(crate) fn take(&self, seat: usize, now: Time, look: Look) -> WithEffects<Next<Arc<T>>, T> {
        self.take_locked(self.queue.lock(), seat, now, look)
    }

    /// Ends the job in `seat`. With `take_next`, and unless the job was interrupted, also takes
    /// the worker's next step under the same lock.
    #[inline(always)]
    pub(crate) fn finish(
        &self,
        seat: usize,
        ending: Ending<'_>,
        ran: Range<Time>,
        take_next: bool,
    ) -> WithEffects<(Option<Interruption>, Next<Arc<T>>), T> {
        let now = ran.end;
        let mut queue = self.queue.lock();
        let interruption = queue.finish(seat, ending, ran);
        if interruption.is_some() || !take_next {
            return ((interruption, Next::Retry), Vec::new());
        }
        let (next, effects) = self.take_locked(queue, seat, now, Look::First);
        ((None, next), effects)
    }

    #[inline(always)]
    fn take_locked(
        &self,
        mut queue: MutexGuard<'_, Queue<Arc<T>>>,
        seat: usize,
        now: Time,
        look: Look,
    ) -> WithEffects<Next<Arc<T>>, T> {
        if queue.can_continue(seat, now) {
            queue.ready.peek(PREFETCHED_JOBS - 1).inspect(|task| Spot::of(task).prefetch());
            return (queue.start_next(seat, now).map_or(Next::Retry, Next::Run), Vec::new());
        }
        if look == Look::First && queue.should_gather(seat) {
            return (Next::Gather, Vec::new());
        }
        self.update_locked(queue, |queue, _| {
            (0..PREFETCHED_JOBS)
                .filter_map(|places| queue.ready.peek(places))
                .for_each(|task| Spot::of(task).prefetch());
            queue.take(seat, now, look)
        })
    }

    pub(crate) fn seems_to_have_jobs(&self) -> bool {
        self.has_jobs.load(Relaxed)
    }

    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Queue<Arc<T>>) -> R) -> WithEffects<R, T> {
        self.update_locked(self.queue.lock(), |queue, _| change(queue))
    }

    /// As `update`, and also passes the number of submissions so far.
    pub(crate) fn inspect<R>(&self, read: impl FnOnce(&mut Queue<Arc<T>>, u64) -> R) -> WithEffects<R, T> {
        self.update_locked(self.queue.lock(), |queue, intake| read(queue, intake.submitted))
    }

    #[inline(never)]
    fn update_locked<R>(
        &self,
        mut queue: MutexGuard<'_, Queue<Arc<T>>>,
        change: impl FnOnce(&mut Queue<Arc<T>>, &mut Intake<T>) -> R,
    ) -> WithEffects<R, T> {
        let mut intake = self.intake.lock();
        intake.arrivals.drain(..).for_each(|entry| queue.accept(entry));
        intake.arrivals.shrink_to(KEPT_CAPACITY);
        // Jobs may have ended since the last update, and left room.
        queue.promote_waiters();
        let value = change(&mut queue, &mut intake);
        let effects = queue.settle();
        intake.allowance = queue.allowance();
        self.has_jobs.store(!queue.ready.is_empty(), Relaxed);
        (value, effects)
    }
}
