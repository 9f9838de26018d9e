//! Callers that sent a message to the pool address.

use std::pin::pin;
use std::sync::Arc;
use std::task::{self, Context, Waker};

use tokio::sync::oneshot;
use tokio::task::unconstrained;

use super::admit::Admission;
use super::brief_lock::BriefLock;
use super::caller::Caller;
use super::courier::Wake;
use super::submission::Submission;
use super::{Departure, Engine};
use crate::error::Outcome;
use crate::queue::{Place, Route};
use crate::{Job, Submit};

/// Turns an outcome into the reply to a message.
pub(crate) trait MakeReply<T, E>: Send + 'static {
    type Reply: Send + 'static;
    /// Whether it takes next to no time.
    const IS_PROMPT: bool;

    fn make_reply(self, outcome: Outcome<T, E>) -> Self::Reply;
}

/// The reply to a `Submit` is the outcome itself.
pub(crate) struct Unchanged;

impl<T: Send + 'static, E: Send + 'static> MakeReply<T, E> for Unchanged {
    type Reply = Outcome<T, E>;
    const IS_PROMPT: bool = true;

    fn make_reply(self, outcome: Outcome<T, E>) -> Outcome<T, E> {
        outcome
    }
}

struct Request<M, R> {
    maker: M,
    sender: oneshot::Sender<R>,
    /// Where to find the job if the sender goes away, once it is admitted.
    place: Option<(Arc<Engine>, Place)>,
}

/// Empty for `do_send`, and once answered.
struct Mailed<M, R>(BriefLock<Option<Request<M, R>>>);

impl<T, E, M: MakeReply<T, E>> Caller<T, E> for Mailed<M, M::Reply> {
    const LEAVES_WAKING: bool = false;

    fn answer(&self, outcome: Outcome<T, E>) -> Option<Wake> {
        let Request { maker, sender, .. } = self.0.lock().take()?;
        _ = sender.send(maker.make_reply(outcome));
        None
    }

    fn takes_promptly(&self) -> bool {
        M::IS_PROMPT && self.0.lock().is_some()
    }
}

/// The reply channel wakes its waker when the actix `Request` is dropped. The submission is that
/// waker, so dropping a request acts at once, like dropping the future from `Pool::send`.
impl<J: Job, M: MakeReply<J::Output, J::Error>> task::Wake for Submission<J, Mailed<M, M::Reply>> {
    fn wake(self: Arc<Self>) {
        let place = self.caller.0.lock().as_mut().and_then(|request| request.place.take());
        if let Some((engine, place)) = place {
            engine.leave(place, Departure::Dropped);
        }
    }
}

impl Engine {
    /// Admits a job that came as a message. `sender` is `None` for `do_send`.
    pub(crate) fn admit_mailed<J: Job, M: MakeReply<J::Output, J::Error>>(
        self: Arc<Self>,
        submit: Submit<J>,
        maker: M,
        sender: Option<oneshot::Sender<M::Reply>>,
    ) {
        let route = Route { can_wait: sender.is_some(), mailed: true };
        let caller = Mailed(BriefLock::new(sender.map(|sender| Request { maker, sender, place: None })));
        let Admission { submission, verdict, .. } = self.admit(submit.job, &submit.options, caller, route);
        let place = match verdict {
            Ok(Some(place)) => place,
            Ok(None) => return,
            Err(error) => return submission.refuse(error),
        };
        let waker = Waker::from(submission.clone());
        let is_dropped = submission.caller.0.lock().as_mut().is_some_and(|request| {
            request.place = Some((self, place));
            // Out of budget, tokio would wake the waker with the request still there.
            pin!(unconstrained(request.sender.closed())).poll(&mut Context::from_waker(&waker)).is_ready()
        });
        if is_dropped {
            waker.wake();
        }
    }
}
