//! The one admission path, which every entry point takes.

use std::sync::Arc;

use super::caller::Caller;
use super::extras::Extras;
use super::submission::Submission;
use super::{Engine, SharedTask};
use crate::clock::Time;
use crate::queue::{Accepted, Entry, Place, Route, Terms, Ticket};
use crate::submit::Basics;
use crate::{Error, Job, Submit};

/// A submission on its way in.
pub(crate) struct Admission<J: Job, C> {
    pub(crate) submission: Arc<Submission<J, C>>,
    /// Where the caller now waits: nowhere before it is admitted, or if it was answered from the
    /// ledger. A refused submission still holds its job, and has not been answered.
    pub(crate) verdict: Result<Option<Place>, Error>,
    pub(crate) is_imminent: bool,
    terms: Terms,
    basics: Basics,
}

impl<J: Job, C: Caller<J::Output, J::Error>> Admission<J, C> {
    #[inline(always)]
    fn entry(&self) -> Entry<SharedTask> {
        Entry { terms: self.terms, task: self.submission.clone() }
    }

    fn goes_straight_to_the_queue(&self) -> bool {
        self.verdict.is_ok() && self.submission.key().is_none()
    }

    #[inline(always)]
    fn record(&mut self, offered: Result<Accepted, Error>) {
        self.is_imminent = offered.as_ref().is_ok_and(|accepted| accepted.is_imminent);
        self.verdict = offered.map(|accepted| Some(Place::Job(accepted.ticket)));
    }

    /// Takes a refused submission apart again.
    pub(crate) fn into_submit(self) -> Submit<J> {
        let submission = Arc::into_inner(self.submission).expect("nothing else holds a refused submission");
        let job = submission.take_job().expect("a refused submission keeps its job");
        Submit { job, basics: self.basics, options: submission.extras.map(|extras| extras.options) }
    }
}

impl Engine {
    /// Does all that needs no lock on the queue. The verdict is a refusal if the options call for one.
    #[inline(always)]
    pub(crate) fn prepare<J: Job, C: Caller<J::Output, J::Error>>(
        &self,
        submit: Submit<J>,
        caller: C,
        now: Time,
    ) -> Admission<J, C> {
        let Submit { job, basics, mut options } = submit;
        let terms = Terms {
            ticket: Ticket { number: 0, priority: basics.priority.unwrap_or(self.settings.default_priority) },
            weight: basics.weight,
            submitted: now,
            deadline: basics.timeout.map_or(Time::NEVER, |timeout| now.after(timeout)),
        };
        if J::START_ASYNC.is_some() || self.settings.balancer.is_some() {
            options.get_or_insert_default();
        }
        let (extras, refusal) = options.map(|options| Extras::new(self, options, now)).unzip();
        let submission = Arc::new(Submission::new(job, extras, caller));
        Admission { submission, verdict: refusal.flatten().map_or(Ok(None), Err), is_imminent: false, terms, basics }
    }

    #[inline(always)]
    pub(crate) fn admit<J: Job, C: Caller<J::Output, J::Error>>(
        &self,
        mut admission: Admission<J, C>,
        route: Route,
    ) -> Admission<J, C> {
        if admission.submission.extras.is_none() {
            admission.record(self.apply(self.queue.offer(admission.entry(), None, route)));
        } else {
            self.admit_all(std::slice::from_mut(&mut admission), route);
        }
        admission
    }

    /// Admits in order. Each run of jobs without keys takes the queue's lock once.
    pub(crate) fn admit_all<J: Job, C: Caller<J::Output, J::Error>>(
        &self,
        admissions: &mut [Admission<J, C>],
        route: Route,
    ) {
        if admissions.iter().any(|admission| admission.verdict == Err(Error::DuplicateId)) {
            admissions.iter_mut().for_each(|admission| admission.verdict = Err(Error::DuplicateId));
        }
        for run in admissions.chunk_by_mut(|a, b| a.goes_straight_to_the_queue() && b.goes_straight_to_the_queue()) {
            match run {
                [Admission { verdict: Err(error), .. }] => self.queue.count_refusal(error.kind()),
                [one] => match one.submission.key() {
                    Some(key) => one.verdict = self.admit_keyed(&one.submission, key, one.terms, route),
                    None => one.record(self.apply(self.queue.offer(one.entry(), one.submission.needs(), route))),
                },
                several => {
                    let mut verdicts = Vec::with_capacity(several.len());
                    let entries = several.iter().map(|admission| (admission.entry(), admission.submission.needs()));
                    self.apply(self.queue.offer_all(entries, route, |verdict| verdicts.push(verdict)));
                    several.iter_mut().zip(verdicts).for_each(|(admission, verdict)| admission.record(verdict));
                }
            }
        }
        for admission in admissions {
            if let (Some(extras), Ok(Some(place))) = (&admission.submission.extras, &admission.verdict)
                && let Some(token) = &extras.options.token
            {
                let mut watch = Some(self.watch_token(token, *place));
                extras.until_answered.lock().iter_mut().for_each(|held| held.token = watch.take());
            }
        }
    }

    /// Counts a submission that is refused before it reaches the queue.
    pub(crate) fn count_refusal(&self, error: Error) -> Error {
        self.queue.count_refusal(error.kind());
        error
    }
}
