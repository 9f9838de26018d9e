//! Stats, metrics and logs.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use actix_workpool::prometheus::{Registry, TextEncoder};
use actix_workpool::{Pool, StartError, Submit};

use crate::support::*;

fn scrape(registry: &Registry) -> String {
    TextEncoder.encode_to_string(&registry.gather()).unwrap()
}

#[track_caller]
fn value(text: &str, series: &str) -> f64 {
    let line = text.lines().find_map(|line| line.strip_prefix("workpool_")?.strip_prefix(series));
    line.unwrap_or_else(|| panic!("no {series} in\n{text}")).trim().parse().unwrap()
}

#[test]
fn a_scrape_is_exact_while_every_worker_is_stuck() {
    let (registry, log) = (Registry::new(), Log::default());
    let pool = start(Pool::builder().name("p").workers(2).queue_capacity(8).metrics(&registry));
    let gate = Gate::holding(&pool, 2);
    let age = Duration::from_millis(10);
    pool.submit(log.heavy_job(0, 100)).unwrap();
    assert_eq!(code(pool.send(Submit::new(log.job(0)).timeout(age)).wait()), "timeout");
    assert_eq!((0..12).filter(|&number| pool.submit(Submit::new(log.job(number)).priority(1)).is_err()).count(), 5);

    let text = scrape(&registry);
    for (series, expected) in [
        (r#"ready{pool="p"}"#, 1.0),
        (r#"workers{pool="p"}"#, 2.0),
        (r#"submitted_total{pool="p"}"#, 16.0),
        (r#"running_jobs{pool="p"}"#, 2.0),
        (r#"waiting_jobs{pool="p"}"#, 8.0),
        (r#"waiting_bytes{pool="p"}"#, 100.0),
        (r#"refused_total{code="queue_full",pool="p"}"#, 5.0),
        (r#"failed_total{code="timeout",pool="p"}"#, 1.0),
        (r#"failed_total{code="panicked",pool="p"}"#, 0.0),
        (r#"wait_seconds_count{pool="p"}"#, 2.0),
        (r#"run_seconds_count{pool="p"}"#, 0.0),
    ] {
        assert_eq!(value(&text, series), expected, "{series}");
    }
    assert!(value(&text, r#"oldest_waiting_seconds{pool="p"}"#) >= age.as_secs_f64());
    assert!(stats(&pool).oldest_running.unwrap() >= age);
    assert!(tree(&pool).workers.iter().all(|worker| worker.job.as_ref().unwrap().age >= age));

    gate.open();
    assert_eq!(drained(&pool).oldest_waiting, None);
    let text = scrape(&registry);
    assert_eq!(value(&text, r#"succeeded_total{pool="p"}"#), 10.0);
    assert_eq!(value(&text, r#"run_seconds_bucket{pool="p",le="500"}"#), 10.0);
    assert!(value(&text, r#"run_seconds_bucket{pool="p",le="0.005"}"#) <= 8.0);
    assert!(value(&text, r#"run_seconds_sum{pool="p"}"#) >= 2.0 * age.as_secs_f64());
}

#[test]
fn pools_share_a_registry_by_name_until_they_close() {
    let registry = Registry::new();
    let builder = |name| one_worker().name(name).metrics(&registry);
    let (first, second) = (start(builder("a")), start(builder(r#"b"} 1 \"#)));
    first.run(|| ()).wait().unwrap();
    let text = scrape(&registry);
    assert_eq!(value(&text, r#"submitted_total{pool="a"}"#), 1.0);
    assert_eq!(value(&text, r#"submitted_total{pool="b\"} 1 \\"}"#), 0.0);

    assert!(matches!(builder("a").start().wait(), Err(StartError::Setting { setting: "name", .. })));
    assert_eq!(value(&scrape(&registry), r#"submitted_total{pool="a"}"#), 1.0);
    first.close(PATIENCE).wait();
    second.close(PATIENCE).wait();
    assert_eq!(scrape(&registry), "");
    start(builder("a"));
    assert!(actix_workpool::prometheus::gather().is_empty(), "the global registry is left alone");
}

#[test]
fn two_live_pools_with_one_name_are_warned_about() {
    #[derive(Clone, Default)]
    struct Captured(Arc<Mutex<Vec<u8>>>);
    impl io::Write for Captured {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let logs = Captured::default();
    let writer = logs.clone();
    // Global, because tracing caches whether a call site has a listener across threads.
    tracing_subscriber::fmt().with_writer(move || writer.clone()).init();
    let warnings = || String::from_utf8_lossy(&logs.0.lock().unwrap()).matches(r#"pool="twin""#).count();

    start(one_worker().name("twin")).close(PATIENCE).wait();
    let _first = start(one_worker().name("twin"));
    assert_eq!(warnings(), 0);
    let _second = start(one_worker().name("twin"));
    assert_eq!(warnings(), 1);
}
