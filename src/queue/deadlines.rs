//! Every deadline, delay and retry in the pool, behind one timer.

use std::collections::BTreeSet;

use super::{Effect, Interruption, Place, Queue, Terms, Ticket};
use crate::clock::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Due {
    Timeout(Place),
    /// A delay or a backoff ends.
    Release(Ticket),
    /// The rate limit lets another job start.
    Refill,
}

pub(super) struct Deadlines {
    pending: BTreeSet<(Time, Due)>,
    /// When the Scheduler will next look: never after the first deadline. It is left alone when
    /// jobs end, so a stream of jobs with one timeout wakes the Scheduler once per timeout.
    timer: Time,
}

impl Default for Deadlines {
    fn default() -> Self {
        Deadlines { pending: BTreeSet::new(), timer: Time::NEVER }
    }
}

impl Deadlines {
    pub(super) fn timer(&self) -> Time {
        self.timer
    }

    #[inline]
    pub(super) fn earliest(&self) -> Time {
        self.pending.first().map_or(Time::NEVER, |&(deadline, _)| deadline)
    }

    pub(super) fn has_a_release(&self) -> bool {
        self.pending.iter().any(|(_, due)| matches!(due, Due::Release(_)))
    }

    #[inline]
    pub(super) fn remove(&mut self, time: Time, due: Due) {
        if time != Time::NEVER {
            self.pending.remove(&(time, due));
        }
    }

    #[inline]
    pub(super) fn remove_timeout(&mut self, deadline: Time, ticket: Ticket) {
        self.remove(deadline, Due::Timeout(Place::Job(ticket)));
    }
}

impl<T: Clone> Queue<T> {
    #[inline]
    pub(crate) fn add_due(&mut self, time: Time, due: Due) {
        if time == Time::NEVER {
            return;
        }
        self.deadlines.pending.insert((time, due));
        if time < self.deadlines.timer {
            self.deadlines.timer = time;
            self.effects.push(Effect::ResetTimer);
        }
    }

    #[inline]
    pub(super) fn add_timeout(&mut self, terms: &Terms) {
        self.add_due(terms.deadline, Due::Timeout(Place::Job(terms.ticket)));
    }

    pub(crate) fn remove_due(&mut self, time: Time, due: Due) {
        self.deadlines.remove(time, due);
    }

    /// The timer has fired. Returns when it must fire next.
    pub(crate) fn on_timer(&mut self, now: Time) -> Time {
        self.expire(now);
        // A timer that is not yet due stays, or every new job would bring it forward again.
        if self.deadlines.timer <= now {
            self.deadlines.timer = self.deadlines.earliest();
        }
        self.deadlines.timer
    }

    /// A keyed caller's deadline stays until that caller has left, which takes its key's lock.
    /// Until then no worker starts a job, in case it is the one that was waiting for that caller.
    pub(super) fn expire(&mut self, now: Time) {
        self.throttle.advance(now);
        let passed: Vec<_> = self.deadlines.pending.iter().take_while(|(time, _)| *time <= now).copied().collect();
        for (time, due) in passed {
            match due {
                Due::Timeout(Place::Key(caller)) => self.effects.push(Effect::Expire(caller)),
                // Gone with its job, earlier in this loop.
                _ if !self.deadlines.pending.remove(&(time, due)) => {}
                Due::Timeout(Place::Job(ticket)) => self.interrupt(ticket, Interruption::Timeout),
                Due::Release(ticket) => self.release(ticket),
                Due::Refill => {}
            }
        }
    }
}
