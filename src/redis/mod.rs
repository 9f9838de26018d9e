//! What replicas of a pool share through Redis: their idempotency keys, and a durable queue.
//!
//! Every change is an operation of the script in `lua/`, sent in batches.

mod durable;
mod keys;
mod line;
mod operation;
mod overview;
mod replica;
mod settings;
mod watchers;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

pub(crate) use self::durable::Enqueue;
pub use self::durable::{DurableId, DurableJob, DurableQueue};
pub(crate) use self::keys::Claimed;
use self::keys::Claims;
use self::line::{Down, Line, Queued};
pub(crate) use self::operation::Record;
use self::operation::{Operation, Reply};
pub use self::overview::{DeadLetter, SharedStats};
use self::replica::Replica;
pub use self::settings::Redis;
use self::watchers::Watchers;
use crate::engine::Engine;
use crate::ledger::KeyDigest;
use crate::secret::random_id;
use crate::settings::Settings;
use crate::{Error, Pending, StartError};

/// How long a close waits for the last outcomes to be stored.
const TIME_FOR_LAST_REPORTS: Duration = Duration::from_secs(5);
const BETWEEN_TRIES: Duration = Duration::from_millis(50);

pub(crate) struct Shared {
    engine: Weak<Engine>,
    settings: Redis,
    /// This replica's, for as long as the pool lives.
    id: String,
    tokens: AtomicU64,
    runtime: Handle,
    operations: mpsc::UnboundedSender<Queued>,
    /// Why Redis cannot be reached, while it cannot.
    outage: watch::Sender<Option<String>>,
    watchers: Watchers,
    claims: Claims,
    replica: Replica,
    /// Makes the replica look at what it holds, and at its room.
    nudged: Notify,
    /// The operations that must get through.
    reports: TaskTracker,
    closed: CancellationToken,
    last_overview: Mutex<SharedStats>,
}

/// Dropping it stores what is left to store, and ends the connection.
pub(crate) struct Connected {
    closed: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.closed.cancel();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Redis {
    /// The future ends after the first attempt to connect, and fails if trying again cannot help.
    pub(crate) fn start(
        self,
        engine: &Arc<Engine>,
    ) -> Result<(Connected, Pending<Result<(), StartError>>), StartError> {
        let refuse = |problem| StartError::Setting { setting: "redis", problem };
        if engine.settings.name == Settings::default().name {
            return Err(refuse(
                "needs the pool to have a name, since all pools of one name share their jobs and keys".into(),
            ));
        }
        let address = self.check().map_err(refuse)?;
        let (report_first_attempt, first_attempt) = oneshot::channel();
        let (closed, (report_start, started)) = (CancellationToken::new(), std::sync::mpsc::channel());
        let (name, engine, is_closed) = (format!("{}-redis", engine.settings.name), engine.clone(), closed.clone());
        let thread = thread::Builder::new().name(name).spawn(move || {
            let runtime = match runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime,
                Err(error) => return drop(report_start.send(Err(error))),
            };
            let (operations, queued) = mpsc::unbounded_channel();
            let shared = Arc::new(Shared {
                engine: Arc::downgrade(&engine),
                settings: self,
                id: random_id(),
                tokens: AtomicU64::new(0),
                runtime: runtime.handle().clone(),
                operations,
                outage: watch::Sender::new(Some("it has yet to connect".to_owned())),
                watchers: Watchers::default(),
                claims: Claims::default(),
                replica: Replica::default(),
                nudged: Notify::new(),
                reports: TaskTracker::new(),
                closed: is_closed,
                last_overview: Mutex::default(),
            });
            engine.redis.get_or_init(|| shared.clone());
            _ = report_start.send(Ok(()));
            runtime.spawn(Line::new(shared.clone(), &engine.settings, address).serve(queued, report_first_attempt));
            runtime.block_on(async {
                tokio::select! {
                    () = shared.closed.cancelled() => {}
                    () = shared.take_jobs(&engine) => {}
                    () = shared.renew_leases() => {}
                }
                shared.reports.close();
                _ = tokio::time::timeout(TIME_FOR_LAST_REPORTS, shared.reports.wait()).await;
            });
            runtime.shutdown_background();
            shared.watchers.tell_all();
        })?;
        started.recv().expect("the thread says how its start went")?;
        let first_attempt = async move { first_attempt.await.unwrap_or(Ok(())).map_err(refuse) };
        Ok((Connected { closed, thread: Some(thread) }, Pending::new(first_attempt)))
    }
}

impl Shared {
    /// Names one lease, so that only its holder can renew or end it.
    fn new_token(&self) -> String {
        format!("{}{:x}", &self.id[..16], self.tokens.fetch_add(1, Relaxed))
    }

    /// As good as random, since nobody outside Redis knows this replica's id.
    fn new_id(&self) -> KeyDigest {
        KeyDigest::of(&[self.id.as_bytes(), &self.tokens.fetch_add(1, Relaxed).to_le_bytes()].concat())
    }

    pub(crate) fn nudge(&self) {
        self.nudged.notify_one();
    }

    /// Fails at once while Redis is known to be out of reach.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.outage.borrow().clone().map_or(Ok(()), |cause| Err(Down { cause, was_sent: false }.into_error()))
    }

    /// For a future with timers, whose caller may have no runtime. Gives `None` if the pool closes first.
    fn on_own_runtime<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        future: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        AbortOnDropHandle::new(self.runtime.spawn(future)).map(Result::ok)
    }

    /// Queues the operation now, behind all that were queued before.
    fn queue(&self, operation: Operation, then: impl FnOnce(Result<Reply, Down>, &Operation) + Send + Sync + 'static) {
        _ = self.operations.send(Queued::new(operation, Box::new(then)));
    }

    fn call(&self, operation: Operation) -> impl Future<Output = Result<Reply, Error>> + use<> {
        let (reply, replied) = oneshot::channel();
        self.queue(operation, |answer, _| _ = reply.send(answer));
        replied.map(|answer| answer.expect("every operation is answered").map_err(Down::into_error))
    }

    /// Tries a failed operation again until Redis answers. Every operation is safe to repeat.
    async fn repeat(self: Arc<Self>, operation: Operation) -> Reply {
        loop {
            _ = self.outage.subscribe().wait_for(Option::is_none).await;
            if let Ok(reply) = self.call(operation.clone()).await {
                return reply;
            }
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
    }

    /// For an operation that must get through, and whose reply only a close waits for.
    fn report(self: &Arc<Self>, operation: Operation) {
        let (this, awaited) = (self.clone(), self.reports.token());
        self.queue(operation, move |answer, operation| {
            if answer.is_err() {
                this.reports.spawn_on(this.clone().repeat(operation.clone()), &this.runtime);
            }
            drop(awaited);
        });
    }

    /// Resolves once the operations that are queued now have been tried.
    pub(crate) fn flush(&self) -> impl Future<Output = ()> + use<> {
        let tried = self.call(Operation::new("look"));
        async { _ = tried.await }
    }

    /// Each third of a lease, for as long as this replica holds any.
    async fn renew_leases(self: &Arc<Self>) {
        loop {
            self.claims.first_lease.notified().await;
            loop {
                tokio::time::sleep(self.settings.lease / 3).await;
                let leases = self.claims.leases().into_iter().chain(self.replica.leases());
                let renewals: Vec<_> = leases.map(|(id, token)| self.renew(id, token)).collect();
                if renewals.is_empty() {
                    break;
                }
                for renewal in renewals {
                    renewal.await;
                }
            }
        }
    }

    /// Queues the renewal now. If the lease turns out to be lost, a job that runs under it here is cancelled.
    fn renew(self: &Arc<Self>, id: KeyDigest, token: String) -> impl Future<Output = ()> + use<> {
        let (this, renewal) = (self.clone(), self.call(Operation::renew(id, &token, false)));
        async move {
            if renewal.await.is_ok_and(|reply| reply.is("lost")) {
                this.drop_job(id, Some(&token));
            }
        }
    }

    /// Records that leased work is about to start, and refuses if the lease has been lost. It blocks.
    fn record_start(&self, id: KeyDigest, token: &str) -> Result<(), Error> {
        match crate::pending::block_on(self.call(Operation::renew(id, token, true)))?.is("held") {
            true => Ok(()),
            false => Err(Error::Unavailable { cause: "its lease in Redis had lapsed".to_owned() }),
        }
    }
}
