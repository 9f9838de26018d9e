//! Order, bounds and the overflow policies.

use actix_workpool::{Overflow, Pool, Submit};

use crate::support::*;

#[test]
fn higher_priority_first_and_arrival_order_among_equals() {
    let (pool, log) = (start(one_worker().default_priority(5)), Log::default());
    let gate = Gate::holding(&pool, 1);
    for (number, priority) in
        [(1, Some(0)), (2, None), (3, Some(9)), (4, Some(5)), (5, Some(-3)), (6, Some(9)), (7, None)]
    {
        let submit = Submit::new(log.job(number));
        pool.submit(if let Some(priority) = priority { submit.priority(priority) } else { submit }).unwrap();
    }
    gate.open();
    assert_eq!(log.after_drain(&pool), [3, 6, 2, 4, 7, 1, 5]);
}

#[test]
fn a_flood_of_messages_keeps_its_order() {
    let (pool, log) = (start(one_worker()), Log::default());
    let address = pool.address();
    let _requests: Vec<_> = (0..5000).map(|number| address.send(Submit::new(log.job(number)))).collect();
    assert!(log.after_drain(&pool).into_iter().eq(0..5000));
}

#[test]
fn reject_refuses_the_newcomer_and_hands_it_back() {
    let (pool, log) = (start(one_worker().queue_capacity(2)), Log::default());
    let gate = Gate::holding(&pool, 1);
    (1..=2).for_each(|number| drop(pool.submit(log.job(number)).unwrap()));

    assert_eq!(code(pool.send(log.job(3)).wait()), "queue_full");
    let refused = pool.submit(Submit::new(log.job(4)).priority(100)).unwrap_err();
    assert_eq!((refused.error.code(), refused.error.started()), ("queue_full", false));
    assert_eq!(stats(&pool).refusals["queue_full"], 2);

    gate.open();
    drained(&pool);
    assert_eq!(pool.send(*refused.submit).wait(), Ok(4));
    assert_eq!(log.after_drain(&pool), [1, 2, 4]);
}

#[test]
fn a_burst_is_admitted_up_to_capacity_plus_workers_however_fast_they_wake() {
    let (pool, gate) = (start(Pool::builder().max_workers(3).queue_capacity(5)), Gate::default());
    assert_eq!((0..20).filter(|_| pool.submit(gate.job()).is_ok()).count(), 8);
    gate.entered.wait_for(3);
    assert_eq!((stats(&pool).running, stats(&pool).waiting), (3, 5));
    gate.open();
}

#[test]
fn capacity_zero_runs_now_or_refuses() {
    for overflow in [Overflow::Reject, Overflow::DropOldest, Overflow::DropLowestPriority] {
        let pool = start(one_worker().queue_capacity(0).overflow(overflow));
        for number in 0..2000 {
            assert_eq!(pool.run(move || number).wait(), Ok(number), "the seat is free once the caller has heard");
        }
        let gate = Gate::holding(&pool, 1);
        assert_eq!(code(pool.run(|| ()).wait()), "queue_full");
        gate.open();
    }
}

#[test]
fn weight_is_bounded_too() {
    let (pool, log) = (start(one_worker().queue_bytes(100)), Log::default());
    let gate = Gate::holding(&pool, 1);
    pool.submit(log.heavy_job(1, 60)).unwrap();
    assert_eq!(code(pool.send(log.heavy_job(2, 41)).wait()), "queue_full");
    pool.submit(log.heavy_job(3, 40)).unwrap();
    assert_eq!(stats(&pool).waiting_bytes, 100);

    let error = pool.send(log.heavy_job(4, 101)).wait().unwrap_err();
    assert_eq!(error.to_string(), "too large: the job weighs 101 bytes, and queue_bytes is 100");
    gate.open();
    assert_eq!(log.after_drain(&pool), [1, 3]);
}

#[test]
fn drop_oldest_fills_and_then_evicts_whatever_the_priority() {
    let (pool, log) = (start(one_worker().queue_capacity(2).overflow(Overflow::DropOldest)), Log::default());
    let gate = Gate::holding(&pool, 1);
    let oldest = pool.submit(Submit::new(log.job(1)).priority(9)).unwrap();
    (2..=3).for_each(|number| drop(pool.submit(log.job(number)).unwrap()));
    assert_eq!(code(finished(oldest)), "evicted");
    assert_eq!(log.jobs_alive(), 2);
    gate.open();
    assert_eq!(log.after_drain(&pool), [2, 3]);
}

#[test]
fn drop_lowest_priority_evicts_only_for_a_higher_one_that_then_fits() {
    let builder = one_worker().queue_capacity(3).queue_bytes(100).overflow(Overflow::DropLowestPriority);
    let (pool, log) = (start(builder), Log::default());
    let submit = |number, priority, weight| pool.submit(Submit::new(log.heavy_job(number, weight)).priority(priority));
    let gate = Gate::holding(&pool, 1);
    let [_, last, _] = [submit(1, 0, 10), submit(2, 0, 10), submit(3, 9, 50)].map(Result::unwrap);

    assert_eq!(submit(4, 0, 0).unwrap_err().error.code(), "queue_full");
    assert_eq!(submit(5, 5, 60).unwrap_err().error.code(), "queue_full");
    assert_eq!(stats(&pool).waiting, 3);
    submit(6, 5, 10).unwrap();
    assert_eq!(code(finished(last)), "evicted");
    gate.open();
    assert_eq!(log.after_drain(&pool), [3, 6, 1]);
}

#[test]
fn wait_holds_senders_in_order_up_to_its_own_cap() {
    let builder = one_worker().queue_capacity(1).overflow(Overflow::Wait).max_waiters(3);
    let (pool, log) = (start(builder), Log::default());
    let gate = Gate::holding(&pool, 1);
    let mut replies: Vec<_> = (1..=3).map(|number| pool.send(log.job(number))).collect();

    assert_eq!(pool.submit(log.job(97)).unwrap_err().error.code(), "queue_full");
    pool.address().do_send(Submit::new(log.job(98)));
    let _by_address = pool.address().send(Submit::new(log.job(4)));
    flush_mailbox(&pool);
    assert_eq!(code(pool.send(log.job(99)).wait()), "queue_full");
    assert_eq!((stats(&pool).waiting, stats(&pool).waiting_for_room), (4, 3));

    drop(replies.remove(1));
    replies.push(pool.send(log.job(5)));
    gate.open();
    assert_eq!(log.after_drain(&pool), [1, 3, 4, 5]);
}

#[test]
fn aging_lets_an_old_job_pass_newer_urgent_ones() {
    let (pool, log) = (start(one_worker().priority_aging(SOON / 10)), Log::default());
    pool.pause();
    pool.submit(log.job(1)).unwrap();
    assert_eq!(code(pool.send(Submit::new(log.job(0)).timeout(SOON)).wait()), "timeout");
    for (number, priority) in [(2, 5), (3, 1_000_000)] {
        pool.submit(Submit::new(log.job(number)).priority(priority)).unwrap();
    }
    pool.resume();
    assert_eq!(log.after_drain(&pool), [3, 1, 2]);
}

#[test]
fn auto_capacity_is_the_most_workers_squared() {
    let pool = start(Pool::builder().queue_capacity_auto().max_workers(3));
    pool.resize(1..=5).unwrap();
    assert_eq!(stats(&pool).queue_capacity, 9);
}
