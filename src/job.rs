//! What a pool runs.

use std::fmt::{self, Debug, Display};
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

use futures_util::future::LocalBoxFuture;
use serde::Serialize;

use crate::JobId;
use crate::engine::Task;
use crate::family::Branch;

/// Blocking work for a [`Pool`](crate::Pool). One pool takes any number of job types that share
/// its `State`.
///
/// ```
/// use actix_workpool::{Job, JobContext, Pool};
///
/// struct Parse(String);
///
/// impl Job for Parse {
///     type State = ();
///     type Output = i64;
///     type Error = std::num::ParseIntError;
///
///     fn run(self, _: &mut (), _: &JobContext<()>) -> Result<i64, Self::Error> {
///         self.0.parse()
///     }
/// }
///
/// let pool = Pool::builder().start().wait()?;
/// assert_eq!(pool.send(Parse("42".into())).wait()?, 42);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Job: Sized + Send + 'static {
    /// What each worker keeps between jobs, or `()`. It stays on the worker's thread, so it need
    /// not be `Send`.
    type State: 'static;
    /// What the job gives when it succeeds.
    type Output: Send + 'static;
    /// What the job gives when it fails. The caller gets it in [`Error::Failed`](crate::Error::Failed).
    type Error: Debug + Display + Send + 'static;

    /// Raise this when a durable job's value changes so that older replicas could not run it.
    /// A replica takes the versions from 1 to its own, and leaves later ones for others.
    const VERSION: u32 = 1;

    /// Does the work on a worker's thread, where it may block.
    fn run(self, state: &mut Self::State, cx: &JobContext<Self::State>) -> Result<Self::Output, Self::Error>;

    /// The bytes that the job holds while it waits, counted against
    /// [`Builder::queue_bytes`](crate::Builder::queue_bytes).
    fn weight(&self) -> usize {
        0
    }

    /// What to compare, in place of the whole job, when an idempotency key is repeated.
    ///
    /// A job needs this when equal jobs serialize differently: it holds a `HashSet`, or a field
    /// such as a trace id that differs between attempts. Maps need no help.
    fn fingerprint(&self) -> Option<impl Serialize> {
        None::<()>
    }

    /// How [`Async`](crate::Async) makes its future.
    #[doc(hidden)]
    const START_ASYNC: Option<StartAsync<Self>> = None;

    /// How a [`Map`](crate::Map) runs when it may stop for more urgent work, and give the rest back.
    #[doc(hidden)]
    const RUN_PART: Option<RunPart<Self>> = None;
}

pub(crate) type RunPart<J> = fn(
    J,
    &mut <J as Job>::State,
    &JobContext<<J as Job>::State>,
) -> Result<ControlFlow<<J as Job>::Output, J>, <J as Job>::Error>;

pub(crate) type StartAsync<J> = for<'a> fn(
    J,
    &'a <J as Job>::State,
    &'a JobContext<<J as Job>::State>,
) -> LocalBoxFuture<'a, Result<<J as Job>::Output, <J as Job>::Error>>;

/// A running job's view of its own submission. A child shares the id and the attempt of the job
/// that was submitted.
pub struct JobContext<S = ()> {
    pub(crate) task: Arc<dyn Task>,
    worker: usize,
    pub(crate) number: u64,
    /// Set when the job first spawns, or from the start if it is a stolen child.
    pub(crate) branch: OnceLock<Arc<Branch>>,
    state: PhantomData<fn(&mut S)>,
}

impl<S> JobContext<S> {
    pub(crate) fn new(task: Arc<dyn Task>, worker: usize, number: u64) -> Self {
        JobContext { task, worker, number, branch: OnceLock::new(), state: PhantomData }
    }

    pub(crate) fn has_family(&self) -> bool {
        self.branch.get().is_some()
    }

    /// Whether the job or one of its ancestors was cancelled, timed out or outlasted the pool, or
    /// a relative panicked. Its result will then be discarded, so a long job should check now and
    /// then, and return.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.task.is_cancelled(self.number) || self.branch.get().is_some_and(|branch| branch.is_cancelled())
    }

    /// The job's correlation id.
    pub fn id(&self) -> JobId {
        self.task.id(self.number)
    }

    /// Which attempt this is, from 1. See [`Submit::retry`](crate::Submit::retry).
    pub fn attempt(&self) -> u32 {
        self.task.attempt()
    }

    /// The id of the worker that runs the job, as in the [`Tree`](crate::Tree).
    pub fn worker_id(&self) -> usize {
        self.task.worker_at_origin().unwrap_or(self.worker)
    }
}

impl<S> Debug for JobContext<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobContext")
            .field("worker_id", &self.worker)
            .field("is_cancelled", &self.is_cancelled())
            .finish()
    }
}

/// Makes a [`Job`] of a closure, for when [`Pool::run`](crate::Pool::run) is not enough: the
/// closure needs the worker's state, the context, or the options of a [`Submit`](crate::Submit).
///
/// ```
/// use actix_workpool::{Pool, Submit, job_fn};
///
/// let pool = Pool::builder().start().wait()?;
/// let job = job_fn(|_state, _cx| "7".parse::<u8>());
/// assert_eq!(pool.send(Submit::new(job).priority(5)).wait()?, 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn job_fn<S, T, E, F>(code: F) -> JobFn<S, F>
where
    F: FnOnce(&mut S, &JobContext<S>) -> Result<T, E>,
{
    JobFn { code, state: PhantomData }
}

/// The job that [`job_fn`] makes.
pub struct JobFn<S, F> {
    code: F,
    state: PhantomData<fn(&mut S)>,
}

impl<S, T, E, F> Job for JobFn<S, F>
where
    S: 'static,
    T: Send + 'static,
    E: Debug + Display + Send + 'static,
    F: FnOnce(&mut S, &JobContext<S>) -> Result<T, E> + Send + 'static,
{
    type State = S;
    type Output = T;
    type Error = E;

    fn run(self, state: &mut S, cx: &JobContext<S>) -> Result<T, E> {
        (self.code)(state, cx)
    }
}

impl<S, F: Clone> Clone for JobFn<S, F> {
    fn clone(&self) -> Self {
        JobFn { code: self.code.clone(), state: PhantomData }
    }
}

impl<S, F> Debug for JobFn<S, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobFn").finish_non_exhaustive()
    }
}
