//! Callers at the far end of a socket.

use std::sync::Arc;

use super::admit::Admission;
use super::caller::{Answered, Caller};
use super::{Engine, MakeReply, SharedTask};
use crate::clock::Time;
use crate::error::{Code, Ended};
use crate::queue::{Place, Route};
use crate::sync::BriefLock;
use crate::{Job, Submit};

/// Takes the reply and its error's code, on whichever thread the job ends.
pub(crate) type Callback<R> = Box<dyn FnOnce(R, Option<Code>) + Send>;

/// A job that was not answered at its admission.
pub(crate) struct Admitted {
    pub(crate) place: Place,
    pub(crate) task: SharedTask,
}

struct CalledBack<M, R>(BriefLock<Option<(M, Callback<R>)>>);

impl<T, E, M: MakeReply<T, E>> Caller<T, E> for CalledBack<M, M::Reply> {
    fn answer(&self, outcome: Ended<T, E>, _: Time) -> Answered<T, E> {
        let (taken, code) = (self.0.lock().take(), outcome.as_ref().err().map(|error| error.kind()));
        if let Some((maker, callback)) = taken {
            callback(maker.make_reply(outcome.map_err(|error| *error)), code);
        }
        Answered::Done
    }

    fn takes_promptly(&self) -> bool {
        false
    }
}

impl Engine {
    pub(crate) fn admit_with_callback<J: Job, M: MakeReply<J::Output, J::Error>>(
        self: &Arc<Self>,
        submit: Submit<J>,
        maker: M,
        callback: Callback<M::Reply>,
    ) -> Option<Admitted> {
        let (caller, route) =
            (CalledBack(BriefLock::new(Some((maker, callback)))), Route { can_wait: true, ..Route::default() });
        self.admit(submit, caller, route, |Admission { submission, verdict, .. }| {
            let place = verdict.map_err(|error| submission.refuse(self, error)).ok()??;
            Some(Admitted { place, task: submission })
        })
    }
}
