//! The one admission path, which every entry point takes.

use std::sync::Arc;

use super::Engine;
use super::caller::Caller;
use super::keyed::HeldKey;
use super::submission::Submission;
use crate::clock::{self, Time};
use crate::queue::{Entry, Place, Route, Terms, Ticket};
use crate::submit::Options;
use crate::{Error, Job};

pub(crate) struct Admission<J: Job, C> {
    pub(crate) submission: Arc<Submission<J, C>>,
    /// Where the caller now waits: nowhere, if it was answered from the ledger. A refused
    /// submission still holds its job, and has not been answered.
    pub(crate) verdict: Result<Option<Place>, Error>,
    pub(crate) is_imminent: bool,
}

impl Engine {
    #[inline(always)]
    pub(crate) fn admit<J: Job, C: Caller<J::Output, J::Error>>(
        &self,
        job: J,
        options: &Options<J::Output>,
        caller: C,
        route: Route,
    ) -> Admission<J, C> {
        let submitted = clock::now();
        let terms = Terms {
            ticket: Ticket { number: 0, priority: options.priority.unwrap_or(self.settings.default_priority) },
            weight: options.weight,
            submitted,
            deadline: options.timeout.map_or(Time::NEVER, |timeout| submitted.after(timeout)),
        };
        let key = options.keying.as_deref().and_then(|keying| HeldKey::new(self, keying));
        let (key, bad_key) = match key.transpose() {
            Ok(key) => (key, None),
            Err(error) => (None, Some(error)),
        };
        let submission = Arc::new(Submission::new(job, key, caller));
        let mut is_imminent = false;
        let verdict = match (&submission.key, bad_key) {
            (_, Some(error)) => Err(self.count_refusal(error)),
            (Some(key), _) => self.admit_keyed(&submission, key, terms, route),
            (None, None) => {
                self.apply(self.queue.offer(Entry { terms, task: submission.clone() }, route)).map(|accepted| {
                    is_imminent = accepted.is_imminent;
                    Some(Place::Job(accepted.ticket))
                })
            }
        };
        Admission { submission, verdict, is_imminent }
    }

    /// Counts a submission that is refused before it reaches the queue.
    pub(crate) fn count_refusal(&self, error: Error) -> Error {
        self.queue.count_refusal(error.kind());
        error
    }
}
