//! Runs an actor so that its mailbox, and so its address, outlives its death.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll};
use std::time::Duration;

use actix::dev::ContextFut;
use actix::{Actor, Context, Supervised, WeakAddr};

use super::Supervisor;
use super::supervisor::Died;
use crate::contain::contain;

/// So that a Supervisor that dies at every start leaves the thread to the other actors.
const SUPERVISOR_RESTART_DELAY: Duration = Duration::from_millis(10);

/// The actors that share the System's thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Supervisor,
    Scheduler,
    Ledger,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Death {
    #[error("stopped")]
    Stopped,
    #[error("panicked: {0}")]
    Panicked(String),
}

pub(super) trait Hosted {
    fn poll_until_death(&mut self, cx: &mut task::Context<'_>) -> Poll<Death>;

    fn restart(&mut self);
}

impl<A: Supervised + Actor<Context = Context<A>>> Hosted for ContextFut<A, Context<A>> {
    fn poll_until_death(&mut self, cx: &mut task::Context<'_>) -> Poll<Death> {
        Pin::new(self).poll(cx).map(|()| Death::Stopped)
    }

    fn restart(&mut self) {
        // actix restarts only an actor whose address is held.
        let _held = self.address();
        ContextFut::restart(self);
    }
}

/// Polls the actor for as long as the System runs. `on_poll` is called after each poll, and
/// dropping an actor's last address causes one.
pub(super) async fn host(mut actor: impl Hosted, role: Role, supervisor: WeakAddr<Supervisor>, on_poll: Rc<dyn Fn()>) {
    loop {
        let poll = |cx: &mut task::Context<'_>| {
            let polled = contain(|| actor.poll_until_death(cx)).unwrap_or_else(|panic| Death::Panicked(panic).into());
            if polled.is_pending() {
                on_poll();
            }
            polled
        };
        let cause = poll_fn(poll).await.to_string();

        if let Some(supervisor) = supervisor.upgrade() {
            match role {
                // It cannot answer until it has been restarted.
                Role::Supervisor => {
                    supervisor.do_send(Died { role, cause });
                    tokio::time::sleep(SUPERVISOR_RESTART_DELAY).await;
                }
                _ => _ = supervisor.send(Died { role, cause }).await,
            }
        }
        actor.restart();
    }
}
