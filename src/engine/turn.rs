//! One job's time on a worker.

use std::ops::Range;
use std::time::Duration;

use super::courier::Wake;
use super::{Engine, SharedTask};
use crate::clock::{self, Time};
use crate::error::Code;
use crate::prefetch::Spot;
use crate::queue::{BRISK_JOB_NANOS, Ending, Finished, Next};
use crate::settings::Site;

const MOST_JOBS_IN_A_STINT: usize = 512;

/// Well within a standby's patience, for the queue hears of no start meanwhile.
const LONGEST_STINT: Duration = Duration::from_micros(25);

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
    /// How many jobs come after this one in its group, which the turn may go on to.
    pub(super) followers: usize,
    stint: Option<Stint>,
}

struct Stint {
    /// Of the jobs that have ended on it.
    runs: Vec<Range<Time>>,
    last_number: u64,
    until: Time,
    has_advanced: bool,
}

impl<'a> Turn<'a> {
    /// `now` saves a reading of the clock, if the time is known.
    #[inline]
    pub(crate) fn new(engine: &'a Engine, seat: usize, number: u64, now: Option<Time>) -> Self {
        let started = now.unwrap_or_else(clock::now);
        Turn {
            engine,
            seat,
            number,
            started,
            ended: started,
            delivered_in_no_time: false,
            next: Next::Retry,
            followers: 0,
            stint: None,
        }
    }

    /// If delivering the outcome is `prompt`, the next job is claimed under the same lock.
    /// Otherwise it is left for other workers until delivery is over.
    #[inline(always)]
    pub(super) fn finish(
        &mut self,
        failure: Option<Code>,
        panic: Option<&str>,
        retry_at: Option<Time>,
        prompt: bool,
    ) -> Finished {
        if self.followers > 0 && failure.is_none() && prompt && self.advance_stint() {
            return Finished::AsItRan;
        }
        self.finish_under_lock(failure, panic, retry_at, prompt)
    }

    #[inline(always)]
    fn advance_stint(&mut self) -> bool {
        if self.stint.is_none() && self.ended.nanos_since(self.started) < BRISK_JOB_NANOS {
            self.begin_stint();
        }
        let Some(stint) = &mut self.stint else { return false };
        stint.has_advanced =
            self.number < stint.last_number && self.ended < stint.until && self.engine.queue.advance_stint(self.number);
        stint.has_advanced
    }

    #[inline(never)]
    fn begin_stint(&mut self) {
        let len = self.engine.queue.begin_stint(self.seat, self.number, self.followers.min(MOST_JOBS_IN_A_STINT));
        let (runs, until) = (Vec::with_capacity(len as usize), self.ended.after(LONGEST_STINT));
        self.stint = Some(Stint { runs, last_number: self.number + len, until, has_advanced: false });
    }

    /// Becomes the turn of the group's next job, if `finish` has started that.
    #[inline(always)]
    pub(super) fn follow_on(&mut self) -> bool {
        let Some(stint) = self.stint.as_mut().filter(|stint| stint.has_advanced) else { return false };
        stint.runs.push(self.started..self.ended);
        self.started = if self.delivered_in_no_time { self.ended } else { clock::now() };
        self.number += 1;
        true
    }

    fn finish_under_lock(
        &mut self,
        failure: Option<Code>,
        panic: Option<&str>,
        retry_at: Option<Time>,
        prompt: bool,
    ) -> Finished {
        if let Some(stint) = self.stint.take().filter(|stint| !stint.runs.is_empty()) {
            self.engine.queue.record_stint(self.seat, &stint.runs);
        }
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

    /// `outcome` is what the caller is about to read.
    #[inline]
    pub(super) fn wake_caller(&mut self, wake: Option<Wake>, outcome: Spot) {
        self.delivered_in_no_time &= wake.is_none_or(|wake| self.engine.courier.post(wake, outcome));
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
