//! A pool's counts at one instant.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::clock;
use crate::engine::Engine;
use crate::error::Code;
use crate::queue::{ByCode, Phase, Runs, Tally};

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
    /// Jobs that have not started yet.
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
    /// The declared weight of the waiting jobs.
    pub waiting_bytes: u64,
    /// How long the oldest waiting job has waited.
    pub oldest_waiting: Option<Duration>,
    /// How long the oldest running job has run.
    pub oldest_running: Option<Duration>,
    /// Workers that are ready for jobs or running one.
    pub workers: u64,
    /// Times that a worker has panicked, died or failed to start.
    pub worker_restarts: u64,
    /// The idempotency ledger's counts.
    pub ledger: LedgerStats,
}

/// Whether a pool takes jobs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// It does.
    Ready,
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
            let (crew, tally, runs) = (queue.crew(), queue.tally(), queue.crew().all_runs());
            let stats = Stats {
                health: match (queue.phase(), queue.outage()) {
                    (Phase::Open, None) => Health::Ready,
                    (Phase::Open, Some(cause)) => Health::Unavailable { cause: cause.to_owned() },
                    (Phase::Closing | Phase::Draining, _) => Health::Closing,
                    (Phase::Stopped, _) => Health::Closed,
                },
                submitted: submitted + replayed,
                refused: tally.refused.total(),
                replayed,
                waiting: queue.waiting() as u64,
                running: crew.running() as u64,
                finished: runs.succeeded + tally.failed.total(),
                succeeded: runs.succeeded,
                failures: by_name(&tally.failed),
                refusals: by_name(&tally.refused),
                waiting_for_room: queue.waiting_for_room() as u64,
                waiting_bytes: queue.waiting_bytes() as u64,
                oldest_waiting,
                oldest_running: crew.seats().iter().filter_map(|seat| Some(now.since(seat.run()?.started))).max(),
                workers: crew.ready() as u64,
                worker_restarts: crew.seats().iter().map(|seat| seat.restarts).sum(),
                ledger,
            };
            (stats, tally.clone(), runs)
        })
    }
}

fn by_name(counts: &ByCode) -> BTreeMap<&'static str, u64> {
    Code::ALL.iter().map(|&code| (code.name(), counts.get(code))).filter(|&(_, count)| count > 0).collect()
}
