//! Replicas that share a real redis-server, which each test starts for itself.

#![cfg(unix)]

mod connecting;
mod durable;
mod failing;
mod http;
#[allow(dead_code, reason = "shared with the web suite")]
#[path = "../web/server.rs"]
mod http_server;
/// The suite for keys in memory, with `start` giving each pool a Redis.
#[path = "../pool/keys.rs"]
mod keys;
#[allow(dead_code, reason = "shared with the other suites")]
#[path = "../pool/support.rs"]
mod pool_support;
mod replicas;
mod server;
mod shared_keys;

mod support {
    use std::sync::atomic::{AtomicU32, Ordering};

    use actix_workpool::{Builder, Pool};

    pub use crate::pool_support::*;
    use crate::server::Server;

    pub fn one_worker() -> Builder {
        crate::pool_support::one_worker().name("replicas")
    }

    pub fn start(builder: Builder) -> Pool {
        static POOLS: AtomicU32 = AtomicU32::new(0);
        thread_local!(static SERVER: Server = Server::start());
        let name = format!("pool-{}", POOLS.fetch_add(1, Ordering::Relaxed));
        SERVER.with(|server| server.join(builder.name(name)))
    }
}
