//! When a failed job runs again.

use std::fmt::{self, Debug};
use std::sync::Arc;
use std::time::Duration;

use super::backoff::doubling_delay;
use crate::Error;

type Predicate<E> = Arc<dyn Fn(&Error<E>) -> bool + Send + Sync>;

/// When a failed job runs again, for [`Submit::retry`](crate::Submit::retry). `E` is the job's
/// own error type.
///
/// A job that is backing off holds no worker. Its caller hears only of the last attempt.
#[must_use]
pub struct Retry<E> {
    pub(crate) attempts: u32,
    pub(crate) first_delay: Duration,
    pub(crate) longest_delay: Duration,
    pub(crate) has_jitter: bool,
    pub(crate) predicate: Option<Predicate<E>>,
}

impl<E> Retry<E> {
    /// Runs the job up to this many times in all, for as long as it returns its own error. The
    /// delay doubles from 100 ms to 10 s, and jitter takes up to half off.
    pub fn attempts(attempts: u32) -> Self {
        let (first_delay, longest_delay) = (Duration::from_millis(100), Duration::from_secs(10));
        Retry { attempts, first_delay, longest_delay, has_jitter: true, predicate: None }
    }

    /// Waits `first` after the first failure, and twice as long after each, up to `longest`.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Retry { first_delay: first, longest_delay: longest, ..self }
    }

    /// Waits for exactly the nominal delays. Jobs that failed together then retry together.
    pub fn without_jitter(self) -> Self {
        Retry { has_jitter: false, ..self }
    }

    /// Retries only where `predicate` says so. It also sees [`Error::Panicked`] and a process's
    /// [`Error::WorkerLost`], so it can ask for those to be retried. Timeouts and cancellations are final.
    pub fn when(self, predicate: impl Fn(&Error<E>) -> bool + Send + Sync + 'static) -> Self {
        Retry { predicate: Some(Arc::new(predicate)), ..self }
    }

    pub(crate) fn has_attempts_after(&self, attempt: u32) -> bool {
        attempt < self.attempts
    }

    /// How long to wait after attempt number `attempt` has ended in `error`, if another follows.
    pub(crate) fn delay(&self, attempt: u32, error: &Error<E>, jitter: f64) -> Option<Duration> {
        let is_wanted = self
            .predicate
            .as_ref()
            .map_or(matches!(error, Error::Failed(_) | Error::FailedElsewhere { .. }), |predicate| predicate(error));
        let jitter = if self.has_jitter { jitter } else { 1.0 };
        is_wanted.then(|| doubling_delay(self.first_delay, self.longest_delay, attempt - 1, jitter))
    }
}

impl<E> Clone for Retry<E> {
    fn clone(&self) -> Self {
        Retry { predicate: self.predicate.clone(), ..*self }
    }
}

impl<E> Debug for Retry<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retry")
            .field("attempts", &self.attempts)
            .field("first_delay", &self.first_delay)
            .field("longest_delay", &self.longest_delay)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_longest_and_jitter_takes_up_to_half() {
        let millis =
            |retry: &Retry<()>, attempt, jitter| retry.delay(attempt, &Error::Failed(()), jitter).unwrap().as_millis();
        let retry = Retry::attempts(u32::MAX);
        assert_eq!([1, 2, 3, 8, u32::MAX].map(|attempt| millis(&retry, attempt, 1.0)), [100, 200, 400, 10_000, 10_000]);
        assert_eq!((millis(&retry, 2, 0.0), millis(&retry.clone().without_jitter(), 2, 0.0)), (100, 200));
        assert_eq!(millis(&retry.backoff(Duration::MAX, Duration::MAX), 9, 1.0), Duration::MAX.as_millis());
    }
}
