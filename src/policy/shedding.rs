//! Keeps an overloaded pool from spending itself on jobs that are about to time out.
//!
//! When more arrives than the workers can do, the job at the front of the queue has nearly used
//! up its timeout. It starts, times out while it runs, and so does every job after it. Once that
//! has been seen, jobs with too little time left are timed out without starting.

use crate::clock::Time;

/// A job needs this many typical runs' time left, which covers how runs vary.
const MARGIN: u64 = 2;
/// Shedding ends when no job has needed it for this many typical runs.
const QUIET_RUNS: u64 = 20;

#[derive(Default)]
pub(crate) struct Shedding {
    until: Time,
}

/// Whether the wait took four fifths of the job's time or more.
fn started_late(submitted: Time, start: Time, deadline: Time) -> bool {
    deadline.nanos_since(start) <= start.nanos_since(submitted) / 4
}

impl Shedding {
    #[inline]
    pub(crate) fn is_on(&self, now: Time) -> bool {
        now < self.until
    }

    fn extend(&mut self, now: Time, typical_run_nanos: u64) {
        self.until = Time(now.0.saturating_add(typical_run_nanos.saturating_mul(QUIET_RUNS)));
    }

    /// A job that ran from `start` until `now` has missed its deadline.
    pub(crate) fn missed(&mut self, [submitted, start, deadline]: [Time; 3], now: Time, typical_run_nanos: u64) {
        if started_late(submitted, start, deadline) {
            self.extend(now, typical_run_nanos);
        }
    }

    /// Whether to give up on this job, and start the one behind it instead.
    pub(crate) fn sheds(&mut self, submitted: Time, deadline: Time, now: Time, typical_run_nanos: u64) -> bool {
        let is_hopeless = deadline.nanos_since(now) < typical_run_nanos.saturating_mul(MARGIN);
        let sheds = self.is_on(now) && is_hopeless && started_late(submitted, now, deadline);
        if sheds {
            self.extend(now, typical_run_nanos);
        }
        sheds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_sheds_only_after_a_late_start_was_wasted_and_only_hopeless_jobs() {
        let mut shedding = Shedding::default();
        let sheds = |shedding: &mut Shedding, submitted, deadline, now| {
            shedding.sheds(Time(submitted), Time(deadline), Time(now), 10)
        };
        assert!(!sheds(&mut shedding, 0, 100, 95));
        shedding.missed([0, 10, 100].map(Time), Time(105), 10);
        assert!(!sheds(&mut shedding, 10, 110, 105), "that job was slow, not late");

        shedding.missed([0, 95, 100].map(Time), Time(105), 10);
        assert!(sheds(&mut shedding, 10, 110, 105));
        assert!(!sheds(&mut shedding, 25, 125, 105), "it has time");
        assert!(!sheds(&mut shedding, 100, 110, 105), "its timeout is simply short");
        assert!(!sheds(&mut shedding, 300, 400, 395), "the overload has passed");
    }
}
