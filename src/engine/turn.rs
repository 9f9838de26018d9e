//! One job's time on a worker.

use super::{Engine, SharedTask};
use crate::clock::{self, Time};
use crate::queue::{Ending, Interruption, Next};

/// The job's end is counted before its caller hears of it, so a caller that has its outcome
/// finds the seat free and the stats up to date.
pub(crate) struct Turn<'a> {
    pub(super) engine: &'a Engine,
    pub(super) seat: usize,
    started: Time,
    pub(super) ended: Time,
    pub(super) delivered_in_no_time: bool,
    /// Whether the worker takes another job after this one.
    pub(crate) goes_on: bool,
    pub(crate) next: Next<SharedTask>,
}

impl<'a> Turn<'a> {
    /// `now` saves a reading of the clock, if the time is known.
    #[inline]
    pub(crate) fn new(engine: &'a Engine, seat: usize, goes_on: bool, now: Option<Time>) -> Self {
        let started = now.unwrap_or_else(|| clock::now());
        Turn { engine, seat, started, ended: started, delivered_in_no_time: false, goes_on, next: Next::Retry }
    }

    /// If delivering the outcome is `prompt`, the next job is claimed under the same lock.
    /// Otherwise it is left for other workers until delivery is over.
    pub(super) fn finish(&mut self, ending: Ending<'_>, prompt: bool) -> Option<Interruption> {
        self.goes_on &= !matches!(ending, Ending::Panicked(_));
        self.ended = clock::now();
        let finished = self.engine.queue.finish(self.seat, ending, self.started..self.ended, prompt && self.goes_on);
        let (interruption, next) = self.engine.apply(finished);
        self.next = next;
        interruption
    }

    /// The time now, if it is still when the job ended and the next one is in hand.
    pub(crate) fn now(&self) -> Option<Time> {
        (self.delivered_in_no_time && matches!(self.next, Next::Run(_))).then_some(self.ended)
    }
}
