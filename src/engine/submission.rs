//! One submission, from admission to its outcome: the one completion path.

use std::any::{Any, type_name};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::brief_lock::BriefLock;

use super::caller::Caller;
use super::courier::Wake;
use super::keyed::HeldKey;
use super::{Engine, Slot, SlotOwner, Task, Turn};
use crate::contain::{contain, contain_and_log, discard};
use crate::error::Outcome;
use crate::prefetch::Spot;
use crate::queue::Ending;
use crate::{Error, Job, JobContext};

/// The job, its cancellation flag and its caller, in one allocation.
///
/// The job and the outcome are always taken out before the last reference goes, so dropping a
/// submission runs no user code and is safe under any lock.
pub(crate) struct Submission<J: Job, C> {
    job: BriefLock<Option<J>>,
    cancelled: AtomicBool,
    pub(super) key: Option<Box<HeldKey<J::Output>>>,
    pub(super) caller: C,
}

impl<J: Job, C: Caller<J::Output, J::Error>> Submission<J, C> {
    pub(super) fn new(job: J, key: Option<Box<HeldKey<J::Output>>>, caller: C) -> Self {
        Submission { job: BriefLock::new(Some(job)), cancelled: AtomicBool::new(false), key, caller }
    }

    pub(crate) fn take_job(&self) -> Option<J> {
        self.job.lock().take()
    }

    /// Answers a submission that was not admitted.
    pub(crate) fn refuse(&self, error: Error) {
        discard(self.take_job());
        self.answer(Err(error.widen()));
    }

    pub(super) fn answer(&self, outcome: Outcome<J::Output, J::Error>) {
        if let Some(wake) = self.deliver(outcome) {
            wake.make();
        }
    }

    #[inline]
    fn deliver(&self, outcome: Outcome<J::Output, J::Error>) -> Option<Wake> {
        contain_and_log(|| self.caller.answer(outcome))?
    }
}

impl<J: Job, C: Caller<J::Output, J::Error>> Task for Submission<J, C> {
    fn name(&self) -> &'static str {
        type_name::<J>()
    }

    fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Acquire)
    }

    fn run(self: Arc<Self>, state: &mut dyn Any, turn: &mut Turn<'_>) {
        let state = state.downcast_mut().expect("a pool takes only jobs of its own state");
        let job = self.take_job().expect("the queue hands a job out once");
        let cx = JobContext::new(self, turn.seat);
        let mut outcome = match contain(|| job.run(state, &cx)) {
            Ok(result) => result.map_err(Error::Failed),
            Err(message) => Err(Error::Panicked { message }),
        };
        // Lent to the context rather than cloned, which saves two atomic operations.
        let this: Arc<Self> = Arc::downcast(cx.into_task()).expect("the context holds this submission");
        let ending = match &outcome {
            Ok(_) => Ending::Succeeded,
            Err(Error::Panicked { message }) => Ending::Panicked(message),
            Err(_) => Ending::Failed,
        };
        let prompt = this.key.is_none() && this.caller.takes_promptly();
        if let Some(interruption) = turn.finish(ending, prompt) {
            discard(std::mem::replace(&mut outcome, Err(interruption.error(true))));
        }
        if let Some(key) = &this.key {
            key.settle(turn.engine, &outcome, turn.ended);
        }
        let (wake, spot) = (this.deliver(outcome), Spot::of(&this));
        // First, so that the caller's thread frees what it allocated.
        drop(this);
        let woke_nobody = wake.is_none_or(|wake| turn.engine.courier.post(wake, spot));
        turn.delivered_in_no_time = prompt && woke_nobody;
    }

    fn fail(&self, engine: &Engine, error: Error) {
        if error.started() {
            self.cancelled.store(true, Ordering::Release);
        } else {
            discard(self.take_job());
        }
        if let Some(key) = &self.key {
            key.fail(engine, &error);
        }
        self.answer(Err(error.widen()));
    }
}

impl<J: Job> SlotOwner<J::Output, J::Error> for Submission<J, Slot<J::Output, J::Error>> {
    fn slot(&self) -> &Slot<J::Output, J::Error> {
        &self.caller
    }
}
