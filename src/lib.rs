//! A supervised worker pool for actix: bounded, prioritised, cancellable and idempotent.
//!
//! ```
//! use std::time::Duration;
//!
//! use actix_workpool::{Pool, Submit, job_fn};
//!
//! # #[actix_web::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = Pool::builder().workers(2).queue_capacity(100).start().await?;
//!
//! // In place of `web::block`.
//! assert_eq!(pool.run(|| 6 * 7).await?, 42);
//!
//! // With options, as a message to the pool address.
//! let job = job_fn(|_state, _cx| "42".parse::<u8>());
//! let urgent = Submit::new(job).priority(10).timeout(Duration::from_secs(60));
//! assert_eq!(pool.address().send(urgent).await??, 42);
//!
//! pool.close(Duration::from_secs(5)).await;
//! # Ok(()) }
//! ```
//!
//! - [`Builder`] has every setting, and starts a [`Pool`].
//! - [`Job`] or [`AsyncJob`] is the work, [`Submit`] adds its options, and [`Error`] says why it gave no output.
//! - [`JobContext::spawn`] nests jobs, [`Map`] spreads items over the workers, and [`JobSet`] waits on several.
//! - [`Stats`], [`Tree`], [`Dump`] and [`Event`] show what the pool is doing, and [`messages`] control it.
//! - On Unix, `Processes` runs jobs in child processes, and `Listen` lets other processes attach.
//! - With the feature `redis`, `Redis` shares keys among replicas, and `DurableQueue` keeps jobs.
//! - `web` has responses, middleware, a job endpoint and a dashboard for actix-web.
//! - [`wire`] runs jobs that arrive as bytes.

#![warn(unreachable_pub)]
// Some of the core is there for the optional features alone.
#![cfg_attr(
    not(all(unix, target_pointer_width = "64", feature = "web", feature = "redis")),
    allow(dead_code, unused_imports)
)]

#[path = "../actors/mod.rs"]
mod actors;
mod async_job;
mod batch;
mod builder;
mod clock;
mod contain;
mod control;
mod default_pool;
mod dump;
mod engine;
mod error;
mod event;
mod failure;
mod family;
mod handle;
mod histogram;
mod history;
mod hook;
mod job;
mod job_set;
mod ledger;
#[cfg(all(unix, target_pointer_width = "64"))]
mod link;
mod map;
pub mod messages;
mod metrics;
mod names;
mod pending;
mod policy;
mod pool;
mod prefetch;
mod queue;
#[cfg(feature = "redis")]
mod redis;
mod secret;
mod settings;
mod spin;
mod stats;
mod submit;
mod sync;
mod tree;
#[cfg(feature = "web")]
pub mod web;
pub mod wire;

/// The version of `actix` whose addresses and messages these are.
pub use actix;
/// The version of `prometheus` whose registry [`Builder::metrics`] takes.
pub use prometheus;
/// The token that [`Submit::cancel_on`] takes.
pub use tokio_util::sync::CancellationToken;

pub use crate::actors::{GetLedgerStats, GetTree, Ledger, Scheduler, SchedulerContext, Supervisor};
pub use crate::async_job::{Async, AsyncJob};
pub use crate::batch::PressWorkers;
pub use crate::builder::{Builder, StartError};
pub use crate::control::ControlError;
pub use crate::dump::{Dump, NestedJob, WaitReason, WaitingJob, WorkerDump};
pub use crate::error::Error;
pub use crate::event::{DetachedOutput, Event, Events, JobId, WorkerExit};
pub use crate::failure::Failure;
pub use crate::family::Child;
pub use crate::handle::{JobHandle, Reply};
pub use crate::hook::{JobEvent, JobStage};
pub use crate::job::{Job, JobContext, JobFn, job_fn};
pub use crate::job_set::{JobSet, SetWait, WaitError, WaitTimeout};
#[cfg(all(unix, target_pointer_width = "64"))]
pub use crate::link::{Listen, Processes, serve_if_worker};
pub use crate::map::{ItemError, Map, MapStream, Progress};
pub use crate::pending::Pending;
pub use crate::policy::{AdaptiveLimit, Autoscale, RateLimit, Retry};
pub use crate::pool::{DrainTimeout, Pool};
#[cfg(feature = "redis")]
pub use crate::redis::{DeadLetter, DurableId, DurableJob, DurableQueue, Redis, SharedStats};
pub use crate::settings::Overflow;
pub use crate::stats::{Health, LedgerStats, Stats, Timing};
pub use crate::submit::{Refused, Submit};
pub use crate::tree::{ActorNode, ActorState, CloseReport, LastFailure, ProcessNode, RunningJob, Tree, WorkerNode};

/// Runs the manual's samples as tests.
#[cfg(all(doctest, unix, feature = "web"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/web.md")]
#[doc = include_str!("../docs/porting.md")]
#[doc = include_str!("../docs/endpoint.md")]
#[doc = include_str!("../docs/dashboard.md")]
#[doc = include_str!("../docs/jobs.md")]
#[doc = include_str!("../docs/async.md")]
#[doc = include_str!("../docs/batches.md")]
#[doc = include_str!("../docs/nesting.md")]
#[doc = include_str!("../docs/collections.md")]
#[doc = include_str!("../docs/processes.md")]
#[doc = include_str!("../docs/attaching.md")]
#[doc = include_str!("../docs/scheduling.md")]
#[doc = include_str!("../docs/supervision.md")]
#[doc = include_str!("../docs/idempotency.md")]
#[doc = include_str!("../docs/monitoring.md")]
#[cfg_attr(feature = "redis", doc = include_str!("../docs/redis.md"))]
struct Manual;
