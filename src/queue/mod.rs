//! The Scheduler's state: who waits, who runs, and what must happen next.
//!
//! [`Queue`] reads no clock, takes no lock and calls no user code. What must happen outside it
//! comes back as [`Effect`]s, which the engine carries out once the locks are released.

mod admission;
mod crew;
mod deadlines;
mod dispatch;
mod fifo;
mod levels;
#[cfg(test)]
mod model_tests;
mod pace;
mod shared;
mod staffing;
mod tally;

use std::mem;

pub(crate) use self::admission::Route;
pub(crate) use self::crew::{Crew, Duty, Seat};
use self::deadlines::Deadlines;
pub(crate) use self::dispatch::{Ending, Look, Next};
use self::fifo::Fifo;
pub(crate) use self::fifo::{Entry, Terms, Ticket};
use self::levels::Levels;
use self::pace::Pace;
pub(crate) use self::shared::SharedQueue;
pub(crate) use self::tally::{BUCKET_BOUNDS, ByCode, Histogram, Runs, Tally};
use crate::Error;
use crate::clock::Time;
use crate::ledger::KeyedCaller;
use crate::settings::QueueBounds;

/// Where an accepted submission can be found again, to cancel it or time it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Job(Ticket),
    /// One of the callers of a keyed job, which has a life of its own.
    Key(KeyedCaller),
}

/// A reason to end a job early, whether it waits or runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interruption {
    Timeout,
    Cancelled,
    Closed,
}

impl Interruption {
    pub(crate) fn error<E>(self, started: bool) -> Error<E> {
        match self {
            Interruption::Timeout => Error::Timeout { started },
            Interruption::Cancelled => Error::Cancelled { started },
            Interruption::Closed => Error::Closed { started },
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Effect<T> {
    /// Wake the worker in this seat.
    Wake(usize),
    /// The job will not give its output: tell its callers, and the job itself if it runs.
    Fail(T, Error),
    /// A keyed caller's timeout has passed.
    Expire(KeyedCaller),
    /// A deadline is earlier than the Scheduler's timer.
    ResetTimer,
    /// The Supervisor has something to do.
    Supervise,
    /// Nothing waits or runs, and someone asked to know.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// Refuses all but what was already in the Scheduler's mailbox.
    Closing,
    /// Refuses everything, and finishes what it accepted.
    Draining,
    /// Has failed whatever was left.
    Stopped,
}

pub(crate) struct Queue<T> {
    ready: Levels<T>,
    /// Submissions that wait for room under `Overflow::Wait`. All are younger than any in `ready`.
    waiters: Fifo<T>,
    deadlines: Deadlines,
    crew: Crew<T>,
    pace: Pace,
    tally: Tally,
    effects: Vec<Effect<T>>,
    bounds: QueueBounds,
    phase: Phase,
    /// Why no worker can start, while the pool is unavailable.
    outage: Option<String>,
    idle_watched: bool,
}

impl<T: Clone> Queue<T> {
    pub(crate) fn new(bounds: QueueBounds, initial_workers: usize, max_workers: usize) -> Self {
        Queue {
            ready: Levels::default(),
            waiters: Fifo::default(),
            deadlines: Deadlines::default(),
            crew: Crew::new(initial_workers, max_workers),
            pace: Pace::default(),
            tally: Tally::default(),
            effects: Vec::new(),
            bounds,
            phase: Phase::Open,
            outage: None,
            idle_watched: false,
        }
    }

    /// Follows through on any change, and returns what the outside world must now do.
    fn settle(&mut self) -> Vec<Effect<T>> {
        self.promote_waiters();
        self.call_workers();
        if self.idle_watched && self.is_idle() {
            self.idle_watched = false;
            self.effects.push(Effect::Idle);
        }
        mem::take(&mut self.effects)
    }

    /// Ends a job that still waits, and says whether it did.
    pub(crate) fn withdraw(&mut self, ticket: Ticket, error: Error) -> bool {
        let entry = self.ready.remove(ticket).or_else(|| self.waiters.remove(ticket));
        entry.map(|entry| self.fail(entry, error)).is_some()
    }

    /// Ends a job that waits, or tells one that runs. Says whether it was still waiting.
    pub(crate) fn interrupt(&mut self, ticket: Ticket, reason: Interruption) -> bool {
        let was_waiting = self.withdraw(ticket, reason.error(false));
        if !was_waiting {
            self.interrupt_runs(reason, |running| running == ticket);
        }
        was_waiting
    }

    /// A job keeps its seat until it returns; only its callers are released.
    fn interrupt_runs(&mut self, reason: Interruption, matches: impl Fn(Ticket) -> bool) {
        for run in self.crew.runs_mut().filter(|run| run.interruption.is_none() && matches(run.ticket)) {
            run.interruption = Some(reason);
            self.deadlines.remove(run.deadline, Place::Job(run.ticket));
            self.effects.push(Effect::Fail(run.task.clone(), reason.error(true)));
        }
    }

    fn fail(&mut self, entry: Entry<T>, error: Error) {
        self.deadlines.remove(entry.terms.deadline, Place::Job(entry.terms.ticket));
        self.tally.failed.add(error.kind());
        self.effects.push(Effect::Fail(entry.task, error));
    }

    fn fail_all_waiting(&mut self, error: &Error) {
        while let Some(entry) = self.ready.pop().or_else(|| self.waiters.pop()) {
            self.fail(entry, error.clone());
        }
    }

    /// Moves on toward `Phase::Stopped`, and never back.
    pub(crate) fn close(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
        // Those still waiting for room were never accepted.
        while let Some(entry) = self.waiters.pop() {
            self.fail(entry, Error::Closed { started: false });
        }
        if phase == Phase::Stopped {
            self.fail_all_waiting(&Error::Closed { started: false });
            self.interrupt_runs(Interruption::Closed, |_| true);
        }
        self.effects.push(Effect::Supervise);
    }

    /// Whether every outcome has been delivered. If not, `Effect::Idle` will say when.
    pub(crate) fn watch_idle(&mut self) -> bool {
        let idle = self.is_idle();
        self.idle_watched |= !idle;
        idle
    }

    fn is_idle(&self) -> bool {
        // Any worker that is not parked may still be delivering its last outcome.
        self.waiting() == 0 && self.crew.ready() == self.crew.count(Duty::Parked)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.ready.len() + self.waiters.len()
    }

    pub(crate) fn waiting_for_room(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn waiting_bytes(&self) -> usize {
        usize::try_from(self.ready.weight() + self.waiters.weight()).unwrap_or(usize::MAX)
    }

    pub(crate) fn oldest_submission(&mut self) -> Option<Time> {
        self.ready.oldest().or(self.waiters.front().copied()).map(|terms| terms.submitted)
    }

    pub(crate) fn phase(&self) -> Phase {
        self.phase
    }

    pub(crate) fn outage(&self) -> Option<&str> {
        self.outage.as_deref()
    }

    pub(crate) fn crew(&self) -> &Crew<T> {
        &self.crew
    }

    pub(crate) fn tally(&self) -> &Tally {
        &self.tally
    }
}
