//! The shared queue, intake and all, against a naive model on a virtual clock.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::shared::WithEffects;
use super::*;
use crate::Overflow;

/// The model does not work out when to retry.
const EVICTED: Error = Error::Evicted { retry_after: std::time::Duration::ZERO };

const WORKERS: usize = 3;

impl SharedQueue<u64> {
    pub(super) fn take_with_effects(&self, seat: usize, now: Time, look: Look) -> WithEffects<Next<Arc<u64>>, u64> {
        let mut effects = Vec::new();
        (self.take(seat, now, look, &mut effects), effects)
    }

    pub(super) fn finish_with_effects(
        &self,
        seat: usize,
        ending: Ending<'_>,
        take_next: bool,
    ) -> WithEffects<(Finished, Next<Arc<u64>>), u64> {
        let (mut next, mut effects) = (Next::Retry, Vec::new());
        ((self.finish(seat, ending, take_next.then_some(&mut next), &mut effects), next), effects)
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Submit {
        priority: i32,
        weight: usize,
        timeout: Option<u64>,
        can_wait: bool,
        /// More than one is a group.
        count: usize,
    },
    /// The worker makes its next move, if it is awake.
    Work {
        seat: usize,
        take_next: bool,
    },
    /// The worker goes on to its group's next job without the lock, if it may.
    Stint(usize),
    Cancel(prop::sample::Index),
    Pass(u64),
    Inspect,
}

fn step() -> impl Strategy<Value = Step> {
    let priority = prop_oneof![3 => Just(0), 2 => -2..3];
    let count = prop_oneof![6 => Just(1), 1 => 2..14usize];
    let submit = (priority, 0..12usize, prop::option::weighted(0.2, 0..50_000u64), any::<bool>(), count).prop_map(
        |(priority, weight, timeout, can_wait, count)| Step::Submit { priority, weight, timeout, can_wait, count },
    );
    prop_oneof![
        8 => submit,
        14 => (0..WORKERS, any::<bool>()).prop_map(|(seat, take_next)| Step::Work { seat, take_next }),
        14 => (0..WORKERS).prop_map(Step::Stint),
        1 => any::<prop::sample::Index>().prop_map(Step::Cancel),
        1 => prop_oneof![9 => 0..2_000u64, 1 => 0..400_000u64].prop_map(Step::Pass),
        1 => Just(Step::Inspect),
    ]
}

fn bounds() -> impl Strategy<Value = QueueSettings> {
    use Overflow::{DropLowestPriority, DropOldest, Reject, Wait};
    (0..12usize, 10..90usize, 1..4usize, prop::sample::select(vec![Reject, Wait, DropOldest, DropLowestPriority]))
        .prop_map(|(jobs, bytes, waiters, overflow)| QueueSettings {
            jobs,
            bytes,
            waiters,
            overflow,
            ..Settings::default().queue
        })
}

/// Plain lists, searched in full for every question. A job is known by its ticket's number.
struct Model {
    bounds: QueueSettings,
    aging_step: Option<u64>,
    ready: Vec<Terms>,
    waiters: Vec<Terms>,
    running: [Option<(Terms, Option<Interruption>)>; WORKERS],
    failed: Vec<(u64, Error)>,
}

fn weight(jobs: &[Terms]) -> usize {
    jobs.iter().map(|job| job.weight).sum()
}

fn by_priority(job: &Terms) -> (Reverse<i32>, u64) {
    (Reverse(job.ticket.priority), job.ticket.number)
}

impl Model {
    fn fits(&self, ready: &[Terms], job: &Terms) -> bool {
        ready.len() + self.running.iter().flatten().count() < self.bounds.jobs + WORKERS
            && weight(ready) + job.weight <= self.bounds.bytes
    }

    fn submit(&mut self, job: Terms, can_wait: bool) -> Result<(), &'static str> {
        if job.weight > self.bounds.bytes {
            return Err("too_large");
        }
        if job.deadline == job.submitted {
            return Err("timeout");
        }
        let mut kept = self.ready.clone();
        let mut evicted = Vec::new();
        while !self.waiters.is_empty() || !self.fits(&kept, &job) {
            let victim = match self.bounds.overflow {
                Overflow::Wait
                    if can_wait
                        && self.waiters.len() < self.bounds.waiters
                        && weight(&self.waiters) + job.weight <= self.bounds.bytes =>
                {
                    self.waiters.push(job);
                    return Ok(());
                }
                _ if self.bounds.jobs == 0 => None,
                Overflow::DropOldest => kept.iter().min_by_key(|job| job.ticket.number),
                Overflow::DropLowestPriority => kept
                    .iter()
                    .filter(|other| other.ticket.priority < job.ticket.priority)
                    .max_by_key(|job| by_priority(job)),
                _ => None,
            };
            let victim = victim.ok_or("queue_full")?.ticket;
            kept.retain(|job| job.ticket != victim);
            evicted.push((victim.number, EVICTED));
        }
        self.failed.extend(evicted);
        self.ready = kept;
        self.ready.push(job);
        Ok(())
    }

    fn interrupt(&mut self, reason: Interruption, matches: impl Fn(&Terms) -> bool) {
        for list in [&mut self.ready, &mut self.waiters] {
            self.failed
                .extend(list.extract_if(.., |job| matches(job)).map(|job| (job.ticket.number, reason.error(false))));
        }
        for (job, interruption) in self.running.iter_mut().flatten() {
            if interruption.is_none() && matches(job) {
                *interruption = Some(reason);
                self.failed.push((job.ticket.number, reason.error(true)));
            }
        }
    }

    fn promote(&mut self) {
        while self.waiters.first().is_some_and(|job| self.fits(&self.ready, job)) {
            self.ready.push(self.waiters.remove(0));
        }
    }

    fn start(&mut self, seat: usize, now: Time) -> Terms {
        self.promote();
        match self.aging_step {
            None => self.ready.sort_by_key(by_priority),
            Some(step) => self.ready.sort_by_key(|job| {
                let aged = i64::from(job.ticket.priority) * step as i64 + now.nanos_since(job.submitted) as i64;
                (Reverse(aged), job.ticket.number)
            }),
        }
        let job = self.ready.remove(0);
        self.running[seat] = Some((job, None));
        job
    }
}

struct Simulation {
    queue: SharedQueue<u64>,
    model: Model,
    now: Time,
    /// What each worker was last told, and when.
    workers: [(Next<Arc<u64>>, Time); WORKERS],
    /// When the Scheduler would next look.
    timer: Time,
    tickets: Vec<Ticket>,
    /// The numbers of each job's group. Its task is the first of them.
    groups: Vec<Range<u64>>,
    /// The last number that each worker's stint may reach.
    stints: [Option<u64>; WORKERS],
    failed: Vec<(u64, Error)>,
}

impl Simulation {
    fn new(bounds: QueueSettings, aging_step: Option<u64>) -> Self {
        let aging = aging_step.map(std::time::Duration::from_nanos);
        let settings =
            Settings { queue: bounds, aging, min_workers: WORKERS, max_workers: Some(WORKERS), ..Settings::default() };
        let queue = SharedQueue::new(Queue::new(&settings), 0);
        queue.update(|queue| (0..WORKERS).for_each(|seat| queue.worker_ready(seat, Time(0))));
        let model =
            Model { bounds, aging_step, ready: vec![], waiters: vec![], running: [None; WORKERS], failed: vec![] };
        let workers = std::array::from_fn(|_| (Next::Retry, Time(0)));
        Simulation {
            queue,
            model,
            now: Time(0),
            workers,
            timer: Time::NEVER,
            tickets: vec![],
            groups: vec![],
            stints: [None; WORKERS],
            failed: vec![],
        }
    }

    fn apply<R>(&mut self, (value, effects): (R, Vec<Effect<Arc<u64>>>)) -> R {
        for effect in effects {
            match effect {
                Effect::Wake(seat) => {
                    assert_eq!(self.workers[seat].0, Next::Park, "only sleepers are woken");
                    self.workers[seat].0 = Next::Retry;
                }
                Effect::Fail(job, Error::Evicted { .. }) => self.failed.push((job.number, EVICTED)),
                Effect::Fail(job, error) | Effect::Interrupt(job, error) => self.failed.push((job.number, error)),
                Effect::Announce(_) => {}
                Effect::ResetTimer => self.timer = self.now,
                other => panic!("unexpected {other:?}"),
            }
        }
        value
    }

    fn submit(&mut self, priority: i32, weight: usize, timeout: Option<u64>, can_wait: bool, count: usize) {
        let (first, route) = (self.tickets.len() as u64, Route { can_wait, ..Route::default() });
        let (submitted, deadline) = (self.now, timeout.map_or(Time::NEVER, |timeout| Time(self.now.0 + timeout)));
        let terms = |number| Terms { ticket: Ticket { number, priority }, weight, submitted, deadline };
        let (entry, mut verdicts) = (Entry { terms: terms(first), task: Arc::new(first) }, vec![Ok(()); count]);
        if count == 1 {
            let verdict = self.apply(self.queue.offer(entry, None, route));
            verdicts[0] = verdict.map(|accepted| assert_eq!(accepted.ticket, terms(first).ticket));
        } else {
            let on_verdict = |ticket: Ticket, verdict| verdicts[(ticket.number - first) as usize] = verdict;
            self.apply(self.queue.offer_all(|_| [Offer { entry, needs: None, count }], route, on_verdict));
        }
        for (number, verdict) in (first..).zip(verdicts) {
            self.tickets.push(terms(number).ticket);
            self.groups.push(first..first + count as u64);
            assert_eq!(verdict.map_err(|error| error.code()), self.model.submit(terms(number), can_wait));
        }
    }

    fn stint(&mut self, seat: usize) {
        let (Next::Run(Numbered { number, .. }), _) = &mut self.workers[seat] else { return };
        let followers = (self.groups[*number as usize].end - *number - 1) as usize;
        let last = *self.stints[seat].get_or_insert_with(|| *number + self.queue.begin_stint(seat, *number, followers));
        if *number < last && self.queue.advance_stint(*number) {
            *number += 1;
            assert_eq!(self.model.running[seat].unwrap().1, None, "an interrupted job succeeded");
            assert_eq!(self.model.start(seat, self.now).ticket.number, *number);
        }
    }

    fn work(&mut self, seat: usize, take_next: bool) {
        let now = self.now;
        let (next, effects) = match self.workers[seat] {
            (Next::Park, _) => return,
            (Next::Run(Numbered { number, .. }), started) => {
                // Reported as if it had started on time, since shedding has tests of its own.
                let started = self.model.running[seat]
                    .filter(|(job, _)| job.deadline < now)
                    .map_or(started, |(job, _)| job.submitted);
                let ending = Ending { number, ran: started..now, failure: None, panic: None, retry_at: None };
                let ((finished, next), effects) = self.queue.finish_with_effects(seat, ending, take_next);
                assert_eq!(
                    finished,
                    self.model.running[seat].take().unwrap().1.map_or(Finished::AsItRan, Finished::Interrupted)
                );
                self.model.promote();
                (next, effects)
            }
            (Next::Retry, _) => self.queue.take_with_effects(seat, now, Look::First),
            (Next::Gather | Next::Nap, _) => self.queue.take_with_effects(seat, now, Look::Again),
            (Next::Spin, _) if self.queue.seems_to_have_jobs() => self.queue.take_with_effects(seat, now, Look::Again),
            (Next::Host(_) | Next::Steal(_) | Next::Leave, _) => unreachable!("jobs are plain and workers stay"),
            (Next::Spin | Next::LastLook, _) => self.queue.take_with_effects(seat, now, Look::Last),
        };
        if effects.iter().any(|effect| matches!(effect, Effect::Fail(..) | Effect::Interrupt(..))) {
            self.model.interrupt(Interruption::Timeout, |job| job.deadline <= now);
        }
        if let Next::Run(job) = &next {
            let expected = self.model.start(seat, now);
            assert_eq!((job.number, *job.task), (expected.ticket.number, self.groups[job.number as usize].start));
            assert!(now < expected.deadline, "an expired job started");
        }
        (self.workers[seat], self.stints[seat]) = ((next, now), None);
        self.apply(((), effects));
    }

    fn step(&mut self, step: Step) {
        let now = self.now;
        match step {
            Step::Submit { priority, weight, timeout, can_wait, count } => {
                self.submit(priority, weight, timeout, can_wait, count)
            }
            Step::Stint(seat) => self.stint(seat),
            Step::Work { seat, take_next } => self.work(seat, take_next),
            Step::Cancel(_) if self.tickets.is_empty() => {}
            Step::Cancel(index) => {
                let ticket = *index.get(&self.tickets[self.tickets.len().saturating_sub(20)..]);
                self.apply(self.queue.update(|queue| queue.interrupt(ticket, Interruption::Cancelled)));
                self.model.interrupt(Interruption::Cancelled, |job| job.ticket == ticket);
            }
            // The timer is always late: it fires a step after it is due.
            Step::Pass(_) if self.timer <= now => {
                self.timer = self.apply(self.queue.update(|queue| queue.on_timer(now)));
                self.model.interrupt(Interruption::Timeout, |job| job.deadline <= now);
            }
            Step::Pass(nanos) => self.now.0 += nanos,
            Step::Inspect => self.compare_counts(),
        }
        self.model.promote();
        self.check_invariants();
    }

    fn compare_counts(&mut self) {
        let model = &self.model;
        let waiting = || model.ready.iter().chain(&model.waiters);
        let inspected = self.queue.inspect(|queue, submitted| {
            assert_eq!(queue.oldest_submission(), waiting().map(|job| job.submitted).min());
            assert_eq!((queue.waiting(), queue.waiting_for_room()), (waiting().count(), model.waiters.len()));
            assert_eq!(queue.waiting_bytes(), weight(&model.ready) + weight(&model.waiters));
            let (tally, in_hand) = (queue.tally(), (queue.waiting() + queue.crew().running()) as u64);
            assert_eq!(
                submitted,
                tally.refused.total() + in_hand + queue.crew().all_counts().succeeded + tally.failed.total()
            );
        });
        self.apply(inspected);
    }

    /// Without touching the queue, since any update could make up for a missed wake.
    fn check_invariants(&mut self) {
        for failed in [&mut self.failed, &mut self.model.failed] {
            failed.sort_by_key(|(job, _)| *job);
        }
        assert_eq!(mem::take(&mut self.failed), mem::take(&mut self.model.failed));

        let waiting = self.model.ready.iter().chain(&self.model.waiters);
        assert!(waiting.into_iter().all(|job| self.timer <= job.deadline.max(self.now)), "the timer would be late");

        let any = |is_match: fn(&Next<_>) -> bool| self.workers.iter().any(|(next, _)| is_match(next));
        if !self.model.ready.is_empty() && any(|next| *next == Next::Park) {
            assert!(any(|next| !matches!(next, Next::Park | Next::Run(_))), "a job waits while workers sleep");
        }
    }

    /// With nothing but the workers' own moves, every job ends and every worker falls asleep.
    fn run_dry(&mut self) {
        for turn in 0..600 {
            self.step(Step::Work { seat: turn % WORKERS, take_next: true });
        }
        assert!(self.model.ready.is_empty() && self.model.waiters.is_empty());
        assert!(self.workers.iter().all(|(next, _)| *next == Next::Park));
        self.compare_counts();
        assert_eq!(self.apply(self.queue.update(|queue| queue.deadlines.earliest())), Time::NEVER);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 250, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn behaves_like_the_model(bounds in bounds(), aging_step in prop::option::of(1..3000u64), brisk: bool,
        steps in prop::collection::vec(step(), 0..400)) {
        crate::sync::alone(move || {
            let mut simulation = Simulation::new(bounds, aging_step);
            if brisk {
                simulation.apply(simulation.queue.update(|queue| queue.make_brisk()));
            }
            steps.iter().for_each(|&step| simulation.step(step));
            simulation.run_dry();
        });
    }
}
