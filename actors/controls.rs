//! The Scheduler's handlers for every message but a single job.

use actix::dev::{MessageResponse, OneshotSender};
use actix::{Context, Handler, Message, MessageResult, Recipient};
use futures_lite::{FutureExt, StreamExt};

use super::Scheduler;
use super::supervisor::EndOfGrace;
use crate::batch::{self, Outcomes, WorkerOutcomes};
use crate::clock::{self, Time};
use crate::messages::{
    AddWorker, Batch, Broadcast, CancelAll, Close, Drain, GetStats, Pause, Resize, RestartWorker, Resume, RetireWorker,
    StopThePress, Subscribe,
};
use crate::queue::{Phase, Route};
use crate::{DrainTimeout, Event, Events, Job, Pending, Stats, control};

macro_rules! answered_at_once {
    ($($message:ident => |$scheduler:ident, $pattern:pat_param| $answer:expr;)*) => {$(
        impl<S> Handler<$message> for Scheduler<S> {
            type Result = MessageResult<$message>;

            fn handle(&mut self, $pattern: $message, _: &mut Context<Self>) -> Self::Result {
                let $scheduler = self;
                MessageResult($answer)
            }
        }
    )*};
}

answered_at_once! {
    Pause => |this, _| this.engine.update(|queue| queue.set_paused(true));
    Resume => |this, _| this.engine.update(|queue| queue.set_paused(false));
    CancelAll => |this, _| this.engine.update(|queue| queue.cancel_all());
    Resize => |this, Resize(workers)| control::resize(&this.engine, workers);
    AddWorker => |this, _| control::add_worker(&this.engine);
    RetireWorker => |this, RetireWorker(id)| control::retire_worker(&this.engine, id);
    RestartWorker => |this, RestartWorker(id)| control::restart_worker(&this.engine, id);
    GetStats => |this, _| Stats::read(&this.engine);
    Subscribe => |this, Subscribe(recipient)| this.engine.announcer.subscribe().map(|events| relay(events, recipient));
    Relay => |_this, Relay(events, recipient)| relay(events, recipient);
    Close => |this, Close(grace)| this.close(clock::now().after(grace));
}

impl<S> Scheduler<S> {
    fn close(&self, end_of_grace: Time) {
        self.engine.update(|queue| queue.close(Phase::Draining));
        self.supervisor.upgrade().inspect(|supervisor| supervisor.do_send(EndOfGrace(end_of_grace)));
    }
}

/// A subscription that has been made already, so that it misses nothing while this is in the mail.
pub(crate) struct Relay(pub(crate) Events, pub(crate) Recipient<Event>);

impl Message for Relay {
    type Result = ();
}

fn relay(mut events: Events, recipient: Recipient<Event>) {
    actix_rt::spawn(async move {
        while let Some(event) = events.next().await
            && recipient.send(event).await.is_ok()
        {}
    });
}

/// An answer that takes a while. It is a task of its own, which survives the Scheduler's restart,
/// and is dropped if the request is.
pub struct Later<T>(Box<dyn FnOnce(Route) -> Pending<T>>);

impl<S, M: Message> MessageResponse<Scheduler<S>, M> for Later<M::Result> {
    fn handle(self, _: &mut Context<Scheduler<S>>, reply: Option<OneshotSender<M::Result>>) {
        let answer = (self.0)(Route { can_wait: reply.is_some(), mailed: true, replaces: None, awaits_claim: false });
        let Some(mut reply) = reply else { return };
        actix_rt::spawn(async move {
            let abandoned = async {
                reply.closed().await;
                None
            };
            if let Some(answer) = async { Some(answer.await) }.or(abandoned).await {
                _ = reply.send(answer);
            }
        });
    }
}

impl<J: Job> Handler<Batch<J>> for Scheduler<J::State> {
    type Result = Later<Outcomes<J>>;

    fn handle(&mut self, Batch(jobs): Batch<J>, _: &mut Context<Self>) -> Self::Result {
        let engine = self.engine.clone();
        Later(Box::new(move |route| batch::send(&engine, jobs.into_iter(), route)))
    }
}

impl<J: Job + Clone> Handler<Broadcast<J>> for Scheduler<J::State> {
    type Result = Later<WorkerOutcomes<J>>;

    fn handle(&mut self, Broadcast(job): Broadcast<J>, _: &mut Context<Self>) -> Self::Result {
        let engine = self.engine.clone();
        Later(Box::new(move |route| batch::broadcast(&engine, job, route)))
    }
}

impl<J: Job> Handler<StopThePress<J>> for Scheduler<J::State> {
    type Result = Later<Outcomes<J>>;

    fn handle(&mut self, StopThePress(workers, jobs): StopThePress<J>, _: &mut Context<Self>) -> Self::Result {
        let engine = self.engine.clone();
        Later(Box::new(move |route| batch::stop_the_press(&engine, workers, jobs.into_iter(), route)))
    }
}

/// A drain goes by mail even from a handle, so that it covers the jobs that were mailed before it.
pub(crate) struct DrainBy(pub(crate) Time);

impl Message for DrainBy {
    type Result = Result<(), DrainTimeout>;
}

impl<S> Handler<DrainBy> for Scheduler<S> {
    type Result = Later<Result<(), DrainTimeout>>;

    fn handle(&mut self, DrainBy(deadline): DrainBy, _: &mut Context<Self>) -> Self::Result {
        let engine = self.engine.clone();
        let drain = Pending::new(async move {
            let idle = tokio::time::timeout(deadline.since(clock::now()), engine.idle()).await;
            idle.or_else(|_| match Stats::read(&engine) {
                // Only the workers' going to sleep was still awaited.
                Stats { waiting: 0, running: 0, .. } => Ok(()),
                Stats { waiting, running, .. } => Err(DrainTimeout { waiting, running }),
            })
        });
        Later(Box::new(|_| drain))
    }
}

impl<S> Handler<Drain> for Scheduler<S> {
    type Result = Later<Result<(), DrainTimeout>>;

    fn handle(&mut self, Drain(timeout): Drain, ctx: &mut Context<Self>) -> Self::Result {
        self.handle(DrainBy(clock::now().after(timeout)), ctx)
    }
}
