//! The job that every contender runs.

use std::convert::Infallible;
use std::hint::black_box;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use actix_workpool::{AsyncJob, Job, JobContext};
use serde::{Deserialize, Serialize};

/// A fixed amount of arithmetic. Waiting on the clock would count time that the job spent
/// descheduled as work done.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Work {
    pub number: u64,
    steps: u32,
}

static STEPS_PER_MICROSECOND: LazyLock<f64> = LazyLock::new(|| {
    let steps = 2_000_000;
    let timing = |_| {
        let began = Instant::now();
        black_box(Work { number: 0, steps }).perform();
        began.elapsed()
    };
    f64::from(steps) / (0..20).map(timing).min().unwrap().as_secs_f64() / 1e6
});

impl Work {
    pub fn empty(number: u64) -> Work {
        Work { number, steps: 0 }
    }

    pub fn lasting(number: u64, duration: Duration) -> Work {
        Work { number, steps: (*STEPS_PER_MICROSECOND * duration.as_secs_f64() * 1e6) as u32 }
    }

    pub fn perform(self) -> u64 {
        black_box((0..self.steps).fold(self.number, |x, _| (x ^ (x >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        self.expected()
    }

    pub fn expected(self) -> u64 {
        self.number + 1
    }
}

impl Job for Work {
    type State = ();
    type Output = u64;
    type Error = Infallible;

    fn run(self, _: &mut (), _: &JobContext) -> Result<u64, Infallible> {
        Ok(self.perform())
    }
}

impl AsyncJob for Work {
    type State = ();
    type Output = u64;
    type Error = Infallible;

    async fn run(self, _: &(), _: &JobContext) -> Result<u64, Infallible> {
        Ok(self.perform())
    }
}

impl actix::Message for Work {
    type Result = u64;
}
