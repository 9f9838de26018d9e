//! The Scheduler: the pool address, and the one timer for all deadlines.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use actix::dev::{MessageResponse, OneshotSender};
use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, Supervised, WeakAddr, WrapFuture};
use tokio::task::{spawn_blocking, yield_now};

use super::Supervisor;
use super::alarm::{Alarm, Alarmed, WithAlarm};
use crate::clock::{self, Time};
use crate::engine::{Engine, Unchanged};
use crate::queue::Phase;
use crate::wire::{Frame, LONGEST_DECODED_INLINE};
use crate::{Error, Job, Submit};

/// A flooded mailbox would otherwise starve the System's other timers.
const TIME_BETWEEN_YIELDS: Duration = Duration::from_millis(1);
const MESSAGES_BETWEEN_CLOCK_READINGS: u32 = 64;

/// The actor behind [`Pool::address`](crate::Pool::address). It takes [`Submit`], [`Frame`] and
/// the [`messages`](crate::messages) that control the pool.
///
/// It owns the queue and shares it, so that handles admit on their own threads and workers pull
/// without a message. The queue and the address outlive a restart.
pub struct Scheduler<S: 'static = ()> {
    pub(super) engine: Arc<Engine>,
    pub(super) supervisor: WeakAddr<Supervisor>,
    alarm: Alarm,
    messages: u32,
    next_yield: Time,
    state: PhantomData<fn(&mut S)>,
}

impl<S> Scheduler<S> {
    pub(super) fn new(engine: Arc<Engine>, supervisor: WeakAddr<Supervisor>) -> Self {
        let alarm = Alarm::new(engine.scheduler_bell.clone());
        Scheduler { engine, supervisor, alarm, messages: 0, next_yield: Time::default(), state: PhantomData }
    }

    fn count_message(&mut self, ctx: &mut Context<Self>) {
        self.messages = (self.messages + 1) % MESSAGES_BETWEEN_CLOCK_READINGS;
        if self.messages == 0 && clock::now() >= self.next_yield {
            self.next_yield = clock::now().after(TIME_BETWEEN_YIELDS);
            ctx.wait(yield_now().into_actor(self));
        }
    }
}

impl<S> Actor for Scheduler<S> {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.start_alarm(ctx);
    }
}

impl<S> Supervised for Scheduler<S> {}

impl<S> Alarmed for Scheduler<S> {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn on_alarm(&mut self, now: Time, _: &mut Context<Self>) -> Time {
        self.engine.act_on_tokens();
        self.engine.update(|queue| queue.on_timer(now))
    }
}

/// A message on its way to the engine. actix gives out the reply channel only to a response,
/// and the worker must have that channel, so that the Scheduler keeps no future for each job.
pub struct Forward<M> {
    engine: Arc<Engine>,
    message: M,
}

impl<J: Job> Handler<Submit<J>> for Scheduler<J::State> {
    type Result = Forward<Submit<J>>;

    fn handle(&mut self, message: Submit<J>, ctx: &mut Context<Self>) -> Self::Result {
        self.count_message(ctx);
        Forward { engine: self.engine.clone(), message }
    }
}

impl<J: Job> MessageResponse<Scheduler<J::State>, Submit<J>> for Forward<Submit<J>> {
    fn handle(
        self,
        _: &mut Context<Scheduler<J::State>>,
        reply: Option<OneshotSender<Result<J::Output, Error<J::Error>>>>,
    ) {
        self.engine.admit_mailed(self.message, Unchanged, reply);
    }
}

impl<S> Handler<Frame> for Scheduler<S> {
    type Result = Forward<Frame>;

    fn handle(&mut self, frame: Frame, ctx: &mut Context<Self>) -> Self::Result {
        self.count_message(ctx);
        Forward { engine: self.engine.clone(), message: frame }
    }
}

impl<S> MessageResponse<Scheduler<S>, Frame> for Forward<Frame> {
    fn handle(self, ctx: &mut Context<Scheduler<S>>, reply: Option<OneshotSender<Frame>>) {
        let Forward { engine, message: frame } = self;
        if frame.as_bytes().len() <= LONGEST_DECODED_INLINE {
            frame.admit(engine, reply);
        } else {
            // The mailbox waits, which keeps messages in order.
            ctx.wait(WithAlarm(spawn_blocking(move || frame.admit(engine, reply))).map(|_, _, _| ()));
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

    fn handle(&mut self, _: Seal, _: &mut Context<Self>) {
        self.engine.update(|queue| queue.close(Phase::Draining));
    }
}
