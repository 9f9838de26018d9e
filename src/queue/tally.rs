//! Counts kept under the queue's lock, so that every snapshot adds up.

use crate::error::Code;
use crate::histogram::Histogram;

#[derive(Clone, Default)]
pub(crate) struct Tally {
    /// Accepted jobs that ended without their output.
    pub(crate) failed: ByCode,
    pub(crate) refused: ByCode,
    pub(crate) retries: u64,
    /// Submissions that had a ticket by the time their key was found settled.
    pub(crate) replayed: u64,
}

/// The counts that every job adds to. Each seat has its own, so that workers share no cache line.
#[derive(Clone, Default)]
pub(crate) struct Runs {
    pub(crate) succeeded: u64,
    pub(crate) slow: u64,
    pub(crate) wait_time: Histogram,
    pub(crate) run_time: Histogram,
}

impl Runs {
    pub(super) fn plus(mut self, other: &Runs) -> Runs {
        self.succeeded += other.succeeded;
        self.slow += other.slow;
        self.wait_time.add(&other.wait_time);
        self.run_time.add(&other.run_time);
        self
    }
}

#[derive(Clone, Default)]
pub(crate) struct ByCode([u64; Code::ALL.len()]);

impl ByCode {
    pub(super) fn add(&mut self, code: Code) {
        self.0[code as usize] += 1;
    }

    pub(crate) fn get(&self, code: Code) -> u64 {
        self.0[code as usize]
    }

    pub(crate) fn total(&self) -> u64 {
        self.0.iter().sum()
    }
}
