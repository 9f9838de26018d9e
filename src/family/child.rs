//! Spawning children and waiting for them.

use std::any::{Any, type_name};
use std::fmt::{self, Debug};
use std::marker::PhantomData;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;

use super::frames::{self, Frames, Slot};
use super::running::{advance, frames_of, run_child, run_popped, unwind_if_family_panicked};
use super::{Branch, keep_returned};
use crate::contain::{contain_and_log, discard};
use crate::error::Outcome;
use crate::{Error, Failure, Job, JobContext};

/// A nested job, from [`JobContext::spawn`]. Only the job that spawned it can wait for it.
///
/// If it is dropped, the child still runs before its parent ends, unless the parent fails. Its
/// output is then discarded, and its failure is logged.
#[must_use = "wait for a child to hear of its failure"]
pub struct Child<J> {
    slot: usize,
    frame: u64,
    job: PhantomData<*const J>,
}

impl<J> Child<J> {
    #[inline(always)]
    fn check_parent(&self, frames: &Frames) {
        assert!(self.frame == frames.top.serial, "only the job that spawned a child can wait for it or cancel it");
    }

    pub(crate) fn has_ended(&self) -> bool {
        frames::with(|frames| matches!(frames.slots[self.slot], Slot::Ended(_)))
    }
}

impl<J> Debug for Child<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child").field("job", &type_name::<J>()).finish_non_exhaustive()
    }
}

/// A child as a deque holds it.
pub(super) struct Spawned {
    pub(super) job: Box<dyn Offspring>,
    /// Where its parent looks for the outcome.
    pub(super) slot: usize,
    pub(super) depth: usize,
}

/// A child of any type. Its outcome takes its place in the same allocation.
pub(super) trait Offspring: Any + Send {
    /// `cx` is a `JobContext` of the job's own state.
    fn run(&mut self, depth: usize, state: &mut dyn Any, cx: &dyn Any);
    fn run_stolen(&mut self, depth: usize, state: &mut dyn Any, branch: &Arc<Branch>, seat: usize);
    /// Nobody has waited for the outcome.
    fn report_unawaited(&self, branch: &Branch, pool: &str);
}

enum Stage<J: Job> {
    Waiting(J),
    Running,
    Ended(Outcome<J::Output, J::Error>),
}

impl<J: Job> Stage<J> {
    #[inline(always)]
    fn of(offspring: Box<dyn Offspring>) -> Self {
        *(offspring as Box<dyn Any>).downcast().expect("a child's handle has its type")
    }
}

impl<J: Job> Offspring for Stage<J> {
    fn run(&mut self, depth: usize, state: &mut dyn Any, cx: &dyn Any) {
        let (Some(state), Some(cx)) = (state.downcast_mut(), cx.downcast_ref()) else {
            unreachable!("a child has its parent's state")
        };
        if let Stage::Waiting(job) = mem::replace(self, Stage::Running) {
            *self = Stage::Ended(run_child(job, depth, state, cx));
        }
    }

    fn run_stolen(&mut self, depth: usize, state: &mut dyn Any, branch: &Arc<Branch>, seat: usize) {
        let cx = JobContext::<J::State>::new(branch.family.root.clone(), seat, branch.family.number);
        cx.branch.get_or_init(|| branch.clone());
        self.run(depth, state, &cx);
    }

    fn report_unawaited(&self, branch: &Branch, pool: &str) {
        match self {
            Stage::Ended(Err(Error::TooDeep { .. })) => {
                branch.family.lost_a_child.store(true, Ordering::Release);
                branch.cancel_family();
            }
            Stage::Ended(Err(error)) if !matches!(error, Error::Cancelled { .. } | Error::Panicked { .. }) => {
                let (job, Failure { code, message, .. }) = (type_name::<J>(), error.into());
                contain_and_log(|| {
                    tracing::warn!(pool, job, code, error = message, "a child failed, and no job waited for it")
                });
            }
            _ => {}
        }
    }
}

enum Found {
    /// At the top of the deque.
    Itself(Spawned),
    Sibling(Spawned),
    Ended(Box<dyn Offspring>),
    Stolen,
}

impl<S: 'static> JobContext<S> {
    /// Starts a nested job, which this worker runs when it [waits](Self::wait), unless an idle one
    /// steals it first. It passes the queue and its bounds, and shares this job's priority,
    /// timeout and cancellation. This job does not end until its children have.
    ///
    /// Past the [depth that the stack allows](crate::Builder::stack_size), the child fails with `too_deep`.
    ///
    /// ```
    /// use actix_workpool::{Error, Job, JobContext, Pool};
    ///
    /// struct Fibonacci(u32);
    ///
    /// impl Job for Fibonacci {
    ///     type State = ();
    ///     type Output = u64;
    ///     type Error = Error;
    ///
    ///     fn run(self, state: &mut (), cx: &JobContext) -> Result<u64, Error> {
    ///         let Fibonacci(n @ 2..) = self else { return Ok(self.0.into()) };
    ///         let child = cx.spawn(Fibonacci(n - 1));
    ///         Ok(Fibonacci(n - 2).run(state, cx)? + cx.wait(child, state).map_err(Error::flatten)?)
    ///     }
    /// }
    ///
    /// let pool = Pool::builder().start().wait()?;
    /// assert_eq!(pool.send(Fibonacci(20)).wait()?, 6765);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Panics
    ///
    /// In an [`AsyncJob`](crate::AsyncJob), or on any thread but the job's own.
    #[inline]
    pub fn spawn<J: Job<State = S>>(&self, job: J) -> Child<J> {
        let mut job = Some(Box::new(Stage::Waiting(job)));
        let (slot, frame, must_offer) = frames_of(self, |frames| {
            let depth = frames.top.depth + 1;
            let Some(job) = job.take_if(|_| depth <= frames.deepest) else {
                let refused = Stage::<J>::Ended(Err(Error::TooDeep { limit: frames.deepest }));
                return (frames.fill_slot(Slot::Ended(Box::new(refused))), frames.top.serial, false);
            };
            let slot = frames.fill_slot(Slot::Pending);
            (slot, frames.top.serial, frames.push(Spawned { job, slot, depth }))
        });
        if must_offer {
            frames::offer();
        }
        Child { slot, frame, job: PhantomData }
    }

    /// Gives a child's outcome. Until then the worker runs this job's children and their
    /// descendants, and nothing else. They borrow `state`.
    ///
    /// # Errors
    ///
    /// The child's own error, `too_deep`, or `cancelled` if this job [is](Self::is_cancelled).
    ///
    /// # Panics
    ///
    /// Unwinds if any job of the family has panicked, so that no job goes on with the state that
    /// the panic left. Panics if another job spawned the child.
    #[inline]
    pub fn wait<J: Job<State = S>>(&self, child: Child<J>, state: &mut S) -> Result<J::Output, Error<J::Error>> {
        // From a `Drop`: the state may be in any condition, and a second unwind would abort.
        if thread::panicking() {
            return Err(Error::Cancelled { started: true });
        }
        let outcome = loop {
            match frames::with(|frames| find(&child, frames)) {
                Found::Itself(Spawned { job, depth, .. }) => match Stage::<J>::of(job) {
                    Stage::Waiting(job) => break run_child(job, depth, state, self),
                    _ => unreachable!("a child in the deque has not run"),
                },
                Found::Ended(job) => match Stage::<J>::of(job) {
                    Stage::Ended(outcome) => break outcome,
                    _ => unreachable!("a child that has ended has its outcome"),
                },
                Found::Sibling(sibling) => {
                    run_popped(sibling, state, self);
                    keep_returned();
                }
                Found::Stolen => advance(state, self),
            }
        };
        if !self.is_cancelled() {
            return outcome;
        }
        let started = !matches!(outcome, Err(Error::Cancelled { started: false }));
        discard(outcome);
        unwind_if_family_panicked();
        Err(Error::Cancelled { started })
    }

    /// Cancels a child and its descendants. One that has not started never does, and one that runs
    /// sees [`is_cancelled`](Self::is_cancelled).
    ///
    /// # Panics
    ///
    /// If another job spawned the child.
    pub fn cancel<J: Job<State = S>>(&self, child: Child<J>) {
        let (unwanted, must_offer) = frames::with(|frames| match find(&child, frames) {
            Found::Itself(Spawned { job, .. }) | Found::Ended(job) => (Some(job), false),
            found => {
                frames.abandon(child.slot);
                (None, if let Found::Sibling(sibling) = found { frames.push(sibling) } else { false })
            }
        });
        if must_offer {
            frames::offer();
        }
        drop(unwanted);
    }
}

/// Frees the child's slot if it finds the child.
#[inline(always)]
fn find<J>(child: &Child<J>, frames: &mut Frames) -> Found {
    child.check_parent(frames);
    if matches!(frames.slots[child.slot], Slot::Pending) {
        // Thieves take the oldest first. So while this child is pending, all that is newer is a
        // sibling, and once it is stolen nothing older is left.
        return match frames.deque.pop() {
            Some(spawned) if spawned.slot == child.slot => {
                frames.free_slot(child.slot);
                Found::Itself(spawned)
            }
            Some(sibling) => Found::Sibling(sibling),
            None => Found::Stolen,
        };
    }
    match frames.free_slot(child.slot) {
        Slot::Ended(job) => Found::Ended(job),
        _ => unreachable!("a child's slot is pending or ended for as long as its handle lives"),
    }
}
