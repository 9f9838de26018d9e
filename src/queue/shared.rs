//! The queue, shared between threads.
//!
//! Submitters and workers would fight over one lock, so each side has its own. Submitters
//! append to the *intake* as long as the queue's [`Allowance`] covers their job. Workers take
//! from the queue as long as it has jobs. Everything else goes through [`SharedQueue::update`],
//! which holds both locks and first moves the intake into the queue: to it, there is no intake.
//!
//! No wake-up is lost, because an allowance is given only while some worker is searching or
//! there is none to wake, and only an `update` can end either of those.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::admission::Allowance;
use super::fifo::KEPT_CAPACITY;
use super::{Effect, Ending, Entry, Interruption, Next, Queue, Route, Ticket, WhenEmpty};
use crate::Error;
use crate::clock::Time;
use crate::error::Code;

/// A value, with effects that must be carried out once no lock is held.
pub(crate) type WithEffects<R, T> = (R, Vec<Effect<T>>);

struct Intake<T> {
    arrivals: Vec<Entry<T>>,
    allowance: Allowance,
    /// Submissions so far, which is also the next ticket's number.
    submitted: u64,
}

impl<T> Intake<T> {
    #[inline]
    fn issue_ticket(&mut self, entry: &mut Entry<T>) -> Ticket {
        entry.terms.ticket.number = self.submitted;
        self.submitted += 1;
        entry.terms.ticket
    }
}

pub(crate) struct SharedQueue<T> {
    /// Locked before `intake`.
    queue: CachePadded<Mutex<Queue<T>>>,
    intake: CachePadded<Mutex<Intake<T>>>,
    /// Lets a spinning worker watch for jobs without touching either lock. Only a hint.
    has_jobs: CachePadded<AtomicBool>,
}

impl<T: Clone> SharedQueue<T> {
    pub(crate) fn new(queue: Queue<T>) -> Self {
        let intake = Intake { arrivals: Vec::new(), allowance: Allowance::default(), submitted: 0 };
        SharedQueue {
            queue: Mutex::new(queue).into(),
            intake: Mutex::new(intake).into(),
            has_jobs: AtomicBool::new(false).into(),
        }
    }

    /// Numbers the entry's ticket, and admits or refuses it.
    #[inline]
    pub(crate) fn offer(&self, mut entry: Entry<T>, route: Route) -> WithEffects<Result<Ticket, Error>, T> {
        let mut intake = self.intake.lock();
        if intake.allowance.spend(&entry.terms) {
            let ticket = intake.issue_ticket(&mut entry);
            intake.arrivals.push(entry);
            if intake.arrivals.len() == 1 {
                self.has_jobs.store(true, Relaxed);
            }
            return (Ok(ticket), Vec::new());
        }
        drop(intake);
        self.update_locked(self.queue.lock(), |queue, intake| {
            let ticket = intake.issue_ticket(&mut entry);
            queue.offer(entry, route).map(|()| ticket)
        })
    }

    /// Counts a submission that was refused before it reached the queue.
    pub(crate) fn count_refusal(&self, code: Code) {
        let mut queue = self.queue.lock();
        queue.count_refusal(code);
        self.intake.lock().submitted += 1;
    }

    pub(crate) fn take(&self, seat: usize, now: Time, when_empty: WhenEmpty) -> WithEffects<Next<T>, T> {
        self.take_locked(self.queue.lock(), seat, now, when_empty)
    }

    /// Ends the job in `seat`. With `take_next`, and unless the job was interrupted, also takes
    /// the worker's next step under the same lock.
    pub(crate) fn finish(
        &self,
        seat: usize,
        ending: Ending<'_>,
        now: Time,
        take_next: bool,
    ) -> WithEffects<(Option<Interruption>, Next<T>), T> {
        let mut queue = self.queue.lock();
        let interruption = queue.finish(seat, ending, now);
        if interruption.is_some() || !take_next {
            return ((interruption, Next::Retry), Vec::new());
        }
        let (next, effects) = self.take_locked(queue, seat, now, WhenEmpty::Search);
        ((None, next), effects)
    }

    #[inline]
    fn take_locked(
        &self,
        mut queue: MutexGuard<'_, Queue<T>>,
        seat: usize,
        now: Time,
        when_empty: WhenEmpty,
    ) -> WithEffects<Next<T>, T> {
        if queue.can_continue(seat, now) {
            return (queue.take(seat, now, when_empty), Vec::new());
        }
        self.update_locked(queue, |queue, _| queue.take(seat, now, when_empty))
    }

    pub(crate) fn seems_to_have_jobs(&self) -> bool {
        self.has_jobs.load(Relaxed)
    }

    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Queue<T>) -> R) -> WithEffects<R, T> {
        self.update_locked(self.queue.lock(), |queue, _| change(queue))
    }

    /// As `update`, and also passes the number of submissions so far.
    pub(crate) fn inspect<R>(&self, read: impl FnOnce(&mut Queue<T>, u64) -> R) -> WithEffects<R, T> {
        self.update_locked(self.queue.lock(), |queue, intake| read(queue, intake.submitted))
    }

    fn update_locked<R>(
        &self,
        mut queue: MutexGuard<'_, Queue<T>>,
        change: impl FnOnce(&mut Queue<T>, &mut Intake<T>) -> R,
    ) -> WithEffects<R, T> {
        let mut intake = self.intake.lock();
        intake.arrivals.drain(..).for_each(|entry| queue.accept(entry));
        intake.arrivals.shrink_to(KEPT_CAPACITY);
        let value = change(&mut queue, &mut intake);
        let effects = queue.settle();
        intake.allowance = queue.allowance();
        self.has_jobs.store(!queue.ready.is_empty(), Relaxed);
        (value, effects)
    }
}
