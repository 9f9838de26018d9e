//! Running a job, and the one completion path that follows.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use tracing::Span;

use super::caller::Caller;
use super::courier::Wake;
use super::extras::Extras;
use super::submission::Submission;
use super::{Engine, Turn, here};
use crate::contain::{contain, contain_and_log, discard};
use crate::error::Ended;
use crate::prefetch::{Spot, prefetch};
use crate::queue::Finished;
use crate::{Error, Job, JobContext, JobStage, clock, family};

/// One run of a job, with the copy that is kept in case it fails.
pub(super) struct Attempt<J> {
    pub(super) job: J,
    pub(super) spare: Option<J>,
}

#[inline(always)]
fn outcome_of<T, E>(ran: Result<Result<T, E>, String>) -> Ended<T, E> {
    match ran {
        Ok(Ok(output)) => Ok(output),
        Ok(Err(error)) => Err(Error::Failed(error).into()),
        Err(message) => Err(Error::Panicked { message }.into()),
    }
}

impl<J: Job, C: Caller<J::Output, J::Error>> Submission<J, C> {
    /// Fails if the job's token has been cancelled, and the Scheduler has yet to act on that, or if its
    /// start cannot be recorded in Redis.
    #[inline(always)]
    pub(super) fn begin(&self, turn: &Turn<'_>) -> Result<Attempt<J>, Error> {
        let job = self.take_job().expect("the queue hands a job out once");
        let Some(extras) = &self.extras else { return Ok(Attempt { job, spare: None }) };
        prefetch(&**extras);
        if let Err(error) = Self::record_start(extras, turn) {
            discard(job);
            return Err(error);
        }
        let spare = extras.tracking.as_ref().and_then(|_| extras.spare(&job));
        self.tell_hook(turn.engine, JobStage::Started { worker: turn.seat, attempt: extras.attempts() });
        Ok(Attempt { job, spare })
    }

    fn record_start(extras: &Extras<J>, turn: &Turn<'_>) -> Result<(), Error> {
        let by_key = || extras.key.as_ref().map_or(Ok(()), |key| turn.engine.start_shared(key.id));
        let Some(tracking) = &extras.tracking else { return by_key() };
        prefetch(&**tracking);
        prefetch(&*extras.options);
        let last_error = tracking.last_error.lock().take();
        let has_run = last_error.is_some();
        discard(last_error);
        // A keyed job can outlive its first caller, whose token then has no say.
        if extras.options.token.as_ref().is_some_and(|token| token.is_cancelled())
            && tracking.until_answered.lock().is_some()
        {
            return Err(Error::Cancelled { started: has_run });
        }
        if !has_run {
            extras.options.gate.as_ref().map_or_else(by_key, |gate| gate())?;
        }
        tracking.attempts.fetch_add(1, Relaxed);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn run_blocking(
        &self,
        state: &mut J::State,
        cx: &JobContext<J::State>,
        turn: &mut Turn<'_>,
    ) -> Option<Wake> {
        let Attempt { job, spare } = match self.begin(turn) {
            Ok(attempt) => attempt,
            Err(error) => return self.end_unrun(error, turn),
        };
        let Some(run_part) = J::RUN_PART else {
            return self.complete(self.run_code(state, cx, |state| job.run(state, cx)), spare, turn);
        };
        match self.run_code(state, cx, |state| run_part(job, state, cx)) {
            Ok(ControlFlow::Continue(rest)) => self.suspend(rest, turn),
            Ok(ControlFlow::Break(output)) => self.complete(Ok(output), spare, turn),
            Err(error) => self.complete(Err(error), spare, turn),
        }
    }

    /// Runs a blocking job's code, and returns once its children have ended too.
    #[inline(always)]
    fn run_code<T>(
        &self,
        state: &mut J::State,
        cx: &JobContext<J::State>,
        code: impl FnOnce(&mut J::State) -> Result<T, J::Error>,
    ) -> Ended<T, J::Error> {
        let span = self.extras.as_ref().and_then(|extras| extras.span());
        let entered = span.and_then(|span| contain_and_log(|| span.enter()));
        let outcome = outcome_of(contain(|| code(state)));
        let outcome = if cx.has_family() { family::end(outcome, state, cx) } else { outcome };
        entered.into_iter().for_each(discard);
        outcome
    }

    /// The job will start again, and that is no new attempt.
    pub(super) fn undo_start(&self, engine: &Engine, seat: usize) {
        self.tracking().into_iter().for_each(|tracking| _ = tracking.attempts.fetch_sub(1, Relaxed));
        self.tell_hook(engine, JobStage::Returned { worker: seat });
    }

    /// Puts what is left of the job back in the queue, for more urgent work to go first.
    fn suspend(&self, rest: J, turn: &mut Turn<'_>) -> Option<Wake> {
        let tracking = self.tracking().expect("a job that runs in parts is tracked");
        *self.job.lock() = Some(rest);
        // Stands in for any error, such as `evicted`, that would say that the job never started.
        *tracking.last_error.lock() = Some(Error::Cancelled { started: true });
        self.undo_start(turn.engine, turn.seat);
        if turn.suspend() {
            return None;
        }
        discard(self.take_job());
        self.end_unrun(Error::Cancelled { started: true }, turn)
    }

    pub(super) async fn run_async(self: Arc<Self>, state: &J::State, mut turn: Turn<'_>) {
        let (spot, cx) = (Spot::of(&self), JobContext::new(self.clone(), turn.seat, turn.number));
        let wake = match self.begin(&turn) {
            Ok(Attempt { job, spare }) => self.complete(self.poll_code(job, state, &cx).await, spare, &mut turn),
            Err(error) => self.end_unrun(error, &mut turn),
        };
        discard((cx, self));
        turn.wake_caller(wake, spot);
    }

    async fn poll_code(&self, job: J, state: &J::State, cx: &JobContext<J::State>) -> Ended<J::Output, J::Error> {
        let (Some(start), Some(extras)) = (J::START_ASYNC, &self.extras) else {
            unreachable!("only async jobs are hosted")
        };
        let mut future = Some(Box::pin(async { start(job, state, cx).await }));
        let outcome = poll_fn(|task| {
            extras.on_cancel.register(task.waker());
            let polled = contain(|| {
                let _here = (extras.span().map(Span::enter), here::poll_hosted(cx.number));
                let result = match future.as_mut().filter(|_| !cx.is_cancelled()) {
                    Some(future) => Some(std::task::ready!(future.as_mut().poll(task))),
                    None => None,
                };
                // Dropped here, so that a panic in a destructor is the job's like any other.
                future = None;
                Poll::Ready(result)
            });
            match polled {
                Ok(Poll::Pending) => Poll::Pending,
                Ok(Poll::Ready(None)) => Poll::Ready(Err(Error::Cancelled { started: true }.into())),
                Ok(Poll::Ready(Some(result))) => Poll::Ready(outcome_of(Ok(result))),
                Err(message) => Poll::Ready(outcome_of(Err(message))),
            }
        })
        .await;
        discard(future);
        outcome
    }

    /// Returns the wake that is left to be made.
    #[inline(always)]
    pub(super) fn complete(
        &self,
        outcome: Ended<J::Output, J::Error>,
        spare: Option<J>,
        turn: &mut Turn<'_>,
    ) -> Option<Wake> {
        self.tell_hook(turn.engine, JobStage::Returned { worker: turn.seat });
        self.end_turn(outcome, spare, turn)
    }

    #[cold]
    fn end_unrun(&self, error: Error, turn: &mut Turn<'_>) -> Option<Wake> {
        self.end_turn(Err(error.widen().into()), None, turn)
    }

    #[inline(always)]
    fn end_turn(&self, outcome: Ended<J::Output, J::Error>, spare: Option<J>, turn: &mut Turn<'_>) -> Option<Wake> {
        turn.ended = clock::now();
        let is_slow =
            |extras: &Extras<J>| extras.key.is_some() || extras.needs.is_some() || turn.engine.gives_all_extras;
        let prompt = !self.extras.as_deref().is_some_and(is_slow) && self.caller.takes_promptly();
        let outcome = match (outcome, spare) {
            (Err(error), Some(spare)) => Err(self.back_off(*error, spare, turn)?.into()),
            (outcome, spare) => {
                spare.into_iter().for_each(discard);
                let error = outcome.as_ref().err().map(|error| &**error);
                match turn.finish(error.map(Error::kind), error.and_then(Error::panic_message), None, prompt) {
                    Finished::Interrupted(reason) => {
                        discard(outcome);
                        Err(reason.error(true).into())
                    }
                    _ => outcome,
                }
            }
        };
        if let Some(key) = self.key() {
            key.settle(turn.engine, outcome.as_ref().map_err(|error| &**error), turn.ended);
        }
        turn.delivered_in_no_time = prompt;
        self.deliver(turn.engine, Some(turn.number), outcome, turn.ended)
    }

    /// Ends a failed run, and returns the job's outcome unless it is to be tried again.
    fn back_off(&self, error: Error<J::Error>, spare: J, turn: &mut Turn<'_>) -> Option<Error<J::Error>> {
        let (extras, tracking) =
            self.extras.as_ref().zip(self.tracking()).expect("only a job with a retry policy has a spare");
        let (code, panic) = (error.kind(), error.panic_message().map(str::to_owned));
        let retry_at =
            if matches!(error, Error::Cancelled { .. }) { None } else { extras.retry_at(&error, turn.ended) };
        // In place before the queue has the job back, when another worker may start it at once.
        *self.job.lock() = Some(spare);
        *tracking.last_error.lock() = Some(error);
        let finished = turn.finish(Some(code), panic.as_deref(), retry_at, false);
        if finished == Finished::NotYet {
            return None;
        }
        discard(self.take_job());
        let error = tracking.last_error.lock().take();
        let Finished::Interrupted(reason) = finished else { return error };
        discard(error);
        Some(reason.error(true))
    }
}
