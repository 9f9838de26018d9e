//! Running a job, and the one completion path that follows.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use super::caller::Caller;
use super::submission::Submission;
use super::{Task, Turn};
use crate::contain::{contain, discard};
use crate::error::Outcome;
use crate::prefetch::Spot;
use crate::queue::Finished;
use crate::{Error, Job, JobContext, clock};

/// One run of a job, with the copy that is kept in case it fails.
struct Attempt<J> {
    job: J,
    spare: Option<J>,
}

fn outcome_of<T, E>(ran: Result<Result<T, E>, String>) -> Outcome<T, E> {
    ran.map_or_else(|message| Err(Error::Panicked { message }), |result| result.map_err(Error::Failed))
}

impl<J: Job, C: Caller<J::Output, J::Error>> Submission<J, C> {
    /// Fails if the job's token has been cancelled, and the Scheduler has yet to act on that.
    #[inline(always)]
    fn begin(&self) -> Result<Attempt<J>, Error<J::Error>> {
        let job = self.take_job().expect("the queue hands a job out once");
        let Some(extras) = &self.extras else { return Ok(Attempt { job, spare: None }) };
        let last_error = extras.last_error.lock().take();
        discard(last_error);
        // A keyed job can outlive its first caller, whose token then has no say.
        if extras.options.token.as_ref().is_some_and(|token| token.is_cancelled())
            && extras.until_answered.lock().is_some()
        {
            discard(job);
            return Err(Error::Cancelled { started: extras.attempts.load(Relaxed) > 0 });
        }
        Ok(Attempt { spare: extras.begin_attempt(&job), job })
    }

    #[inline(always)]
    pub(super) fn run_blocking(self: Arc<Self>, state: &mut J::State, turn: &mut Turn<'_>) {
        let Attempt { job, spare } = match self.begin() {
            Ok(attempt) => attempt,
            Err(error) => return self.complete(Err(error), None, turn),
        };
        let span = self
            .extras
            .as_ref()
            .map(|extras| &extras.options.span)
            .filter(|span| !span.is_none())
            .map(|span| Box::new(span.clone()));
        // Lent to the context rather than cloned, which saves two atomic operations.
        let cx = JobContext::new(self, turn.seat, turn.number);
        let outcome = outcome_of(contain(|| {
            let _span = span.as_deref().map(tracing::Span::enter);
            job.run(state, &cx)
        }));
        let this: Arc<Self> = Arc::downcast(cx.into_task()).expect("the context holds this submission");
        this.complete(outcome, spare, turn);
    }

    pub(super) async fn run_async(self: Arc<Self>, state: &J::State, mut turn: Turn<'_>) {
        let (Some(start), Some(extras)) = (J::START_ASYNC, &self.extras) else {
            unreachable!("only async jobs are hosted")
        };
        let Attempt { job, spare } = match self.begin() {
            Ok(attempt) => attempt,
            Err(error) => return self.complete(Err(error), None, &mut turn),
        };
        let cx = JobContext::new(self.clone(), turn.seat, turn.number);
        let mut future = Some(Box::pin(async { start(job, state, &cx).await }));
        let outcome = poll_fn(|task| {
            extras.on_cancel.register(task.waker());
            let polled = contain(|| {
                let _span = extras.options.span.enter();
                let result = match future.as_mut().filter(|_| !self.is_cancelled()) {
                    Some(future) => Some(std::task::ready!(future.as_mut().poll(task))),
                    None => None,
                };
                // Dropped here, so that a panic in a destructor is the job's like any other.
                future = None;
                Poll::Ready(result)
            });
            match polled {
                Ok(Poll::Pending) => Poll::Pending,
                Ok(Poll::Ready(None)) => Poll::Ready(Err(Error::Cancelled { started: true })),
                Ok(Poll::Ready(Some(result))) => Poll::Ready(outcome_of(Ok(result))),
                Err(message) => Poll::Ready(outcome_of(Err(message))),
            }
        })
        .await;
        discard(future);
        self.complete(outcome, spare, &mut turn);
    }

    #[inline(always)]
    fn complete(self: Arc<Self>, outcome: Outcome<J::Output, J::Error>, spare: Option<J>, turn: &mut Turn<'_>) {
        turn.ended = clock::now();
        let prompt = self.key().is_none() && self.needs().is_none() && self.caller.takes_promptly();
        let outcome = match (outcome, spare) {
            (Err(error), Some(spare)) => match self.back_off(error, spare, turn) {
                Some(error) => Err(error),
                None => return,
            },
            (outcome, spare) => {
                spare.into_iter().for_each(discard);
                let error = outcome.as_ref().err();
                match turn.finish(error.map(Error::kind), error.and_then(Error::panic_message), None, prompt) {
                    Finished::Interrupted(reason) => {
                        discard(outcome);
                        Err(reason.error(true))
                    }
                    _ => outcome,
                }
            }
        };
        if let Some(key) = self.key() {
            key.settle(turn.engine, &outcome, turn.ended);
        }
        let (wake, spot) = (self.deliver(turn.engine, Some(turn.number), outcome), Spot::of(&self));
        // First, so that the caller's thread frees what it allocated.
        if self.extras.is_some() {
            discard(self)
        } else {
            drop(self)
        }
        let woke_nobody = wake.is_none_or(|wake| turn.engine.courier.post(wake, spot));
        turn.delivered_in_no_time = prompt && woke_nobody;
    }

    /// Ends a failed run, and returns the job's outcome unless it is to be tried again.
    fn back_off(&self, error: Error<J::Error>, spare: J, turn: &mut Turn<'_>) -> Option<Error<J::Error>> {
        let extras = self.extras.as_ref().expect("only a job with a retry policy has a spare");
        let (code, panic) = (error.kind(), error.panic_message().map(str::to_owned));
        let retry_at =
            if matches!(error, Error::Cancelled { .. }) { None } else { extras.retry_at(&error, turn.ended) };
        // In place before the queue has the job back, when another worker may start it at once.
        *self.job.lock() = Some(spare);
        *extras.last_error.lock() = Some(error);
        let finished = turn.finish(Some(code), panic.as_deref(), retry_at, false);
        if finished == Finished::NotYet {
            return None;
        }
        discard(self.take_job());
        let error = extras.last_error.lock().take();
        let Finished::Interrupted(reason) = finished else { return error };
        discard(error);
        Some(reason.error(true))
    }
}
