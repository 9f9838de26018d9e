//! Keyed jobs whose claim on their key has yet to be decided elsewhere.
//!
//! Such a job counts as waiting, and keeps its turn. It meets the queue's bounds only once it is known
//! to be no repeat, so a full queue refuses no replay.

use foldhash::HashMap;

use super::{Entry, Queue, Route, Ticket};
use crate::Error;

pub(super) struct Pending<T> {
    jobs: HashMap<u64, (Entry<T>, Route)>,
    pub(super) weight: u128,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Pending { jobs: HashMap::default(), weight: 0 }
    }
}

impl<T> Pending<T> {
    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn add(&mut self, entry: Entry<T>, route: Route) {
        self.weight += entry.terms.weight as u128;
        self.jobs.insert(entry.terms.ticket.number, (entry, route));
    }

    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<(Entry<T>, Route)> {
        self.jobs.remove(&ticket.number).inspect(|(entry, _)| self.weight -= entry.terms.weight as u128)
    }

    pub(super) fn tickets(&self) -> Vec<Ticket> {
        self.jobs.values().map(|(entry, _)| entry.terms.ticket).collect()
    }
}

impl<T: Clone> Queue<T> {
    /// The key is this job's, or else the job is refused.
    pub(crate) fn decide_claim(&mut self, ticket: Ticket, verdict: Result<(), Error>) {
        let Some((entry, route)) = self.pending.remove(ticket) else { return };
        if let Err((entry, error)) = match verdict {
            Ok(()) => self.let_in(entry, route),
            Err(error) => Err((entry, error)),
        } {
            self.tally.refused.add(error.kind());
            self.end_unrun(entry, error);
        }
    }

    /// The key has been settled already. Gives the job, unless it has left.
    pub(crate) fn replay_claim(&mut self, ticket: Ticket) -> Option<T> {
        let (Entry { terms, task }, _) = self.pending.remove(ticket)?;
        self.forget(&terms);
        self.tally.replayed += 1;
        Some(task)
    }
}
