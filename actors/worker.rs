//! A Worker's whole life: build the state, pull jobs until told to stop, report the end.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};
use std::{hint, io, thread};

use actix::dev::channel::{AddressReceiver, channel};
use actix::{Actor, ActorContext, ActorFuture, Addr, AsyncContext, Context, Handler, Message, WeakAddr};
use tokio::runtime::Handle;

use super::Supervisor;
use super::supervisor::WorkerReport;
use crate::clock;
use crate::contain::{contain, discard};
use crate::engine::{Engine, SharedTask, Turn};
use crate::queue::{Look, Next};

/// About what it costs to put a thread to sleep and wake it again. The spinner gives its core to
/// any thread that wants it.
const SPIN: Duration = Duration::from_micros(25);

/// Long enough for a submitter to add several brisk jobs.
const GATHER: Duration = Duration::from_nanos(1500);

/// How long a job can wait for a standby, before the operating system's timer slack.
const NAP: Duration = Duration::from_micros(150);

pub(crate) type StateFactory = Arc<dyn Fn() -> Result<Box<dyn Any>, String> + Send + Sync>;

pub(super) struct Worker {
    engine: Arc<Engine>,
    seat: usize,
    /// `None` only while it is dropped.
    state: Option<Box<dyn Any>>,
    jobs_before_recycling: u64,
}

/// What a Worker's thread is given.
pub(super) struct Assignment {
    pub(super) engine: Arc<Engine>,
    pub(super) seat: usize,
    pub(super) factory: StateFactory,
    pub(super) supervisor: WeakAddr<Supervisor>,
}

impl Assignment {
    pub(super) fn spawn(self) -> io::Result<(Addr<Worker>, thread::JoinHandle<()>)> {
        let (sender, mailbox) = channel(0);
        let runtime = Handle::current();
        let name = format!("{}-{}", self.engine.settings.name, self.seat);
        let thread = thread::Builder::new().name(name).spawn(move || {
            // As in `web::block`: a running runtime is at hand, but this thread is not inside it.
            let _runtime = runtime.enter();
            let _last_words = LastWords(&self);
            if let Err(cause) = contain(|| self.live(mailbox)) {
                self.engine.update(|queue| queue.worker_lost(self.seat, &cause, clock::now()));
            }
        })?;
        Ok((Addr::new(sender), thread))
    }

    fn live(&self, mailbox: AddressReceiver<Worker>) {
        let state = match contain(&*self.factory) {
            Ok(Ok(state)) => state,
            Ok(Err(cause)) => return self.report(WorkerReport::FailedToStart(self.seat, cause)),
            Err(panic) => return self.report(WorkerReport::FailedToStart(self.seat, format!("panicked: {panic}"))),
        };
        self.engine.update(|queue| queue.worker_ready(self.seat));
        self.report(WorkerReport::Ready);
        let worker = Worker {
            engine: self.engine.clone(),
            seat: self.seat,
            state: Some(state),
            jobs_before_recycling: self.engine.settings.recycle_after.unwrap_or(u64::MAX),
        };
        futures_lite::future::block_on(Context::with_receiver(mailbox).into_future(worker));
    }

    fn report(&self, report: WorkerReport) {
        if let Some(supervisor) = self.supervisor.upgrade() {
            supervisor.do_send(report);
        }
    }
}

/// Reports the thread's end, however it comes.
struct LastWords<'a>(&'a Assignment);

impl Drop for LastWords<'_> {
    fn drop(&mut self) {
        self.0.report(WorkerReport::Ending(self.0.seat));
    }
}

impl Actor for Worker {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Pull);
    }
}

impl Worker {
    /// Runs jobs until there are none (pending), or the worker is spent (ready).
    fn pull(&mut self, cx: &task::Context<'_>) -> Poll<()> {
        let (engine, seat) = (&*self.engine, self.seat);
        let state = self.state.as_deref_mut().expect("a live worker has its state");
        let mut next: Next<SharedTask> = Next::Retry;
        let mut now = None;
        loop {
            if !matches!(next, Next::Run(_) | Next::Retry) {
                engine.courier.send_batch();
            }
            next = match next {
                Next::Run(task) => {
                    self.jobs_before_recycling -= 1;
                    let mut turn = Turn::new(engine, seat, self.jobs_before_recycling > 0, now);
                    task.run(state, &mut turn);
                    if !turn.goes_on {
                        engine.update(|queue| queue.worker_spent(seat));
                        return Poll::Ready(());
                    }
                    now = turn.now();
                    turn.next
                }
                Next::Retry => engine.take(seat, Look::First),
                Next::Gather => {
                    spin(GATHER, hint::spin_loop, || false);
                    engine.take(seat, Look::Again)
                }
                Next::Spin if spin(SPIN, thread::yield_now, || engine.seems_to_have_jobs()) => {
                    engine.take(seat, Look::Again)
                }
                Next::Spin | Next::LastLook => {
                    engine.worker_wakers[seat].register(cx.waker());
                    engine.take(seat, Look::Last)
                }
                Next::Nap => stand_by(engine, seat),
                Next::Park => return Poll::Pending,
            };
        }
    }
}

/// Says whether `is_over` came true within `limit`.
fn spin(limit: Duration, relax: fn(), is_over: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while began.elapsed() < limit {
        relax();
        if is_over() {
            return true;
        }
    }
    false
}

fn stand_by(engine: &Engine, seat: usize) -> Next<SharedTask> {
    let mut watch = engine.courier.watch();
    loop {
        thread::sleep(NAP);
        match engine.take(seat, Look::Again) {
            Next::Nap => watch.do_round(),
            next => return next,
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        discard(self.state.take());
    }
}

struct Pull;

impl ActorFuture<Worker> for Pull {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        worker: &mut Worker,
        ctx: &mut Context<Worker>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        worker.pull(cx).map(|()| ctx.stop())
    }
}

/// Ends a worker that the queue no longer gives jobs to.
pub(super) struct Retire;

impl Message for Retire {
    type Result = ();
}

impl Handler<Retire> for Worker {
    type Result = ();

    fn handle(&mut self, _: Retire, ctx: &mut Context<Self>) {
        ctx.stop();
    }
}
