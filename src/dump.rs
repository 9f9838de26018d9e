//! A pool in full detail, for when it seems hung.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::Serialize;

use crate::clock::{self, Time};
use crate::engine::{Engine, SharedTask};
use crate::queue::{Owner, Queue, Waiting};
use crate::{Health, JobId, RunningJob, WorkerNode};

/// A dump holds the queue's lock, so no list in it is longer than this.
const MOST_LISTED: usize = 1000;

/// What each worker runs and waits for, and which jobs wait, from [`Pool::dump`](crate::Pool::dump).
/// It prints as a report.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Dump {
    /// The pool's name.
    pub pool: String,
    /// Whether the pool takes jobs and runs them.
    pub health: Health,
    /// The workers, by id.
    pub workers: Vec<WorkerDump>,
    /// How many jobs wait.
    pub waiting: u64,
    /// The first 1,000 of them: each tenant's from the highest priority down.
    pub waiting_jobs: Vec<WaitingJob>,
}

/// A worker in a [`Dump`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct WorkerDump {
    /// Its state and counts.
    pub status: WorkerNode,
    /// Its blocking job or the one whose children it has stolen, or all of its async jobs.
    pub jobs: Vec<RunningJob>,
    /// The nested job at the top of its stack.
    pub child: Option<NestedJob>,
    /// If it sleeps in [`JobContext::wait`](crate::JobContext::wait), the workers that have its children.
    pub waits_for_workers: Vec<usize>,
    /// The jobs of the same pool whose handles it waits on.
    pub waits_for_jobs: Vec<JobId>,
}

/// A nested job in a [`Dump`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NestedJob {
    /// The job's type name.
    pub name: &'static str,
    /// How many ancestors it has.
    pub depth: u64,
}

/// A waiting job in a [`Dump`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WaitingJob {
    /// The job's type name.
    pub name: &'static str,
    /// The job's correlation id.
    pub id: JobId,
    /// Its priority, before any aging.
    pub priority: i32,
    /// How long ago it was admitted.
    pub age: Duration,
    /// What it waits for.
    pub reason: WaitReason,
}

/// What a [`WaitingJob`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WaitReason {
    /// Any free worker.
    AnyWorker,
    /// The worker with this id.
    Worker(usize),
    /// The end of a pause, or leave from the rate limit or the adaptive limit.
    Throttle,
    /// The end of its delay or backoff.
    Delay,
    /// An earlier job with its ordering key.
    OrderingKey,
    /// Room in the queue.
    Room,
}

impl Dump {
    pub(crate) fn read(engine: &Engine) -> Dump {
        let now = clock::now();
        engine.update(|queue| {
            let workers = WorkerNode::all(engine, queue, now).into_iter();
            let is_throttled = queue.starts_allowed() == 0;
            let waiting_jobs = queue.each_waiting().take(MOST_LISTED);
            Dump {
                pool: engine.settings.name.clone(),
                health: Health::of(queue),
                workers: workers.map(|status| WorkerDump::new(status, engine, queue, now)).collect(),
                waiting: queue.waiting() as u64,
                waiting_jobs: waiting_jobs.map(|job| WaitingJob::new(&job, is_throttled, now)).collect(),
            }
        })
    }
}

impl WorkerDump {
    fn new(status: WorkerNode, engine: &Engine, queue: &Queue<SharedTask>, now: Time) -> Self {
        let (seat, desk) = (&queue.crew()[status.id], engine.desk(status.id));
        let branch = desk.branch.lock();
        let child = desk.innermost.load().filter(|_| branch.is_some());
        let awaited = queue.awaited_in(status.id).take(MOST_LISTED);
        WorkerDump {
            jobs: RunningJob::all_in(status.id, seat, now).collect(),
            child: child.map(|name| NestedJob { name: name(), depth: desk.depth.get() }),
            waits_for_workers: branch
                .iter()
                .filter(|_| seat.awaits_children)
                .flat_map(|branch| branch.thieves())
                .collect(),
            waits_for_jobs: awaited.map(|(task, number)| task.id(number)).collect(),
            status,
        }
    }
}

impl WaitingJob {
    fn new(job: &Waiting<'_, SharedTask>, is_throttled: bool, now: Time) -> Self {
        let reason = match job.needs.owner {
            _ if job.lacks_room => WaitReason::Room,
            _ if job.is_held && job.needs.not_before.is_some_and(|time| time > now) => WaitReason::Delay,
            _ if job.is_held && job.needs.ordering_key.is_some() => WaitReason::OrderingKey,
            _ if is_throttled => WaitReason::Throttle,
            Owner::Worker(worker) => WaitReason::Worker(worker),
            Owner::Shared | Owner::Tenant(_) => WaitReason::AnyWorker,
        };
        let ticket = job.terms.ticket;
        let (name, id, age) = (job.task.name(), job.task.id(ticket.number), now.since(job.terms.submitted));
        WaitingJob { name, id, priority: ticket.priority, age, reason }
    }
}

impl Display for Dump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "pool {:?}: {:?}, {} waiting", self.pool, self.health, self.waiting)?;
        self.workers.iter().try_for_each(|worker| worker.write(f))?;
        for WaitingJob { name, id, priority, age, reason } in &self.waiting_jobs {
            writeln!(f, "{id} {name}, priority {priority}, has waited {age:.1?} for {reason}")?;
        }
        match self.waiting - self.waiting_jobs.len() as u64 {
            0 => Ok(()),
            more => writeln!(f, "and {more} more"),
        }
    }
}

impl WorkerDump {
    fn write(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let WorkerNode { id, state, jobs_run, children_run, steals, parks, restarts, .. } = self.status;
        writeln!(
            f,
            "worker {id}: {state:?}; {jobs_run} jobs, {children_run} children, {steals} steals, {parks} parks, {restarts} restarts"
        )?;
        self.jobs.iter().try_for_each(|job| writeln!(f, "  has run {} {} for {:.1?}", job.id, job.name, job.age))?;
        self.child.iter().try_for_each(|child| writeln!(f, "  in the child {}, {} deep", child.name, child.depth))?;
        self.waits_for_workers.iter().try_for_each(|worker| writeln!(f, "  waits for a child on worker {worker}"))?;
        self.waits_for_jobs.iter().try_for_each(|job| writeln!(f, "  waits for {job}"))
    }
}

impl Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            WaitReason::AnyWorker => f.write_str("a worker"),
            WaitReason::Worker(id) => write!(f, "worker {id}"),
            WaitReason::Throttle => f.write_str("a pause or a limit to let it start"),
            WaitReason::Delay => f.write_str("its delay to end"),
            WaitReason::OrderingKey => f.write_str("an earlier job with its ordering key"),
            WaitReason::Room => f.write_str("room in the queue"),
        }
    }
}
