//! Workers coming and going, as the queue sees it.

use std::time::Duration;

use super::{Duty, Effect, Phase, Queue};
use crate::Error;
use crate::clock::Time;
use crate::error::Code;

impl<T: Clone> Queue<T> {
    pub(crate) fn worker_starting(&mut self, seat: usize) {
        self.crew.assign(seat, Duty::Starting);
    }

    pub(crate) fn worker_spent(&mut self, seat: usize) {
        self.crew.assign(seat, Duty::Spent);
    }

    pub(crate) fn worker_backing_off(&mut self, seat: usize) {
        self.crew.assign(seat, Duty::BackingOff);
    }

    pub(crate) fn worker_ready(&mut self, seat: usize) {
        self.outage = None;
        self.crew.assign(seat, Duty::Searching);
    }

    pub(crate) fn worker_failed_to_start(&mut self, seat: usize, cause: &str, now: Time) {
        self.crew.record_failure(seat, format!("failed to start: {cause}"), now);
        self.worker_backing_off(seat);
    }

    /// The worker died outside any job's own code.
    pub(crate) fn worker_lost(&mut self, seat: usize, cause: &str, now: Time) {
        self.crew.record_failure(seat, format!("died: {cause}"), now);
        if let Some(run) = self.end_run(seat, Some(Code::WorkerLost)) {
            let error = run.interruption.map_or(Error::WorkerLost, |reason| reason.error(true));
            self.effects.push(Effect::Fail(run.task, error));
        }
    }

    /// The worker's thread has ended. Unless it was retired, it is replaced.
    pub(crate) fn worker_exited(&mut self, seat: usize) {
        let retired = self.crew.seats()[seat].duty() == Duty::Retiring || self.phase == Phase::Stopped;
        self.crew.assign(seat, if retired { Duty::Vacant } else { Duty::Starting });
    }

    /// Starts keep failing. With no worker left, callers are told so.
    pub(crate) fn starts_keep_failing(&mut self, cause: &str) {
        if self.crew.ready() == 0 {
            self.outage = Some(cause.to_owned());
            self.fail_all_waiting(&Error::Unavailable { cause: cause.to_owned() });
        }
    }

    /// Stops retrying starts that neither the minimum nor any waiting job calls for.
    pub(crate) fn abandon_needless_starts(&mut self, min_workers: usize) {
        while self.waiting() == 0 && self.crew.ready() >= min_workers.max(1) {
            let Some(seat) = self.crew.with_duty(Duty::BackingOff).next() else { break };
            self.crew.assign(seat, Duty::Vacant);
        }
    }

    /// Marks workers that have been parked for `timeout` as retiring, down to the minimum.
    /// Returns them, and when to look again.
    pub(crate) fn retire_idle(&mut self, min_workers: usize, timeout: Duration, now: Time) -> (Vec<usize>, Time) {
        let mut retired = Vec::new();
        while self.crew.ready() > min_workers {
            match self.crew.longest_parked() {
                Some((seat, since)) if since.after(timeout) <= now && self.waiting() == 0 => {
                    self.crew.assign(seat, Duty::Retiring);
                    retired.push(seat);
                }
                Some((_, since)) if self.waiting() == 0 => return (retired, since.after(timeout)),
                _ => return (retired, now.after(timeout)),
            }
        }
        (retired, Time::NEVER)
    }
}
