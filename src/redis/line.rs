//! The connection to Redis. Operations that queue up while batches are away go as the next batch.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use parking_lot::Mutex;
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
use crate::policy::doubling_delay;
use crate::settings::Settings;

const SCRIPT: &str = concat!(
    include_str!("lua/buffer.lua"),
    include_str!("lua/store.lua"),
    include_str!("lua/keys.lua"),
    include_str!("lua/jobs.lua"),
    include_str!("lua/queue.lua"),
    include_str!("lua/batch.lua")
);

/// In the script's order.
const KEYS: [&str; 12] = [
    "meta",
    "records",
    "values",
    "expiry",
    "kept",
    "ready",
    "runs",
    "leases",
    "due",
    "dead",
    "dead-records",
    "replicas",
];

/// Redis does nothing else during a batch.
const MOST_IN_A_BATCH: usize = 256;
const BYTES_THAT_END_A_BATCH: usize = 4 << 20;
/// So that Redis works on one while this side works on another.
const MOST_BATCHES_AWAY: usize = 2;
const SETTLED: Duration = Duration::from_secs(1);

pub(super) struct Queued {
    operation: Operation,
    /// Called once, whatever becomes of the operation.
    then: Option<Then>,
}

type Then = Box<dyn FnOnce(Result<Reply, Down>, &Operation) + Send + Sync>;

impl Queued {
    pub(super) fn new(operation: Operation, then: Then) -> Self {
        Queued { operation, then: Some(then) }
    }

    fn answer(&mut self, reply: impl FnOnce() -> Result<Reply, Down>) {
        if let Some(then) = self.then.take() {
            then(reply(), &self.operation);
        }
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.answer(|| Err(Down { cause: "the connection closed".to_owned(), was_sent: true }));
    }
}

/// Redis did not answer.
#[derive(Clone)]
pub(super) struct Down {
    pub(super) cause: String,
    /// So the operation may have been applied.
    pub(super) was_sent: bool,
}

impl Down {
    pub(super) fn into_error(self) -> Error {
        Error::Unavailable { cause: format!("Redis cannot be reached: {}", self.cause) }
    }
}

pub(super) struct Line {
    shared: Arc<Shared>,
    script: Script,
    /// The braces put all of a pool's keys in one slot of a cluster.
    prefix: String,
    keys: [String; KEYS.len()],
    limits: Vec<String>,
    seed: ConnectionInfo,
    /// The node of a cluster that has the pool's slot, once the seed has said so.
    redirected_to: Option<ConnectionInfo>,
    /// At first and after an outage, others' leases do not count as lapsed until they have had time to renew them.
    grace_ends: Instant,
    /// Redis's clock in milliseconds, and when it was read.
    redis_time: Mutex<Option<(u64, Instant)>>,
}

/// Redis allows a subscriber only short replies, so that has a connection of its own.
struct Connections {
    for_calls: MultiplexedConnection,
    _subscribed: MultiplexedConnection,
    pushes: mpsc::UnboundedReceiver<PushInfo>,
}

impl Line {
    pub(super) fn new(shared: Arc<Shared>, pool: &Settings, seed: ConnectionInfo) -> Self {
        let (own, ledger) = (&shared.settings, pool.ledger);
        let sizes = [ledger.keys, ledger.bytes, own.queue_capacity, own.queue_bytes, own.dead_letters].map(number);
        let limits =
            [&[millis(own.lease), millis(ledger.ttl)][..], &sizes, &[millis(pool.aging.unwrap_or_default())]].concat();
        let name = pool.name.replace('%', "%25").replace('{', "%7B").replace('}', "%7D");
        let prefix = format!("workpool:{{{name}}}");
        Line {
            grace_ends: a_lease_from_now(&shared),
            shared,
            script: Script::new(SCRIPT),
            keys: KEYS.map(|key| format!("{prefix}:{key}")),
            prefix,
            limits,
            seed,
            redirected_to: None,
            redis_time: Mutex::default(),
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
            let began = Instant::now();
            let error = match refusing(&shared, &mut queued, self.connect()).await {
                Ok(connections) => {
                    self.set_outage(None);
                    (failures, _) = (0, first.take().map(|first| first.send(Ok(()))));
                    self.converse(connections, &mut queued).await
                }
                Err(error) => error,
            };
            // Servers close idle connections, which is no outage if the next attempt succeeds.
            let was_hung_up_on =
                failures == 0 && first.is_none() && error.is_connection_dropped() && began.elapsed() > SETTLED;
            if !(self.follow_redirection(&error) && failures <= 2 || was_hung_up_on) {
                self.set_outage(Some(error.to_string()));
                let is_refusal = error.kind() == ErrorKind::AuthenticationFailed
                    || matches!(error.code(), Some("FORMAT" | "NOAUTH" | "WRONGPASS" | "NOPERM" | "ERR"))
                        && !error.to_string().contains("max number of clients");
                _ = first.take().map(|first| {
                    first.send(if is_refusal { Err(format!("refuses the pool: {error}")) } else { Ok(()) })
                });
                let longest = (shared.settings.lease / 4).min(Duration::from_secs(1));
                let delay = doubling_delay(Duration::from_millis(10), longest, failures, fastrand::f64());
                refusing(&shared, &mut queued, sleep(delay)).await;
            }
            self.grace_ends = a_lease_from_now(&shared);
            failures = failures.saturating_add(1);
        }
    }

    fn set_outage(&self, cause: Option<String>) {
        let before = self.shared.outage.send_replace(cause.clone());
        if cause.is_none() || before.is_none() {
            // Messages may have been missed, and waits for a key that is held elsewhere cannot go on.
            self.shared.watchers.tell_all();
            self.shared.hear_of_work();
        }
        let Some(engine) = self.shared.engine.upgrade().filter(|_| before != cause) else { return };
        match cause {
            Some(cause) => {
                tracing::warn!(pool = engine.settings.name, cause, "Redis cannot be reached");
                engine.history.note(Severity::Error, format!("Redis cannot be reached: {cause}"));
            }
            None => engine.history.note(Severity::Info, "Connected to Redis".to_owned()),
        }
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

    async fn connect(&self) -> RedisResult<Connections> {
        let ((sender, pushes), timeout) = (mpsc::unbounded_channel(), Some(self.shared.settings.timeout));
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(timeout)
            .set_response_timeout(timeout)
            .set_push_sender(sender);
        let client = Client::open(self.redirected_to.clone().unwrap_or_else(|| self.seed.clone()))?;
        let connect = || client.get_multiplexed_async_connection_with_config(&config);
        let (mut for_calls, mut subscribed) = tokio::try_join!(connect(), connect())?;
        for channel in [self.channel(), format!("{}:{}", self.channel(), self.shared.id)] {
            subscribed.subscribe(channel).await?;
        }
        let label = format!("{}, pid {}", gethostname::gethostname().display(), std::process::id());
        _ = self.invoke(&mut for_calls, [&Operation::new("join").with(self.shared.id.clone()).with(label)]).await?;
        Ok(Connections { for_calls, _subscribed: subscribed, pushes })
    }

    async fn converse(
        &self,
        Connections { for_calls, _subscribed, mut pushes }: Connections,
        queued: &mut mpsc::UnboundedReceiver<Queued>,
    ) -> RedisError {
        let listen = async {
            while let Some(PushInfo { kind, mut data }) =
                pushes.recv().await.filter(|push| push.kind != PushKind::Disconnection)
            {
                if let (PushKind::Message, Some(Value::BulkString(message))) = (kind, data.pop()) {
                    self.hear(Reply::read(message.into()));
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
                        away.push_back(self.send(for_calls.clone(), gather(first?, queued)));
                    }
                }
            }
        };
        let error = tokio::select! { biased; error = send => error, () = listen => None };
        error.unwrap_or_else(|| io::Error::new(io::ErrorKind::ConnectionReset, "the connection closed").into())
    }

    async fn send(&self, mut connection: MultiplexedConnection, mut batch: Vec<Queued>) -> RedisResult<()> {
        match self.invoke(&mut connection, batch.iter().map(|queued| &queued.operation)).await {
            Ok(replies) => batch.iter_mut().zip(replies).for_each(|(queued, reply)| queued.answer(|| Ok(reply))),
            Err(error) => {
                // An error from Redis itself comes before the script has written anything.
                let down = Down { cause: error.to_string(), was_sent: error.code().is_none() };
                batch.iter_mut().for_each(|queued| queued.answer(|| Err(down.clone())));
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
        invocation.key(&self.keys);
        invocation.arg(self.channel()).arg(&self.limits).arg(millis(self.grace_ends.duration_since(Instant::now())));
        invocation.arg(self.redis_time.lock().map_or(0, |(time, read)| time + read.elapsed().as_millis() as u64));
        let (packed, long_values) = operation::pack(operations.into_iter());
        let parts: Vec<Vec<u8>> = invocation.arg(packed).arg(long_values).invoke_async(connection).await?;
        let mut replies = operation::unpack(&parts.into_iter().map(Bytes::from).collect::<Vec<_>>())
            .ok_or_else(|| io::Error::other("the script's reply is malformed"))?
            .into_iter();
        let mut first = replies.next().unwrap_or_default();
        self.shared.bring_due_forward(first.duration());
        *self.redis_time.lock() = first.number().map(|time| (time, Instant::now()));
        Ok(replies)
    }

    fn hear(&self, mut message: Reply) {
        if message.flag() {
            self.shared.hear_of_work();
        }
        self.shared.bring_due_forward(message.duration());
        while message.has_more() {
            let (id, output) = (message.id(), message.bytes());
            self.shared.watchers.tell(id, Some(output).filter(|output| !output.is_empty()));
            self.shared.check_lease(id);
        }
    }
}

fn a_lease_from_now(shared: &Shared) -> Instant {
    Instant::now() + shared.settings.lease.min(Duration::from_secs(86_400))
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
            && let Some(mut queued) = queued.recv().await
        {
            queued.answer(|| Err(Down { cause: cause.clone(), was_sent: false }));
        }
        std::future::pending().await
    };
    futures_lite::future::or(future, refuse).await
}
