//! An actor's one timer, which the rest of the pool can also set off through a bell.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use actix::{Actor, ActorFuture, AsyncContext, Context};
use tokio::time::{Instant, Sleep, sleep};

use crate::clock::{self, Time};
use crate::engine::Bell;

/// Well within what `Instant` and tokio's timer can hold.
const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Alarm {
    bell: Arc<Bell>,
    due: Time,
    sleep: Pin<Box<Sleep>>,
}

impl Alarm {
    pub(super) fn new(bell: Arc<Bell>) -> Self {
        Alarm { bell, due: Time::NEVER, sleep: Box::pin(sleep(Duration::ZERO)) }
    }

    /// Compares instants, because a flood of mail makes tokio's timer late.
    pub(super) fn is_due(&mut self, cx: &mut task::Context<'_>) -> bool {
        self.bell.has_rung(cx)
            || self.due != Time::NEVER && (self.due <= clock::now() || self.sleep.as_mut().poll(cx).is_ready())
    }

    pub(super) fn set(&mut self, due: Time, cx: &mut task::Context<'_>) {
        self.due = due;
        if due != Time::NEVER {
            self.sleep.as_mut().reset(Instant::now() + due.since(clock::now()).min(LONGEST_SLEEP));
            if due <= clock::now() || self.sleep.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
    }
}

pub(super) trait Alarmed: Actor<Context = Context<Self>> {
    fn alarm(&mut self) -> &mut Alarm;

    /// Does whatever is due, and returns when to be called next.
    fn on_alarm(&mut self, now: Time, ctx: &mut Context<Self>) -> Time;

    /// For `Actor::started`. It also keeps the actor running when no address is left.
    fn start_alarm(&mut self, ctx: &mut Context<Self>) {
        self.alarm().bell.ring();
        ctx.spawn(OnAlarm);
    }
}

struct OnAlarm;

impl<A: Alarmed> ActorFuture<A> for OnAlarm {
    type Output = ();

    fn poll(self: Pin<&mut Self>, actor: &mut A, ctx: &mut Context<A>, cx: &mut task::Context<'_>) -> Poll<()> {
        if actor.alarm().is_due(cx) {
            let due = actor.on_alarm(clock::now(), ctx);
            actor.alarm().set(due, cx);
        }
        Poll::Pending
    }
}
