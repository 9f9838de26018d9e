//! Waiting for a moment without going to sleep.

use std::time::Duration;

use crate::clock;

/// About what it costs to put a thread to sleep and wake it again. A thread that spins this long
/// yields, and so gives its core to any thread that wants it.
pub(crate) const BEFORE_SLEEP: Duration = Duration::from_micros(25);

/// Says whether `is_over` came true within `limit`.
pub(crate) fn spin(limit: Duration, relax: fn(), mut is_over: impl FnMut() -> bool) -> bool {
    let end = clock::now().after(limit);
    loop {
        relax();
        if is_over() {
            return true;
        } else if clock::now() >= end {
            return false;
        }
    }
}
