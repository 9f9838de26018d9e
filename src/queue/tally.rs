//! Counts kept under the queue's lock, so that every snapshot adds up.

use crate::error::Code;

#[derive(Clone, Default)]
pub(crate) struct Tally {
    /// Accepted jobs that ended without their output.
    pub(crate) failed: ByCode,
    pub(crate) refused: ByCode,
}

/// The counts that every job adds to. Each seat has its own, so that workers share no cache line.
#[derive(Clone, Default)]
pub(crate) struct Runs {
    pub(crate) succeeded: u64,
    pub(crate) wait_time: Histogram,
    pub(crate) run_time: Histogram,
}

impl Runs {
    pub(super) fn plus(mut self, other: &Runs) -> Runs {
        self.succeeded += other.succeeded;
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

/// Upper bounds in nanoseconds: 1, 2.5 and 5 times each power of ten from 1 µs to 500 s.
pub(crate) const BUCKET_BOUNDS: [u64; 27] = {
    let mut bounds = [0; 27];
    let mut index = 0;
    while index < bounds.len() {
        bounds[index] = [1000, 2500, 5000][index % 3] * 10u64.pow(index as u32 / 3);
        index += 1;
    }
    bounds
};

#[derive(Clone, Default)]
pub(crate) struct Histogram {
    pub(crate) total_nanos: u128,
    /// The last count is of durations past every bound.
    pub(crate) counts: [u64; BUCKET_BOUNDS.len() + 1],
}

impl Histogram {
    fn add(&mut self, other: &Histogram) {
        self.total_nanos += other.total_nanos;
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
    }

    #[inline]
    pub(super) fn record(&mut self, nanos: u64) {
        // Linear, because only short jobs notice the cost and they stop first.
        let bucket = BUCKET_BOUNDS.iter().take_while(|&&bound| nanos > bound).count();
        self.counts[bucket] += 1;
        self.total_nanos += u128::from(nanos);
    }
}
