//! Handing jobs to workers, and deciding which workers are awake.

use std::ops::Range;

use super::crew::Run;
use super::{Duty, Effect, Entry, Interruption, Phase, Place, Queue};
use crate::clock::Time;
use crate::error::Code;

/// How a job's run ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending<'a> {
    Succeeded,
    Failed,
    Panicked(&'a str),
}

/// Which look for a job this is, since the worker's last job or sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Look {
    First,
    Again,
    /// The worker is ready to be woken, and parks if it finds nothing.
    Last,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Next<T> {
    Run(T),
    /// Ask again at once.
    Retry,
    /// Watch for arrivals for a moment, then ask again.
    Spin,
    /// Let arrivals gather for a moment, then ask again.
    Gather,
    /// Ask once more, and park if there is still nothing.
    LastLook,
    /// Sleep for a moment, then ask again.
    Nap,
    /// Sleep until woken.
    Park,
}

impl<T: Clone> Queue<T> {
    /// Whether the next job is known without looking at recent arrivals, and taking it calls
    /// for no effects.
    #[inline(always)]
    pub(super) fn can_continue(&self, seat: usize, now: Time) -> bool {
        self.crew.seats()[seat].duty() == Duty::Busy
            && !self.ready.is_empty()
            && self.waiters.is_empty()
            && now < self.deadlines.earliest()
            && !self.yields_to_lead(seat, now)
    }

    /// Whether the worker has caught up with brisk jobs. If it took each one as it arrived, it
    /// and the submitter would spend their time passing cache lines back and forth.
    #[inline]
    pub(super) fn should_gather(&self, seat: usize) -> bool {
        self.ready.is_empty() && self.crew.seats()[seat].duty() == Duty::Busy && self.is_covered()
    }

    /// The worker that is getting through brisk jobs by itself, if there is one.
    #[inline]
    fn active_lead(&self) -> Option<usize> {
        self.pace.lead().filter(|&lead| match self.crew.seats()[lead].duty() {
            // A second running job is a long one, which has held up an earlier lead.
            Duty::Busy | Duty::Searching => self.crew.running() <= 1,
            _ => false,
        })
    }

    #[inline]
    fn yields_to_lead(&self, seat: usize, now: Time) -> bool {
        self.active_lead().is_some_and(|lead| lead != seat) && !self.pace.is_held_up(now)
    }

    /// Whether a lead and its standby will see to every job, so that nobody else is needed.
    pub(super) fn is_covered(&self) -> bool {
        self.crew.count(Duty::StandingBy) > 0 && self.active_lead().is_some()
    }

    pub(super) fn take(&mut self, seat: usize, now: Time, look: Look) -> Next<T> {
        if self.crew.seats()[seat].duty() == Duty::Retiring {
            return Next::Park;
        }
        // However late the timer is, an expired job must not start.
        if self.deadlines.earliest() <= now {
            self.expire(now);
            self.crew.assign(seat, Duty::Busy);
            return Next::Retry;
        }
        if self.yields_to_lead(seat, now) {
            self.crew.assign(seat, Duty::Searching);
            if self.crew.count(Duty::StandingBy) == 0 {
                self.crew.assign(seat, Duty::StandingBy);
                return Next::Nap;
            }
        } else if let Some(task) = self.start_next(seat, now) {
            return Next::Run(task);
        }
        match look {
            Look::First | Look::Again => {
                self.crew.assign(seat, Duty::Searching);
                if !self.idle_watched && self.ready.is_empty() && self.crew.claim_spin(seat) {
                    Next::Spin
                } else {
                    Next::LastLook
                }
            }
            Look::Last => {
                self.crew.park(seat, now);
                Next::Park
            }
        }
    }

    #[inline(always)]
    pub(super) fn start_next(&mut self, seat: usize, now: Time) -> Option<T> {
        let Entry { terms, task } = self.ready.pop()?;
        self.pace.job_started(seat, now);
        self.crew.counts_of(seat).wait_time.record(now.nanos_since(terms.submitted));
        let run = Run {
            task: task.clone(),
            ticket: terms.ticket,
            started: now,
            deadline: terms.deadline,
            interruption: None,
        };
        self.crew.begin(seat, run);
        Some(task)
    }

    /// Counts the end of the job in `seat`. An interruption that came first is its outcome.
    #[inline(always)]
    pub(super) fn finish(&mut self, seat: usize, ending: Ending<'_>, ran: Range<Time>) -> Option<Interruption> {
        let run_nanos = ran.end.nanos_since(ran.start);
        self.crew.counts_of(seat).run_time.record(run_nanos);
        self.pace.job_ended(run_nanos);
        let failure = match ending {
            Ending::Succeeded => None,
            Ending::Failed => Some(Code::Failed),
            Ending::Panicked(message) => {
                self.crew.record_failure(seat, format!("a job panicked: {message}"), ran.end);
                Some(Code::Panicked)
            }
        };
        self.end_run(seat, failure)?.interruption
    }

    #[inline(always)]
    pub(super) fn end_run(&mut self, seat: usize, failure: Option<Code>) -> Option<Run<T>> {
        let run = self.crew.end(seat)?;
        self.deadlines.remove(run.deadline, Place::Job(run.ticket));
        match run.interruption.map(|reason| reason.error::<()>(true).kind()).or(failure) {
            None => self.crew.counts_of(seat).succeeded += 1,
            Some(code) => self.tally.failed.add(code),
        }
        Some(run)
    }

    /// Sees that each waiting job has a worker on its way, as far as there are seats.
    pub(super) fn call_workers(&mut self) {
        if self.is_covered() {
            return;
        }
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
        [Duty::Searching, Duty::StandingBy, Duty::Starting, Duty::BackingOff]
            .map(|duty| self.crew.count(duty))
            .iter()
            .sum()
    }
}
