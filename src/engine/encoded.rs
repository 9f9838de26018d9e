//! Callers that know a job only by its name, and take its output as bytes.

use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;

use super::admit::Admission;
use super::caller::{Answered, Caller};
use super::submission::Submission;
use super::{Engine, Slot, SlotOwner};
use crate::clock::Time;
use crate::contain::{contain, discard};
use crate::error::{Ended, Outcome};
use crate::queue::Route;
use crate::sync::BriefLock;
use crate::wire::Codec;
use crate::{Error, Failure, Job, JobHandle, JobId, Submit};

/// Takes the outcome in place of the handle, on whichever thread the job ends.
pub(crate) type OnEnd = Box<dyn FnOnce(Outcome<Bytes, String>) + Send>;

pub(crate) struct Encoded {
    codec: Codec,
    slot: Slot<Bytes, String>,
    on_end: BriefLock<Option<OnEnd>>,
}

impl Encoded {
    pub(crate) fn new(codec: Codec, on_end: Option<OnEnd>) -> Self {
        Encoded { codec, slot: Slot::new(), on_end: BriefLock::new(on_end) }
    }

    fn take_on_end(&self) -> Option<OnEnd> {
        self.on_end.lock().take()
    }

    fn encode<T: Serialize, E: Display>(&self, outcome: Outcome<T, E>) -> Outcome<Bytes, String> {
        let output = outcome.map_err(|error| {
            error.map(|error| {
                let error = Error::Failed(error);
                let message = Failure::from(&error).message;
                discard(error);
                message
            })
        })?;
        let encoded = contain(|| self.codec.to_vec(&output)).flatten();
        discard(output);
        encoded.map(Bytes::from).map_err(|cause| Error::BadOutput { cause })
    }
}

impl<T: Serialize, E: Display> Caller<T, E> for Encoded {
    fn answer(&self, outcome: Ended<T, E>, now: Time) -> Answered<T, E> {
        let outcome = self.encode(outcome.map_err(|error| *error));
        if let Some(on_end) = self.take_on_end() {
            on_end(outcome);
            return Answered::Done;
        }
        match self.slot.answer(outcome.map_err(Box::new), now) {
            Answered::Wake(wake) => Answered::Wake(wake),
            Answered::Done | Answered::Unawaited(_) => Answered::Done,
        }
    }

    fn takes_promptly(&self) -> bool {
        false
    }
}

impl<J: Job<Output: Serialize>> SlotOwner<Bytes, String> for Submission<J, Encoded> {
    fn slot(&self) -> &Slot<Bytes, String> {
        &self.caller.slot
    }

    fn id(&self, number: Option<u64>) -> Option<JobId> {
        self.job_id(number)
    }

    fn report_unawaited(&self, _: &Engine, _: Option<u64>, _: Ended<Bytes, String>) {}
}

impl Engine {
    /// After a refusal, the caller's `on_end` is dropped without a call.
    pub(crate) fn admit_encoded<J: Job<Output: Serialize>>(
        self: &Arc<Self>,
        submit: Submit<J>,
        caller: Encoded,
    ) -> Result<JobHandle<Bytes, String>, Error> {
        let route = Route { can_wait: caller.on_end.lock().is_none(), ..Route::default() };
        self.admit(submit, caller, route, |Admission { submission, verdict, is_imminent, .. }| match verdict {
            Ok(place) => Ok(JobHandle::new(submission, self, place, is_imminent)),
            Err(error) => {
                drop(submission.caller.take_on_end());
                submission.refuse(self, error.clone());
                Err(error)
            }
        })
    }
}
