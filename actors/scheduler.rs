//! The Scheduler: the pool address, and the one timer for all deadlines.

use std::marker::PhantomData;

use actix::dev::{MessageResponse, OneshotSender};
use actix::{Actor, Handler, Message, WeakAddr};

use super::{SchedulerContext, Supervisor};
use crate::engine::Unchanged;
use crate::queue::Phase;
use crate::wire::{Frame, LONGEST_DECODED_INLINE};
use crate::{Error, Job, Submit};

/// The actor behind [`Pool::address`](crate::Pool::address). It takes [`Submit`], [`Frame`] and
/// the [`messages`](crate::messages) that control the pool.
///
/// It owns the queue and shares it, so that handles admit on their own threads and workers pull
/// without a message. The queue and the address outlive a restart.
pub struct Scheduler<S: 'static = ()> {
    pub(super) supervisor: WeakAddr<Supervisor>,
    state: PhantomData<fn(&mut S)>,
}

impl<S> Scheduler<S> {
    pub(super) fn new(supervisor: WeakAddr<Supervisor>) -> Self {
        Scheduler { supervisor, state: PhantomData }
    }
}

impl<S> Actor for Scheduler<S> {
    type Context = SchedulerContext<S>;
}

/// A message on its way to the engine. actix gives out the reply channel only to a response,
/// and the worker must have that channel, so that the Scheduler keeps no future for each job.
pub struct Forward<M>(M);

impl<J: Job> Handler<Submit<J>> for Scheduler<J::State> {
    type Result = Forward<Submit<J>>;

    fn handle(&mut self, submit: Submit<J>, _: &mut Self::Context) -> Self::Result {
        Forward(submit)
    }
}

impl<J: Job> MessageResponse<Scheduler<J::State>, Submit<J>> for Forward<Submit<J>> {
    fn handle(
        self,
        ctx: &mut SchedulerContext<J::State>,
        reply: Option<OneshotSender<Result<J::Output, Error<J::Error>>>>,
    ) {
        let mail = ctx.mail(reply);
        ctx.engine.admit_mailed(self.0, Unchanged, mail);
    }
}

impl<S> Handler<Frame> for Scheduler<S> {
    type Result = Forward<Frame>;

    fn handle(&mut self, frame: Frame, _: &mut Self::Context) -> Self::Result {
        Forward(frame)
    }
}

impl<S> MessageResponse<Scheduler<S>, Frame> for Forward<Frame> {
    fn handle(self, ctx: &mut SchedulerContext<S>, reply: Option<OneshotSender<Frame>>) {
        let (Forward(frame), engine, mail) = (self, ctx.engine.clone(), ctx.mail(reply));
        if frame.as_bytes().len() <= LONGEST_DECODED_INLINE {
            frame.admit(engine, mail);
        } else {
            // The mailbox waits, which keeps messages in order.
            ctx.awaited = Some(ctx.runtime.spawn_blocking(move || frame.admit(engine, mail)));
        }
    }
}

/// Follows a close through the mailbox: jobs mailed before it are accepted, and none after.
pub(super) struct Seal;

impl Message for Seal {
    type Result = ();
}

impl<S> Handler<Seal> for Scheduler<S> {
    type Result = ();

    fn handle(&mut self, _: Seal, ctx: &mut Self::Context) {
        ctx.engine.update(|queue| queue.close(Phase::Draining));
    }
}
