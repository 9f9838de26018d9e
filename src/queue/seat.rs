//! A worker's place in the pool, which outlives its restarts.

use super::families::Help;
use super::tally::Runs;
use super::{Interruption, Terms};
use crate::clock::Time;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Duty {
    /// No worker, and none wanted.
    #[default]
    Vacant,
    /// A worker is wanted here, or is building its state.
    Starting,
    /// A worker is wanted here, but starts are failing.
    BackingOff,
    /// Running a job or delivering its outcome, for who knows how long.
    Busy,
    /// Awake, and bound to look at the queue before doing anything slow.
    Searching,
    /// Napping while another leads, and bound to look at the queue when the nap ends.
    StandingBy,
    /// Running async jobs. It looks at the queue when one ends, or when it is woken.
    Hosting,
    /// Asleep until it is woken.
    Parked,
    /// Has taken its last job, and its thread is ending.
    Leaving,
}

pub(super) const DUTIES: usize = Duty::Leaving as usize + 1;

pub(crate) struct Run<T> {
    pub(crate) task: T,
    pub(crate) terms: Terms,
    pub(crate) started: Time,
    /// The job's own deadline, or its run timeout if that is sooner.
    pub(super) deadline: Time,
    pub(super) interruption: Option<Interruption>,
    pub(crate) is_stuck: bool,
}

/// Aligned, so that a worker's own counts share a cache line with no other's.
#[repr(align(128))]
pub(crate) struct Seat<T> {
    pub(super) duty: Duty,
    /// One blocking job and any that are sent ahead of it to a process, or any number of async ones.
    pub(super) runs: Vec<Run<T>>,
    pub(crate) runs_are_async: bool,
    /// Only while it has no run.
    pub(crate) helping: Option<Help<T>>,
    /// It sleeps until children that others have stolen return.
    pub(crate) awaits_children: bool,
    /// The runs that its process has yet to be told to stop, by number.
    pub(super) newly_interrupted: Vec<(u64, Interruption)>,
    /// The worker starts no more jobs, and is replaced when its last one ends.
    pub(super) is_spent: bool,
    /// It is spent only by its count of jobs, so recalling one undoes that.
    pub(super) is_worn_out: bool,
    /// The worker starts only the jobs aimed at it, and then leaves for good.
    pub(crate) is_retiring: bool,
    pub(super) jobs_before_recycling: u64,
    /// Why this worker is ending, if it has failed.
    pub(super) fault: Option<String>,
    pub(super) parked_since: Time,
    pub(super) ready_since: Option<Time>,
    pub(super) busy_since: Time,
    /// Past spans of time with a worker ready, and with a job running.
    pub(super) ready_nanos: u64,
    pub(super) busy_nanos: u64,
    pub(crate) last_active: Option<Time>,
    /// A moving average.
    pub(crate) typical_run_nanos: u64,
    pub(crate) counts: Runs,
    pub(crate) parks: u64,
    pub(crate) restarts: u64,
    pub(crate) last_failure: Option<(Time, String)>,
}

impl<T> Seat<T> {
    pub(super) fn vacant() -> Self {
        Seat {
            duty: Duty::Vacant,
            runs: Vec::new(),
            runs_are_async: false,
            helping: None,
            awaits_children: false,
            newly_interrupted: Vec::new(),
            is_spent: false,
            is_worn_out: false,
            is_retiring: false,
            jobs_before_recycling: 0,
            fault: None,
            parked_since: Time::NEVER,
            ready_since: None,
            busy_since: Time::NEVER,
            ready_nanos: 0,
            busy_nanos: 0,
            last_active: None,
            typical_run_nanos: 0,
            counts: Runs::default(),
            parks: 0,
            restarts: 0,
            last_failure: None,
        }
    }

    pub(crate) fn duty(&self) -> Duty {
        self.duty
    }

    pub(crate) fn runs(&self) -> &[Run<T>] {
        &self.runs
    }

    /// The blocking job that the worker runs, or whose children it does.
    pub(crate) fn family(&self) -> Option<Terms> {
        let own = self.runs.first().filter(|_| !self.runs_are_async).map(|run| run.terms);
        own.or(self.helping.as_ref().map(|help| help.terms))
    }

    /// For a job without a note, which is a blocking one.
    #[inline]
    pub(super) fn index_of(&self, number: u64) -> Option<usize> {
        self.runs.iter().take_while(|_| !self.runs_are_async).position(|run| run.terms.ticket.number == number)
    }

    pub(crate) fn is_occupied(&self) -> bool {
        !self.runs.is_empty() || self.helping.is_some()
    }

    /// Whether jobs may be aimed at it: it has a worker that stays, or will soon.
    pub(crate) fn is_addressable(&self) -> bool {
        !self.is_retiring && !matches!(self.duty, Duty::Vacant | Duty::BackingOff)
    }

    /// Nanoseconds so far with a job running, and with a worker ready.
    pub(crate) fn busy_and_ready_nanos(&self, now: Time) -> (u64, u64) {
        let busy_now = if self.is_occupied() { now.nanos_since(self.busy_since) } else { 0 };
        (self.busy_nanos + busy_now, self.ready_nanos + self.ready_since.map_or(0, |since| now.nanos_since(since)))
    }

    #[inline]
    pub(super) fn record_run(&mut self, nanos: u64, is_slow: bool) {
        self.typical_run_nanos = match self.counts.run_time.count {
            0 => nanos,
            _ => self.typical_run_nanos - self.typical_run_nanos / 5 + nanos / 5,
        };
        self.counts.run_time.record(nanos);
        self.counts.slow += u64::from(is_slow);
    }

    pub(super) fn record_failure(&mut self, cause: String, now: Time) {
        self.restarts += 1;
        (self.is_spent, self.is_worn_out) = (true, false);
        self.fault = Some(cause.clone());
        self.last_failure = Some((now, cause));
    }
}
