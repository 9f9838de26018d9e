//! Finding how many jobs a downstream service can take at once.
//!
//! All three algorithms compare run times with a baseline: what a job takes when nothing is
//! queued downstream. Under steady overload no such run ever happens, so a learnt baseline goes
//! stale or drifts up. So now and then the limit is halved for one window, to measure it afresh.

use std::ops::Range;

use crate::clock::Time;

/// A limit on running jobs that follows what their downstream service can take, for
/// [`Builder::adaptive_limit`](crate::Builder::adaptive_limit). It is enforced: the other jobs wait.
///
/// It takes longer runs to mean congestion, so it suits jobs of similar cost.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct AdaptiveLimit {
    algorithm: Algorithm,
    min: usize,
    max: Option<usize>,
    backoff_ratio: f64,
    smoothing: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Algorithm {
    Aimd,
    Vegas,
    Gradient2,
}

impl AdaptiveLimit {
    fn new(algorithm: Algorithm) -> Self {
        AdaptiveLimit { algorithm, min: 1, max: None, backoff_ratio: 0.7, smoothing: 0.05 }
    }

    /// Adds one while runs are within 25% of the baseline, and backs off when they are not.
    pub fn aimd() -> Self {
        AdaptiveLimit::new(Algorithm::Aimd)
    }

    /// Estimates how many jobs are queued downstream, and keeps that to a few.
    pub fn vegas() -> Self {
        AdaptiveLimit::new(Algorithm::Vegas)
    }

    /// Scales the limit by the ratio of a long average of run times to the latest.
    pub fn gradient2() -> Self {
        AdaptiveLimit::new(Algorithm::Gradient2)
    }

    /// Keeps the limit within these bounds. Default: from 1 to all that the workers can run.
    pub fn between(self, min: usize, max: usize) -> Self {
        AdaptiveLimit { min, max: Some(max), ..self }
    }

    /// What the limit is multiplied by when a job times out, and by AIMD on congestion. From 0.5
    /// to below 1. Default: 0.7.
    pub fn backoff_ratio(self, backoff_ratio: f64) -> Self {
        AdaptiveLimit { backoff_ratio, ..self }
    }

    /// The weight of one window in Gradient2's long average, above 0 and up to 1. Default: 0.05.
    pub fn smoothing(self, smoothing: f64) -> Self {
        AdaptiveLimit { smoothing, ..self }
    }

    pub(crate) fn problem(&self) -> Option<&'static str> {
        let rules = [
            (self.min > 0 && self.max.is_none_or(|max| self.min <= max), "needs bounds with 1 ≤ min ≤ max"),
            ((0.5..1.0).contains(&self.backoff_ratio), "needs a backoff ratio from 0.5 to below 1"),
            (self.smoothing > 0.0 && self.smoothing <= 1.0, "needs a smoothing above 0 and up to 1"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, problem)| problem)
    }
}

/// One run of a job.
pub(crate) struct Sample {
    pub(crate) ran: Range<Time>,
    pub(crate) in_flight: usize,
    pub(crate) timed_out: bool,
}

const INITIAL_LIMIT: f64 = 4.0;
const LEAST_SAMPLES: usize = 20;
const WINDOWS_BETWEEN_PROBES: u32 = 25;
const AIMD_TOLERANCE: f64 = 1.25;
/// How far Gradient2 moves toward its new estimate in one window.
const GRADIENT_STEP: f64 = 0.2;

/// The runs that both began and ended under the present limit.
#[derive(Default)]
struct Window {
    opened: Time,
    samples: usize,
    total_nanos: f64,
    most_in_flight: usize,
    any_timed_out: bool,
}

pub(crate) struct Limiter {
    settings: AdaptiveLimit,
    max: f64,
    limit: f64,
    baseline_nanos: Option<f64>,
    windows_since_probe: u32,
    window: Window,
}

impl Limiter {
    pub(crate) fn new(settings: &AdaptiveLimit, most_running: usize) -> Self {
        let max = settings.max.unwrap_or(most_running).max(settings.min) as f64;
        let limit = INITIAL_LIMIT.clamp(settings.min as f64, max);
        Limiter {
            settings: *settings,
            max,
            limit,
            baseline_nanos: None,
            windows_since_probe: 0,
            window: Window::default(),
        }
    }

    fn is_probing(&self) -> bool {
        self.windows_since_probe == WINDOWS_BETWEEN_PROBES
    }

    pub(crate) fn limit(&self) -> usize {
        (if self.is_probing() { self.limit / 2.0 } else { self.limit } as usize).max(self.settings.min)
    }

    pub(crate) fn observe(&mut self, sample: Sample) {
        if sample.ran.start < self.window.opened {
            return;
        }
        self.window.samples += 1;
        self.window.total_nanos += sample.ran.end.nanos_since(sample.ran.start) as f64;
        self.window.most_in_flight = self.window.most_in_flight.max(sample.in_flight);
        self.window.any_timed_out |= sample.timed_out;
        if self.window.samples >= self.limit().max(LEAST_SAMPLES) {
            let window = std::mem::replace(&mut self.window, Window { opened: sample.ran.end, ..Window::default() });
            self.close(window);
        }
    }

    fn close(&mut self, window: Window) {
        let latest = (window.total_nanos / window.samples as f64).max(1.0);
        if self.is_probing() {
            (self.baseline_nanos, self.windows_since_probe) = (Some(latest), 0);
            return;
        }
        self.windows_since_probe += 1;
        let baseline = self.baseline_nanos.get_or_insert(latest);
        let weight = if self.settings.algorithm == Algorithm::Gradient2 { self.settings.smoothing } else { 1.0 };
        *baseline += weight * (latest - *baseline).min(0.0);
        let health = (*baseline / latest).min(1.0);

        let limit = self.limit;
        let proposed = match self.settings.algorithm {
            _ if window.any_timed_out => limit * self.settings.backoff_ratio,
            Algorithm::Aimd if health * AIMD_TOLERANCE < 1.0 => limit * self.settings.backoff_ratio,
            Algorithm::Aimd => limit + 1.0,
            Algorithm::Vegas => {
                let (queued, step) = (limit * (1.0 - health), limit.log10().max(1.0));
                match queued / step {
                    ..3.0 => limit + step,
                    6.0.. => limit - step.max(queued / 4.0),
                    _ => limit,
                }
            }
            Algorithm::Gradient2 => limit + GRADIENT_STEP * (limit * health.max(0.5) + limit.sqrt() - limit),
        };
        // A limit that is far from reached has not been shown to be safe.
        let is_tested = window.most_in_flight as f64 >= limit / 2.0;
        self.limit = if is_tested { proposed } else { proposed.min(limit) }.clamp(self.settings.min as f64, self.max);
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;
    use std::collections::BinaryHeap;

    use super::*;

    /// A service that takes `knee` jobs at once at full speed and shares itself among any more,
    /// kept as busy as the limit allows. Run times vary by 10% either way.
    struct Downstream {
        limiter: Limiter,
        /// When each job ends, and when it began.
        in_flight: BinaryHeap<Reverse<(u64, u64)>>,
        now: u64,
        random: fastrand::Rng,
    }

    impl Downstream {
        fn new(limit: AdaptiveLimit) -> Self {
            let random = fastrand::Rng::with_seed(1);
            Downstream { limiter: Limiter::new(&limit, 10_000), in_flight: BinaryHeap::new(), now: 0, random }
        }

        /// Runs `jobs` jobs, and returns the mean limit over the second half of them.
        fn mean_limit(&mut self, knee: f64, base_nanos: f64, jobs: usize, demand: usize) -> f64 {
            let mut total = 0;
            for job in 0..jobs {
                while self.in_flight.len() < self.limiter.limit().min(demand) {
                    let slowdown = ((self.in_flight.len() + 1) as f64 / knee).max(1.0);
                    let nanos = base_nanos * slowdown * (0.9 + 0.2 * self.random.f64());
                    self.in_flight.push(Reverse((self.now + nanos as u64, self.now)));
                }
                let in_flight = self.in_flight.len();
                let Reverse((end, start)) = self.in_flight.pop().unwrap();
                self.now = end;
                self.limiter.observe(Sample { ran: Time(start)..Time(end), in_flight, timed_out: false });
                total += if job >= jobs / 2 { self.limiter.limit() } else { 0 };
            }
            total as f64 / (jobs / 2) as f64
        }
    }

    fn algorithms() -> [AdaptiveLimit; 3] {
        [AdaptiveLimit::aimd(), AdaptiveLimit::vegas(), AdaptiveLimit::gradient2()]
    }

    #[test]
    fn each_settles_near_the_knee_and_follows_it() {
        for limit in algorithms() {
            let mut downstream = Downstream::new(limit);
            for (knee, base_nanos) in [(40.0, 1e7), (120.0, 1e7), (20.0, 1e7), (20.0, 5e7), (60.0, 2e6)] {
                let mean = downstream.mean_limit(knee, base_nanos, 100_000, usize::MAX);
                println!("{:?}: knee {knee}, mean limit {mean:.1}", limit.algorithm);
                assert!((0.85..1.35).contains(&(mean / knee)), "{limit:?} held {mean} for a knee at {knee}");
            }
        }
    }

    #[test]
    fn an_unused_limit_does_not_grow_and_bounds_hold() {
        for limit in algorithms() {
            assert!(Downstream::new(limit).mean_limit(100.0, 1e7, 20_000, 5) < 12.0);
            assert!((9.0..=10.0).contains(&Downstream::new(limit.between(9, 10)).mean_limit(100.0, 1e7, 20_000, 50)));
        }
    }

    #[test]
    fn timeouts_cut_the_limit() {
        for limit in algorithms() {
            let mut limiter = Limiter::new(&limit, 100);
            (0..100)
                .for_each(|at| limiter.observe(Sample { ran: Time(at)..Time(at + 1), in_flight: 4, timed_out: true }));
            assert_eq!(limiter.limit(), 1);
        }
    }
}
