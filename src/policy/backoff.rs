//! Paces attempts to start workers after one has failed.
//!
//! The pace is the pool's, not each worker's: what fails a factory is usually shared, such as a
//! database, and should see one probe at a time however large the pool is.

use std::time::Duration;

use crate::clock::Time;

const FIRST_DELAY: Duration = Duration::from_millis(25);
const LONGEST_DELAY: Duration = Duration::from_secs(3);
const FAILURES_FOR_OUTAGE: u32 = 3;

/// `jitter`, from 0 to 1, places the delay between half and all of its nominal length.
pub(crate) fn doubling_delay(first: Duration, longest: Duration, doublings: u32, jitter: f64) -> Duration {
    let nominal = first.saturating_mul(2u32.saturating_pow(doublings)).min(longest);
    nominal - (nominal / 2).mul_f64(1.0 - jitter)
}

#[derive(Default)]
pub(crate) struct Backoff {
    failures_in_a_row: u32,
    attempts_under_way: usize,
    next_attempt: Time,
}

impl Backoff {
    /// When the next attempt may begin; never, while a probe's result is awaited.
    pub(crate) fn next_attempt(&self) -> Time {
        match (self.failures_in_a_row, self.attempts_under_way) {
            (0, _) => Time::default(),
            (_, 0) => self.next_attempt,
            _ => Time::NEVER,
        }
    }

    pub(crate) fn began(&mut self) {
        self.attempts_under_way += 1;
    }

    pub(crate) fn succeeded(&mut self) {
        self.attempts_under_way -= 1;
        self.forget_failures();
    }

    pub(crate) fn failed(&mut self, now: Time, jitter: f64) {
        self.next_attempt = now.after(doubling_delay(FIRST_DELAY, LONGEST_DELAY, self.failures_in_a_row, jitter));
        self.attempts_under_way -= 1;
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
    }

    pub(crate) fn forget_failures(&mut self) {
        self.failures_in_a_row = 0;
    }

    /// Whether starts have failed often enough, with none still able to succeed, to tell callers.
    pub(crate) fn is_outage(&self) -> bool {
        self.failures_in_a_row >= FAILURES_FOR_OUTAGE && self.attempts_under_way == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_seconds_of_failure_cost_at_most_twenty_attempts() {
        for jitter in [0.0, 0.5, 1.0] {
            let mut backoff = Backoff::default();
            let mut attempts = 0;
            while backoff.next_attempt() < Time(0).after(Duration::from_secs(10)) {
                let now = backoff.next_attempt();
                backoff.began();
                backoff.failed(now, jitter);
                attempts += 1;
                assert_eq!(backoff.is_outage(), attempts >= 3);
                assert!(backoff.next_attempt().since(now) <= LONGEST_DELAY);
            }
            assert!((8..=20).contains(&attempts), "{attempts} attempts");
        }
    }

    #[test]
    fn one_probe_at_a_time_until_one_succeeds() {
        let mut backoff = Backoff::default();
        backoff.began();
        backoff.failed(Time(0), 1.0);
        assert_eq!(backoff.next_attempt(), Time(0).after(FIRST_DELAY));
        backoff.began();
        assert_eq!(backoff.next_attempt(), Time::NEVER);
        backoff.succeeded();
        backoff.began();
        assert_eq!(backoff.next_attempt(), Time(0));
    }
}
