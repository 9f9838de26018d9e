//! A long series of jobs, of which only some are in the pool at a time.

use std::collections::VecDeque;

use super::ItemError;
use crate::{Error, Job, Pending, Pool, Reply, Submit};

/// Enough to keep a worker process fed with short jobs.
const JOBS_PER_WORKER: usize = 128;

pub(super) struct Window<J: Job> {
    pub(super) in_flight: VecDeque<Reply<J::Output, J::Error>>,
    /// A job that found the queue full, to add again when one of those in flight has ended.
    pub(super) refused: Option<Submit<J>>,
}

impl<J: Job> Default for Window<J> {
    fn default() -> Self {
        Window { in_flight: VecDeque::new(), refused: None }
    }
}

impl<J: Job> Window<J> {
    /// Says whether the job is now in flight. With none before it, a refusal is its outcome.
    pub(super) fn add(&mut self, pool: &Pool<J::State>, job: Submit<J>) -> bool {
        match if self.in_flight.is_empty() { Ok(pool.send(job)) } else { pool.submit(job).map(Reply) } {
            Ok(reply) => self.in_flight.push_back(reply),
            Err(refused) => self.refused = Some(*refused.submit),
        }
        self.refused.is_none()
    }
}

type Mapped<J> = Result<Vec<<J as Job>::Output>, ItemError<Error<<J as Job>::Error>>>;

impl<S: 'static> Pool<S> {
    /// [`map`](Self::map) for jobs, which unlike a closure can run in worker processes. It gives their
    /// outputs in order, or the failure with the lowest index, and then cancels the rest.
    ///
    /// Any number fit, because it submits them bit by bit while it is awaited. Dropping it cancels them.
    pub fn map_jobs<J: Job<State = S>>(&self, jobs: impl IntoIterator<Item: Into<Submit<J>>>) -> Pending<Mapped<J>> {
        let (pool, mut jobs) = (self.clone(), Vec::from_iter(jobs.into_iter().map(Into::into)).into_iter());
        let settings = &self.engine.settings;
        let most = (JOBS_PER_WORKER * settings.max_workers())
            .min(settings.max_workers().saturating_add(settings.queue.jobs / 2));
        Pending::new(async move {
            let (mut window, mut outputs) = (Window::default(), Vec::with_capacity(jobs.len()));
            loop {
                while window.in_flight.len() < most
                    && let Some(job) = window.refused.take().or_else(|| jobs.next())
                    && window.add(&pool, job)
                {}
                let Some(first) = window.in_flight.pop_front() else { return Ok(outputs) };
                let index = outputs.len();
                outputs.push(first.await.map_err(|error| ItemError { index, error })?);
            }
        })
    }
}
