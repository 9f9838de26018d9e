//! The settings for Redis.

use std::fmt::{self, Debug};
use std::time::Duration;

use redis::io::tcp::TcpSettings;
use redis::io::tcp::socket2::TcpKeepalive;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, ProtocolVersion};

use crate::Builder;

/// A Redis 7 or Valkey server that a pool's replicas share, for [`Builder::redis`]. Pools with the same
/// [name](Builder::name) are replicas, and should have the same settings.
#[derive(Clone)]
#[must_use]
pub struct Redis {
    url: String,
    pub(super) lease: Duration,
    pub(super) timeout: Duration,
    pub(super) queue_capacity: usize,
    pub(super) queue_bytes: usize,
    pub(super) dead_letters: usize,
}

impl Redis {
    /// `url` is `redis://[user:password@]host[:port][/db]`, or `rediss://` for TLS. It may name any node of
    /// a cluster. It is never logged.
    pub fn new(url: impl Into<String>) -> Self {
        let (lease, timeout) = (Duration::from_secs(15), Duration::from_secs(3));
        Redis { url: url.into(), lease, timeout, queue_capacity: 100_000, queue_bytes: 256 << 20, dead_letters: 1000 }
    }

    /// How long after its last sign of life a replica counts as dead. A live one renews its leases each
    /// third of this. Default: 15 s.
    pub fn lease(self, lease: Duration) -> Self {
        Redis { lease, ..self }
    }

    /// How long Redis has to connect or to answer. Default: 3 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Redis { timeout, ..self }
    }

    /// How many durable jobs may wait, across all replicas. Default: 100,000.
    pub fn queue_capacity(self, queue_capacity: usize) -> Self {
        Redis { queue_capacity, ..self }
    }

    /// The most that unfinished durable jobs may take, as stored. Default: 256 MiB.
    pub fn queue_bytes(self, queue_bytes: usize) -> Self {
        Redis { queue_bytes, ..self }
    }

    /// How many dead letters are kept. Past that, or another `queue_bytes`, the oldest go. Default: 1,000.
    pub fn dead_letters(self, dead_letters: usize) -> Self {
        Redis { dead_letters, ..self }
    }

    pub(super) fn check(&self) -> Result<ConnectionInfo, String> {
        if self.lease < Duration::from_millis(30) || self.timeout.is_zero() || self.queue_capacity == 0 {
            return Err("needs a lease of at least 30 ms, and a timeout and a queue_capacity above zero".to_owned());
        }
        let address = self.url.trim().into_connection_info().map_err(|error| format!("has a bad URL: {error}"))?;
        if matches!(address.addr(), ConnectionAddr::TcpTls { .. }) {
            // rustls does this itself, unless the program has built in two providers. A choice already made stays.
            #[allow(deprecated, reason = "the other provider is a far longer build, and a program may still choose it")]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        // An idle replica sends nothing, so only the kernel can tell that its connection has gone.
        let tcp = TcpSettings::default()
            .set_nodelay(true)
            .set_keepalive(TcpKeepalive::new().with_time(Duration::from_secs(15)));
        let with_pushes = address.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        Ok(address.set_redis_settings(with_pushes).set_tcp_settings(tcp))
    }
}

impl Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis")
            .field("lease", &self.lease)
            .field("queue_capacity", &self.queue_capacity)
            .finish_non_exhaustive()
    }
}

impl<S> Builder<S> {
    /// Makes idempotency keys hold across replicas and restarts, and gives the pool a
    /// [durable queue](crate::Pool::durable_queue). The pool needs a [name](Self::name). Default: none.
    ///
    /// The pool starts even if Redis cannot be reached, and keeps trying. It does not start if Redis refuses it.
    pub fn redis(mut self, redis: Redis) -> Self {
        self.redis = Some(redis);
        self
    }
}
