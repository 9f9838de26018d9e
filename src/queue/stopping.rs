//! Ending jobs early, pausing and closing.

use super::lanes::Lane;
use super::{Effect, Entry, Numbered, Owner, Queue, Ticket};
use crate::settings::Site;
use crate::{Error, Event};

/// A reason to end a job early, whether it waits or runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interruption {
    Timeout,
    Cancelled,
    /// Its caller has left. That is a cancellation, except to a keyed job in another pool.
    Abandoned,
    Closed,
    Deadlock,
}

impl Interruption {
    pub(crate) fn error<E>(self, started: bool) -> Error<E> {
        match self {
            Interruption::Timeout => Error::Timeout { started },
            Interruption::Cancelled | Interruption::Abandoned => Error::Cancelled { started },
            Interruption::Closed => Error::Closed { started },
            Interruption::Deadlock => Error::Deadlock { started },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// Refuses all but what was already in the Scheduler's mailbox.
    Closing,
    /// Refuses everything, and finishes what it accepted.
    Draining,
    /// Has failed whatever was left.
    Stopped,
}

impl<T: Clone> Queue<T> {
    /// Ends a job that has never started, and says whether it did.
    pub(crate) fn withdraw(&mut self, ticket: Ticket, reason: Interruption) -> bool {
        !self.has_run(ticket) && self.fail_waiting(ticket, reason.error(false))
    }

    /// Ends a job that waits, or tells one that runs.
    pub(crate) fn interrupt(&mut self, ticket: Ticket, reason: Interruption) {
        if !self.fail_waiting(ticket, reason.error(self.has_run(ticket)))
            && let Some((seat, index)) = self.run_of(ticket)
        {
            self.interrupt_run(seat, index, reason);
        }
    }

    fn has_run(&self, ticket: Ticket) -> bool {
        self.notes.get(&ticket.number).is_some_and(|note| note.has_run)
    }

    pub(super) fn fail_waiting(&mut self, ticket: Ticket, error: Error) -> bool {
        let entry = self.lanes.remove(self.needs_of(ticket).owner, ticket).or_else(|| self.waiters.remove(ticket));
        let entry = entry.or_else(|| Some(self.pending.remove(ticket)?.0));
        entry.map(|entry| self.fail(entry, error)).is_some()
    }

    /// A job keeps its seat until it returns; only its callers are released.
    fn interrupt_run(&mut self, seat: usize, index: usize, reason: Interruption) {
        let run = &mut self.crew[seat].runs[index];
        if run.interruption.is_none() {
            run.interruption = Some(reason);
            self.deadlines.remove_timeout(run.deadline, run.terms.ticket);
            let job = Numbered { task: run.task.clone(), number: run.terms.ticket.number };
            self.effects.push(Effect::Interrupt(job, reason.error(true)));
            if self.settings.site != Site::Threads {
                let number = run.terms.ticket.number;
                self.crew[seat].newly_interrupted.push((number, reason));
                self.effects.push(Effect::Wake(seat));
            }
        }
    }

    fn fail(&mut self, entry: Entry<T>, error: Error) {
        self.tally.failed.add(error.kind());
        self.end_unrun(entry, error);
    }

    pub(super) fn end_unrun(&mut self, Entry { terms, task }: Entry<T>, error: Error) {
        self.deadlines.remove_timeout(terms.deadline, terms.ticket);
        if let Owner::Worker(seat) = self.needs_of(terms.ticket).owner
            && self.is_done(seat)
        {
            self.rouse(seat);
        }
        self.forget(&terms);
        self.effects.push(Effect::Fail(Numbered { task, number: terms.ticket.number }, error));
    }

    /// `error` is told whether the job has run before.
    pub(super) fn fail_lane(&mut self, owner: Owner, error: impl Fn(bool) -> Error) {
        while let Some(entry) = self.lanes.edit(owner, Lane::pop_any) {
            let error = error(self.has_run(entry.terms.ticket));
            self.fail(entry, error);
        }
    }

    fn fail_waiters(&mut self, error: &Error) {
        while let Some(entry) = self.waiters.pop() {
            self.fail(entry, error.clone());
        }
    }

    pub(super) fn fail_all_waiting(&mut self, error: impl Fn(bool) -> Error) {
        self.fail_waiters(&error(false));
        self.pending.tickets().into_iter().for_each(|ticket| _ = self.fail_waiting(ticket, error(false)));
        self.lanes.owners().into_iter().for_each(|owner| self.fail_lane(owner, &error));
    }

    fn interrupt_all(&mut self, reason: Interruption) {
        self.fail_all_waiting(|has_run| reason.error(has_run));
        for seat in 0..self.crew.seats().len() {
            (0..self.crew[seat].runs.len()).for_each(|index| self.interrupt_run(seat, index, reason));
        }
    }

    pub(crate) fn cancel_all(&mut self) {
        self.interrupt_all(Interruption::Cancelled);
    }

    /// Cancels every job. Until `restart_press`, so is any that arrives but the replacement
    /// for the latest stop, whose number this returns.
    pub(crate) fn stop_press(&mut self) -> u64 {
        self.presses_stopped += 1;
        self.latest_press += 1;
        self.cancel_all();
        self.latest_press
    }

    pub(crate) fn restart_press(&mut self) {
        self.presses_stopped -= 1;
    }

    /// A closing pool must finish its jobs, so it cannot be paused.
    pub(crate) fn set_paused(&mut self, is_paused: bool) {
        let is_paused = is_paused && self.phase == Phase::Open;
        if std::mem::replace(&mut self.throttle.is_paused, is_paused) != is_paused {
            self.effects.push(Effect::Announce(if is_paused { Event::Paused } else { Event::Resumed }));
            self.effects.push(Effect::Supervise);
        }
    }

    /// Moves on toward `Phase::Stopped`, and never back.
    pub(crate) fn close(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
        self.set_paused(false);
        // Those still waiting for room were never accepted.
        self.fail_waiters(&Error::Closed { started: false });
        if phase == Phase::Stopped {
            self.interrupt_all(Interruption::Closed);
        }
        self.effects.push(Effect::Supervise);
    }
}
