//! Runs an actor so that its mailbox, and so its address, outlives its death.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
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

/// Polls the actor for as long as the System runs. `on_poll` is called after each poll, and
/// dropping an actor's last address causes one.
pub(super) async fn host<A: Supervised + Actor<Context = Context<A>>>(
    mut actor: ContextFut<A, Context<A>>,
    role: Role,
    supervisor: WeakAddr<Supervisor>,
    on_poll: Rc<dyn Fn()>,
) {
    loop {
        let cause = poll_fn(|cx| match contain(|| Pin::new(&mut actor).poll(cx)) {
            Ok(Poll::Pending) => {
                on_poll();
                Poll::Pending
            }
            Ok(Poll::Ready(())) => Poll::Ready("stopped".to_owned()),
            Err(panic) => Poll::Ready(format!("panicked: {panic}")),
        })
        .await;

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
        // actix restarts only an actor whose address is held.
        let _held = actor.address();
        actor.restart();
    }
}
