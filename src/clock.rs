//! Time as a plain number, so that policy logic runs as well on a virtual clock.

use std::time::{Duration, Instant};

/// Nanoseconds since the pool started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(crate) u64);

impl Time {
    /// Later than any reading of the clock.
    pub(crate) const NEVER: Time = Time(u64::MAX);

    /// Saturates at [`Time::NEVER`], because users write `Duration::MAX` for "no limit".
    #[inline]
    pub(crate) fn after(self, duration: Duration) -> Time {
        Time(self.0.saturating_add(nanos(duration)))
    }

    #[inline]
    pub(crate) fn nanos_since(self, earlier: Time) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    pub(crate) fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }
}

#[inline]
fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    epoch: Instant,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Clock { epoch: Instant::now() }
    }

    #[inline]
    pub(crate) fn now(&self) -> Time {
        Time(nanos(self.epoch.elapsed()))
    }
}
