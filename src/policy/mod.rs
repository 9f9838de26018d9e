//! Policies that a pool can be given. Each takes the time as an argument and does no I/O.

mod adaptive_limit;
mod autoscale;
mod backoff;
mod rate_limit;
mod retry;
mod shedding;

pub use self::adaptive_limit::AdaptiveLimit;
pub(crate) use self::adaptive_limit::{Limiter, Sample};
pub use self::autoscale::Autoscale;
pub(crate) use self::autoscale::{Load, Scaler};
pub(crate) use self::backoff::{Backoff, doubling_delay};
pub(crate) use self::rate_limit::Rate;
pub use self::rate_limit::RateLimit;
pub use self::retry::Retry;
pub(crate) use self::shedding::Shedding;
