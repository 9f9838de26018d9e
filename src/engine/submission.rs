//! One submission, from admission to its outcome.

use std::any::{Any, type_name};
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;

use super::caller::{Answered, Caller};
use super::courier::Wake;
use super::extras::{Extras, Tracking};
use super::keyed::HeldKey;
use super::{Engine, RemoteTask, Slot, SlotOwner, Task, Turn};
use crate::clock::{self, Time};
use crate::contain::{contain_and_log, discard};
use crate::error::{Ended, Outcome};
use crate::history::Severity;
use crate::prefetch::Spot;
use crate::queue::Needs;
use crate::sync::BriefLock;
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::wire::Origin;
use crate::{DetachedOutput, Error, Event, Failure, Job, JobContext, JobEvent, JobId, JobStage};

pub(super) const OWN_STATE: &str = "a pool takes only jobs of its own state";

/// The job, its cancellation flag and its caller, in one allocation.
///
/// Whoever holds a lock never holds the last reference to one.
pub(crate) struct Submission<J: Job, C> {
    pub(super) job: BriefLock<Option<J>>,
    pub(super) cancelled: AtomicBool,
    pub(super) extras: Option<Box<Extras<J>>>,
    pub(super) caller: C,
}

impl<J: Job, C: Caller<J::Output, J::Error>> Submission<J, C> {
    #[inline(always)]
    pub(super) fn new(job: J, extras: Option<Box<Extras<J>>>, caller: C) -> Self {
        Submission { job: BriefLock::new(Some(job)), cancelled: AtomicBool::new(false), extras, caller }
    }

    pub(super) fn take_job(&self) -> Option<J> {
        self.job.lock().take()
    }

    pub(super) fn key(&self) -> Option<&HeldKey<J::Output>> {
        self.extras.as_ref()?.key.as_ref()
    }

    #[inline(always)]
    pub(super) fn tracking(&self) -> Option<&Tracking<J>> {
        self.extras.as_ref()?.tracking.as_deref()
    }

    fn origin(&self) -> Option<Origin> {
        self.extras.as_ref()?.options.origin
    }

    pub(super) fn needs(&self) -> Option<&Needs> {
        self.extras.as_ref()?.needs.as_ref()
    }

    /// `number` is the ticket's, if there is one.
    pub(super) fn job_id(&self, number: Option<u64>) -> Option<JobId> {
        let supplied = self.extras.as_ref().and_then(|extras| extras.options.id.clone());
        let given_early = self.key().map(|key| key.id.number).or_else(|| self.tracking()?.hooked_as);
        let given_early = self.origin().map(|origin| origin.number).or(given_early);
        supplied.map(JobId::Supplied).or(given_early.or(number).map(JobId::Generated))
    }

    #[inline(always)]
    pub(crate) fn tell_hook(&self, engine: &Engine, stage: JobStage) {
        if self.extras.is_some()
            && let Some(hook) = &engine.settings.hook
            && let Some(id) = self.job_id(None)
        {
            hook.tell(&JobEvent { name: type_name::<J>(), id, stage });
        }
    }

    /// Answers a submission that was not admitted.
    pub(crate) fn refuse(&self, engine: &Engine, error: Error) {
        discard(self.take_job());
        self.answer(engine, None, Err(error.widen()));
    }

    pub(super) fn answer(&self, engine: &Engine, number: Option<u64>, outcome: Outcome<J::Output, J::Error>) {
        if let Some(wake) = self.deliver(engine, number, outcome.map_err(Box::new), clock::now()) {
            wake.make();
        }
    }

    /// The one way out for every outcome. Returns the wake that is left to be made.
    #[inline(always)]
    pub(super) fn deliver(
        &self,
        engine: &Engine,
        number: Option<u64>,
        outcome: Ended<J::Output, J::Error>,
        now: Time,
    ) -> Option<Wake> {
        if let Some(tracking) = self.tracking() {
            let held = tracking.until_answered.lock().take();
            if held.is_some() {
                self.tell_hook(engine, JobStage::Answered { error: outcome.as_ref().err().map(|error| error.code()) });
            }
        }
        match contain_and_log(|| self.caller.answer(outcome, now))? {
            Answered::Wake(wake) => return Some(wake),
            Answered::Unawaited(outcome) => self.report(engine, number, outcome),
            Answered::Done => {}
        }
        None
    }

    #[cold]
    fn report(&self, engine: &Engine, number: Option<u64>, outcome: Ended<J::Output, J::Error>) {
        contain_and_log(|| {
            let (name, outcome) = (type_name::<J>(), outcome.map_err(|error| Failure::from(&*error)));
            // Whoever cancelled it knows.
            if let Some(failure) = outcome.as_ref().err().filter(|failure| failure.code != "cancelled") {
                let _span = self.extras.as_ref().map(|extras| extras.options.span.enter());
                let (pool, id) = (&engine.settings.name, self.job_id(number).map(tracing::field::display));
                tracing::warn!(
                    pool,
                    job = name,
                    id,
                    code = failure.code,
                    error = failure.message,
                    "a detached job failed"
                );
                engine.history.note(Severity::Warning, format!("The detached job {name} ended in {}", failure.code));
            }
            engine.announcer.announce(|| Event::Detached {
                name,
                id: self.job_id(number),
                outcome: outcome.map(DetachedOutput::new),
            });
        });
    }
}

impl<J: Job, C: Caller<J::Output, J::Error>> Task for Submission<J, C> {
    fn name(&self) -> &'static str {
        type_name::<J>()
    }

    fn id(&self, number: u64) -> JobId {
        self.job_id(Some(number)).unwrap_or(JobId::Generated(number))
    }

    fn attempt(&self) -> u32 {
        let here = || self.extras.as_ref().map_or(1, |extras| extras.attempts());
        self.origin().map_or_else(here, |origin| origin.attempt)
    }

    fn is_cancelled(&self, _: u64) -> bool {
        self.cancelled.load(Ordering::Acquire)
    }

    fn run(self: Arc<Self>, state: &mut dyn Any, turn: &mut Turn<'_>) {
        // Lent to the context rather than cloned, which saves two atomic operations.
        let (spot, cx) = (Spot::of(&self), JobContext::new(self, turn.seat, turn.number));
        let this: &Self = (&*cx.task as &dyn Any).downcast_ref().expect("the context holds this submission");
        let wake = this.run_blocking(state.downcast_mut().expect(OWN_STATE), &cx, turn);
        // First, so that the caller's thread frees what it allocated.
        discard(cx);
        turn.wake_caller(wake, spot);
    }

    fn host<'a>(self: Arc<Self>, state: &'a dyn Any, turn: Turn<'a>) -> LocalBoxFuture<'a, ()> {
        Box::pin(self.run_async(state.downcast_ref().expect(OWN_STATE), turn))
    }

    fn remote(&self) -> &dyn RemoteTask {
        self
    }

    fn worker_at_origin(&self) -> Option<usize> {
        self.origin().map(|origin| origin.worker)
    }

    fn fail(&self, engine: &Engine, number: u64, error: Error) {
        discard(self.take_job());
        let mut last_error = self.tracking().and_then(|tracking| tracking.last_error.lock().take());
        // A job that has run must not be reported as one that never started.
        let outcome = Err(last_error.take_if(|_| !error.started()).unwrap_or(error.widen()));
        discard(last_error);
        if let Some(key) = self.key() {
            key.settle(engine, outcome.as_ref(), clock::now());
        }
        self.answer(engine, Some(number), outcome);
    }

    fn interrupt(&self, engine: &Engine, number: u64, error: Error) {
        self.ask_to_stop();
        if let Some(key) = self.key() {
            key.interrupt(engine, &error);
        }
        self.answer(engine, Some(number), Err(error.widen()));
    }
}

impl<J: Job> SlotOwner<J::Output, J::Error> for Submission<J, Slot<J::Output, J::Error>> {
    fn slot(&self) -> &Slot<J::Output, J::Error> {
        &self.caller
    }

    fn id(&self, number: Option<u64>) -> Option<JobId> {
        self.job_id(number)
    }

    fn report_unawaited(&self, engine: &Engine, number: Option<u64>, outcome: Ended<J::Output, J::Error>) {
        self.report(engine, number, outcome);
    }
}
