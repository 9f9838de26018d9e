//! One job's time on a worker.

use super::{Engine, SharedTask};
use crate::clock::{self, Time};
use crate::error::Code;
use crate::queue::{Ending, Finished, Next};
use crate::settings::Site;

/// The job's end is counted before its caller hears of it, so a caller that has its outcome
/// finds the seat free and the stats up to date.
pub(crate) struct Turn<'a> {
    pub(super) engine: &'a Engine,
    pub(super) seat: usize,
    /// The job's ticket's.
    pub(super) number: u64,
    started: Time,
    pub(super) ended: Time,
    pub(super) delivered_in_no_time: bool,
    pub(crate) next: Next<SharedTask>,
}

impl<'a> Turn<'a> {
    /// `now` saves a reading of the clock, if the time is known.
    #[inline]
    pub(crate) fn new(engine: &'a Engine, seat: usize, number: u64, now: Option<Time>) -> Self {
        let started = now.unwrap_or_else(clock::now);
        Turn { engine, seat, number, started, ended: started, delivered_in_no_time: false, next: Next::Retry }
    }

    /// If delivering the outcome is `prompt`, the next job is claimed under the same lock.
    /// Otherwise it is left for other workers until delivery is over.
    pub(super) fn finish(
        &mut self,
        failure: Option<Code>,
        panic: Option<&str>,
        retry_at: Option<Time>,
        prompt: bool,
    ) -> Finished {
        // A panic in the pool that this one is attached to spoils nothing here.
        let panic = panic.filter(|_| self.engine.settings.queue.site != Site::Attached);
        let ending = Ending { number: self.number, ran: self.started..self.ended, failure, panic, retry_at };
        let mut effects = Vec::new();
        let finished = self.engine.queue.finish(self.seat, ending, prompt.then_some(&mut self.next), &mut effects);
        if !effects.is_empty() {
            self.engine.carry_out(effects);
        }
        finished
    }

    /// Puts the job back in the queue, unless it has been told to end.
    pub(super) fn suspend(&self) -> bool {
        self.engine.update(|queue| queue.suspend(self.seat, self.number, self.started..clock::now()))
    }

    /// The time now, if it is still when the job ended and the next one is in hand.
    pub(crate) fn now(&self) -> Option<Time> {
        (self.delivered_in_no_time && matches!(self.next, Next::Run(_))).then_some(self.ended)
    }
}
