//! A pool's counts at one instant.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::Serialize;

use crate::WorkerNode;
use crate::clock;
use crate::engine::{Engine, SharedTask};
use crate::error::Code;
use crate::histogram::Histogram;
use crate::queue::{ByCode, Phase, Queue, Runs, Seat, Tally};

/// A pool's counts at one instant, from [`Pool::stats`](crate::Pool::stats).
///
/// In every snapshot, `submitted = refused + replayed + waiting + running + finished`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Whether the pool takes jobs.
    pub health: Health,
    /// Submissions so far, by every route.
    pub submitted: u64,
    /// Submissions that were turned away.
    pub refused: u64,
    /// Submissions that repeated a key, and joined or replayed its job.
    pub replayed: u64,
    /// Jobs that wait to start, or to be tried again.
    pub waiting: u64,
    /// Jobs on a worker, including those whose caller has left.
    pub running: u64,
    /// Jobs that entered the queue and have ended, whether or not they ran.
    pub finished: u64,
    /// The finished jobs that gave their output.
    pub succeeded: u64,
    /// The other finished jobs, by error code. Codes that have not occurred are absent.
    pub failures: BTreeMap<&'static str, u64>,
    /// The refused submissions, by error code. Codes that have not occurred are absent.
    pub refusals: BTreeMap<&'static str, u64>,
    /// The waiting jobs that still wait for room, under [`Overflow::Wait`](crate::Overflow::Wait).
    pub waiting_for_room: u64,
    /// The waiting jobs that a delay, a retry's backoff or an ordering key holds back.
    pub held: u64,
    /// How many jobs may wait.
    pub queue_capacity: u64,
    /// How full the queue is, from 0 to 1, by jobs or by bytes, whichever is more.
    pub pressure: f64,
    /// The declared weight of the waiting jobs.
    pub waiting_bytes: u64,
    /// How long the oldest waiting job has waited.
    pub oldest_waiting: Option<Duration>,
    /// How long the oldest running job has run.
    pub oldest_running: Option<Duration>,
    /// The running jobs that are past [`Builder::stuck_after`](crate::Builder::stuck_after).
    pub stuck: u64,
    /// Failed runs that were to be tried again.
    pub retries: u64,
    /// From admission, or the end of a delay or backoff, to the start. Absent until a job starts.
    pub wait_time: Option<Timing>,
    /// From the start to the return. Absent until a job returns.
    pub run_time: Option<Timing>,
    /// The share of runs that took [`Builder::slow_after`](crate::Builder::slow_after) or more.
    pub slow_share: Option<f64>,
    /// The share of the workers' time so far that they have had a job, from 0 to 1.
    pub utilisation: f64,
    /// How many jobs the [`AdaptiveLimit`](crate::AdaptiveLimit) now lets run, if there is one.
    pub concurrency_limit: Option<usize>,
    /// The least and the most workers, as last set.
    pub worker_range: RangeInclusive<usize>,
    /// Each worker's status, as in the [`Tree`](crate::Tree).
    pub each_worker: Vec<WorkerNode>,
    /// Workers that are ready for jobs or running one.
    pub workers: u64,
    /// Times that a worker has panicked, died or failed to start.
    pub worker_restarts: u64,
    /// The idempotency ledger's counts.
    pub ledger: LedgerStats,
}

/// How long jobs have taken, over the pool's life. Percentiles are within 5%, and the rest exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// How many were measured.
    pub count: u64,
    /// The mean.
    pub mean: Duration,
    /// The standard deviation.
    pub deviation: Duration,
    /// The shortest.
    pub min: Duration,
    /// The longest.
    pub max: Duration,
    /// The median.
    pub p50: Duration,
    /// The 90th percentile.
    pub p90: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// The 99.9th percentile.
    pub p999: Duration,
}

impl Timing {
    fn of(histogram: &Histogram) -> Option<Timing> {
        let duration = |nanos: f64| Duration::from_nanos(nanos as u64);
        (histogram.count > 0).then(|| {
            let [p50, p90, p99, p999] =
                [0.5, 0.9, 0.99, 0.999].map(|quantile| duration(histogram.quantile_nanos(quantile)));
            let [min, max] = [histogram.min_nanos, histogram.max_nanos].map(Duration::from_nanos);
            let [mean, deviation] = [histogram.mean_nanos(), histogram.deviation_nanos()].map(duration);
            Timing { count: histogram.count, mean, deviation, min, max, p50, p90, p99, p999 }
        })
    }
}

/// Whether a pool takes jobs and runs them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// It does.
    Ready,
    /// It takes jobs, and starts none until it is resumed.
    Paused,
    /// It takes jobs, but every worker that it may have is in a job that seems stuck.
    Stuck,
    /// It has no worker and cannot start one. It keeps trying.
    Unavailable {
        /// Why the last start failed.
        cause: String,
    },
    /// It is finishing the jobs that it accepted.
    Closing,
    /// It has closed.
    Closed,
}

impl Health {
    /// Whether a new job would be admitted, if there were room.
    pub fn takes_jobs(&self) -> bool {
        matches!(self, Health::Ready | Health::Paused | Health::Stuck)
    }

    pub(crate) fn of(queue: &Queue<SharedTask>) -> Health {
        let stuck = || {
            let jobs: HashSet<_> =
                queue.crew().runs().filter(|run| run.is_stuck).map(|run| run.terms.ticket.number).collect();
            let families = queue.crew().seats().iter().filter_map(Seat::family);
            families.filter(|root| jobs.contains(&root.ticket.number)).count()
        };
        match (queue.phase(), queue.outage()) {
            (Phase::Closing | Phase::Draining, _) => Health::Closing,
            (Phase::Stopped, _) => Health::Closed,
            (Phase::Open, Some(cause)) => Health::Unavailable { cause: cause.to_owned() },
            _ if queue.throttle().is_paused => Health::Paused,
            _ if stuck() >= *queue.size_range().end() => Health::Stuck,
            _ => Health::Ready,
        }
    }
}

/// The idempotency ledger's counts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LedgerStats {
    /// Keys held, in flight or settled.
    pub keys: u64,
    /// Repeats that now wait for a job in flight.
    pub joiners: u64,
    /// The size of the stored outcomes.
    pub stored_bytes: u64,
    /// Outcomes that went before their key, for want of room.
    pub outcomes_dropped: u64,
    /// Repeats that came while their key's job waited or ran.
    pub duplicates_in_flight: u64,
    /// Repeats that came after their key's job had ended.
    pub duplicates_settled: u64,
}

impl Stats {
    pub(crate) fn read(engine: &Engine) -> Stats {
        Stats::read_with_tally(engine).0
    }

    pub(crate) fn read_with_tally(engine: &Engine) -> (Stats, Tally, Runs) {
        let ledger = engine.keys.stats();
        let replayed = ledger.duplicates_in_flight + ledger.duplicates_settled;
        let now = clock::now();
        engine.inspect(|queue, submitted| {
            let oldest_waiting = queue.oldest_submission().map(|submitted| now.since(submitted));
            let (crew, tally, runs) = (queue.crew(), queue.tally(), queue.crew().all_counts());
            let bounds = engine.settings.queue;
            let fullness = |used: usize, limit: usize| used.min(limit.max(1)) as f64 / limit.max(1) as f64;
            let spans = crew.seats().iter().map(|seat| seat.busy_and_ready_nanos(now));
            let (busy, ready) =
                spans.fold((0.0, 1.0), |sums, spans| (sums.0 + spans.0 as f64, sums.1 + spans.1 as f64));
            let stats = Stats {
                held: queue.held() as u64,
                queue_capacity: bounds.jobs as u64,
                pressure: fullness(queue.waiting(), bounds.jobs).max(fullness(queue.waiting_bytes(), bounds.bytes)),
                stuck: crew.runs().filter(|run| run.is_stuck).count() as u64,
                retries: tally.retries,
                wait_time: Timing::of(&runs.wait_time),
                run_time: Timing::of(&runs.run_time),
                slow_share: (runs.run_time.count > 0).then(|| runs.slow as f64 / runs.run_time.count as f64),
                utilisation: (busy / ready).min(1.0),
                concurrency_limit: queue.throttle().concurrency_limit(),
                worker_range: queue.size_range(),
                each_worker: WorkerNode::all(engine, queue, now),
                health: Health::of(queue),
                submitted: submitted + replayed,
                refused: tally.refused.total(),
                replayed: replayed + tally.replayed,
                waiting: queue.waiting() as u64,
                running: crew.running() as u64,
                finished: runs.succeeded + tally.failed.total(),
                succeeded: runs.succeeded,
                failures: by_name(&tally.failed),
                refusals: by_name(&tally.refused),
                waiting_for_room: queue.waiting_for_room() as u64,
                waiting_bytes: queue.waiting_bytes() as u64,
                oldest_waiting,
                oldest_running: crew.runs().map(|run| now.since(run.started)).max(),
                workers: crew.ready() as u64,
                worker_restarts: crew.seats().iter().map(|seat| seat.restarts).sum(),
                ledger,
            };
            (stats, tally.clone(), runs)
        })
    }
}

pub(crate) fn by_name(counts: &ByCode) -> BTreeMap<&'static str, u64> {
    Code::ALL.iter().map(|&code| (code.name(), counts.get(code))).filter(|&(_, count)| count > 0).collect()
}
