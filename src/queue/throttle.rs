//! What keeps a ready job from a free worker: a pause, a rate limit or a concurrency limit.

use crate::clock::Time;
use crate::policy::{Limiter, Rate};

#[derive(Default)]
pub(crate) struct Throttle {
    pub(crate) is_paused: bool,
    pub(super) rate: Option<Rate>,
    pub(super) limiter: Option<Limiter>,
    /// The latest time that the queue has been told.
    now: Time,
}

impl Throttle {
    pub(super) fn new(rate: Option<Rate>, limiter: Option<Limiter>) -> Self {
        Throttle { rate, limiter, ..Throttle::default() }
    }

    pub(super) fn is_on(&self) -> bool {
        self.is_paused || self.rate.is_some() || self.limiter.is_some()
    }

    pub(super) fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    pub(crate) fn concurrency_limit(&self) -> Option<usize> {
        self.limiter.as_ref().map(Limiter::limit)
    }

    /// How many jobs may start now.
    pub(super) fn room(&self, running: usize) -> usize {
        let by_rate = self.rate.as_ref().map_or(usize::MAX, |rate| rate.available(self.now));
        let by_limit = self.concurrency_limit().map_or(usize::MAX, |limit| limit.saturating_sub(running));
        if self.is_paused { 0 } else { by_rate.min(by_limit) }
    }

    pub(super) fn most_starts_per_second(&self) -> f64 {
        if self.is_paused { 0.0 } else { self.rate.as_ref().map_or(f64::MAX, Rate::per_second) }
    }

    /// When the rate limit next lets a job start, if it lets none now.
    pub(super) fn next_refill(&self) -> Option<Time> {
        self.rate.as_ref().map(Rate::next_start).filter(|&time| time > self.now)
    }

    pub(super) fn job_started(&mut self) {
        self.rate.iter_mut().for_each(|rate| rate.spend(self.now));
    }
}
