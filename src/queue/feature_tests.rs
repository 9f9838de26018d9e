//! Every feature of the queue at once, on a virtual clock, against the promises that each makes.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::error::Code;
use crate::{AdaptiveLimit, Overflow, RateLimit};

const ASYNC_JOBS_PER_WORKER: usize = 3;
const MOST_WORKERS: usize = 4;

struct Job {
    terms: Terms,
    needs: Needs,
    has_ended: bool,
}

/// A worker's thread, which does only what the queue has told it.
#[derive(Default)]
struct Worker {
    /// `None` while it builds its state.
    next: Option<Next<Arc<u64>>>,
    hosted: Vec<u64>,
}

impl Worker {
    fn jobs(&self) -> Vec<u64> {
        let blocking = if let Some(Next::Run(job)) = &self.next { Some(job.number) } else { None };
        self.hosted.iter().copied().chain(blocking).collect()
    }
}

struct Simulation {
    queue: SharedQueue<u64>,
    random: Rng,
    now: Time,
    timer: Time,
    is_supervisor_called: bool,
    is_paused: bool,
    workers: BTreeMap<usize, Worker>,
    jobs: BTreeMap<u64, Job>,
    submitted: u64,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut settings = Settings { min_workers: random.usize(0..3), max_workers: Some(3), ..Settings::default() };
        (settings.queue.jobs, settings.queue.bytes) = (random.usize(0..16), random.usize(20..200));
        (settings.queue.jobs_per_worker, settings.queue.async_jobs_per_worker) = (2, ASYNC_JOBS_PER_WORKER);
        let policies = [Overflow::Reject, Overflow::Wait, Overflow::DropOldest, Overflow::DropLowestPriority];
        settings.queue.overflow = random.choice(policies).unwrap();
        settings.aging = random.bool().then_some(Duration::from_micros(1));
        settings.recycle_after = random.bool().then_some(3);
        settings.rate_limit = (random.u8(..4) == 0).then(|| RateLimit::new(1, Duration::from_millis(3)).burst(2));
        settings.adaptive_limit = (random.u8(..4) == 0).then(|| AdaptiveLimit::aimd().between(1, 2));
        let mut queue = Queue::new(&settings);
        if random.bool() {
            queue.make_brisk();
        }
        Simulation {
            queue: SharedQueue::new(queue, 0),
            random,
            now: Time(1),
            timer: Time::NEVER,
            is_supervisor_called: true,
            is_paused: false,
            workers: BTreeMap::new(),
            jobs: BTreeMap::new(),
            submitted: 0,
        }
    }

    fn apply<R>(&mut self, (value, effects): (R, Vec<Effect<Arc<u64>>>)) -> R {
        for effect in effects {
            match effect {
                Effect::Wake(seat) => {
                    let next = &mut self.workers.get_mut(&seat).unwrap().next;
                    assert_eq!(next.replace(Next::Retry), Some(Next::Park), "only sleepers are woken");
                }
                Effect::Fail(job, _) => self.end(job.number),
                Effect::ResetTimer => self.timer = self.now,
                Effect::Supervise => self.is_supervisor_called = true,
                _ => {}
            }
        }
        value
    }

    fn update<R>(&mut self, change: impl FnOnce(&mut Queue<Arc<u64>>) -> R) -> R {
        self.apply(self.queue.update(change))
    }

    fn end(&mut self, number: u64) {
        assert!(!mem::replace(&mut self.jobs.get_mut(&number).unwrap().has_ended, true), "job {number} ended twice");
    }

    fn submit(&mut self) {
        let (random, now) = (&mut self.random, self.now);
        let mut sometimes = |upper: u64| (random.u8(..4) == 0).then(|| random.u64(..upper));
        let digest = |name: u64| KeyDigest::of(&name.to_le_bytes());
        let owner =
            sometimes(4).map(|seat| Owner::Worker(seat as usize)).or(sometimes(3).map(digest).map(Owner::Tenant));
        let needs = Needs {
            is_keyed: false,
            owner: owner.unwrap_or_default(),
            owner_is_preference: matches!(owner, Some(Owner::Worker(_))) && sometimes(1).is_some(),
            not_before: sometimes(5_000_000).map(|delay| Time(now.0 + delay)),
            ordering_key: sometimes(2).map(digest),
            run_timeout: sometimes(2_000_000).map(Duration::from_nanos),
            is_async: sometimes(1).is_some(),
        };
        let terms = Terms {
            ticket: Ticket { number: self.submitted, priority: sometimes(3).unwrap_or(0) as i32 },
            weight: sometimes(20).unwrap_or(0) as usize,
            submitted: now,
            deadline: sometimes(20_000_000).map_or(Time::NEVER, |timeout| Time(now.0 + timeout)),
        };
        self.submitted += 1;
        let route = Route { can_wait: random.bool(), ..Route::default() };
        let entry = Entry { terms, task: Arc::new(terms.ticket.number) };
        let offered = self.queue.offer(entry, Some(&needs).filter(|needs| **needs != Needs::default()), route);
        if self.apply(offered).is_ok() {
            self.jobs.insert(terms.ticket.number, Job { terms, needs, has_ended: false });
        }
    }

    fn check_start(&self, seat: usize, number: u64, is_async: bool) {
        let Job { terms, needs, has_ended } = &self.jobs[&number];
        assert!(!has_ended && !self.is_paused && self.now < terms.deadline && needs.is_async == is_async);
        assert!(needs.not_before.is_none_or(|time| time <= self.now));
        assert!(needs.owner_is_preference || !matches!(needs.owner, Owner::Worker(aimed_at) if aimed_at != seat));
        assert!(self.workers[&seat].hosted.len() < if is_async { ASYNC_JOBS_PER_WORKER } else { 1 });
        assert!(self.workers.values().all(|worker| !worker.jobs().contains(&number)));
        let mut earlier = self.jobs.range(..number).map(|(_, job)| job);
        assert!(
            needs.ordering_key.is_none()
                || earlier.all(|job| job.has_ended || job.needs.ordering_key != needs.ordering_key)
        );
    }

    /// Ends a run, which may fail, panic or ask for a retry.
    fn finish(&mut self, seat: usize, number: u64, take_next: bool) -> Next<Arc<u64>> {
        let fails = self.random.u8(..4) == 0;
        let retry_at = (fails && self.random.bool()).then(|| Time(self.now.0 + self.random.u64(..2_000_000)));
        let panic = (fails && self.random.u8(..4) == 0).then_some("bad");
        let ending =
            Ending { number, ran: self.now..self.now, failure: fails.then_some(Code::Failed), panic, retry_at };
        let ((finished, next), effects) = self.queue.finish_with_effects(seat, ending, take_next && !fails);
        match finished {
            Finished::NotYet => self.jobs.get_mut(&number).unwrap().needs.not_before = retry_at,
            _ => self.end(number),
        }
        self.apply((next, effects))
    }

    /// The worker makes its next move. Says whether it had one.
    fn work(&mut self, seat: usize) -> bool {
        let now = self.now;
        let Some(worker) = self.workers.get_mut(&seat) else { return false };
        let is_hosting = !worker.hosted.is_empty();
        let next = match worker.next.replace(Next::Retry) {
            None => {
                self.update(|queue| queue.worker_ready(seat, now));
                Next::Retry
            }
            Some(Next::Leave) => {
                self.workers.remove(&seat);
                self.update(|queue| queue.worker_exited(seat, now));
                self.is_supervisor_called = true;
                return true;
            }
            Some(Next::Park) if !is_hosting => {
                worker.next = Some(Next::Park);
                return false;
            }
            Some(Next::Park) => {
                let number = worker.hosted.swap_remove(self.random.usize(..worker.hosted.len()));
                self.finish(seat, number, false)
            }
            Some(Next::Run(job)) => self.finish(seat, job.number, true),
            Some(Next::Retry) if !is_hosting => self.apply(self.queue.take_with_effects(seat, now, Look::First)),
            Some(Next::Gather | Next::Nap) => self.apply(self.queue.take_with_effects(seat, now, Look::Again)),
            Some(_) => self.apply(self.queue.take_with_effects(seat, now, Look::Last)),
        };
        if let Next::Run(job) | Next::Host(job) = &next {
            self.check_start(seat, job.number, matches!(next, Next::Host(_)));
        }
        let worker = self.workers.get_mut(&seat).unwrap();
        assert!(worker.hosted.is_empty() || matches!(next, Next::Host(_) | Next::Retry | Next::Park));
        worker.next = Some(match next {
            Next::Host(job) => {
                worker.hosted.push(job.number);
                Next::Retry
            }
            next => next,
        });
        true
    }

    fn supervise(&mut self) -> bool {
        if !mem::take(&mut self.is_supervisor_called) {
            return false;
        }
        for seat in self.update(|queue| queue.crew().with_duty(Duty::Starting).collect::<Vec<_>>()) {
            if !self.workers.contains_key(&seat) && self.update(|queue| queue.worker_starting(seat)) {
                self.workers.insert(seat, Worker::default());
            }
        }
        true
    }

    fn fire_timer(&mut self) {
        let now = self.now;
        if self.timer <= now {
            self.timer = Time::NEVER;
            self.timer = self.update(|queue| queue.on_timer(now)).min(self.timer);
        }
    }

    fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.update(|queue| queue.set_paused(is_paused));
    }

    fn control(&mut self) {
        let (now, seat, max) = (self.now, self.random.usize(..MOST_WORKERS), self.random.usize(1..=MOST_WORKERS));
        let min = self.random.usize(..=max);
        match self.random.u8(..8) {
            0 => self.set_paused(true),
            1 | 2 => self.set_paused(false),
            3 => self.update(|queue| queue.resize(min..=max)),
            4 => self.update(|queue| {
                if queue.has_worker(seat) && queue.can_spare_a_worker() {
                    queue.retire_worker(seat);
                }
            }),
            5 => _ = self.update(|queue| queue.retire_idle(Duration::ZERO, now)),
            6 => self.update(|queue| queue.replace_workers()),
            _ => self.update(|queue| queue.cancel_all()),
        }
    }

    fn step(&mut self) {
        match self.random.u8(..100) {
            0..25 => self.submit(),
            roll @ 25..80 => _ = self.work(usize::from(roll) % (MOST_WORKERS + 1)),
            80..85 => _ = self.supervise(),
            85..90 => self.now.0 += self.random.u64(..1_000_000),
            90..94 => self.fire_timer(),
            94..98 => {
                if let Some(ticket) = self.random.choice(self.jobs.values()).map(|job| job.terms.ticket) {
                    self.update(|queue| queue.interrupt(ticket, Interruption::Cancelled));
                }
            }
            _ => self.control(),
        }
    }

    /// With nothing but what the queue itself asks for, every job ends and nothing is left over.
    fn run_dry(&mut self) {
        self.set_paused(false);
        loop {
            let seats: Vec<_> = self.workers.keys().copied().collect();
            if !seats.into_iter().fold(self.supervise(), |moved, seat| self.work(seat) | moved) {
                if self.timer == Time::NEVER {
                    break;
                }
                self.now = self.now.max(self.timer);
                self.fire_timer();
            }
        }
        let unended: HashSet<_> =
            self.jobs.iter().filter(|(_, job)| !job.has_ended).map(|(number, _)| number).collect();
        assert!(unended.is_empty(), "{unended:?} never ended");
        let (submitted, workers) = (self.submitted, self.workers.len());
        self.update(|queue| {
            assert!(queue.notes.is_empty() && queue.chains.is_empty() && queue.lanes.owners().len() == 1);
            assert_eq!((queue.waiting(), queue.waiting_bytes(), queue.deadlines.earliest()), (0, 0, Time::NEVER));
            assert!(queue.crew.size() == workers && queue.size_range().contains(&workers));
            assert_eq!(queue.crew.room(MOST_WORKERS, Some(2)), 2 * MOST_WORKERS);
            let ended = queue.tally.refused.total() + queue.tally.failed.total() + queue.crew.all_counts().succeeded;
            assert_eq!(ended, submitted);
        });
    }
}

#[test]
fn every_job_ends_once_and_starts_only_when_and_where_it_may() {
    // `SEEDS=200000` searches further.
    for seed in 0..std::env::var("SEEDS").map_or(1000, |seeds| seeds.parse().unwrap()) {
        let simulate = move || {
            let mut simulation = Simulation::new(seed);
            (0..600).for_each(|_| simulation.step());
            simulation.run_dry();
        };
        assert!(crate::contain::contain(|| crate::sync::alone(simulate)).is_ok(), "seed {seed}");
    }
}
