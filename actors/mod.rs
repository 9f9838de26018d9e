//! The four actors, and the private actix System that they live on.

mod alarm;
mod controls;
mod host;
mod ledger;
mod mailroom;
mod scheduler;
mod supervisor;
mod system;
mod threads;
mod upkeep;
mod worker;

pub(crate) use self::controls::DrainBy;
pub use self::ledger::{GetLedgerStats, Ledger};
pub use self::mailroom::SchedulerContext;
pub use self::scheduler::Scheduler;
pub use self::supervisor::{GetTree, Supervisor};
pub(crate) use self::system::{PoolSystem, WeakSystem, begin_close};
pub(crate) use self::worker::{LocalRuntime, StateFactory};
