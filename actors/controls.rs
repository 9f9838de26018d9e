//! The Scheduler's handlers for every message but a single job.

use std::sync::Arc;

use actix::dev::{MessageResponse, OneshotSender};
use actix::{Handler, Message, MessageResult};
use futures_lite::FutureExt;

use super::supervisor::EndOfGrace;
use super::{Scheduler, SchedulerContext};
use crate::batch::{self, Outcomes, WorkerOutcomes};
use crate::clock::{self, Time};
use crate::engine::Engine;
use crate::messages::{
    AddWorker, Batch, Broadcast, CancelAll, Close, Drain, GetStats, Pause, Resize, RestartWorker, Resume, RetireWorker,
    StopThePress, Subscribe,
};
use crate::queue::{Phase, Route};
use crate::{DrainTimeout, Job, Pending, Stats, control};

macro_rules! answered_at_once {
    ($($message:ident => |$engine:ident, $pattern:pat_param| $answer:expr;)*) => {$(
        impl<S> Handler<$message> for Scheduler<S> {
            type Result = MessageResult<$message>;

            fn handle(&mut self, $pattern: $message, ctx: &mut Self::Context) -> Self::Result {
                let $engine = &ctx.engine;
                MessageResult($answer)
            }
        }
    )*};
}

answered_at_once! {
    Pause => |engine, _| engine.update(|queue| queue.set_paused(true));
    Resume => |engine, _| engine.update(|queue| queue.set_paused(false));
    CancelAll => |engine, _| engine.update(|queue| queue.cancel_all());
    Resize => |engine, Resize(workers)| control::resize(engine, workers);
    AddWorker => |engine, _| control::add_worker(engine);
    RetireWorker => |engine, RetireWorker(id)| control::retire_worker(engine, id);
    RestartWorker => |engine, RestartWorker(id)| control::restart_worker(engine, id);
    GetStats => |engine, _| Stats::read(engine);
    Subscribe => |engine, Subscribe(recipient)| control::subscribe(engine, recipient);
}

impl<S> Handler<Close> for Scheduler<S> {
    type Result = ();

    fn handle(&mut self, Close(grace): Close, ctx: &mut Self::Context) {
        ctx.engine.update(|queue| queue.close(Phase::Draining));
        self.supervisor.upgrade().inspect(|supervisor| supervisor.do_send(EndOfGrace(clock::now().after(grace))));
    }
}

/// An answer that takes a while. It is a task of its own, which survives the Scheduler's restart,
/// and is dropped if the request is.
pub struct Later<T>(Box<Begin<T>>);

type Begin<T> = dyn FnOnce(&Arc<Engine>, Route) -> Pending<T>;

impl<S, M: Message<Result: Send>> MessageResponse<Scheduler<S>, M> for Later<M::Result> {
    fn handle(self, ctx: &mut SchedulerContext<S>, reply: Option<OneshotSender<M::Result>>) {
        let answer = (self.0)(
            &ctx.engine,
            Route { can_wait: reply.is_some(), mailed: true, replaces: None, awaits_claim: false },
        );
        let Some(mut reply) = reply else { return };
        let send = async move {
            let abandoned = async {
                reply.closed().await;
                None
            };
            if let Some(answer) = async { Some(answer.await) }.or(abandoned).await {
                _ = reply.send(answer);
            }
        };
        // The context's runtime outlasts the close, for as long as a job is stuck.
        ctx.engine.tasks.spawn_on(send, &ctx.runtime);
    }
}

impl<J: Job> Handler<Batch<J>> for Scheduler<J::State> {
    type Result = Later<Outcomes<J>>;

    fn handle(&mut self, Batch(jobs): Batch<J>, _: &mut Self::Context) -> Self::Result {
        Later(Box::new(move |engine, route| batch::send(engine, jobs.into_iter(), route)))
    }
}

impl<J: Job + Clone> Handler<Broadcast<J>> for Scheduler<J::State> {
    type Result = Later<WorkerOutcomes<J>>;

    fn handle(&mut self, Broadcast(job): Broadcast<J>, _: &mut Self::Context) -> Self::Result {
        Later(Box::new(move |engine, route| batch::broadcast(engine, job, route)))
    }
}

impl<J: Job> Handler<StopThePress<J>> for Scheduler<J::State> {
    type Result = Later<Outcomes<J>>;

    fn handle(&mut self, StopThePress(workers, jobs): StopThePress<J>, _: &mut Self::Context) -> Self::Result {
        Later(Box::new(move |engine, route| batch::stop_the_press(engine, workers, jobs.into_iter(), route)))
    }
}

/// A drain goes by mail even from a handle, so that it covers the jobs that were mailed before it.
pub(crate) struct DrainBy(pub(crate) Time);

impl Message for DrainBy {
    type Result = Result<(), DrainTimeout>;
}

impl<S> Handler<DrainBy> for Scheduler<S> {
    type Result = Later<Result<(), DrainTimeout>>;

    fn handle(&mut self, DrainBy(deadline): DrainBy, ctx: &mut Self::Context) -> Self::Result {
        let engine = ctx.engine.clone();
        let drain = Pending::new(async move {
            let idle = tokio::time::timeout(deadline.since(clock::now()), engine.idle()).await;
            idle.or_else(|_| match Stats::read(&engine) {
                // Only the workers' going to sleep was still awaited.
                Stats { waiting: 0, running: 0, .. } => Ok(()),
                Stats { waiting, running, .. } => Err(DrainTimeout { waiting, running }),
            })
        });
        Later(Box::new(|_, _| drain))
    }
}

impl<S> Handler<Drain> for Scheduler<S> {
    type Result = Later<Result<(), DrainTimeout>>;

    fn handle(&mut self, Drain(timeout): Drain, ctx: &mut Self::Context) -> Self::Result {
        self.handle(DrainBy(clock::now().after(timeout)), ctx)
    }
}
