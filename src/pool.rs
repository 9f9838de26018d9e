//! The handle through which a pool is used.

use std::convert::Infallible;
use std::fmt::{self, Debug};
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;

use crate::actors::{self, Drain, GetTree, Ledger, PoolSystem, Scheduler, Supervisor};
use crate::clock;
use crate::engine::{Engine, Slot};
use crate::queue::{Phase, Route};
use crate::{Builder, CloseReport, Error, Job, JobHandle, Pending, Refused, Reply, Stats, Submit, Tree, job_fn};

/// A handle to a running pool whose workers each hold an `S`. Clones share the pool.
///
/// The pool lives while any `Pool`, `Addr` or `Recipient` of it does. After the last is dropped,
/// it finishes the jobs that it accepted and ends its threads, in the background.
pub struct Pool<S: 'static = ()> {
    engine: Arc<Engine>,
    system: Arc<PoolSystem<S>>,
}

impl<S: 'static> Pool<S> {
    /// The default settings, to change and then start.
    pub fn builder() -> Builder<S> {
        Builder::default()
    }

    pub(crate) fn new(engine: Arc<Engine>, system: PoolSystem<S>) -> Self {
        Pool { engine, system: Arc::new(system) }
    }

    /// Submits a job or a [`Submit`] now, and returns its outcome as a future. Dropping the future
    /// cancels the job.
    pub fn send<J: Job<State = S>>(&self, job: impl Into<Submit<J>>) -> Reply<J::Output, J::Error> {
        let Submit { job, options } = job.into();
        let admission = self.engine.admit(job, &options, Slot::new(), Route { can_wait: true, mailed: false });
        let place = admission.verdict.unwrap_or_else(|error| {
            admission.submission.refuse(error);
            None
        });
        Reply(JobHandle::new(admission.submission, &self.engine, place, admission.is_imminent))
    }

    /// Submits a job or a [`Submit`] without ever waiting for room. Dropping the handle detaches
    /// the job.
    ///
    /// # Errors
    ///
    /// A refusal, which hands the job back.
    pub fn submit<J: Job<State = S>>(
        &self,
        job: impl Into<Submit<J>>,
    ) -> Result<JobHandle<J::Output, J::Error>, Refused<J>> {
        let Submit { job, options } = job.into();
        let admission = self.engine.admit(job, &options, Slot::new(), Route { can_wait: false, mailed: false });
        match admission.verdict {
            Ok(place) => Ok(JobHandle::new(admission.submission, &self.engine, place, admission.is_imminent)),
            Err(error) => {
                let job = admission.submission.take_job().expect("a refused submission keeps its job");
                Err(Refused { error, submit: Box::new(Submit { job, options }) })
            }
        }
    }

    /// Runs a closure on a worker, in place of `web::block`. See [`job_fn`] for a closure that
    /// needs the worker's state or a priority.
    pub fn run<T: Send + 'static>(&self, code: impl FnOnce() -> T + Send + 'static) -> Reply<T> {
        self.send(job_fn(move |_, _| Ok::<T, Infallible>(code())))
    }

    /// The pool address, which takes [`Submit`] and [`Frame`](crate::wire::Frame) messages.
    /// Dropping a request cancels its job, and `do_send` detaches it.
    pub fn address(&self) -> Addr<Scheduler<S>> {
        self.system.scheduler.clone()
    }

    /// The Supervisor's address, which answers [`GetTree`].
    pub fn supervisor(&self) -> Addr<Supervisor> {
        self.system.supervisor.clone()
    }

    /// The Ledger's address, which answers [`GetLedgerStats`](crate::GetLedgerStats).
    pub fn ledger(&self) -> Addr<Ledger> {
        self.system.ledger.clone()
    }

    /// The name given to [`Builder::name`].
    pub fn name(&self) -> &str {
        &self.engine.settings.name
    }

    /// The pool's counts at one instant. Answers at once, however busy the workers are.
    pub fn stats(&self) -> Stats {
        Stats::read(&self.engine)
    }

    /// Asks the Supervisor for the supervision tree. Fails with `closed` once the pool is gone.
    pub fn tree(&self) -> Pending<Result<Tree, Error>> {
        let request = self.system.supervisor.send(GetTree);
        Pending::new(async { request.await.map_err(|_| Error::Closed { started: false }) })
    }

    /// Waits until no job waits or runs. The pool stays open.
    ///
    /// Giving up, by the timeout or by dropping the future, abandons the wait and never the work.
    pub fn drain(&self, timeout: Duration) -> Pending<Result<(), DrainTimeout>> {
        let request = self.system.scheduler.send(Drain { deadline: clock::now().after(timeout) });
        // The Scheduler outlives every job, so if it is gone there is nothing to wait for.
        Pending::new(async { request.await.unwrap_or(Ok(())) })
    }

    /// Refuses new jobs from now on, finishes the accepted ones and ends the pool's threads.
    /// When `grace` has passed, it fails what is left with `closed` and names the jobs that still
    /// run.
    ///
    /// Calling it again gives the same report, and can shorten the grace but not extend it.
    pub fn close(&self, grace: Duration) -> Pending<CloseReport> {
        let deadline = clock::now().after(grace);
        actors::begin_close(&self.engine, &self.system.scheduler, &self.system.supervisor, deadline);
        Pending::new(self.system.ended())
    }

    /// Closes with no grace: by the time this returns, no waiting job can start, and running
    /// ones are told to stop.
    pub fn shutdown(&self) -> Pending<CloseReport> {
        self.engine.update(|queue| queue.close(Phase::Stopped));
        Pending::new(self.system.ended())
    }
}

impl<S> Clone for Pool<S> {
    fn clone(&self) -> Self {
        Pool { engine: self.engine.clone(), system: self.system.clone() }
    }
}

impl<S> Debug for Pool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("name", &self.name()).finish_non_exhaustive()
    }
}

/// [`Pool::drain`] gave up. The jobs go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the pool did not drain in time: {waiting} waiting, {running} running")]
#[non_exhaustive]
pub struct DrainTimeout {
    /// Jobs that were still waiting.
    pub waiting: u64,
    /// Jobs that were still running.
    pub running: u64,
}
