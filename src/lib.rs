//! A supervised worker pool for actix.

#![warn(unreachable_pub)]

#[path = "../actors/mod.rs"]
mod actors;
mod backoff;
mod builder;
mod clock;
mod contain;
mod engine;
mod error;
mod handle;
mod job;
mod ledger;
mod metrics;
mod names;
mod pending;
mod pool;
mod prefetch;
mod queue;
mod settings;
mod stats;
mod submit;
mod tree;
pub mod wire;

pub use prometheus;

pub use crate::actors::{GetLedgerStats, GetTree, Ledger, Scheduler, Supervisor};
pub use crate::builder::{Builder, StartError};
pub use crate::error::{Error, Failure};
pub use crate::handle::{JobHandle, Reply};
pub use crate::job::{Job, JobContext, JobFn, job_fn};
pub use crate::pending::Pending;
pub use crate::pool::{DrainTimeout, Pool};
pub use crate::settings::Overflow;
pub use crate::stats::{Health, LedgerStats, Stats};
pub use crate::submit::{Refused, Submit};
pub use crate::tree::{ActorNode, ActorState, CloseReport, LastFailure, RunningJob, Tree, WorkerNode};
