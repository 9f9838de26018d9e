//! Workers coming and going.

use std::convert::Infallible;
use std::thread;
use std::time::Duration;

use actix_workpool::{Pool, job_fn};

use crate::support::*;

#[test]
fn one_worker_at_first_and_more_on_demand_up_to_the_cores() {
    let pool = start(Pool::builder());
    (0..100).for_each(|_| pool.run(|| ()).wait().unwrap());
    assert!(stats(&pool).workers <= 2, "one caller needs no more than one worker and a spare");

    let cores = thread::available_parallelism().unwrap().get();
    let gate = Gate::holding(&pool, cores);
    let behind = pool.run(|| ());
    assert_eq!((stats(&pool).workers, stats(&pool).waiting), (cores as u64, 1));
    gate.open();
    behind.wait().unwrap();
}

#[test]
fn idle_workers_retire_down_to_the_minimum_and_come_back() {
    for min in [0, 2] {
        let pool = start(Pool::builder().min_workers(min).max_workers(4).idle_timeout(Duration::from_millis(10)));
        for _ in 0..2 {
            Gate::holding(&pool, 4).open();
            until(|| tree(&pool).workers.len() == min);
        }
        assert_eq!(drained(&pool).succeeded, 8);
    }
}

#[test]
fn retiring_never_loses_a_job() {
    let pool = start(Pool::builder().min_workers(0).max_workers(2).idle_timeout(Duration::from_nanos(1)));
    for number in 0..200 {
        assert_eq!(pool.run(move || number).wait(), Ok(number));
        tree(&pool);
    }
}

#[test]
fn a_job_does_not_wait_for_old_state_to_drop_while_a_seat_is_vacant() {
    struct SlowToDrop(Gate);
    impl Drop for SlowToDrop {
        fn drop(&mut self) {
            self.0.pass();
        }
    }
    let dropping = Gate::default();
    let gate = dropping.clone();
    let builder = Pool::builder().max_workers(2).recycle_after(1);
    let pool = builder.start_with(move || Ok::<_, Infallible>(SlowToDrop(gate.clone()))).wait().unwrap();
    assert_eq!([1, 2].map(|number| pool.run(move || number).wait()), [Ok(1), Ok(2)]);
    dropping.open();
}

#[test]
fn recycling_gives_fresh_state_and_loses_nothing() {
    let pool = Pool::builder().workers(1).recycle_after(3).start_with(|| Ok::<_, Infallible>(0)).wait().unwrap();
    let count = |jobs: &mut u32, _: &_| {
        *jobs += 1;
        Ok::<_, Infallible>(*jobs)
    };
    let replies: Vec<_> = (0..8).map(|_| pool.send(job_fn(count))).collect();
    assert_eq!(replies.into_iter().map(|reply| reply.wait().unwrap()).collect::<Vec<_>>(), [1, 2, 3, 1, 2, 3, 1, 2]);
    assert_eq!(stats(&pool).worker_restarts, 0);
}
