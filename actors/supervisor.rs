//! The Supervisor: makes the threads match what the queue wants, and sees a close through.

use std::sync::Arc;
use std::thread::ThreadId;
use std::time::Duration;

use actix::{Actor, AsyncContext, Context, Handler, Message, MessageResult, Supervised, System};
use tokio::sync::oneshot;

use super::alarm::{Alarm, Alarmed};
use super::host::Role;
use super::threads::Threads;
use super::upkeep::Upkeep;
use super::worker::StateFactory;
use crate::clock::{self, Time};
use crate::engine::{Engine, SharedTask};
use crate::history::Severity;
use crate::queue::{Duty, Phase, Queue};
use crate::settings::Site;
use crate::{ActorNode, ActorState, CloseReport, LastFailure, RunningJob, Stats, Tree, WorkerNode};

/// How long a close waits for jobs that it has told to stop.
const LINGER_FOR_JOBS: Duration = Duration::from_millis(100);
/// How long a close waits for workers that are building or dropping their state.
const LINGER_FOR_THREADS: Duration = Duration::from_secs(2);

/// The root of the supervision tree, at [`Pool::supervisor`](crate::Pool::supervisor). It starts
/// workers, restarts whatever dies, and answers [`GetTree`].
pub struct Supervisor {
    engine: Arc<Engine>,
    alarm: Alarm,
    threads: Threads,
    upkeep: Upkeep,
    /// By `Role`.
    restarts: [Restarts; 3],
    /// Held until the first workers are ready, or one has failed.
    started: Option<oneshot::Sender<Result<(), String>>>,
    end_of_grace: Time,
    stopped_at: Option<Time>,
    /// The jobs that still ran a moment after that.
    outlasted: Option<Vec<RunningJob>>,
    report: Option<oneshot::Sender<CloseReport>>,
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
            threads: Threads::new(engine.clone(), factory),
            upkeep: Upkeep::new(&engine.settings),
            engine,
            restarts: Default::default(),
            started: Some(started),
            end_of_grace: Time::NEVER,
            stopped_at: None,
            outlasted: None,
            report: Some(report),
        }
    }

    /// Tells `start` how it went, once the first workers are ready or one has failed.
    fn report_start(&mut self) {
        let failure = self.threads.first_failure.take();
        let is_known =
            |_: &mut _| failure.is_some() || self.engine.update(|queue| queue.crew().count(Duty::Starting) == 0);
        let Some(started) = self.started.take_if(is_known) else { return };
        if failure.is_some() {
            self.engine.update(|queue| queue.close(Phase::Stopped));
        }
        _ = started.send(failure.map_or(Ok(()), Err));
    }

    /// Stops a closing queue once it is idle or out of grace. Says whether it has stopped.
    fn stop_when_drained(queue: &mut Queue<SharedTask>, out_of_grace: bool) -> bool {
        let phase = queue.phase();
        if phase != Phase::Stopped && (out_of_grace || phase == Phase::Draining && queue.watch_idle()) {
            queue.close(Phase::Stopped);
        }
        queue.phase() == Phase::Stopped
    }

    /// Ends every worker, reports, and stops the System after the last thread.
    fn wind_down(&mut self, now: Time) -> Time {
        let stopped_at = *self.stopped_at.get_or_insert_with(|| {
            self.threads.stop_all();
            now
        });
        let workers_left = self.threads.count();
        let by_worker: Vec<Vec<_>> = self.engine.update(|queue| {
            let seats = queue.crew().seats().iter().enumerate().filter(|(_, seat)| seat.is_occupied());
            seats.map(|(id, seat)| RunningJob::all_in(id, seat, now).collect()).collect()
        });
        // A job in a process is about to be killed, and its worker will end after all.
        let any_will_end = workers_left > by_worker.len() || self.engine.settings.queue.site != Site::Threads;
        let linger = if any_will_end { LINGER_FOR_THREADS } else { LINGER_FOR_JOBS };
        if workers_left > 0 && now < stopped_at.after(LINGER_FOR_JOBS) {
            return stopped_at.after(LINGER_FOR_JOBS);
        }
        let outlasted = self.outlasted.get_or_insert_with(|| by_worker.concat());
        if workers_left > 0 && now < stopped_at.after(linger) {
            return stopped_at.after(linger);
        }
        let still_running =
            if self.engine.settings.queue.site == Site::Processes { outlasted.clone() } else { by_worker.concat() };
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
        self.report_start();
        self.engine.nudge_replica();
        if self.engine.update(|queue| Self::stop_when_drained(queue, self.end_of_grace <= now)) {
            return self.wind_down(now);
        }
        let next_start = self.threads.start_wanted(now, &ctx.address().downgrade());
        self.engine
            .update(|queue| self.upkeep.look(queue, &self.engine.history, now))
            .min(next_start)
            .min(self.end_of_grace)
    }
}

pub(super) struct WorkerReport(pub(super) ThreadId, pub(super) News);

pub(super) enum News {
    Ready,
    FailedToStart(String),
    /// The thread is about to end.
    Ending,
    /// The thread has been joined.
    Ended,
}

impl Message for WorkerReport {
    type Result = ();
}

impl Handler<WorkerReport> for Supervisor {
    type Result = ();

    fn handle(&mut self, report: WorkerReport, ctx: &mut Context<Self>) {
        self.threads.hear(report, ctx.address().downgrade());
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
        self.engine.history.note(Severity::Error, format!("The {role:?} {cause}, and restarts"));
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
        MessageResult(Tree {
            pool,
            supervisor,
            scheduler,
            ledger,
            workers: self.engine.update(|queue| WorkerNode::all(&self.engine, queue, now)),
        })
    }
}
