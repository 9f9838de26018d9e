//! A pool's settings, their defaults and their valid ranges.

use std::num::NonZero;
use std::thread;
use std::time::Duration;

use crate::StartError;
use crate::wire::Limits;

const MIB: usize = 1 << 20;

/// More threads than this is a mistake, such as a queue size given as the worker count.
const MOST_WORKERS: usize = 4096;

/// What the pool does with a job that finds the queue full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overflow {
    /// Refuses the newcomer with `queue_full`.
    #[default]
    Reject,
    /// Makes `send` wait for room, in order of arrival. `submit` and `do_send` are refused, and
    /// so is `send` past [`Builder::max_waiters`](crate::Builder::max_waiters).
    Wait,
    /// Evicts the jobs that have waited longest, whatever their priority, until the newcomer fits.
    DropOldest,
    /// Evicts the jobs that would run last until the newcomer fits. Only jobs of a lower priority
    /// are evicted: if that cannot make room, the newcomer is refused and nothing is evicted.
    DropLowestPriority,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) name: String,
    pub(crate) min_workers: usize,
    /// `None` is the available cores, or `min_workers` if that is more.
    pub(crate) max_workers: Option<usize>,
    pub(crate) idle_timeout: Duration,
    pub(crate) recycle_after: Option<u64>,
    pub(crate) default_priority: i32,
    pub(crate) queue: QueueBounds,
    pub(crate) ledger: LedgerBounds,
    pub(crate) frames: Limits,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueBounds {
    pub(crate) jobs: usize,
    pub(crate) bytes: usize,
    pub(crate) waiters: usize,
    pub(crate) overflow: Overflow,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LedgerBounds {
    pub(crate) ttl: Duration,
    pub(crate) keys: usize,
    pub(crate) bytes: usize,
    pub(crate) joiners: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            name: "default".to_owned(),
            min_workers: 1,
            max_workers: None,
            idle_timeout: Duration::from_secs(60),
            recycle_after: None,
            default_priority: 0,
            queue: QueueBounds { jobs: 10_000, bytes: 256 * MIB, waiters: 10_000, overflow: Overflow::Reject },
            ledger: LedgerBounds {
                ttl: Duration::from_secs(3600),
                keys: 4_000_000,
                bytes: 256 * MIB,
                joiners: 100_000,
            },
            frames: Limits::default(),
        }
    }
}

impl Settings {
    pub(crate) fn max_workers(&self) -> usize {
        let cores = || thread::available_parallelism().map_or(1, NonZero::get).min(MOST_WORKERS);
        self.max_workers.unwrap_or_else(|| cores().max(self.min_workers))
    }

    pub(crate) fn check(&self) -> Result<(), StartError> {
        let require = |holds: bool, setting: &'static str, rule: &str| match holds {
            true => Ok(()),
            false => Err(StartError::Setting { setting, problem: rule.to_owned() }),
        };
        let (min, max) = (self.min_workers, self.max_workers());
        let max_setting = match self.max_workers {
            Some(_) if min == max => "workers",
            Some(_) => "max_workers",
            None => "min_workers",
        };
        let printable = !self.name.is_empty() && !self.name.contains(char::is_control);
        require(printable, "name", "must not be empty or hold control characters")?;
        require(
            (1..=MOST_WORKERS).contains(&max),
            max_setting,
            &format!("must be from 1 to {MOST_WORKERS}, not {max}"),
        )?;
        require(min <= max, "min_workers", &format!("is {min}, which is more than max_workers, {max}"))?;
        require(!self.idle_timeout.is_zero(), "idle_timeout", "must be more than zero")?;
        require(self.recycle_after != Some(0), "recycle_after", "must be at least 1")?;
        require(self.queue.bytes > 0, "queue_bytes", "must be at least 1")?;
        let can_wait = self.queue.overflow != Overflow::Wait || self.queue.waiters > 0;
        require(can_wait, "max_waiters", "must be at least 1 with Overflow::Wait")?;
        require(!self.ledger.ttl.is_zero(), "key_ttl", "must be more than zero")?;
        require(self.ledger.keys > 0, "max_keys", "must be at least 1")?;
        require(self.frames.bytes > 0, "max_frame_bytes", "must be at least 1")?;
        require(self.frames.items > 0, "max_frame_items", "must be at least 1")
    }
}
