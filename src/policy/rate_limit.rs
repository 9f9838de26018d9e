//! How often jobs may start: the generic cell rate algorithm.

use std::time::Duration;

use crate::clock::{Time, nanos};

/// How often jobs may start, for [`Builder::rate_limit`](crate::Builder::rate_limit). The others
/// wait in the queue, and hold no worker. Each retry counts as a start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct RateLimit {
    jobs: u32,
    period: Duration,
    burst: u32,
}

impl RateLimit {
    /// This many starts in each `period`, evenly spaced.
    pub fn new(jobs: u32, period: Duration) -> Self {
        RateLimit { jobs, period, burst: 1 }
    }

    /// After a quiet time, lets this many start at once. Default: 1.
    pub fn burst(self, jobs: u32) -> Self {
        RateLimit { burst: jobs, ..self }
    }

    pub(crate) fn problem(&self) -> Option<&'static str> {
        let has_a_zero = self.jobs == 0 || self.burst == 0 || self.period.is_zero();
        has_a_zero.then_some("needs jobs, a period and a burst above zero")
    }
}

/// Timers fire up to this late. Starts that fall due meanwhile are made up for, or a limit of a
/// few hundred a second could never be reached.
const TIMER_LATENESS_NANOS: u64 = 2_000_000;

pub(crate) struct Rate {
    interval_nanos: u64,
    /// How far ahead of its schedule a start may be.
    tolerance_nanos: u64,
    /// When the next start would be, were they all evenly spaced.
    scheduled: Time,
}

impl Rate {
    pub(crate) fn new(limit: &RateLimit) -> Self {
        let interval_nanos = nanos(limit.period).div_ceil(limit.jobs.into());
        Rate {
            interval_nanos,
            tolerance_nanos: interval_nanos.saturating_mul((limit.burst - 1).into()),
            scheduled: Time(0),
        }
    }

    pub(crate) fn per_second(&self) -> f64 {
        1e9 / self.interval_nanos as f64
    }

    pub(crate) fn next_start(&self) -> Time {
        Time(self.scheduled.0.saturating_sub(self.tolerance_nanos))
    }

    /// How many jobs may start at `now`, at least.
    pub(crate) fn available(&self, now: Time) -> usize {
        if now < self.next_start() {
            return 0;
        }
        (self.tolerance_nanos.saturating_sub(self.scheduled.nanos_since(now)) / self.interval_nanos + 1) as usize
    }

    pub(crate) fn spend(&mut self, now: Time) {
        let is_just_late = now.nanos_since(self.scheduled) <= TIMER_LATENESS_NANOS && self.scheduled != Time(0);
        let from = if is_just_late { self.scheduled } else { now };
        self.scheduled = Time(from.0.saturating_add(self.interval_nanos));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: u64 = 1_000_000;

    /// When jobs start if there always is one, and the timer fires on each `tick`.
    fn starts(limit: RateLimit, from: u64, until: u64, tick: u64) -> Vec<u64> {
        let (mut rate, mut starts) = (Rate::new(&limit), Vec::new());
        for now in (from..until).step_by(tick as usize) {
            while rate.available(Time(now)) > 0 {
                rate.spend(Time(now));
                starts.push((now - from) / MILLI);
            }
        }
        starts
    }

    #[test]
    fn a_burst_goes_at_once_and_the_rest_are_evenly_spaced() {
        let limit = RateLimit::new(10, Duration::from_secs(1));
        assert_eq!(starts(limit, 1, 350 * MILLI, MILLI), [0, 100, 200, 300]);
        assert_eq!(starts(limit.burst(3), 1, 250 * MILLI, MILLI), [0, 0, 0, 100, 200]);
        assert_eq!(Rate::new(&limit.burst(3)).available(Time(5000 * MILLI)), 3);
    }

    #[test]
    fn a_coarse_timer_still_reaches_a_high_rate() {
        let count = starts(RateLimit::new(50_000, Duration::from_secs(1)), 1, 1000 * MILLI + 2, MILLI).len();
        assert_eq!(count, 50_001);
    }
}
