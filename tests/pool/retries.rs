//! Retries and delays.

use std::time::{Duration, Instant};

use actix_workpool::{Error, Job, JobContext, Overflow, Retry, Submit};

use crate::support::*;

fn quickly<E>(attempts: u32) -> Retry<E> {
    Retry::attempts(attempts).backoff(Duration::ZERO, Duration::ZERO)
}

fn much_later<E>() -> Retry<E> {
    Retry::attempts(2).backoff(PATIENCE * 100, PATIENCE * 100)
}

/// Fails, with the attempt's number, until this attempt.
#[derive(Clone)]
struct SucceedsAt(u32);

impl Job for SucceedsAt {
    type State = ();
    type Output = u32;
    type Error = u32;

    fn run(self, _: &mut (), cx: &JobContext) -> Result<u32, u32> {
        if cx.attempt() == self.0 { Ok(self.0) } else { Err(cx.attempt()) }
    }
}

#[test]
fn a_job_runs_until_it_succeeds_or_its_attempts_or_its_predicate_run_out() {
    let pool = start(one_worker());
    let send = |succeeds_at, retry| pool.send(Submit::new(SucceedsAt(succeeds_at)).retry(retry)).wait();
    assert_eq!(
        (send(3, quickly(3)), send(4, quickly(3)), send(2, quickly(0))),
        (Ok(3), Err(Error::Failed(3)), Err(Error::Failed(1)))
    );
    assert_eq!(send(9, quickly(9).when(|error| *error == Error::Failed(1))), Err(Error::Failed(2)));
    assert_eq!(send(2, quickly(9).when(|_| panic!("bad predicate"))), Err(Error::Failed(1)));
    let stats = drained(&pool);
    assert_eq!((stats.submitted, stats.retries, stats.succeeded), (5, 5, 1));

    let began = Instant::now();
    assert_eq!(send(3, Retry::attempts(3).backoff(SOON, PATIENCE).without_jitter()), Ok(3));
    assert!(began.elapsed() >= 3 * SOON);
}

#[test]
fn a_panic_is_retried_only_on_request() {
    let (pool, account) = (start(one_worker()), Account::open());
    let send = |retry| code(pool.send(Submit::new(account.charge(-1)).retry(retry)).wait());
    assert_eq!((send(quickly(3)), account.runs()), ("panicked", 1));
    assert_eq!((send(quickly(3).when(|_| true)), account.runs(), stats(&pool).worker_restarts), ("panicked", 4, 4));
}

#[test]
fn a_job_that_backs_off_holds_no_worker_and_is_known_to_have_started() {
    let (pool, log) = (start(one_worker().queue_capacity(1).overflow(Overflow::DropOldest)), Log::default());
    let backing_off = || {
        let handle = pool.submit(Submit::new(SucceedsAt(2)).retry(much_later())).unwrap();
        until(|| stats(&pool).held == 1);
        handle
    };
    let cancelled = backing_off();
    assert_eq!(pool.send(log.job(1)).wait(), Ok(1));
    cancelled.cancel();
    assert_eq!(finished(cancelled), Err(Error::Cancelled { started: true }));

    let evicted = backing_off();
    pool.submit(Submit::new(log.job(2)).delay(PATIENCE)).unwrap().cancel();
    assert_eq!(finished(evicted), Err(Error::Failed(1)));

    let at_close = backing_off();
    pool.shutdown().wait();
    assert_eq!(finished(at_close), Err(Error::Closed { started: true }));
}

#[test]
fn the_timeout_covers_all_attempts_and_a_cancelled_run_is_not_retried() {
    let (pool, account) = (start(one_worker()), Account::gated());
    assert_eq!(code(pool.send(Submit::new(SucceedsAt(0)).retry(quickly(u32::MAX)).timeout(SOON)).wait()), "timeout");
    let handle = pool.submit(Submit::new(account.charge(0)).retry(quickly(9))).unwrap();
    account.gate().entered.wait_for(1);
    handle.cancel();
    account.gate().open();
    drained(&pool);
    assert_eq!(account.runs(), 1);
}

#[test]
fn a_keyed_job_keeps_its_key_through_a_backoff_though_its_caller_leaves() {
    let (pool, account) = (start(one_worker()), Account::open());
    let charge = || Submit::new(account.charge(0)).idempotency_key("k").retry(much_later());
    let first = pool.send(charge());
    until(|| stats(&pool).held == 1);
    drop(first);
    let repeat = pool.submit(charge()).unwrap();
    assert_eq!((stats(&pool).ledger.joiners, account.runs()), (1, 1));
    repeat.cancel();
    assert!(finished(repeat).unwrap_err().started());
    assert_eq!((code(pool.send(charge()).wait()), account.runs()), ("key_spent", 1));
}

#[test]
fn a_delayed_job_starts_no_sooner_and_blocks_nothing() {
    let (pool, log) = (start(one_worker().queue_capacity(2)), Log::default());
    let far_off = pool.submit(Submit::new(log.job(0)).delay(Duration::MAX)).unwrap();
    let began = Instant::now();
    let delayed = pool.send(Submit::new(log.job(2)).delay(SOON));
    assert_eq!(delayed.wait(), Ok(2));
    assert!(began.elapsed() >= SOON);

    let expires_first = Submit::new(log.job(0)).delay(PATIENCE).timeout(SOON);
    assert_eq!(pool.send(expires_first).wait(), Err(Error::Timeout { started: false }));
    let filler = pool.submit(Submit::new(log.job(0)).delay(PATIENCE)).unwrap();
    assert_eq!(code(pool.send(Submit::new(log.job(0)).delay(SOON)).wait()), "queue_full");
    assert_eq!(pool.send(log.job(3)).wait(), Ok(3), "an idle worker needs no room in the queue");
    [far_off, filler].iter().for_each(|handle| handle.cancel());

    pool.submit(Submit::new(log.job(4)).delay(SOON)).unwrap();
    pool.close(PATIENCE).wait();
    assert_eq!(log.after_drain(&pool), [2, 3, 4]);
}

#[test]
fn jobs_that_back_off_count_against_the_queue() {
    let pool = start(one_worker().queue_capacity(3));
    let backs_off = |_: &u32| {
        pool.submit(Submit::new(SucceedsAt(2)).retry(much_later()))
            .inspect(|_| until(|| stats(&pool).held == stats(&pool).submitted))
            .is_ok()
    };
    assert_eq!((0..20).take_while(backs_off).count(), 4);
    pool.cancel_all();
}

#[test]
fn a_closure_can_be_retried_and_given_a_weight() {
    let pool = start(one_worker().queue_bytes(10));
    let second_time_lucky =
        || Submit::new(actix_workpool::job_fn(|_, cx| if cx.attempt() < 2 { Err("no") } else { Ok(2) }));
    assert_eq!(pool.send(second_time_lucky().retry(Retry::attempts(2).backoff(SOON, SOON))).wait(), Ok(2));
    assert_eq!(code(pool.send(second_time_lucky().weight(11)).wait()), "too_large");
}
