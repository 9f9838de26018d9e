//! What replicas of a pool share through Redis: their idempotency keys, and a durable queue.
//!
//! Every change is an operation of the script in `lua/`, sent in batches down one connection.

mod durable;
mod keys;
mod line;
mod operation;
mod overview;
mod replica;
mod settings;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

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
use crate::engine::Engine;
use crate::ledger::KeyDigest;
use crate::secret::random_id;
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
    /// Those who wait for a record to change.
    watchers: Mutex<HashMap<KeyDigest, watch::Sender<()>>>,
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
                watchers: Mutex::default(),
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
        })?;
        started.recv().expect("the thread says how its start went")?;
        let first_attempt = async move { first_attempt.await.unwrap_or(Ok(())).map_err(refuse) };
        Ok((Connected { closed, thread: Some(thread) }, Pending::new(first_attempt)))
    }
}

/// Hears that a record may have changed since it was made.
struct Watcher<'a> {
    shared: &'a Shared,
    id: KeyDigest,
    changes: watch::Receiver<()>,
}

impl Drop for Watcher<'_> {
    fn drop(&mut self) {
        // Receivers are made and dropped under this lock, or the last two could each leave it to the other.
        let mut watchers = self.shared.watchers.lock();
        drop(std::mem::replace(&mut self.changes, watch::channel(()).1));
        if watchers.get(&self.id).is_some_and(watch::Sender::is_closed) {
            watchers.remove(&self.id);
        }
    }
}

impl Watcher<'_> {
    /// Also ends after `at_most`, when a lease would have lapsed.
    async fn changed(&mut self, at_most: Option<Duration>) {
        _ = tokio::time::timeout(at_most.unwrap_or(Duration::MAX), self.changes.changed()).await;
    }
}

impl Shared {
    /// Names one lease, so that only its holder can renew or end it.
    fn new_token(&self) -> String {
        format!("{}{:x}", &self.id[..16], self.tokens.fetch_add(1, Relaxed))
    }

    /// As good as random, since nobody outside Redis knows this replica's id.
    fn new_id(&self) -> KeyDigest {
        KeyDigest::of(format!("{}{}", self.id, self.tokens.fetch_add(1, Relaxed)).as_bytes())
    }

    fn watch(&self, id: KeyDigest) -> Watcher<'_> {
        Watcher { shared: self, id, changes: self.watchers.lock().entry(id).or_default().subscribe() }
    }

    pub(crate) fn nudge(&self) {
        self.nudged.notify_one();
    }

    /// Fails at once while Redis is known to be out of reach.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.outage.borrow().clone().map_or(Ok(()), |cause| Err(Down { cause, was_sent: false }.into()))
    }

    /// Queues the operation now, behind all that were queued before.
    fn call(&self, operation: Operation) -> impl Future<Output = Result<Reply, Down>> + use<> {
        let (reply, replied) = oneshot::channel();
        _ = self.operations.send(Queued { operation, reply });
        async {
            replied.await.unwrap_or_else(|_| Err(Down { cause: "the connection closed".to_owned(), was_sent: true }))
        }
    }

    /// As `call`, but tries again until Redis answers. Every operation is safe to repeat.
    fn insist(self: &Arc<Self>, operation: Operation) -> impl Future<Output = Reply> + use<> {
        let (this, mut attempt) = (self.clone(), self.call(operation.clone()));
        async move {
            loop {
                if let Ok(reply) = attempt.await {
                    return reply;
                }
                tokio::time::sleep(BETWEEN_TRIES).await;
                _ = this.outage.subscribe().wait_for(Option::is_none).await;
                attempt = this.call(operation.clone());
            }
        }
    }

    /// As `insist`, with nobody to hear the reply but a close, which waits for it.
    fn report(self: &Arc<Self>, operation: Operation) {
        self.reports.spawn_on(self.insist(operation), &self.runtime);
    }

    /// Resolves once the operations that are queued now have been tried.
    pub(crate) fn flush(&self) -> impl Future<Output = ()> + use<> {
        let tried = self.call(Operation::new("look").id(KeyDigest::default()));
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
