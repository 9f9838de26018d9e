//! A pool's settings, their defaults and their valid ranges.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use crate::hook::Hook;
use crate::secret::Token;
use crate::wire::Limits;
use crate::{AdaptiveLimit, Autoscale, RateLimit, StartError, WorkerNode};

const MIB: usize = 1 << 20;

/// More threads than this is a mistake, such as a queue size given as the worker count.
pub(crate) const MOST_WORKERS: usize = 4096;

/// For each generation of nested jobs: the pool's own frames, and a job's of ordinary size.
const STACK_PER_GENERATION: usize = 8 * 1024;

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

/// Where a pool's jobs run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    Threads,
    Processes,
    /// In another pool, which this one is attached to.
    Attached,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) name: String,
    pub(crate) min_workers: usize,
    /// `None` is the available cores, or `min_workers` if that is more.
    pub(crate) max_workers: Option<usize>,
    /// `None` is `min_workers`, or one.
    pub(crate) initial_workers: Option<usize>,
    pub(crate) idle_timeout: Duration,
    pub(crate) start_timeout: Duration,
    pub(crate) stuck_after: Duration,
    pub(crate) thread_name: Option<String>,
    pub(crate) stack_size: usize,
    pub(crate) autoscale: Option<Autoscale>,
    pub(crate) adaptive_limit: Option<AdaptiveLimit>,
    pub(crate) rate_limit: Option<RateLimit>,
    pub(crate) balancer: Option<Balancer>,
    pub(crate) hook: Option<Hook>,
    /// The token that another process must give to attach, if the pool listens.
    pub(crate) join_token: Option<Token>,
    pub(crate) aging: Option<Duration>,
    pub(crate) queue_capacity_is_auto: bool,
    pub(crate) recycle_after: Option<u64>,
    pub(crate) default_priority: i32,
    pub(crate) queue: QueueSettings,
    pub(crate) ledger: LedgerBounds,
    pub(crate) frames: Limits,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueSettings {
    pub(crate) jobs: usize,
    pub(crate) bytes: usize,
    pub(crate) waiters: usize,
    pub(crate) overflow: Overflow,
    /// Jobs that may wait for one particular worker.
    pub(crate) jobs_per_worker: usize,
    pub(crate) async_jobs_per_worker: usize,
    pub(crate) high_threshold: usize,
    pub(crate) slow_nanos: u64,
    pub(crate) site: Site,
}

type Choose = dyn Fn(&[WorkerNode]) -> Option<usize> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Balancer(pub(crate) Arc<Choose>);

impl fmt::Debug for Balancer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Balancer").finish_non_exhaustive()
    }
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
            initial_workers: None,
            idle_timeout: Duration::from_secs(60),
            start_timeout: Duration::MAX,
            stuck_after: Duration::from_secs(60),
            thread_name: None,
            stack_size: 2 * MIB,
            autoscale: None,
            adaptive_limit: None,
            rate_limit: None,
            balancer: None,
            hook: None,
            join_token: None,
            aging: None,
            queue_capacity_is_auto: false,
            recycle_after: None,
            default_priority: 0,
            queue: QueueSettings {
                jobs: 10_000,
                bytes: 256 * MIB,
                waiters: 10_000,
                overflow: Overflow::Reject,
                jobs_per_worker: 64,
                async_jobs_per_worker: 256,
                high_threshold: usize::MAX,
                slow_nanos: 1_000_000_000,
                site: Site::Threads,
            },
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
        self.max_workers.unwrap_or_else(|| cores().max(self.initial_workers()).max(self.min_workers))
    }

    /// Even with a minimum of none, one worker starts, to prove that the factory works.
    pub(crate) fn initial_workers(&self) -> usize {
        self.initial_workers.unwrap_or(self.min_workers.max(1))
    }

    pub(crate) fn deepest_nesting(&self) -> usize {
        self.stack_size / STACK_PER_GENERATION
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
            None if self.initial_workers.is_some() => "initial_workers",
            None => "min_workers",
        };
        for (setting, name) in [("name", &self.name), ("thread_name", self.thread_name.as_ref().unwrap_or(&self.name))]
        {
            require(
                !name.is_empty() && !name.contains(char::is_control),
                setting,
                "must not be empty or hold control characters",
            )?;
        }
        require(
            (1..=MOST_WORKERS).contains(&max),
            max_setting,
            &format!("must be from 1 to {MOST_WORKERS}, not {max}"),
        )?;
        require(min <= max, "min_workers", &format!("is {min}, which is more than max_workers, {max}"))?;
        let initial = self.initial_workers();
        require(
            (min.max(1)..=max).contains(&initial),
            "initial_workers",
            &format!("must be from {} to {max}, not {initial}", min.max(1)),
        )?;
        let durations = [
            ("idle_timeout", self.idle_timeout),
            ("start_timeout", self.start_timeout),
            ("stuck_after", self.stuck_after),
            ("priority_aging", self.aging.unwrap_or(Duration::MAX)),
            ("key_ttl", self.ledger.ttl),
        ];
        durations
            .into_iter()
            .try_for_each(|(setting, duration)| require(!duration.is_zero(), setting, "must be more than zero"))?;
        let problems = [
            ("autoscale", self.autoscale.and_then(|autoscale| autoscale.problem())),
            ("adaptive_limit", self.adaptive_limit.and_then(|limit| limit.problem())),
            ("rate_limit", self.rate_limit.and_then(|limit| limit.problem())),
        ];
        problems
            .into_iter()
            .try_for_each(|(setting, problem)| require(problem.is_none(), setting, problem.unwrap_or_default()))?;
        require(self.stack_size >= 64 * 1024, "stack_size", "must be at least 64 KiB")?;
        let can_wait = self.queue.overflow != Overflow::Wait || self.queue.waiters > 0;
        require(can_wait, "max_waiters", "must be at least 1 with Overflow::Wait")?;
        let zeros = [
            ("recycle_after", self.recycle_after == Some(0)),
            ("async_jobs_per_worker", self.queue.async_jobs_per_worker == 0),
            ("queue_bytes", self.queue.bytes == 0),
            ("queue_high", self.queue.high_threshold == 0),
            ("max_keys", self.ledger.keys == 0),
            ("max_frame_bytes", self.frames.bytes == 0),
            ("max_frame_items", self.frames.items == 0),
        ];
        zeros.into_iter().try_for_each(|(setting, is_zero)| require(!is_zero, setting, "must be at least 1"))
    }
}
