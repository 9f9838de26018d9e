//! The Supervisor's workers' threads: starting them at a safe pace, and seeing them end.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{JoinHandle, ThreadId};

use actix::{Addr, WeakAddr};

use super::Supervisor;
use super::supervisor::{News, WorkerReport};
use super::worker::{Assignment, StateFactory, Stop, Worker};
use crate::clock::{self, Time};
use crate::contain::contain;
use crate::engine::Engine;
use crate::policy::Backoff;
use crate::queue::Duty;

/// A factory that hangs cannot be stopped. Past this many such threads, no more are started.
const MOST_ABANDONED_THREADS: usize = 16;

struct WorkerThread {
    seat: usize,
    address: Addr<Worker>,
    /// `None` while it is being joined.
    handle: Option<JoinHandle<()>>,
    stage: Stage,
    start_is_decided: Arc<AtomicBool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// With the time at which it is given up on.
    Starting(Time),
    Ready,
    FailedToStart,
    /// Its start took too long, and its seat has gone to another.
    Abandoned,
}

pub(super) struct Threads {
    engine: Arc<Engine>,
    factory: StateFactory,
    threads: HashMap<ThreadId, WorkerThread>,
    backoff: Backoff,
    /// The cause of the first failed start that nobody has asked about.
    pub(super) first_failure: Option<String>,
}

impl Threads {
    pub(super) fn new(engine: Arc<Engine>, factory: StateFactory) -> Self {
        Threads { engine, factory, threads: HashMap::new(), backoff: Backoff::default(), first_failure: None }
    }

    pub(super) fn count(&self) -> usize {
        self.threads.len()
    }

    pub(super) fn stop_all(&self) {
        self.threads.values().for_each(|thread| thread.address.do_send(Stop));
    }

    /// Starts the workers that are wanted, as fast as the backoff lets it. Returns when to call again.
    pub(super) fn start_wanted(&mut self, now: Time, supervisor: &WeakAddr<Supervisor>) -> Time {
        self.abandon_overdue(now);
        let mut wanted: Vec<usize> = self.engine.update(|queue| {
            queue.abandon_needless_starts();
            queue.crew().with_duty(Duty::Starting).chain(queue.crew().with_duty(Duty::BackingOff)).collect()
        });
        if wanted.is_empty() {
            self.backoff.forget_failures();
        }
        // A seat stays taken until its last thread has been joined.
        wanted.retain(|&seat| {
            !self.threads.values().any(|thread| thread.seat == seat && thread.stage != Stage::Abandoned)
        });
        let may_start =
            self.threads.values().filter(|thread| thread.stage == Stage::Abandoned).count() < MOST_ABANDONED_THREADS;
        let mut next = Time::NEVER;
        for seat in wanted {
            if may_start && self.backoff.next_attempt() <= now {
                self.start(seat, now, supervisor.clone());
            } else {
                self.engine.update(|queue| queue.worker_backing_off(seat));
                next = if may_start { self.backoff.next_attempt() } else { Time::NEVER };
            }
        }
        if !may_start && !self.threads.values().any(|thread| matches!(thread.stage, Stage::Starting(_) | Stage::Ready))
        {
            let cause = format!("{MOST_ABANDONED_THREADS} state factories have yet to return");
            self.engine.update(|queue| queue.starts_keep_failing(&cause));
        }
        let given_up_at =
            |thread: &WorkerThread| if let Stage::Starting(time) = thread.stage { Some(time) } else { None };
        self.threads.values().filter_map(given_up_at).fold(next, Time::min)
    }

    fn start(&mut self, seat: usize, now: Time, supervisor: WeakAddr<Supervisor>) {
        if !self.engine.update(|queue| queue.worker_starting(seat)) {
            return;
        }
        self.backoff.began();
        let (engine, factory, start_is_decided) =
            (self.engine.clone(), self.factory.clone(), Arc::new(AtomicBool::new(false)));
        match (Assignment { engine, seat, factory, supervisor, start_is_decided: start_is_decided.clone() }).spawn() {
            Ok((address, handle)) => {
                let stage = Stage::Starting(now.after(self.engine.settings.start_timeout));
                self.threads.insert(
                    handle.thread().id(),
                    WorkerThread { seat, address, handle: Some(handle), stage, start_is_decided },
                );
            }
            Err(error) => self.start_failed(seat, format!("cannot spawn a thread: {error}")),
        }
    }

    fn abandon_overdue(&mut self, now: Time) {
        let mut seats = Vec::new();
        for thread in
            self.threads.values_mut().filter(|thread| matches!(thread.stage, Stage::Starting(time) if time <= now))
        {
            // Otherwise the factory has just returned, and its report is on the way.
            let is_too_late = !thread.start_is_decided.swap(true, Ordering::AcqRel);
            thread.stage = if is_too_late { Stage::Abandoned } else { Stage::Starting(Time::NEVER) };
            seats.extend(is_too_late.then_some(thread.seat));
        }
        for seat in seats {
            self.start_failed(
                seat,
                format!("not ready within start_timeout, {:?}", self.engine.settings.start_timeout),
            );
        }
    }

    fn start_failed(&mut self, seat: usize, cause: String) {
        tracing::warn!(pool = self.engine.settings.name, worker = seat, cause, "a worker failed to start");
        let now = clock::now();
        self.backoff.failed(now, fastrand::f64());
        self.engine.update(|queue| {
            queue.worker_failed_to_start(seat, &cause, now);
            if self.backoff.is_outage() {
                queue.starts_keep_failing(&cause);
            }
        });
        self.first_failure.get_or_insert(cause);
        self.engine.supervisor_bell.ring();
    }

    pub(super) fn hear(&mut self, WorkerReport(id, news): WorkerReport, supervisor: WeakAddr<Supervisor>) {
        let Some(thread) = self.threads.get_mut(&id) else { return };
        let seat = thread.seat;
        match news {
            News::Ready => {
                thread.stage = Stage::Ready;
                self.backoff.succeeded();
            }
            News::FailedToStart(cause) => {
                thread.stage = Stage::FailedToStart;
                self.start_failed(seat, cause);
            }
            News::Ending => thread.handle.take().into_iter().for_each(|handle| join(handle, &supervisor)),
            News::Ended => {
                if self.threads.remove(&id).is_some_and(|thread| thread.stage == Stage::Ready) {
                    self.engine.update(|queue| queue.worker_exited(seat, clock::now()));
                }
            }
        }
    }
}

/// Joins on another thread, because thread-local destructors are user code and may be slow.
fn join(handle: JoinHandle<()>, supervisor: &WeakAddr<Supervisor>) {
    let (id, supervisor) = (handle.thread().id(), supervisor.clone());
    let report =
        move || drop(supervisor.upgrade().inspect(|supervisor| supervisor.do_send(WorkerReport(id, News::Ended))));
    let report_later = report.clone();
    let join = move || {
        _ = handle.join();
        report_later();
    };
    // tokio panics if it can get no thread. The seat must not stay taken for that.
    if contain(|| tokio::task::spawn_blocking(join)).is_err() {
        report();
    }
}
