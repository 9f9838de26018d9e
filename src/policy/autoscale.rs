//! Sizing the pool by latency and queue pressure.

use std::time::Duration;

use crate::clock::Time;

/// Sizes the pool by latency and queue pressure, for
/// [`Builder::autoscale`](crate::Builder::autoscale), in place of growth on demand.
///
/// Latency is a job's wait plus its run. The pool grows while its average is above the target, or
/// while more jobs wait than `ceil(workers × (1 + hysteresis))`. It shrinks while the average is
/// below the target and none waits.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Autoscale {
    pub(crate) interval: Duration,
    target: Duration,
    alpha: f64,
    hysteresis: f64,
    cooldown: Duration,
    most_up: usize,
    most_down: usize,
}

impl Default for Autoscale {
    fn default() -> Self {
        Autoscale {
            interval: Duration::from_secs(1),
            target: Duration::from_millis(50),
            alpha: 0.2,
            hysteresis: 0.2,
            cooldown: Duration::from_secs(5),
            most_up: 1,
            most_down: 1,
        }
    }
}

impl Autoscale {
    /// How often it looks. Default: 1 s.
    pub fn interval(self, interval: Duration) -> Self {
        Autoscale { interval, ..self }
    }

    /// The latency to hold. Default: 50 ms.
    pub fn target(self, target: Duration) -> Self {
        Autoscale { target, ..self }
    }

    /// The weight of the latest interval in the average, above 0 and up to 1. Default: 0.2.
    pub fn alpha(self, alpha: f64) -> Self {
        Autoscale { alpha, ..self }
    }

    /// How far the average may stray from the target, as a fraction below 1. Default: 0.2.
    pub fn hysteresis(self, hysteresis: f64) -> Self {
        Autoscale { hysteresis, ..self }
    }

    /// The least time between two changes. Default: 5 s.
    pub fn cooldown(self, cooldown: Duration) -> Self {
        Autoscale { cooldown, ..self }
    }

    /// The most workers added, and removed, in one change. A PI controller on the distance from
    /// the target decides how much of that to use. Default: 1 each.
    pub fn steps(self, up: usize, down: usize) -> Self {
        Autoscale { most_up: up, most_down: down, ..self }
    }

    pub(crate) fn problem(&self) -> Option<&'static str> {
        let rules = [
            (!self.interval.is_zero() && !self.target.is_zero(), "needs an interval and a target above zero"),
            (self.alpha > 0.0 && self.alpha <= 1.0, "needs an alpha above 0 and up to 1"),
            ((0.0..1.0).contains(&self.hysteresis), "needs a hysteresis from 0 to below 1"),
            (self.most_up > 0 && self.most_down > 0, "needs steps of at least 1"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, problem)| problem)
    }
}

/// The pool at one look.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub(crate) workers: usize,
    /// The least and the most that there may be.
    pub(crate) range: (usize, usize),
    /// Jobs that wait for a worker and nothing else.
    pub(crate) waiting: usize,
    pub(crate) running: usize,
    /// The mean latency of the jobs since the last look, if there were any.
    pub(crate) latency: Option<Duration>,
}

const PROPORTIONAL_GAIN: f64 = 0.5;
const INTEGRAL_GAIN: f64 = 0.1;

pub(crate) struct Scaler {
    settings: Autoscale,
    average_seconds: Option<f64>,
    /// The sum of the errors since the direction last changed.
    integral: f64,
    next_change: Time,
}

impl Scaler {
    pub(crate) fn new(settings: Autoscale) -> Self {
        Scaler { settings, average_seconds: None, integral: 0.0, next_change: Time(0) }
    }

    /// How many workers the pool should have.
    pub(crate) fn size_for(&mut self, load: Load, now: Time) -> usize {
        let Autoscale { target, alpha, hysteresis, cooldown, most_up, most_down, .. } = self.settings;
        // An idle pool has no latency. One whose jobs have all yet to end tells nothing new.
        let latest = load.latency.or((load.waiting + load.running == 0).then_some(Duration::ZERO));
        if let Some(latest) = latest.map(|latest| latest.as_secs_f64()) {
            self.average_seconds =
                Some(self.average_seconds.map_or(latest, |average| average + alpha * (latest - average)));
        }
        let by_latency = self.average_seconds.map_or(0.0, |average| average / target.as_secs_f64() - 1.0);
        let bearable = (load.workers as f64 * (1.0 + hysteresis)).ceil().max(1.0);
        let by_pressure = load.waiting as f64 / bearable - 1.0;
        let error = match () {
            () if by_latency > hysteresis || by_pressure > 0.0 => by_latency.max(by_pressure),
            () if by_latency < -hysteresis && load.waiting == 0 => by_latency,
            () => 0.0,
        };
        let so_far = if error * self.integral > 0.0 { self.integral } else { 0.0 };
        self.integral = (so_far + error).clamp(-1.0 / INTEGRAL_GAIN, 1.0 / INTEGRAL_GAIN);
        if error == 0.0 || now < self.next_change {
            return load.workers;
        }
        let share = (PROPORTIONAL_GAIN * error + INTEGRAL_GAIN * self.integral).abs().min(1.0);
        let step = |most: usize| (share * most as f64).ceil() as usize;
        let wanted = if error > 0.0 {
            load.workers.saturating_add(step(most_up))
        } else {
            load.workers.saturating_sub(step(most_down))
        };
        let size = wanted.clamp(load.range.0.max(1), load.range.1);
        if size != load.workers {
            self.next_change = now.after(cooldown);
        }
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Time {
        Time(0).after(Duration::from_secs(seconds))
    }

    fn load(waiting: usize, latency_millis: u64) -> Load {
        Load { workers: 10, range: (1, 99), waiting, running: 1, latency: Some(Duration::from_millis(latency_millis)) }
    }

    fn first_answer(settings: Autoscale, load: Load) -> usize {
        Scaler::new(settings).size_for(load, at(0))
    }

    #[test]
    fn it_moves_only_outside_the_band_or_under_pressure() {
        let cases = [load(0, 61), load(0, 59), load(0, 41), load(0, 39), load(1, 39), load(12, 50), load(13, 1)];
        assert_eq!(cases.map(|load| first_answer(Autoscale::default(), load)), [11, 10, 10, 9, 10, 10, 11]);
    }

    #[test]
    fn changes_are_a_cooldown_apart_and_one_spike_is_averaged_away() {
        let mut scaler = Scaler::new(Autoscale::default());
        assert_eq!([0, 1, 4, 5, 6].map(|second| scaler.size_for(load(0, 99), at(second))), [11, 10, 10, 11, 10]);
        let mut scaler = Scaler::new(Autoscale::default());
        assert_eq!([50, 95, 95].map(|millis| scaler.size_for(load(0, millis), at(0))), [10, 10, 11]);
    }

    #[test]
    fn a_change_that_the_range_forbids_starts_no_cooldown() {
        let mut scaler = Scaler::new(Autoscale::default());
        let loads = [load(0, 1), load(99, 1)].map(|load| Load { range: (10, 20), ..load });
        assert_eq!(loads.map(|load| scaler.size_for(load, at(0))), [10, 11]);
    }

    #[test]
    fn steps_grow_with_the_error_and_with_how_long_it_lasts() {
        let settings = Autoscale::default().steps(8, 4).cooldown(Duration::ZERO).alpha(1.0);
        assert_eq!([65, 100, 500, 0].map(|millis| first_answer(settings, load(0, millis))), [12, 15, 18, 7]);
        let mut scaler = Scaler::new(settings);
        let sizes: Vec<_> = (0..40).map(|second| scaler.size_for(load(0, 65), at(second))).collect();
        assert!(sizes.is_sorted() && (sizes[0], sizes[39]) == (12, 18), "{sizes:?}");
        assert_eq!(scaler.size_for(load(0, 35), at(40)), 9, "the integral does not carry across a turn");
    }

    #[test]
    fn an_idle_pool_shrinks_and_one_with_only_long_jobs_does_not() {
        let quiet = |running| Load { workers: 10, range: (1, 99), waiting: 0, running, latency: None };
        assert_eq!([0, 3].map(|running| first_answer(Autoscale::default(), quiet(running))), [9, 10]);
    }
}
