//! Nested jobs as the queue sees them: who has children to steal, and who helps whom.
//!
//! Children never enter the queue. They stand where their root would in the order of jobs.

use std::ops::Range;

use super::{Duty, Entry, Phase, Queue, Terms};
use crate::clock::Time;

/// A worker's time on the children of a job that runs in another seat.
pub(crate) struct Help<T> {
    pub(crate) root: T,
    pub(crate) terms: Terms,
    pub(crate) since: Time,
}

impl<T: Clone> Queue<T> {
    /// An offer calls one worker at a time, until one finds nothing to steal and withdraws it.
    pub(crate) fn set_offering(&mut self, seat: usize, is_offering: bool) {
        self.offers.retain(|&other| other != seat);
        self.offers.extend(is_offering.then_some(seat));
    }

    pub(super) fn open_offers(&self) -> usize {
        if self.phase == Phase::Stopped { 0 } else { self.offers.len() }
    }

    /// The other seat with children to steal whose root ranks first.
    fn best_offer(&self, thief: usize) -> Option<(usize, Terms)> {
        let others = self.offers[..self.open_offers()].iter().filter(|&&seat| seat != thief);
        let roots = others.filter_map(|&seat| Some((seat, self.crew[seat].family()?)));
        roots.min_by_key(|(_, root)| self.lanes.shared.ready.rank_of(root))
    }

    /// The seat to steal from, if that comes before any waiting job.
    pub(super) fn victim_for(&mut self, seat: usize) -> Option<usize> {
        let (victim, root) = self.best_offer(seat)?;
        let is_free = self.crew[seat].runs.is_empty() && !self.crew.takes_own_jobs_only(seat);
        (is_free && !self.has_job_before(seat, &root)).then_some(victim)
    }

    /// Whether the worker has a job to start that ranks before `root`, or is another tenant's.
    fn has_job_before(&mut self, seat: usize, root: &Terms) -> bool {
        let takes_own_only = self.crew.takes_own_jobs_only(seat);
        let Some((_, next)) = self.lanes.next_for(seat, takes_own_only).filter(|_| self.starts_allowed() > 0) else {
            return false;
        };
        let order = &self.lanes.shared.ready;
        order.rank_of(&next) < order.rank_of(root)
            || !takes_own_only && self.lanes.has_ready_rival(self.needs_of(root.ticket).owner)
    }

    /// Whether the worker should put its family's work down, if it can.
    pub(crate) fn is_wanted_elsewhere(&mut self, seat: usize) -> bool {
        let Some(own) = self.crew[seat].family() else { return false };
        if self.crew[seat].is_retiring && self.crew[seat].helping.is_some() {
            return true;
        }
        let others_are_coming = self.crew.count(Duty::Searching) > 0 && self.waiting_for(seat) == 0;
        let has_better_offer =
            self.best_offer(seat).is_some_and(|(_, root)| root.ticket.priority > own.ticket.priority);
        !others_are_coming && (has_better_offer || self.has_job_before(seat, &own))
    }

    /// The worker has stolen a descendant of the job in `root_seat`.
    pub(crate) fn begin_help(&mut self, seat: usize, root_seat: usize, now: Time) {
        let root = self.crew[root_seat].runs.first();
        let help = root.map(|run| Help { root: run.task.clone(), terms: run.terms, since: now });
        self.crew.assign(seat, Duty::Busy);
        self.crew.set_helping(seat, help, now);
    }

    /// `panic` costs the worker its state.
    pub(crate) fn end_help(&mut self, seat: usize, panic: Option<&str>, now: Time) {
        self.set_offering(seat, false);
        self.crew.set_helping(seat, None, now);
        if let Some(message) = panic {
            self.crew[seat].record_failure(format!("a job panicked: {message}"), now);
        }
    }

    pub(crate) fn set_awaits_children(&mut self, seat: usize, awaits: bool) {
        self.crew[seat].awaits_children = awaits;
        self.crew[seat].parks += u64::from(awaits);
    }

    /// Takes back a blocking job that has paused between two of its parts, unless it has been told
    /// to end. It keeps its turn and its deadline.
    pub(crate) fn suspend(&mut self, seat: usize, number: u64, ran: Range<Time>) -> bool {
        if self.crew[seat].runs[0].interruption.is_some() {
            return false;
        }
        let run = self.end_run(seat, number, ran.end);
        let run_nanos = ran.end.nanos_since(ran.start);
        self.crew[seat].record_run(run_nanos, run_nanos >= self.settings.slow_nanos);
        let note = self.notes.entry(number).or_default();
        (note.needs.not_before, note.needs.run_timeout, note.has_run) = (Some(ran.end), None, true);
        let terms = Terms { deadline: run.deadline, ..run.terms };
        self.add_timeout(&terms);
        self.shelve(Entry { terms, task: run.task });
        true
    }
}
