//! Every rule about who is admitted to the queue.

use super::{Duty, Entry, Phase, Place, Queue, Terms};
use crate::clock::Time;
use crate::error::Code;
use crate::{Error, Overflow};

/// How a submission arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    /// Its caller awaits the outcome, and so can wait for room.
    pub(crate) can_wait: bool,
    /// It came through the Scheduler's mailbox.
    pub(crate) mailed: bool,
}

/// Admissions decided in advance, so that submitters need not take the queue's lock.
///
/// A job within it would be accepted, would run after every job now waiting, and needs no
/// worker woken and no timer reset.
#[derive(Default)]
pub(super) struct Allowance {
    jobs: usize,
    bytes: usize,
    top_priority: i32,
    earliest_deadline: Time,
    /// Jobs are brisk and a worker is watching for more, so an answer takes a few microseconds.
    pub(super) is_imminent: bool,
}

impl Allowance {
    #[inline]
    pub(super) fn spend(&mut self, terms: &Terms) -> bool {
        let covered = self.jobs > 0
            && terms.weight <= self.bytes
            && terms.ticket.priority <= self.top_priority
            && terms.deadline >= self.earliest_deadline
            && terms.deadline > terms.submitted;
        if covered {
            self.jobs -= 1;
            self.bytes -= terms.weight;
        }
        covered
    }
}

impl<T: Clone> Queue<T> {
    pub(super) fn offer(&mut self, entry: Entry<T>, route: Route) -> Result<(), Error> {
        let verdict = self.check(&entry.terms, route).and_then(|()| self.find_room(entry, route));
        verdict.inspect_err(|error| self.count_refusal(error.kind()))
    }

    pub(super) fn count_refusal(&mut self, code: Code) {
        self.tally.refused.add(code);
    }

    fn check(&self, terms: &Terms, route: Route) -> Result<(), Error> {
        if self.phase > if route.mailed { Phase::Closing } else { Phase::Open } {
            return Err(Error::Closed { started: false });
        }
        if let Some(cause) = &self.outage {
            return Err(Error::Unavailable { cause: cause.clone() });
        }
        if terms.weight > self.bounds.bytes {
            let cause = format!("the job weighs {} bytes, and queue_bytes is {}", terms.weight, self.bounds.bytes);
            return Err(Error::TooLarge { cause });
        }
        if terms.deadline <= terms.submitted {
            return Err(Error::Timeout { started: false });
        }
        Ok(())
    }

    fn find_room(&mut self, entry: Entry<T>, route: Route) -> Result<(), Error> {
        let terms = entry.terms;
        if !self.waiters.is_empty() || !self.fits(&terms) {
            match self.bounds.overflow {
                Overflow::Wait if route.can_wait && self.can_hold_waiter(&terms) => {
                    self.add_deadline(terms.deadline, Place::Job(terms.ticket));
                    self.waiters.push(entry);
                    return Ok(());
                }
                // With no capacity, whatever waits has been promised a worker.
                Overflow::DropOldest if self.bounds.jobs > 0 => self.evict_for(&terms, |queue| queue.ready.oldest()),
                Overflow::DropLowestPriority if self.bounds.jobs > 0 && self.outranks_enough(&terms) => {
                    self.evict_for(&terms, |queue| queue.ready.last());
                }
                _ => return Err(Error::QueueFull),
            }
        }
        self.accept(entry);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn accept(&mut self, entry: Entry<T>) {
        self.add_deadline(entry.terms.deadline, Place::Job(entry.terms.ticket));
        self.ready.push(entry);
    }

    /// A job that a free worker is about to take uses none of the capacity. So what a burst
    /// admits does not depend on how fast workers wake, and capacity 0 means "run now".
    fn job_limit(&self) -> usize {
        self.bounds.jobs.saturating_add(self.crew.free_seats())
    }

    /// The jobs and bytes that must leave before this one fits.
    fn shortfall(&self, terms: &Terms) -> (usize, u128) {
        let weight = self.ready.weight() + terms.weight as u128;
        ((self.ready.len() + 1).saturating_sub(self.job_limit()), weight.saturating_sub(self.bounds.bytes as u128))
    }

    fn fits(&self, terms: &Terms) -> bool {
        self.shortfall(terms) == (0, 0)
    }

    fn outranks_enough(&self, terms: &Terms) -> bool {
        let (jobs, weight) = self.shortfall(terms);
        self.ready.has_below(terms.ticket.priority, jobs, weight)
    }

    fn evict_for(&mut self, newcomer: &Terms, victim: impl Fn(&mut Self) -> Option<Terms>) {
        while !self.fits(newcomer)
            && let Some(terms) = victim(self)
        {
            self.withdraw(terms.ticket, Error::Evicted);
        }
    }

    fn can_hold_waiter(&self, terms: &Terms) -> bool {
        self.waiters.len() < self.bounds.waiters
            && self.waiters.weight() + terms.weight as u128 <= self.bounds.bytes as u128
    }

    pub(super) fn promote_waiters(&mut self) {
        while self.waiters.front().is_some_and(|terms| self.fits(terms))
            && let Some(entry) = self.waiters.pop()
        {
            self.ready.push(entry);
        }
    }

    pub(super) fn allowance(&self) -> Allowance {
        let nobody_to_call = self.crew.count(Duty::Parked) + self.crew.count(Duty::Vacant) == 0;
        let will_be_seen = nobody_to_call || self.crew.count(Duty::Searching) > 0 || self.is_covered();
        if !will_be_seen || self.phase != Phase::Open || self.outage.is_some() || !self.waiters.is_empty() {
            return Allowance::default();
        }
        Allowance {
            jobs: self.job_limit().saturating_sub(self.ready.len()),
            bytes: self.bounds.bytes - self.waiting_bytes(),
            top_priority: self.ready.last().map_or(i32::MAX, |terms| terms.ticket.priority),
            earliest_deadline: self.deadlines.timer(),
            is_imminent: self.is_covered()
                || self.ready.is_empty() && self.crew.has_spinner() && self.pace.lead().is_some(),
        }
    }
}
