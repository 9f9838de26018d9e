//! What the Supervisor reports: the supervision tree, and how a pool closed.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::clock::Time;
use crate::engine::{Desk, Engine, SharedTask};
use crate::queue::{Duty, Queue, Seat};
use crate::wire::Codec;
use crate::{JobId, Stats};

/// The supervision tree, the answer to [`GetTree`](crate::GetTree).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Tree {
    /// The pool's name.
    pub pool: String,
    /// The root.
    pub supervisor: ActorNode,
    /// The actor behind the pool address.
    pub scheduler: ActorNode,
    /// The actor that expires idempotency keys.
    pub ledger: ActorNode,
    /// The workers, by id. One that has retired is listed only if it ever failed.
    pub workers: Vec<WorkerNode>,
}

/// The Supervisor, Scheduler or Ledger in a [`Tree`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ActorNode {
    /// What the actor is doing.
    pub state: ActorState,
    /// Times that it has died and been restarted.
    pub restarts: u64,
    /// Its latest death.
    pub last_failure: Option<LastFailure>,
}

/// A worker in a [`Tree`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct WorkerNode {
    /// A restart keeps it. A new worker gets the lowest that is free.
    pub id: usize,
    /// What the worker is doing.
    pub state: ActorState,
    /// The blocking job that it runs or whose children it has stolen, or its oldest async job.
    pub job: Option<RunningJob>,
    /// The jobs that it runs, and those that wait for it in particular.
    pub load: usize,
    /// The runs that have ended in its place, across restarts.
    pub jobs_run: u64,
    /// A moving average of their run times.
    pub typical_run_time: Option<Duration>,
    /// The nested jobs that it has started.
    pub children_run: u64,
    /// The nested jobs that it has taken from other workers.
    pub steals: u64,
    /// Times that it has gone to sleep, for want of jobs or to wait for its children.
    pub parks: u64,
    /// How long ago it last started or ended a job.
    pub last_active: Option<Duration>,
    /// Times that it has panicked, died or failed to start. Recycling does not count.
    pub restarts: u64,
    /// The latest of those.
    pub last_failure: Option<LastFailure>,
    /// The process that runs its jobs, if that is another.
    pub process: Option<Arc<ProcessNode>>,
}

/// A worker's process, and what was agreed with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProcessNode {
    /// The process's id.
    pub pid: u32,
    /// The protocol's version.
    pub version: u8,
    /// The codec of the frames.
    pub codec: Codec,
    /// The jobs that it announced.
    pub jobs: Vec<String>,
    /// The protocol's optional features that are in use.
    pub features: Vec<String>,
}

/// What an actor is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ActorState {
    /// A worker is building its state, or is about to be replaced.
    Starting,
    /// A worker waits for its next attempt to start.
    BackingOff,
    /// A worker is ready and has no job.
    Idle,
    /// A worker runs a job, or another actor handles its messages.
    Running,
    /// The actor is ending.
    Stopping,
    /// A worker has ended and is not replaced.
    Stopped,
}

/// Why and when an actor last failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LastFailure {
    /// The text of the panic or error.
    pub cause: String,
    /// How long ago.
    pub age: Duration,
}

/// A job on a worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RunningJob {
    /// The job's type name.
    pub name: &'static str,
    /// The job's correlation id.
    pub id: JobId,
    /// The id of its worker.
    pub worker: usize,
    /// How long it has run.
    pub age: Duration,
}

/// How a pool closed, from [`Pool::close`](crate::Pool::close) or
/// [`Pool::shutdown`](crate::Pool::shutdown).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CloseReport {
    /// Jobs that outlasted the grace and did not return when told to. Their callers got `closed`.
    /// Those in worker processes have been killed since.
    pub still_running: Vec<RunningJob>,
    /// Worker threads that have not ended, because they are stuck in a job, a state factory or a
    /// `Drop`. A thread cannot be killed; each ends when its code returns.
    pub workers_left: usize,
    /// The final counts. Jobs that the close cut short are among the `failures`, as `closed`.
    pub stats: Stats,
}

impl LastFailure {
    pub(crate) fn new((at, cause): &(Time, String), now: Time) -> Self {
        LastFailure { cause: cause.clone(), age: now.since(*at) }
    }
}

impl RunningJob {
    pub(crate) fn new(task: &SharedTask, number: u64, worker: usize, age: Duration) -> Self {
        RunningJob { name: task.name(), id: task.id(number), worker, age }
    }

    /// The jobs in `seat`, which has this id, or the one that it helps.
    pub(crate) fn all_in(worker: usize, seat: &Seat<SharedTask>, now: Time) -> impl Iterator<Item = RunningJob> {
        let runs = seat.runs().iter().map(|run| (&run.task, run.terms, run.started));
        let all = runs.chain(seat.helping.iter().map(|help| (&help.root, help.terms, help.since)));
        all.map(move |(task, terms, since)| RunningJob::new(task, terms.ticket.number, worker, now.since(since)))
    }
}

impl WorkerNode {
    pub(crate) fn all(engine: &Engine, queue: &Queue<SharedTask>, now: Time) -> Vec<WorkerNode> {
        let listed = queue
            .crew()
            .seats()
            .iter()
            .enumerate()
            .filter(|(_, seat)| seat.duty() != Duty::Vacant || seat.restarts > 0);
        listed.map(|(id, seat)| WorkerNode::new(id, seat, &engine.desk(id), queue.waiting_for(id), now)).collect()
    }

    pub(crate) fn takes_jobs(&self) -> bool {
        matches!(self.state, ActorState::Starting | ActorState::Idle | ActorState::Running)
    }

    fn new(id: usize, seat: &Seat<SharedTask>, desk: &Desk, waiting: usize, now: Time) -> Self {
        let state = match seat.duty() {
            Duty::Vacant => ActorState::Stopped,
            _ if seat.is_retiring => ActorState::Stopping,
            // It is replaced as soon as it has gone.
            Duty::Starting | Duty::Leaving => ActorState::Starting,
            Duty::BackingOff => ActorState::BackingOff,
            _ if seat.is_occupied() => ActorState::Running,
            _ => ActorState::Idle,
        };
        let jobs_run = seat.counts.run_time.count;
        WorkerNode {
            id,
            state,
            job: RunningJob::all_in(id, seat, now).max_by_key(|job| job.age),
            load: seat.runs().len().max(seat.is_occupied().into()) + waiting,
            jobs_run,
            children_run: desk.children_run.get(),
            steals: desk.steals.get(),
            parks: seat.parks,
            process: desk.process.lock().clone(),
            typical_run_time: (jobs_run > 0).then(|| Duration::from_nanos(seat.typical_run_nanos)),
            last_active: seat.last_active.map(|time| now.since(time)),
            restarts: seat.restarts,
            last_failure: seat.last_failure.as_ref().map(|failure| LastFailure::new(failure, now)),
        }
    }
}
