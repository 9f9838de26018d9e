//! The four actors, and the private actix System that they live on.

mod alarm;
mod host;
mod ledger;
mod scheduler;
mod supervisor;
mod system;
mod worker;

pub use self::ledger::{GetLedgerStats, Ledger};
pub(crate) use self::scheduler::Drain;
pub use self::scheduler::Scheduler;
pub use self::supervisor::{GetTree, Supervisor};
pub(crate) use self::system::{PoolSystem, begin_close};
pub(crate) use self::worker::StateFactory;
