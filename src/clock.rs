//! Time as a plain number, so that policy logic runs as well on a virtual clock.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Nanoseconds since the process first read the clock.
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
pub(crate) fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// The processor's counter is three times cheaper to read than the system's clock, but it drifts,
/// and jumps when a machine is suspended. So it only measures the short time since this thread
/// last read the system's clock.
const LONGEST_EXTRAPOLATION_NANOS: u64 = 1_000_000;

static CLOCKS: LazyLock<(Instant, quanta::Clock)> = LazyLock::new(|| (Instant::now(), quanta::Clock::new()));

thread_local! {
    /// The counter and the time, at this thread's last reading of the system's clock.
    static ANCHOR: Cell<(u64, Time)> = const { Cell::new((u64::MAX, Time(0))) };
}

/// Readings on different threads can disagree by a fraction of a microsecond.
#[inline]
#[cfg_attr(test, allow(unreachable_code))]
pub(crate) fn now() -> Time {
    #[cfg(test)]
    return crate::sync::now();
    let (epoch, counter) = &*CLOCKS;
    let (count, (anchor_count, anchor_time)) = (counter.raw(), ANCHOR.get());
    let since_anchor = counter.delta_as_nanos(anchor_count, count);
    if count >= anchor_count && since_anchor < LONGEST_EXTRAPOLATION_NANOS {
        return Time(anchor_time.0 + since_anchor);
    }
    let now = Time(nanos(epoch.elapsed()));
    ANCHOR.set((counter.raw(), now));
    now
}
