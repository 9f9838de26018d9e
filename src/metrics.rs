//! Prometheus metrics. They are worked out from the pool's own counts at each scrape, so a job
//! pays nothing for them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use prometheus::Registry;
use prometheus::core::{Collector, Desc};
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use crate::engine::Engine;
use crate::error::Code;
use crate::histogram::Histogram;
use crate::queue::ByCode;
use crate::{Health, StartError, Stats};

/// Keeps a pool's metrics in a registry until dropped, which frees the name for another pool.
pub(crate) struct Registration {
    registry: Registry,
    collector: PoolCollector,
}

impl Registration {
    pub(crate) fn new(registry: Registry, engine: &Arc<Engine>) -> Result<Self, StartError> {
        let registered = PoolCollector::new(engine.clone())
            .and_then(|collector| registry.register(Box::new(collector.clone())).map(|()| collector));
        let collector = registered.map_err(|error| match error {
            prometheus::Error::AlreadyReg => StartError::Setting {
                setting: "name",
                problem: format!("{:?} is taken by another pool in this metrics registry", engine.settings.name),
            },
            other => StartError::Setting { setting: "metrics", problem: format!("cannot be registered: {other}") },
        })?;
        Ok(Registration { registry, collector })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        _ = self.registry.unregister(Box::new(self.collector.clone()));
    }
}

#[derive(Clone)]
struct PoolCollector {
    engine: Arc<Engine>,
    descriptions: Vec<Desc>,
}

impl PoolCollector {
    fn new(engine: Arc<Engine>) -> prometheus::Result<Self> {
        let describe = |family: Family| {
            let labels = family.samples.first().and_then(|sample| sample.label).map(|(name, _)| name.to_owned());
            let pool = HashMap::from([("pool".to_owned(), engine.settings.name.clone())]);
            Desc::new(family.full_name(), family.help.to_owned(), labels.into_iter().collect(), pool)
        };
        let descriptions = families(&engine).into_iter().map(describe).collect::<Result<_, _>>()?;
        Ok(PoolCollector { engine, descriptions })
    }
}

impl Collector for PoolCollector {
    fn desc(&self) -> Vec<&Desc> {
        self.descriptions.iter().collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        families(&self.engine).into_iter().map(|family| family.into_proto(&self.engine.settings.name)).collect()
    }
}

fn families(engine: &Engine) -> Vec<Family> {
    let (stats, tally, runs) = Stats::read_with_tally(engine);
    let (settings, ledger) = (&engine.settings, &stats.ledger);
    let seconds = |age: Option<Duration>| age.unwrap_or_default().as_secs_f64();
    let duplicates = [("in_flight", ledger.duplicates_in_flight), ("settled", ledger.duplicates_settled)];
    let own = vec![
        gauge("ready", "Whether the pool takes jobs.", u8::from(stats.health.takes_jobs()).into()),
        counter("submitted_total", "Submissions by every route.", stats.submitted),
        counters("refused_total", "Submissions turned away.", "code", by_code(&tally.refused, &REFUSALS)),
        counters("replayed_total", "Submissions that repeated a key.", "stage", duplicates),
        counter("succeeded_total", "Jobs that gave their output.", stats.succeeded),
        counters("failed_total", "Accepted jobs that gave no output.", "code", by_code(&tally.failed, &FAILURES)),
        counter("retries_total", "Failed runs that were to be tried again.", stats.retries),
        gauge("waiting_jobs", "Jobs that have not started.", stats.waiting as f64),
        gauge("waiting_bytes", "Declared weight of the waiting jobs.", stats.waiting_bytes as f64),
        gauge("running_jobs", "Jobs on a worker.", stats.running as f64),
        gauge("stuck_jobs", "Running jobs that have been reported as stuck.", stats.stuck as f64),
        gauge("paused", "Whether the pool is paused.", u8::from(stats.health == Health::Paused).into()),
        gauge(
            "concurrency_limit_jobs",
            "The adaptive limit.",
            stats.concurrency_limit.map_or(f64::INFINITY, |limit| limit as f64),
        ),
        gauge("queue_capacity_jobs", "Jobs that may wait.", settings.queue.jobs as f64),
        gauge("oldest_waiting_seconds", "Age of the oldest waiting job.", seconds(stats.oldest_waiting)),
        gauge("oldest_running_seconds", "Run time of the oldest running job.", seconds(stats.oldest_running)),
        histogram("wait_seconds", "Time from submission to start.", &runs.wait_time),
        histogram("run_seconds", "Time from start to return.", &runs.run_time),
        gauge("workers", "Workers that are ready or running a job.", stats.workers as f64),
        counter("worker_restarts_total", "Worker panics, deaths and failed starts.", stats.worker_restarts),
        gauge("ledger_keys", "Idempotency keys held.", ledger.keys as f64),
        gauge("ledger_capacity_keys", "Idempotency keys that may be held.", settings.ledger.keys as f64),
        gauge("ledger_stored_bytes", "Size of the stored outcomes.", ledger.stored_bytes as f64),
        counter("ledger_outcomes_dropped_total", "Outcomes dropped before their key.", ledger.outcomes_dropped),
    ];
    #[cfg(feature = "redis")]
    let own = own.into_iter().chain(engine.redis.get().into_iter().flat_map(shared_families)).collect();
    own
}

/// Every replica reports the same figures.
#[cfg(feature = "redis")]
fn shared_families(redis: &Arc<crate::redis::Shared>) -> Vec<Family> {
    let (stats, is_fresh) = redis.scrape();
    vec![
        gauge("redis_up", "Whether Redis answered this scrape.", u8::from(is_fresh).into()),
        gauge("shared_ready_jobs", "Durable jobs that wait for a replica.", stats.ready as f64),
        gauge("shared_delayed_jobs", "Durable jobs in a delay or a backoff.", stats.delayed as f64),
        gauge("shared_leased_jobs", "Durable jobs that a replica has taken.", stats.leased as f64),
        gauge("shared_dead_letters", "Durable jobs that have been given up on.", stats.dead as f64),
        gauge("shared_keys", "Keys, durable jobs and outcomes in Redis.", stats.keys as f64),
        gauge("shared_replicas", "Replicas that are connected.", stats.replicas.len() as f64),
    ]
}

// These series exist from the start, so that `rate` sees each code's first occurrence.
const REFUSALS: [Code; 13] = [
    Code::QueueFull,
    Code::Timeout,
    Code::Closed,
    Code::Unavailable,
    Code::Cancelled,
    Code::NoSuchWorker,
    Code::KeyReused,
    Code::LedgerFull,
    Code::BadKey,
    Code::UnknownJob,
    Code::BadFrame,
    Code::DuplicateId,
    Code::TooLarge,
];
const FAILURES: [Code; 11] = [
    Code::Failed,
    Code::Panicked,
    Code::WorkerLost,
    Code::Evicted,
    Code::Timeout,
    Code::Cancelled,
    Code::Closed,
    Code::Deadlock,
    Code::TooDeep,
    Code::Unavailable,
    Code::NoSuchWorker,
];

fn by_code(counts: &ByCode, expected: &[Code]) -> impl Iterator<Item = (&'static str, u64)> {
    let shown = Code::ALL.iter().filter(|&&code| expected.contains(&code) || counts.get(code) > 0);
    shown.map(|&code| (code.name(), counts.get(code)))
}

struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    samples: Vec<Sample>,
}

struct Sample {
    label: Option<(&'static str, &'static str)>,
    metric: Metric,
}

impl Family {
    fn full_name(&self) -> String {
        format!("workpool_{}", self.name)
    }

    fn into_proto(self, pool: &str) -> MetricFamily {
        let mut family = MetricFamily::default();
        family.set_name(self.full_name());
        family.set_help(self.help.to_owned());
        family.set_field_type(self.kind);
        let labelled = |Sample { label, mut metric }| {
            let mut labels: Vec<_> = label.into_iter().chain([("pool", pool)]).collect();
            labels.sort_unstable();
            metric.set_label(labels.into_iter().map(label_pair).collect());
            metric
        };
        family.set_metric(self.samples.into_iter().map(labelled).collect());
        family
    }
}

fn label_pair((name, value): (&str, &str)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.to_owned());
    pair.set_value(value.to_owned());
    pair
}

fn sample(label: Option<(&'static str, &'static str)>, fill: impl FnOnce(&mut Metric)) -> Sample {
    let mut metric = Metric::default();
    fill(&mut metric);
    Sample { label, metric }
}

fn gauge(name: &'static str, help: &'static str, value: f64) -> Family {
    let mut gauge = proto::Gauge::default();
    gauge.set_value(value);
    Family { name, help, kind: MetricType::GAUGE, samples: vec![sample(None, |metric| metric.set_gauge(gauge))] }
}

fn count(label: Option<(&'static str, &'static str)>, value: u64) -> Sample {
    let mut counter = proto::Counter::default();
    counter.set_value(value as f64);
    sample(label, |metric| metric.set_counter(counter))
}

fn counter(name: &'static str, help: &'static str, value: u64) -> Family {
    Family { name, help, kind: MetricType::COUNTER, samples: vec![count(None, value)] }
}

fn counters(
    name: &'static str,
    help: &'static str,
    label: &'static str,
    values: impl IntoIterator<Item = (&'static str, u64)>,
) -> Family {
    let samples = values.into_iter().map(|(key, value)| count(Some((label, key)), value)).collect();
    Family { name, help, kind: MetricType::COUNTER, samples }
}

fn histogram(name: &'static str, help: &'static str, recorded: &Histogram) -> Family {
    let bucket = |bound: u64| {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound as f64 / 1e9);
        bucket.set_cumulative_count(recorded.count_up_to(bound));
        bucket
    };
    // 1, 2.5 and 5 times each power of ten, from 1 µs to 500 s.
    let bounds = (0..9).flat_map(|power| [1000, 2500, 5000].map(|nanos| nanos * 10u64.pow(power)));
    let mut histogram = proto::Histogram::default();
    histogram.set_bucket(bounds.map(bucket).collect());
    histogram.set_sample_count(recorded.count);
    histogram.set_sample_sum(recorded.total_nanos as f64 / 1e9);
    let samples = vec![sample(None, |metric| metric.set_histogram(histogram))];
    Family { name, help, kind: MetricType::HISTOGRAM, samples }
}
