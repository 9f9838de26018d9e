//! The one admission path, which every entry point takes.

use std::sync::Arc;

use super::caller::Caller;
use super::keyed::HeldKey;
use super::submission::Submission;
use super::{Engine, Mailed};
use crate::clock::Time;
use crate::error::Outcome;
use crate::queue::{Entry, Place, Route, Terms, Ticket};
use crate::submit::Options;
use crate::{Error, Job, Submit};

pub(crate) struct Admission<J: Job, C> {
    pub(crate) submission: Arc<Submission<J, C>>,
    /// Where the caller now waits: nowhere, if it was answered from the ledger. A refused
    /// submission still holds its job, and has not been answered.
    pub(crate) verdict: Result<Option<Place>, Error>,
}

impl Engine {
    #[inline]
    pub(crate) fn admit<J: Job, C: Caller<J::Output, J::Error>>(
        &self,
        job: J,
        options: &Options<J::Output>,
        caller: C,
        route: Route,
    ) -> Admission<J, C> {
        let submitted = self.clock.now();
        let terms = Terms {
            ticket: Ticket { number: 0, priority: options.priority.unwrap_or(self.settings.default_priority) },
            weight: options.weight,
            submitted,
            deadline: options.timeout.map_or(Time::NEVER, |timeout| submitted.after(timeout)),
        };
        let (key, bad_key) = match options.keying.as_deref().and_then(|keying| HeldKey::new(self, keying)) {
            None => (None, None),
            Some(Ok(key)) => (Some(Box::new(key)), None),
            Some(Err(error)) => (None, Some(error)),
        };
        let submission = Arc::new(Submission::new(job, key, caller));
        let verdict = match (&submission.key, bad_key) {
            (_, Some(error)) => Err(self.count_refusal(error)),
            (Some(key), _) => self.admit_keyed(&submission, key, terms, route),
            (None, None) => {
                let offered = self.queue.offer(Entry { terms, task: submission.clone() }, route);
                self.apply(offered).map(|ticket| Some(Place::Job(ticket)))
            }
        };
        Admission { submission, verdict }
    }

    /// Admits a job that came as a message.
    pub(crate) fn admit_mailed<J, R, F>(self: Arc<Self>, submit: Submit<J>, caller: Mailed<R, F>, is_awaited: bool)
    where
        J: Job,
        R: Send + 'static,
        F: FnOnce(Outcome<J::Output, J::Error>) -> R + Send + 'static,
    {
        let route = Route { can_wait: is_awaited, mailed: true };
        let Admission { submission, verdict } = self.admit(submit.job, &submit.options, caller, route);
        match verdict {
            Ok(Some(place)) => submission.caller.leave_when_dropped(self, place),
            Ok(None) => {}
            Err(error) => submission.refuse(error),
        }
    }

    /// Counts a submission that is refused before it reaches the queue.
    pub(crate) fn count_refusal(&self, error: Error) -> Error {
        self.queue.count_refusal(error.kind());
        error
    }
}
