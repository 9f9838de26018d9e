//! The pool's own actix System, on a thread of its own, so that it works under any runtime or
//! none, and outlives the System that actix-web stops on SIGTERM.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use actix::dev::channel::{AddressReceiver, channel};
use actix::{Actor, Addr, Context, System, WeakAddr};
use parking_lot::Mutex;
use tokio::runtime::{self, Runtime};
use tokio::sync::{oneshot, watch};

use super::host::{Role, host};
use super::mailroom::SchedulerTask;
use super::scheduler::Seal;
use super::supervisor::EndOfGrace;
use super::{Ledger, Scheduler, StateFactory, Supervisor};
use crate::clock::Time;
use crate::contain::contain_and_log;
use crate::engine::Engine;
use crate::queue::Phase;
use crate::{CloseReport, StartError};

/// How long a close waits for blocking tasks that jobs left on the pool's runtime.
const LINGER_FOR_TASKS: Duration = Duration::from_secs(1);

/// How long it waits for the last replies and events to be passed on.
const LINGER_FOR_LAST_WORDS: Duration = Duration::from_millis(250);

/// The addresses that keep a pool alive. Nothing inside the pool holds one for long.
pub(crate) struct PoolSystem<S: 'static> {
    pub(crate) supervisor: Addr<Supervisor>,
    pub(crate) scheduler: Addr<Scheduler<S>>,
    pub(crate) ledger: Addr<Ledger>,
    report: watch::Receiver<Option<CloseReport>>,
    thread: Arc<Mutex<Option<JoinHandle<()>>>>,
}

pub(crate) type WeakSystem<S> = Box<dyn Fn() -> Option<PoolSystem<S>> + Send + Sync>;

impl<S> PoolSystem<S> {
    /// Gives a way back to the addresses that does not keep the pool alive.
    pub(crate) fn downgrade(&self) -> WeakSystem<S> {
        let (supervisor, scheduler, ledger) =
            (self.supervisor.downgrade(), self.scheduler.downgrade(), self.ledger.downgrade());
        let (report, thread) = (self.report.clone(), self.thread.clone());
        Box::new(move || {
            let (supervisor, scheduler, ledger) = (supervisor.upgrade()?, scheduler.upgrade()?, ledger.upgrade()?);
            Some(PoolSystem { supervisor, scheduler, ledger, report: report.clone(), thread: thread.clone() })
        })
    }

    /// `while_open` is dropped when the pool has closed, before anyone is told so.
    pub(crate) fn start(
        engine: Arc<Engine>,
        factory: StateFactory,
        while_open: impl Send + 'static,
    ) -> io::Result<impl Future<Output = Result<Self, StartError>>> {
        let (supervisor, supervisor_mailbox) = mailbox();
        let (scheduler, scheduler_mailbox) = mailbox();
        let (ledger, ledger_mailbox) = mailbox();
        let (started_tx, started) = oneshot::channel();
        let (publish, report) = watch::channel(None);
        let (weak_scheduler, weak_supervisor) = (scheduler.downgrade(), supervisor.downgrade());
        let closing = engine.clone();
        let name = format!("{}-system", engine.settings.name);
        let (runtime_failed, runtime_error) = oneshot::channel();

        let thread = thread::Builder::new().name(name.clone()).spawn(move || {
            let runtime = match new_runtime(name) {
                Ok(runtime) => runtime,
                Err(error) => return drop(runtime_failed.send(error)),
            };
            drop(runtime_failed);
            *engine.runtime.lock() = Some(runtime.handle().clone());
            let start_actors = |report_tx| {
                let senders = (
                    scheduler_mailbox.sender_producer(),
                    supervisor_mailbox.sender_producer(),
                    ledger_mailbox.sender_producer(),
                );
                let any_is_held = move || senders.0.connected() || senders.1.connected() || senders.2.connected();
                let on_poll =
                    close_when_abandoned(engine.clone(), weak_scheduler, weak_supervisor.clone(), any_is_held);
                let supervisor = Supervisor::new(engine.clone(), factory, started_tx, report_tx);
                let supervisor = Context::with_receiver(supervisor_mailbox).into_future(supervisor);
                let scheduler =
                    SchedulerTask::new(engine.clone(), Scheduler::new(weak_supervisor.clone()), scheduler_mailbox);
                let ledger = Context::with_receiver(ledger_mailbox).into_future(Ledger::new(engine));
                actix_rt::spawn(host(supervisor, Role::Supervisor, weak_supervisor.clone(), on_poll.clone()));
                actix_rt::spawn(host(scheduler, Role::Scheduler, weak_supervisor.clone(), on_poll.clone()));
                actix_rt::spawn(host(ledger, Role::Ledger, weak_supervisor, on_poll));
            };
            run(&closing, runtime, start_actors, |report| {
                drop(while_open);
                closing.runtime.lock().take();
                publish.send_replace(Some(report));
            });
        })?;

        let system = PoolSystem { supervisor, scheduler, ledger, report, thread: Arc::new(Mutex::new(Some(thread))) };
        Ok(async move {
            if let Ok(error) = runtime_error.await {
                return Err(error.into());
            }
            match started.await.expect("the Supervisor says how the start went") {
                Ok(()) => Ok(system),
                Err(cause) => {
                    system.ended().await;
                    Err(StartError::Worker { cause })
                }
            }
        })
    }

    /// Resolves once the pool has closed and, unless a worker is stuck, its last thread is gone.
    pub(crate) fn ended(&self) -> impl Future<Output = CloseReport> + use<S> {
        let (mut report, thread) = (self.report.clone(), self.thread.clone());
        async move {
            let published = report.wait_for(Option::is_some).await.ok().and_then(|report| report.clone());
            let report = published.expect("the System's thread reports before it ends");
            if report.workers_left == 0 {
                // Brief, since publishing was the thread's last act. A second closer waits on the lock.
                _ = thread.lock().take().map(JoinHandle::join);
            }
            report
        }
    }
}

/// Unbounded, because actix loses the order of messages once a mailbox is full. The handlers
/// never wait for room, so the queue's bounds are the ones that count.
fn mailbox<A: Actor>() -> (Addr<A>, AddressReceiver<A>) {
    let (sender, receiver) = channel(0);
    (Addr::new(sender), receiver)
}

fn new_runtime(thread_name: String) -> io::Result<Runtime> {
    let keep_alive = Duration::from_secs(1);
    runtime::Builder::new_current_thread().enable_all().thread_name(thread_name).thread_keep_alive(keep_alive).build()
}

fn run(
    engine: &Engine,
    runtime: Runtime,
    start_actors: impl FnOnce(oneshot::Sender<CloseReport>),
    publish: impl FnOnce(CloseReport),
) {
    let runtime = Arc::new(runtime);
    let system = System::with_tokio_rt(|| runtime.clone());
    let report = system.block_on(async {
        let (report_tx, report) = oneshot::channel();
        start_actors(report_tx);
        let report = report.await.expect("the Supervisor reports before it stops the System");
        engine.announcer.close();
        engine.tasks.close();
        _ = tokio::time::timeout(LINGER_FOR_LAST_WORDS, engine.tasks.wait()).await;
        report
    });
    let any_stuck = report.workers_left > 0;
    let finish = || {
        contain_and_log(|| system.run());
        Arc::into_inner(runtime).expect("the System is gone").shutdown_timeout(LINGER_FOR_TASKS);
    };
    // Stuck jobs keep their runtime until they return, but the caller does not wait for them.
    if any_stuck {
        publish(report);
        finish();
    } else {
        finish();
        publish(report);
    }
}

pub(crate) fn begin_close<S>(
    engine: &Engine,
    scheduler: &Addr<Scheduler<S>>,
    supervisor: &Addr<Supervisor>,
    deadline: Time,
) {
    engine.update(|queue| queue.close(Phase::Closing));
    scheduler.do_send(Seal);
    supervisor.do_send(EndOfGrace(deadline));
}

/// Makes the hosts' `on_poll`: once no address is held, the pool closes, with all the grace
/// that its jobs need.
fn close_when_abandoned<S>(
    engine: Arc<Engine>,
    scheduler: WeakAddr<Scheduler<S>>,
    supervisor: WeakAddr<Supervisor>,
    any_is_held: impl Fn() -> bool + 'static,
) -> Rc<dyn Fn()> {
    let is_closing = Cell::new(false);
    Rc::new(move || {
        if !any_is_held()
            && !is_closing.replace(true)
            && let (Some(scheduler), Some(supervisor)) = (scheduler.upgrade(), supervisor.upgrade())
        {
            begin_close(&engine, &scheduler, &supervisor, Time::NEVER);
        }
    })
}
