//! What the Supervisor reports: the supervision tree, and how a pool closed.

use std::time::Duration;

use serde::Serialize;

use crate::Stats;
use crate::clock::Time;
use crate::engine::SharedTask;
use crate::queue::{Crew, Duty, Seat};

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
    /// From 0 to below the maximum number of workers. A restart keeps it.
    pub id: usize,
    /// What the worker is doing.
    pub state: ActorState,
    /// The job that it runs.
    pub job: Option<RunningJob>,
    /// Times that it has panicked, died or failed to start. Recycling does not count.
    pub restarts: u64,
    /// The latest of those.
    pub last_failure: Option<LastFailure>,
}

/// What an actor is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ActorState {
    /// A worker is building its state.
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
    pub still_running: Vec<RunningJob>,
    /// Worker threads that have not ended, because they are stuck in a job, a state factory or a
    /// `Drop`. A thread cannot be killed; each ends when its code returns.
    pub workers_left: usize,
    /// The final counts. `failures["closed"]` is how many jobs the close cut short.
    pub stats: Stats,
}

impl LastFailure {
    pub(crate) fn new((at, cause): &(Time, String), now: Time) -> Self {
        LastFailure { cause: cause.clone(), age: now.since(*at) }
    }
}

impl WorkerNode {
    pub(crate) fn all(crew: &Crew<SharedTask>, now: Time) -> Vec<WorkerNode> {
        let is_listed = |(_, seat): &(usize, &Seat<_>)| seat.duty() != Duty::Vacant || seat.restarts > 0;
        crew.seats().iter().enumerate().filter(is_listed).map(|(id, seat)| WorkerNode::new(id, seat, now)).collect()
    }

    fn new(id: usize, seat: &Seat<SharedTask>, now: Time) -> Self {
        let job = seat.run().map(|run| RunningJob { name: run.task.name(), worker: id, age: now.since(run.started) });
        let state = match seat.duty() {
            Duty::Vacant => ActorState::Stopped,
            Duty::Starting => ActorState::Starting,
            Duty::BackingOff => ActorState::BackingOff,
            Duty::Busy if job.is_some() => ActorState::Running,
            Duty::Busy | Duty::Searching | Duty::StandingBy | Duty::Parked => ActorState::Idle,
            Duty::Spent | Duty::Retiring => ActorState::Stopping,
        };
        let last_failure = seat.last_failure.as_ref().map(|failure| LastFailure::new(failure, now));
        WorkerNode { id, state, job, restarts: seat.restarts, last_failure }
    }
}
