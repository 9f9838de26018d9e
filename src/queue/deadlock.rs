//! Jobs that wait for other jobs of their own pool, and the waits among them that can never end.
//!
//! A circle of waits is seen as it closes. Any other deadlock is seen once the pool stands still.

use std::collections::{BTreeMap, BTreeSet};

use super::{Duty, Effect, Owner, Place, Queue, Seat, Ticket};

/// A running job, or a seat's share of its family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Blocked {
    number: u64,
    seat: usize,
}

/// A wait stays here until its handle is done with, so its job may have ended.
#[derive(Default)]
pub(super) struct Waits {
    by_place: BTreeMap<Place, (Blocked, Ticket)>,
    by_job: BTreeMap<Blocked, BTreeSet<(Ticket, Place)>>,
}

impl Waits {
    fn remove(&mut self, place: Place) {
        let Some((blocked, ticket)) = self.by_place.remove(&place) else { return };
        let Some(awaited) = self.by_job.get_mut(&blocked) else { return };
        awaited.remove(&(ticket, place));
        if awaited.is_empty() {
            self.by_job.remove(&blocked);
        }
    }
}

impl<T: Clone> Queue<T> {
    /// The job in `seat`, or the async one there with number `hosted`, waits at `place`.
    pub(crate) fn begin_wait(&mut self, seat: usize, hosted: Option<u64>, place: Place, ticket: Ticket) {
        self.waits.remove(place);
        let Some(number) = hosted.or_else(|| Some(self.crew[seat].family()?.ticket.number)) else { return };
        let blocked = Blocked { number, seat };
        if self.needs_of(ticket).owner_is_preference {
            self.drop_preferences_for(seat);
        }
        if self.leads_back_to(blocked, ticket) {
            return self.effects.push(Effect::Deadlock(place));
        }
        self.waits.by_place.insert(place, (blocked, ticket));
        self.waits.by_job.entry(blocked).or_default().insert((ticket, place));
    }

    pub(crate) fn end_wait(&mut self, place: Place) {
        self.waits.remove(place);
    }

    /// The jobs that those in `seat` wait for.
    pub(crate) fn awaited_in(&self, seat: usize) -> impl Iterator<Item = (&T, u64)> {
        let awaited = self.jobs_in(seat).filter_map(|blocked| self.waits.by_job.get(&blocked)).flatten();
        awaited.filter_map(|(ticket, _)| Some((self.find(*ticket)?, ticket.number)))
    }

    fn jobs_in(&self, seat: usize) -> impl Iterator<Item = Blocked> + use<'_, T> {
        let Seat { runs, helping, .. } = &self.crew[seat];
        let terms = runs.iter().map(|run| run.terms).chain(helping.iter().map(|help| help.terms));
        terms.map(move |terms| Blocked { number: terms.ticket.number, seat })
    }

    /// The newest job that `blocked` waits for and that has not ended.
    fn awaited_by(&mut self, blocked: Blocked) -> Option<Ticket> {
        loop {
            let &(ticket, place) = self.waits.by_job.get(&blocked)?.last()?;
            if self.find(ticket).is_some() {
                return Some(ticket);
            }
            self.waits.remove(place);
        }
    }

    fn leads_back_to(&mut self, blocked: Blocked, first: Ticket) -> bool {
        let mut awaited = Some(first);
        for _ in 0..=self.waits.by_job.len() {
            let Some(holder) = awaited.and_then(|ticket| self.holder_of(ticket, blocked.seat)) else { break };
            if holder.number == blocked.number {
                return true;
            }
            awaited = self.awaited_by(holder);
        }
        false
    }

    /// The running job that must return before this one can end, if there is just one.
    fn holder_of(&self, ticket: Ticket, asking_seat: usize) -> Option<Blocked> {
        let first = self.first_in_chain(ticket);
        if let Some((seat, _)) = self.run_of(first) {
            return Some(Blocked { number: first.number, seat });
        }
        let Owner::Worker(seat) = self.needs_of(first).owner else { return None };
        // Any other helper will be free again before its family ends.
        let is_held = self.crew[seat].helping.is_none() || seat == asking_seat;
        Some(Blocked { number: self.crew[seat].family().filter(|_| is_held)?.ticket.number, seat })
    }

    /// If nothing can move, fails the waits of the job that waits for the newest.
    pub(super) fn break_deadlock(&mut self) {
        let is_moving = self.crew.count_any(&[Duty::Searching, Duty::StandingBy, Duty::Starting, Duty::Leaving]) > 0;
        if self.waits.by_job.is_empty() || is_moving || self.throttle.is_paused {
            return;
        }
        let mut newest = None;
        for seat in 0..self.crew.seats().len() {
            let state = &self.crew[seat];
            let is_between_jobs = state.duty == Duty::Busy && state.family().is_none();
            if is_between_jobs || self.jobs_in(seat).any(|job| !state.awaits_children && !self.has_waits(job)) {
                return;
            }
        }
        for seat in (0..self.crew.seats().len()).filter(|&seat| !self.crew[seat].awaits_children).collect::<Vec<_>>() {
            for blocked in self.jobs_in(seat).collect::<Vec<_>>() {
                let Some(ticket) = self.awaited_by(blocked) else { return };
                newest = newest.max(Some((ticket, blocked)));
            }
        }
        let has_spare_worker = self.crew.count_any(&[Duty::Parked, Duty::Hosting]) > 0 || self.can_grow();
        if let Some((_, blocked)) = newest.filter(|_| !(has_spare_worker && self.waits_for_the_clock())) {
            for (_, place) in self.waits.by_job.remove(&blocked).unwrap_or_default() {
                self.waits.remove(place);
                self.effects.push(Effect::Deadlock(place));
            }
        }
    }

    fn first_in_chain(&self, ticket: Ticket) -> Ticket {
        let chain = self.needs_of(ticket).ordering_key.and_then(|key| self.chains.get(&key));
        chain.and_then(BTreeSet::first).copied().unwrap_or(ticket)
    }

    /// Whether time alone may move an awaited job on.
    fn waits_for_the_clock(&self) -> bool {
        // Only time holds the first in a chain, and held jobs may be what fills the queue.
        let is_delayed = |&(_, ticket): &(Blocked, Ticket)| {
            self.is_held(self.first_in_chain(ticket))
                || self.waiters.find(ticket).is_some() && self.deadlines.has_a_release()
        };
        self.throttle.next_refill().is_some() || self.waits.by_place.values().any(is_delayed)
    }

    fn has_waits(&self, job: Blocked) -> bool {
        self.waits.by_job.contains_key(&job)
    }
}
