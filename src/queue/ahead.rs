//! Jobs in a worker's process: sending them ahead, and taking them back.
//!
//! A job that has been sent ahead counts as running. That lasts a millisecond or two at most, for
//! the worker's link recalls whatever is held up.

use std::mem;

use super::{Entry, Interruption, Needs, Next, Numbered, Owner, Queue};
use crate::clock::Time;

/// A job that is nearer to its deadline is not sent ahead, since it could expire there.
const LEAST_NANOS_LEFT: u64 = 100_000_000;
/// A payload can kill a process before its job starts, and must not do so for ever.
const MOST_DEATHS: u8 = 3;

impl<T: Clone> Queue<T> {
    /// Up to `most` plain jobs to follow the blocking one in `seat`, and no more than its share
    /// unless they are so short that sharing them out would take longer.
    pub(crate) fn take_ahead(&mut self, seat: usize, most: usize, now: Time) -> Vec<Numbered<T>> {
        let (mut taken, share) = (Vec::new(), self.lanes.shared.ready.len() / self.staffing.ceiling().max(1));
        let may_take = !self.throttle.is_on() && self.crew[seat].family().is_some() && !self.crew[seat].is_retiring;
        while may_take
            && taken.len() < most.min(share.max(most / 8))
            && !self.crew[seat].is_spent
            && let Some((Owner::Shared, terms)) = self.lanes.next_for(seat, false)
            && !self.notes.contains_key(&terms.ticket.number)
            && terms.deadline.nanos_since(now) >= LEAST_NANOS_LEFT
            && let Some(entry) = self.lanes.serve(Owner::Shared)
            && let Next::Run(job) = self.start(seat, entry, &Needs::default(), now)
        {
            taken.push(job);
        }
        taken
    }

    fn index_in(&self, seat: usize, number: u64) -> usize {
        self.crew[seat].runs.iter().position(|run| run.terms.ticket.number == number).expect("the job is in its seat")
    }

    /// The process died just as this was its next job. Says whether the job may go to another.
    pub(crate) fn may_outlive_a_process(&mut self, seat: usize, number: u64) -> bool {
        let runs_at = Some((seat, self.index_in(seat, number)));
        let note = self.notes.entry(number).or_default();
        (note.deaths, note.runs_at) = (note.deaths.saturating_add(1), runs_at);
        note.deaths < MOST_DEATHS
    }

    /// Takes back a job that its process never started, unless the job has been told to end.
    pub(crate) fn recall(&mut self, seat: usize, number: u64, now: Time) -> bool {
        if self.crew[seat].runs[self.index_in(seat, number)].interruption.is_some() {
            return false;
        }
        let run = self.end_run(seat, number, now);
        let seat = &mut self.crew[seat];
        seat.jobs_before_recycling += 1;
        seat.is_spent &= !mem::take(&mut seat.is_worn_out);
        self.add_timeout(&run.terms);
        self.shelve(Entry { terms: run.terms, task: run.task });
        true
    }

    pub(crate) fn take_newly_interrupted(&mut self, seat: usize) -> Vec<(u64, Interruption)> {
        mem::take(&mut self.crew[seat].newly_interrupted)
    }
}
