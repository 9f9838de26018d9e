//! Looking jobs up, without moving them.

use super::{Needs, Queue, Terms, Ticket};

/// A waiting job, and why it waits.
pub(crate) struct Waiting<'a, T> {
    pub(crate) task: &'a T,
    pub(crate) terms: Terms,
    pub(crate) needs: Needs,
    pub(crate) is_held: bool,
    pub(crate) lacks_room: bool,
}

impl<T: Clone> Queue<T> {
    /// The seat of a job that runs, and its index among the runs there.
    pub(super) fn run_of(&self, ticket: Ticket) -> Option<(usize, usize)> {
        let search =
            || self.crew.seats().iter().enumerate().find_map(|(id, seat)| Some((id, seat.index_of(ticket.number)?)));
        self.notes.get(&ticket.number).map_or_else(search, |note| note.runs_at)
    }

    /// A job that waits or runs.
    pub(super) fn find(&self, ticket: Ticket) -> Option<&T> {
        let in_lane = self.lanes.get(self.needs_of(ticket).owner).and_then(|lane| lane.find(ticket));
        let running = || self.run_of(ticket).map(|(seat, index)| &self.crew[seat].runs[index].task);
        in_lane.or_else(|| self.waiters.find(ticket)).or_else(running)
    }

    /// Each lane's jobs from the highest priority down, and then those that wait for room.
    pub(crate) fn each_waiting(&self) -> impl Iterator<Item = Waiting<'_, T>> {
        let in_lanes = self.lanes.iter().flat_map(|lane| lane.ready.iter().chain(lane.held.iter()));
        let all = in_lanes.map(|job| (job, false)).chain(self.waiters.iter().map(|job| (job, true)));
        all.map(|((terms, task), lacks_room)| Waiting {
            task,
            terms,
            needs: self.needs_of(terms.ticket),
            is_held: self.is_held(terms.ticket),
            lacks_room,
        })
    }
}
