//! What a pool has done lately, for the dashboard.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;

use crate::clock::Time;
use crate::engine::SharedTask;
use crate::histogram::Histogram;
use crate::queue::{Queue, Runs};
use crate::stats::by_name;
use crate::wire::excerpt;
use crate::{Event, WorkerExit};

const INTERVAL: Duration = Duration::from_secs(1);
const MOST_SAMPLES: usize = 900;
const MOST_NOTES: usize = 100;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Severity {
    Info,
    Warning,
    Error,
}

#[derive(Clone, Serialize)]
pub(crate) struct Note {
    unix_ms: u64,
    severity: Severity,
    text: String,
    /// How often it came in a row.
    times: u64,
}

/// The counts are totals, and the percentiles cover the time since the sample before.
#[derive(Clone, Serialize)]
pub(crate) struct Sample {
    /// On the pool's own clock, which never goes back.
    at_ms: u64,
    succeeded: u64,
    failed: u64,
    refusals: BTreeMap<&'static str, u64>,
    waiting: usize,
    running: usize,
    /// The 50th, 90th and 99th percentiles, in seconds.
    wait: Option<[f64; 3]>,
    run: Option<[f64; 3]>,
}

#[derive(Default)]
struct Samples {
    recent: VecDeque<Sample>,
    runs_at_last: Runs,
    next_due: Time,
    activity_seen: u64,
}

#[derive(Default)]
pub(crate) struct History {
    notes: Mutex<VecDeque<Note>>,
    is_sampled: AtomicBool,
    /// Locked after the queue.
    samples: Mutex<Samples>,
}

pub(crate) fn millis(time: Time) -> u64 {
    time.0 / 1_000_000
}

impl History {
    pub(crate) fn note(&self, severity: Severity, text: String) {
        let (text, since_epoch) = (excerpt(&text), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let mut notes = self.notes.lock();
        let times = notes.pop_front_if(|last| last.text == text).map_or(1, |last| last.times + 1);
        notes.truncate(MOST_NOTES - 1);
        notes.push_front(Note { unix_ms: since_epoch.as_millis() as u64, severity, text, times });
    }

    pub(crate) fn note_event(&self, event: &Event) {
        let (severity, text) = match event {
            Event::QueueHigh { .. } => (Severity::Warning, "The queue reached its high mark".to_owned()),
            Event::Paused => (Severity::Warning, "Paused".to_owned()),
            Event::Resumed => (Severity::Info, "Resumed".to_owned()),
            Event::Scaled { from, to } => (Severity::Info, format!("Workers went from {from} to {to}")),
            Event::WorkerExited { worker, reason } => match reason {
                WorkerExit::Failed { cause } => (Severity::Error, format!("Worker {worker}: {cause}")),
                WorkerExit::Replaced => (Severity::Info, format!("Worker {worker} was replaced")),
                WorkerExit::Retired | WorkerExit::Closed => return,
            },
            Event::JobStuck(job) => (Severity::Error, format!("Worker {} seems stuck in {}", job.worker, job.name)),
            Event::Idle | Event::Detached { .. } | Event::Lagged { .. } => return,
        };
        self.note(severity, text);
    }

    /// The newest first.
    pub(crate) fn notes(&self) -> Vec<Note> {
        self.notes.lock().iter().cloned().collect()
    }

    pub(crate) fn start_sampling(&self) {
        self.is_sampled.store(true, Relaxed);
    }

    /// Takes a sample if one is due, and returns when to be called next. An idle pool needs none.
    pub(crate) fn keep_sampling(&self, queue: &mut Queue<SharedTask>, now: Time) -> Time {
        if !self.is_sampled.load(Relaxed) {
            return Time::NEVER;
        }
        let mut samples = self.samples.lock();
        let goes_on =
            now < samples.next_due || queue.watch_activity(&mut samples.activity_seen) || queue.throttle().is_paused;
        samples.take_if_due(queue, now);
        if goes_on { samples.next_due } else { Time::NEVER }
    }

    /// The samples after `at_ms`, with a fresh one if that is due.
    pub(crate) fn samples_after(&self, at_ms: Option<u64>, queue: &Queue<SharedTask>, now: Time) -> Vec<Sample> {
        let mut samples = self.samples.lock();
        samples.take_if_due(queue, now);
        let first = samples.recent.partition_point(|sample| Some(sample.at_ms) <= at_ms);
        samples.recent.range(first..).cloned().collect()
    }
}

impl Samples {
    fn take_if_due(&mut self, queue: &Queue<SharedTask>, now: Time) {
        if now < self.next_due {
            return;
        }
        let percentiles = |all: &Histogram, before: &Histogram| {
            let recent = Some(all.since(before)).filter(|recent| recent.count > 0)?;
            Some([0.5, 0.9, 0.99].map(|quantile| recent.quantile_nanos(quantile) / 1e9))
        };
        let runs = queue.crew().all_counts();
        if self.recent.len() == MOST_SAMPLES {
            self.recent.pop_front();
        }
        self.recent.push_back(Sample {
            at_ms: millis(now),
            succeeded: runs.succeeded,
            failed: queue.tally().failed.total(),
            refusals: by_name(&queue.tally().refused),
            waiting: queue.waiting(),
            running: queue.crew().running(),
            wait: percentiles(&runs.wait_time, &self.runs_at_last.wait_time),
            run: percentiles(&runs.run_time, &self.runs_at_last.run_time),
        });
        (self.runs_at_last, self.next_due) = (runs, now.after(INTERVAL));
    }
}
