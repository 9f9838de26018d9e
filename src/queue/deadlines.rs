//! Every deadline in the pool, behind one timer.

use std::collections::BTreeSet;

use super::{Effect, Interruption, Place, Queue};
use crate::clock::Time;

pub(super) struct Deadlines {
    pending: BTreeSet<(Time, Place)>,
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

    #[inline]
    pub(super) fn remove(&mut self, deadline: Time, place: Place) {
        if deadline != Time::NEVER {
            self.pending.remove(&(deadline, place));
        }
    }
}

impl<T: Clone> Queue<T> {
    #[inline]
    pub(crate) fn add_deadline(&mut self, deadline: Time, place: Place) {
        if deadline == Time::NEVER {
            return;
        }
        self.deadlines.pending.insert((deadline, place));
        if deadline < self.deadlines.timer {
            self.deadlines.timer = deadline;
            self.effects.push(Effect::ResetTimer);
        }
    }

    pub(crate) fn remove_deadline(&mut self, deadline: Time, place: Place) {
        self.deadlines.remove(deadline, place);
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
        let due: Vec<_> = self.deadlines.pending.iter().take_while(|(deadline, _)| *deadline <= now).copied().collect();
        for (_, place) in due {
            match place {
                Place::Job(ticket) => _ = self.interrupt(ticket, Interruption::Timeout),
                Place::Key(caller) => self.effects.push(Effect::Expire(caller)),
            }
        }
    }
}
