//! The one connection to Redis. Operations that queue up while batches are away go as the next batch.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, PushInfo, PushKind, RedisError,
    RedisResult, Script, Value,
};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::Shared;
use super::operation::{self, Operation, Reply, millis, number};
use crate::Error;
use crate::history::Severity;
use crate::ledger::KeyDigest;
use crate::policy::doubling_delay;
use crate::settings::Settings;

const SCRIPT: &str = concat!(
    include_str!("lua/buffer.lua"),
    include_str!("lua/store.lua"),
    include_str!("lua/keys.lua"),
    include_str!("lua/queue.lua"),
    include_str!("lua/batch.lua")
);

/// In the script's order.
const KEYS: [&str; 11] =
    ["meta", "records", "outcomes", "expiry", "kept", "payloads", "ready", "due", "dead", "dead-records", "replicas"];

/// Redis does nothing else during a batch.
const MOST_IN_A_BATCH: usize = 256;
const BYTES_THAT_END_A_BATCH: usize = 4 << 20;
/// So that Redis works on one while this side works on another.
const MOST_BATCHES_AWAY: usize = 2;

pub(super) struct Queued {
    pub(super) operation: Operation,
    pub(super) reply: oneshot::Sender<Result<Reply, Down>>,
}

/// Redis did not answer.
#[derive(Clone)]
pub(super) struct Down {
    pub(super) cause: String,
    /// So the operation may have been applied.
    pub(super) was_sent: bool,
}

impl From<Down> for Error {
    fn from(down: Down) -> Self {
        Error::Unavailable { cause: format!("Redis cannot be reached: {}", down.cause) }
    }
}

pub(super) struct Line {
    shared: Arc<Shared>,
    script: Script,
    /// The braces put all of a pool's keys in one slot of a cluster.
    prefix: String,
    limits: Vec<String>,
    seed: ConnectionInfo,
    /// The node of a cluster that has the pool's slot, once the seed has said so.
    redirected_to: Option<ConnectionInfo>,
    /// After an outage, others' leases do not count as lapsed until they have had time to renew them.
    grace_ends: Instant,
}

type Pushes = mpsc::UnboundedReceiver<PushInfo>;

impl Line {
    pub(super) fn new(shared: Arc<Shared>, pool: &Settings, seed: ConnectionInfo) -> Self {
        let (own, ledger) = (&shared.settings, pool.ledger);
        let sizes = [ledger.keys, ledger.bytes, own.queue_capacity, own.queue_bytes, own.dead_letters].map(number);
        let limits =
            [&[millis(own.lease), millis(ledger.ttl)][..], &sizes, &[millis(pool.aging.unwrap_or_default())]].concat();
        let name = pool.name.replace('%', "%25").replace('{', "%7B").replace('}', "%7D");
        Line {
            shared,
            script: Script::new(SCRIPT),
            prefix: format!("workpool:{{{name}}}"),
            limits,
            seed,
            redirected_to: None,
            grace_ends: Instant::now(),
        }
    }

    /// Channels, unlike keys, are shared by all of a server's databases.
    fn channel(&self) -> String {
        format!("{}:{}", self.prefix, self.seed.redis_settings().db())
    }

    pub(super) async fn serve(
        mut self,
        mut queued: mpsc::UnboundedReceiver<Queued>,
        first: oneshot::Sender<Result<(), String>>,
    ) {
        let (mut first, mut failures) = (Some(first), 0);
        loop {
            let shared = self.shared.clone();
            let error = match refusing(&shared, &mut queued, self.connect()).await {
                Ok((connection, pushes)) => {
                    self.set_outage(None);
                    (failures, _) = (0, first.take().map(|first| first.send(Ok(()))));
                    self.converse(connection, pushes, &mut queued).await
                }
                Err(error) => error,
            };
            if !self.follow_redirection(&error) || failures > 2 {
                self.set_outage(Some(error.to_string()));
                let is_refusal = error.kind() == ErrorKind::AuthenticationFailed
                    || matches!(error.code(), Some("FORMAT" | "NOAUTH" | "WRONGPASS" | "NOPERM" | "ERR"));
                _ = first.take().map(|first| {
                    first.send(if is_refusal { Err(format!("refuses the pool: {error}")) } else { Ok(()) })
                });
                let longest = (shared.settings.lease / 4).min(Duration::from_secs(1));
                let delay = doubling_delay(Duration::from_millis(10), longest, failures, fastrand::f64());
                refusing(&shared, &mut queued, sleep(delay)).await;
                self.grace_ends = Instant::now() + shared.settings.lease.min(Duration::from_secs(86_400));
            }
            failures = failures.saturating_add(1);
        }
    }

    fn set_outage(&self, cause: Option<String>) {
        let before = self.shared.outage.send_replace(cause.clone());
        let Some(engine) = self.shared.engine.upgrade().filter(|_| before != cause) else { return };
        match cause {
            Some(cause) => {
                tracing::warn!(pool = engine.settings.name, cause, "Redis cannot be reached");
                engine.history.note(Severity::Error, format!("Redis cannot be reached: {cause}"));
            }
            None => engine.history.note(Severity::Info, "Connected to Redis".to_owned()),
        }
        // Messages may have been missed, and waits for a key that is held elsewhere cannot go on.
        self.shared.watchers.lock().values().for_each(|watcher| watcher.send_replace(()));
        self.shared.hear_of_work();
    }

    /// After any other error, the next attempt starts from the seed again.
    fn follow_redirection(&mut self, error: &RedisError) -> bool {
        let moved_to = error.redirect_node().filter(|_| error.code() == Some("MOVED")).and_then(|(node, _)| {
            let (new_host, new_port) = node.rsplit_once(':')?;
            let mut address = self.seed.addr().clone();
            let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) = &mut address else {
                return None;
            };
            *port = new_port.parse().ok()?;
            // A node that does not know its address leaves it out.
            if !new_host.is_empty() {
                new_host.trim_matches(['[', ']']).clone_into(host);
            }
            Some(self.seed.clone().set_addr(address))
        });
        self.redirected_to = moved_to;
        self.redirected_to.is_some()
    }

    async fn connect(&self) -> RedisResult<(MultiplexedConnection, Pushes)> {
        let ((sender, pushes), timeout) = (mpsc::unbounded_channel(), Some(self.shared.settings.timeout));
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(timeout)
            .set_response_timeout(timeout)
            .set_push_sender(sender);
        let client = Client::open(self.redirected_to.clone().unwrap_or_else(|| self.seed.clone()))?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        for channel in [self.channel(), format!("{}:{}", self.channel(), self.shared.id)] {
            connection.subscribe(channel).await?;
        }
        let label = format!("{}, pid {}", gethostname::gethostname().display(), std::process::id());
        _ = self.invoke(&mut connection, [&Operation::new("join").with(self.shared.id.clone()).with(label)]).await?;
        Ok((connection, pushes))
    }

    async fn converse(
        &self,
        connection: MultiplexedConnection,
        mut pushes: Pushes,
        queued: &mut mpsc::UnboundedReceiver<Queued>,
    ) -> RedisError {
        let listen = async {
            while let Some(PushInfo { kind, data }) =
                pushes.recv().await.filter(|push| push.kind != PushKind::Disconnection)
            {
                if let (PushKind::Message, [_, Value::BulkString(message)]) = (kind, &data[..]) {
                    self.hear(message);
                }
            }
        };
        let send = async {
            let mut away = FuturesOrdered::new();
            loop {
                tokio::select! {
                    biased;
                    Some(sent) = away.next() => {
                        if let Err(error) = sent {
                            return Some(error);
                        }
                    }
                    first = queued.recv(), if away.len() < MOST_BATCHES_AWAY => {
                        // So that whatever else the last replies have set off is in this batch.
                        tokio::task::yield_now().await;
                        away.push_back(self.send(connection.clone(), gather(first?, queued)));
                    }
                }
            }
        };
        let error = tokio::select! { biased; error = send => error, () = listen => None };
        error.unwrap_or_else(|| std::io::Error::other("the connection closed").into())
    }

    async fn send(&self, mut connection: MultiplexedConnection, batch: Vec<Queued>) -> RedisResult<()> {
        match self.invoke(&mut connection, batch.iter().map(|queued| &queued.operation)).await {
            Ok(replies) => batch.into_iter().zip(replies).for_each(|(queued, reply)| _ = queued.reply.send(Ok(reply))),
            Err(error) => {
                // An error from Redis itself comes before the script has written anything.
                let down = Down { cause: error.to_string(), was_sent: error.code().is_none() };
                batch.into_iter().for_each(|queued| _ = queued.reply.send(Err(down.clone())));
                return Err(error);
            }
        }
        Ok(())
    }

    async fn invoke<'a>(
        &self,
        connection: &mut MultiplexedConnection,
        operations: impl IntoIterator<Item = &'a Operation, IntoIter: ExactSizeIterator>,
    ) -> RedisResult<impl Iterator<Item = Reply> + 'static> {
        let mut invocation = self.script.prepare_invoke();
        KEYS.iter().for_each(|key| _ = invocation.key(format!("{}:{key}", self.prefix)));
        invocation.arg(self.channel()).arg(&self.limits).arg(millis(self.grace_ends.duration_since(Instant::now())));
        let packed: Vec<u8> = invocation.arg(operation::pack(operations.into_iter())).invoke_async(connection).await?;
        let mut replies = operation::unpack(packed.into())
            .ok_or_else(|| std::io::Error::other("the script's reply is malformed"))?
            .into_iter();
        self.shared.set_next_due(replies.next().and_then(|mut first| first.duration()));
        Ok(replies)
    }

    /// A message says whether there are new jobs, and then lists the records that have ended.
    fn hear(&self, message: &[u8]) {
        let Some((&has_work, ids)) = message.split_first() else { return };
        if has_work == b'w' {
            self.shared.hear_of_work();
        }
        for id in ids.as_chunks().0.iter().copied().map(KeyDigest) {
            self.shared.watchers.lock().get(&id).inspect(|watcher| watcher.send_replace(()));
            self.shared.check_lease(id);
        }
    }
}

fn gather(first: Queued, queued: &mut mpsc::UnboundedReceiver<Queued>) -> Vec<Queued> {
    let (mut batch, mut next, mut bytes) = (Vec::new(), Some(first), 0);
    while let Some(added) = next {
        bytes += added.operation.len();
        batch.push(added);
        next =
            (bytes < BYTES_THAT_END_A_BATCH && batch.len() < MOST_IN_A_BATCH).then(|| queued.try_recv().ok()).flatten();
    }
    batch
}

/// Awaits `future`, and meanwhile fails each operation at once if Redis is known to be out of reach.
async fn refusing<T>(
    shared: &Shared,
    queued: &mut mpsc::UnboundedReceiver<Queued>,
    future: impl Future<Output = T>,
) -> T {
    let outage = shared.outage.borrow().clone();
    let refuse = async {
        while let Some(cause) = &outage
            && let Some(queued) = queued.recv().await
        {
            _ = queued.reply.send(Err(Down { cause: cause.clone(), was_sent: false }));
        }
        std::future::pending().await
    };
    futures_lite::future::or(future, refuse).await
}
