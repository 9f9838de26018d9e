//! Handing jobs to workers, and deciding which workers are awake.

use super::crew::Run;
use super::{Duty, Effect, Interruption, Phase, Place, Queue};
use crate::clock::Time;
use crate::error::Code;

/// How a job's run ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending<'a> {
    Succeeded,
    Failed,
    Panicked(&'a str),
}

/// What a worker does if it finds no job.
#[derive(Clone, Copy, Debug)]
pub(crate) enum WhenEmpty {
    Search,
    Park,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Next<T> {
    Run(T),
    /// Ask again at once.
    Retry,
    /// Watch for arrivals for a moment, then ask again.
    Spin,
    /// Ask once more, and park if there is still nothing.
    LastLook,
    /// Sleep until woken.
    Park,
}

impl<T: Clone> Queue<T> {
    /// Whether the next job is known without looking at recent arrivals, and taking it calls
    /// for no effects.
    #[inline]
    pub(super) fn can_continue(&self, seat: usize, now: Time) -> bool {
        self.crew.seats()[seat].duty() == Duty::Busy
            && !self.ready.is_empty()
            && self.waiters.is_empty()
            && now < self.deadlines.earliest()
    }

    #[inline]
    pub(super) fn take(&mut self, seat: usize, now: Time, when_empty: WhenEmpty) -> Next<T> {
        if self.crew.seats()[seat].duty() == Duty::Retiring {
            return Next::Park;
        }
        // However late the timer is, an expired job must not start.
        if self.deadlines.earliest() <= now {
            self.expire(now);
            self.crew.assign(seat, Duty::Busy);
            return Next::Retry;
        }
        self.promote_waiters();
        if let Some(entry) = self.ready.pop() {
            let terms = entry.terms;
            self.tally.wait_time.record(now.nanos_since(terms.submitted));
            let task = entry.task.clone();
            let run = Run { task, ticket: terms.ticket, started: now, deadline: terms.deadline, interruption: None };
            self.crew.begin(seat, run);
            return Next::Run(entry.task);
        }
        match when_empty {
            WhenEmpty::Search => {
                self.crew.assign(seat, Duty::Searching);
                if !self.idle_watched && self.crew.claim_spin(seat) { Next::Spin } else { Next::LastLook }
            }
            WhenEmpty::Park => {
                self.crew.park(seat, now);
                Next::Park
            }
        }
    }

    /// Counts the end of the job in `seat`. An interruption that came first is its outcome.
    #[inline]
    pub(super) fn finish(&mut self, seat: usize, ending: Ending<'_>, now: Time) -> Option<Interruption> {
        let failure = match ending {
            Ending::Succeeded => None,
            Ending::Failed => Some(Code::Failed),
            Ending::Panicked(message) => {
                self.crew.record_failure(seat, format!("a job panicked: {message}"), now);
                Some(Code::Panicked)
            }
        };
        self.end_run(seat, failure, now)?.interruption
    }

    #[inline]
    pub(super) fn end_run(&mut self, seat: usize, failure: Option<Code>, now: Time) -> Option<Run<T>> {
        let run = self.crew.end(seat)?;
        self.deadlines.remove(run.deadline, Place::Job(run.ticket));
        self.tally.run_time.record(now.nanos_since(run.started));
        match run.interruption.map(|reason| reason.error::<()>(true).kind()).or(failure) {
            None => self.tally.succeeded += 1,
            Some(code) => self.tally.failed.add(code),
        }
        Some(run)
    }

    /// Sees that each waiting job has a worker on its way, as far as there are seats.
    pub(super) fn call_workers(&mut self) {
        while self.ready.len() > self.crew.count(Duty::Searching)
            && let Some(seat) = self.crew.rouse()
        {
            self.effects.push(Effect::Wake(seat));
        }
        while self.crew.count(Duty::Vacant) > 0 && self.ready.len() > self.workers_on_their_way() {
            let seat = self.crew.with_duty(Duty::Vacant).next().expect("a seat is vacant");
            self.crew.assign(seat, Duty::Starting);
            self.effects.push(Effect::Supervise);
        }
        debug_assert!(self.phase != Phase::Stopped || self.ready.is_empty());
    }

    fn workers_on_their_way(&self) -> usize {
        self.crew.count(Duty::Searching) + self.crew.count(Duty::Starting) + self.crew.count(Duty::BackingOff)
    }
}
