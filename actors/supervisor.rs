//! The Supervisor: makes the threads match what the queue wants, and sees a close through.

use std::sync::Arc;
use std::thread::{JoinHandle, ThreadId};
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext, Context, Handler, Message, MessageResult, Supervised, System};
use tokio::sync::oneshot;

use super::alarm::{Alarm, Alarmed};
use super::host::Role;
use super::worker::{Assignment, Retire, StateFactory, Worker};
use crate::backoff::Backoff;
use crate::clock::{self, Time};
use crate::contain::contain;
use crate::engine::Engine;
use crate::queue::{Duty, Phase, Queue};
use crate::{ActorNode, ActorState, CloseReport, LastFailure, Stats, Tree, WorkerNode};

/// How long a close waits for jobs that it has told to stop.
const LINGER_FOR_JOBS: Duration = Duration::from_millis(100);
/// How long a close waits for workers that are building or dropping their state.
const LINGER_FOR_THREADS: Duration = Duration::from_secs(2);

/// The root of the supervision tree, at [`Pool::supervisor`](crate::Pool::supervisor). It starts
/// workers, restarts whatever dies, and answers [`GetTree`].
pub struct Supervisor {
    engine: Arc<Engine>,
    factory: StateFactory,
    alarm: Alarm,
    /// By seat. A seat stays taken until its thread has been joined.
    threads: Vec<Option<WorkerThread>>,
    backoff: Backoff,
    /// By `Role`.
    restarts: [Restarts; 3],
    /// Held until the first workers are ready, or one has failed.
    started: Option<oneshot::Sender<Result<(), String>>>,
    end_of_grace: Time,
    stopped_at: Option<Time>,
    report: Option<oneshot::Sender<CloseReport>>,
}

struct WorkerThread {
    id: ThreadId,
    address: Addr<Worker>,
    /// `None` while it is being joined.
    handle: Option<JoinHandle<()>>,
    failed_to_start: bool,
}

#[derive(Default)]
struct Restarts {
    count: u64,
    last_failure: Option<(Time, String)>,
}

impl Supervisor {
    pub(super) fn new(
        engine: Arc<Engine>,
        factory: StateFactory,
        started: oneshot::Sender<Result<(), String>>,
        report: oneshot::Sender<CloseReport>,
    ) -> Self {
        Supervisor {
            alarm: Alarm::new(engine.supervisor_bell.clone()),
            threads: engine.worker_wakers.iter().map(|_| None).collect(),
            engine,
            factory,
            backoff: Backoff::default(),
            restarts: Default::default(),
            started: Some(started),
            end_of_grace: Time::NEVER,
            stopped_at: None,
            report: Some(report),
        }
    }

    /// Starts the workers that are wanted, as fast as the backoff lets it.
    fn start_workers(&mut self, now: Time, ctx: &Context<Self>) -> Time {
        let wanted: Vec<usize> = self.engine.update(|queue| {
            queue.abandon_needless_starts(self.engine.settings.min_workers);
            queue.crew().with_duty(Duty::Starting).chain(queue.crew().with_duty(Duty::BackingOff)).collect()
        });
        if wanted.is_empty() {
            self.backoff.forget_failures();
        }
        let mut next_attempt = Time::NEVER;
        for seat in wanted {
            if self.threads[seat].is_some() {
                continue;
            }
            if self.backoff.next_attempt() <= now {
                self.start_worker(seat, ctx);
            } else {
                self.engine.update(|queue| queue.worker_backing_off(seat));
                next_attempt = self.backoff.next_attempt();
            }
        }
        next_attempt
    }

    fn start_worker(&mut self, seat: usize, ctx: &Context<Self>) {
        self.backoff.began();
        self.engine.update(|queue| queue.worker_starting(seat));
        let supervisor = ctx.address().downgrade();
        match (Assignment { engine: self.engine.clone(), seat, factory: self.factory.clone(), supervisor }).spawn() {
            Ok((address, handle)) => {
                self.threads[seat] = Some(WorkerThread {
                    id: handle.thread().id(),
                    address,
                    handle: Some(handle),
                    failed_to_start: false,
                });
            }
            Err(error) => self.start_failed(seat, format!("cannot spawn a thread: {error}")),
        }
    }

    fn start_failed(&mut self, seat: usize, cause: String) {
        tracing::warn!(pool = self.engine.settings.name, worker = seat, cause, "a worker failed to start");
        let now = clock::now();
        self.backoff.failed(now, fastrand::f64());
        self.engine.update(|queue| {
            queue.worker_failed_to_start(seat, &cause, now);
            if self.started.is_some() {
                queue.close(Phase::Stopped);
            } else if self.backoff.is_outage() {
                queue.starts_keep_failing(&cause);
            }
        });
        if let Some(started) = self.started.take() {
            _ = started.send(Err(cause));
        }
        self.engine.supervisor_bell.ring();
    }

    fn retire_idle_workers(&mut self, now: Time) -> Time {
        let settings = &self.engine.settings;
        let (seats, next_look) =
            self.engine.update(|queue| queue.retire_idle(settings.min_workers, settings.idle_timeout, now));
        seats.iter().flat_map(|&seat| &self.threads[seat]).for_each(|thread| thread.address.do_send(Retire));
        next_look
    }

    /// Joins on another thread, because thread-local destructors are user code and may be slow.
    fn join(&mut self, seat: usize, ctx: &Context<Self>) {
        let Some(handle) = self.threads[seat].as_mut().and_then(|thread| thread.handle.take()) else { return };
        let (supervisor, ended) = (ctx.address().downgrade(), WorkerReport::Ended(seat, handle.thread().id()));
        let report = ended.clone();
        let join = move || {
            _ = handle.join();
            supervisor.upgrade().inspect(|supervisor| supervisor.do_send(report));
        };
        // tokio panics if it can get no thread. The seat must not stay taken for that.
        if contain(|| tokio::task::spawn_blocking(join)).is_err() {
            ctx.address().do_send(ended);
        }
    }

    /// Stops a closing queue once it is idle or out of grace. Says whether it has stopped.
    fn stop_when_drained<T: Clone>(queue: &mut Queue<T>, out_of_grace: bool) -> bool {
        let phase = queue.phase();
        if phase != Phase::Stopped && (out_of_grace || phase == Phase::Draining && queue.watch_idle()) {
            queue.close(Phase::Stopped);
        }
        queue.phase() == Phase::Stopped
    }

    /// Ends every worker, reports, and stops the System after the last thread.
    fn wind_down(&mut self, now: Time) -> Time {
        let stopped_at = *self.stopped_at.get_or_insert_with(|| {
            self.threads.iter().flatten().for_each(|thread| thread.address.do_send(Retire));
            now
        });
        let workers_left = self.threads.iter().flatten().count();
        let still_running: Vec<_> = self.workers(now).into_iter().filter_map(|worker| worker.job).collect();
        let linger = if workers_left > still_running.len() { LINGER_FOR_THREADS } else { LINGER_FOR_JOBS };
        if workers_left > 0 && now < stopped_at.after(linger) {
            return stopped_at.after(linger);
        }
        if let Some(report) = self.report.take() {
            if workers_left > 0 {
                tracing::warn!(
                    pool = self.engine.settings.name,
                    workers_left,
                    ?still_running,
                    "closed with workers stuck"
                );
            }
            _ = report.send(CloseReport { still_running, workers_left, stats: Stats::read(&self.engine) });
        }
        if workers_left == 0 {
            System::current().stop();
        }
        Time::NEVER
    }

    fn workers(&self, now: Time) -> Vec<WorkerNode> {
        self.engine.update(|queue| WorkerNode::all(queue.crew(), now))
    }
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.start_alarm(ctx);
    }
}

impl Supervised for Supervisor {}

impl Alarmed for Supervisor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn on_alarm(&mut self, now: Time, ctx: &mut Context<Self>) -> Time {
        if self.engine.update(|queue| Self::stop_when_drained(queue, self.end_of_grace <= now)) {
            return self.wind_down(now);
        }
        self.start_workers(now, ctx).min(self.retire_idle_workers(now)).min(self.end_of_grace)
    }
}

/// News of the worker in a seat.
#[derive(Clone)]
pub(super) enum WorkerReport {
    Ready,
    FailedToStart(usize, String),
    /// Its thread is about to end.
    Ending(usize),
    /// Its thread has been joined.
    Ended(usize, ThreadId),
}

impl Message for WorkerReport {
    type Result = ();
}

impl Handler<WorkerReport> for Supervisor {
    type Result = ();

    fn handle(&mut self, report: WorkerReport, ctx: &mut Context<Self>) {
        match report {
            WorkerReport::Ready => {
                self.backoff.succeeded();
                let all_ready = |_: &mut _| self.engine.update(|queue| queue.crew().count(Duty::Starting) == 0);
                if let Some(started) = self.started.take_if(all_ready) {
                    _ = started.send(Ok(()));
                }
            }
            WorkerReport::FailedToStart(seat, cause) => {
                self.threads[seat].iter_mut().for_each(|thread| thread.failed_to_start = true);
                self.start_failed(seat, cause);
            }
            WorkerReport::Ending(seat) => self.join(seat, ctx),
            WorkerReport::Ended(seat, id) => {
                if self.threads[seat].take_if(|thread| thread.id == id).is_some_and(|thread| !thread.failed_to_start) {
                    self.engine.update(|queue| queue.worker_exited(seat));
                }
            }
        }
        self.engine.supervisor_bell.ring();
    }
}

/// An actor on the System's thread has died. The answer lets it restart.
pub(super) struct Died {
    pub(super) role: Role,
    pub(super) cause: String,
}

impl Message for Died {
    type Result = ();
}

impl Handler<Died> for Supervisor {
    type Result = ();

    fn handle(&mut self, Died { role, cause }: Died, _: &mut Context<Self>) {
        tracing::error!(pool = self.engine.settings.name, actor = ?role, cause, "restarting an actor");
        let restarts = &mut self.restarts[role as usize];
        restarts.count += 1;
        restarts.last_failure = Some((clock::now(), cause));
    }
}

/// When a close stops waiting for accepted jobs.
pub(super) struct EndOfGrace(pub(super) Time);

impl Message for EndOfGrace {
    type Result = ();
}

impl Handler<EndOfGrace> for Supervisor {
    type Result = ();

    fn handle(&mut self, EndOfGrace(deadline): EndOfGrace, _: &mut Context<Self>) {
        self.end_of_grace = self.end_of_grace.min(deadline);
        self.engine.supervisor_bell.ring();
    }
}

/// Asks the [`Supervisor`] for the supervision tree.
#[derive(Clone, Copy, Debug)]
pub struct GetTree;

impl Message for GetTree {
    type Result = Tree;
}

impl Handler<GetTree> for Supervisor {
    type Result = MessageResult<GetTree>;

    fn handle(&mut self, _: GetTree, _: &mut Context<Self>) -> Self::Result {
        let now = clock::now();
        let is_open = self.engine.update(|queue| queue.phase() == Phase::Open);
        let [supervisor, scheduler, ledger] = self.restarts.each_ref().map(|restarts| ActorNode {
            state: if is_open { ActorState::Running } else { ActorState::Stopping },
            restarts: restarts.count,
            last_failure: restarts.last_failure.as_ref().map(|failure| LastFailure::new(failure, now)),
        });
        let pool = self.engine.settings.name.clone();
        MessageResult(Tree { pool, supervisor, scheduler, ledger, workers: self.workers(now) })
    }
}
