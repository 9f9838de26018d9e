//! Tenants, ordering keys and the rate limit.

use std::time::{Duration, Instant};

use actix_workpool::{Error, Overflow, Pool, RateLimit, Retry, Submit};

use crate::support::*;

#[test]
fn a_quiet_tenant_gets_into_a_flooded_queue_and_starts_within_two_dispatches() {
    for overflow in [Overflow::Reject, Overflow::Wait, Overflow::DropOldest] {
        let (pool, log) = (start(one_worker().queue_capacity(50).overflow(overflow)), Log::default());
        let gate = Gate::holding(&pool, 1);
        let _flood: Vec<_> = (0..200).map(|_| pool.send(Submit::new(log.job(0)).tenant("loud").priority(9))).collect();
        let quiet = pool.submit(Submit::new(log.job(1)).tenant("quiet")).unwrap();
        let _more: Vec<_> = (0..200).map(|_| pool.send(Submit::new(log.job(0)).tenant("loud").priority(9))).collect();
        gate.open();
        assert_eq!(quiet.wait(), Ok(1));
        assert!(log.after_drain(&pool)[..2].contains(&1));
    }
}

#[test]
fn tenants_take_turns_and_priority_orders_only_their_own_jobs() {
    let (pool, log) = (start(one_worker()), Log::default());
    pool.pause();
    for (tenant, number, priority) in [("a", 10, 0), ("a", 11, 0), ("a", 12, 5), ("b", 20, 0), ("b", 21, 0)] {
        pool.submit(Submit::new(log.job(number)).tenant(tenant).priority(priority)).unwrap();
    }
    (30..32).for_each(|number| drop(pool.submit(log.job(number)).unwrap()));
    pool.resume();
    assert_eq!(log.after_drain(&pool), [30, 12, 20, 31, 10, 21, 11]);
}

#[test]
fn a_full_queue_evens_out_by_jobs_and_by_weight_and_no_further() {
    for (builder, weight) in [(one_worker().queue_capacity(6), 0), (one_worker().queue_bytes(60), 10)] {
        let (pool, log) = (start(builder), Log::default());
        pool.pause();
        let admitted = |tenant, number| {
            (0..9).filter(|_| pool.submit(Submit::new(log.heavy_job(number, weight)).tenant(tenant)).is_ok()).count()
        };
        assert_eq!([admitted("a", 1), admitted("b", 2), admitted("c", 3), admitted("a", 1)], [6, 3, 2, 0]);
        pool.resume();
        assert_eq!(log.after_drain(&pool), [1, 2, 3, 1, 2, 3]);
    }
}

#[test]
fn jobs_with_one_ordering_key_run_alone_and_in_order_while_others_pass() {
    let (pool, log, gate) = (start(Pool::builder().workers(3)), Log::default(), Gate::default());
    let first = pool.submit(Submit::new(gate.job()).ordering_key("a")).unwrap();
    let rest: Vec<_> = (1..=50)
        .map(|number| pool.submit(Submit::new(log.job(number)).ordering_key("a").priority(number as i32)).unwrap())
        .collect();
    gate.entered.wait_for(1);
    rest[0].cancel();
    first.cancel();
    assert_eq!(pool.send(Submit::new(log.job(0)).ordering_key("b")).wait(), Ok(0));
    assert_eq!((stats(&pool).held, stats(&pool).running), (49, 1), "a cancelled job holds its key until it returns");
    gate.open();
    assert!(log.after_drain(&pool).into_iter().eq([0].into_iter().chain(2..=50)));
}

#[test]
fn a_job_holds_its_ordering_key_through_its_retries_and_its_panic() {
    let (pool, account, log) = (start(Pool::builder().workers(2)), Account::open(), Log::default());
    let retry = Retry::attempts(3).backoff(Duration::from_millis(2), SOON).when(|_| true);
    let bad = pool.send(Submit::new(account.charge(-1)).ordering_key("a").retry(retry));
    assert_eq!((pool.send(Submit::new(log.job(1)).ordering_key("a")).wait(), account.runs()), (Ok(1), 3));
    assert_eq!(code(bad.wait()), "panicked");
}

#[test]
fn a_rate_limit_lets_a_burst_through_and_holds_the_rest() {
    let (pool, log) =
        (start(Pool::builder().workers(2).rate_limit(RateLimit::new(1, PATIENCE * 100).burst(3))), Log::default());
    let outcomes = pool.send_batch((0..5).map(|number| Submit::new(log.job(number)).timeout(10 * SOON))).wait();
    assert_eq!(outcomes[3..], [const { Err(Error::Timeout { started: false }) }; 2]);

    let pool = start(Pool::builder().workers(2).rate_limit(RateLimit::new(4, SOON)));
    let began = Instant::now();
    assert!(pool.send_batch((0..9).map(|number| log.job(number))).wait().iter().all(Result::is_ok));
    assert!(began.elapsed() >= 2 * SOON);
}

#[test]
fn a_rate_limit_with_no_queue_admits_again_once_time_has_passed() {
    let pool = start(one_worker().queue_capacity(0).rate_limit(RateLimit::new(1, SOON)));
    (0..3).for_each(|_| until(|| pool.run(|| ()).wait().is_ok()));
}

#[test]
fn a_tenant_that_would_not_fit_evicts_nobody() {
    let (pool, log) = (start(one_worker().queue_bytes(100)), Log::default());
    let submit = |tenant, weight| pool.submit(Submit::new(log.heavy_job(0, weight)).tenant(tenant)).is_ok();
    pool.pause();
    assert!((0..60).all(|_| submit("a", 1)) && submit("b", 40) && !submit("c", 50));
    assert_eq!(stats(&pool).waiting, 61);
}

#[test]
fn a_job_never_passes_an_earlier_one_with_its_ordering_key_that_waits_for_room() {
    let (pool, log) = (start(one_worker().queue_bytes(10).overflow(Overflow::Wait)), Log::default());
    pool.pause();
    let _waiting = [Submit::new(log.heavy_job(1, 5)), Submit::new(log.heavy_job(2, 10)).ordering_key("k")]
        .map(|job| pool.send(job));
    let behind = pool.send(Submit::new(log.heavy_job(3, 5)).ordering_key("k").worker(0));
    pool.resume();
    assert_eq!((code(behind.wait()), log.after_drain(&pool)), ("queue_full", vec![1, 2]));
}

#[test]
fn the_last_worker_to_retire_runs_what_its_own_job_waits_for() {
    let (pool, log) = (start(Pool::builder().min_workers(0).max_workers(1)), Log::default());
    pool.pause();
    let _chain =
        [Submit::new(log.job(1)), Submit::new(log.job(2)).worker(0)].map(|job| pool.send(job.ordering_key("k")));
    pool.retire_worker(0).unwrap();
    pool.resume();
    assert_eq!(log.after_drain(&pool), [1, 2]);
}
