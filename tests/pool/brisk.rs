//! The guarantees under streams of tiny jobs, when one worker leads and wakes go in batches.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use actix::System;
use actix_workpool::{Pool, Submit, job_fn};
use futures_util::future::join_all;

use crate::support::*;

fn tiny_jobs(pool: &Pool, count: usize) -> Vec<actix_workpool::Reply<()>> {
    (0..count).map(|_| pool.run(|| ())).collect()
}

#[test]
fn long_jobs_among_tiny_ones_still_get_every_worker() {
    let pool = start(Pool::builder().workers(4));
    for _ in 0..20 {
        let tiny = tiny_jobs(&pool, 4000);
        let gate = Gate::holding(&pool, 4);
        tiny.into_iter().for_each(|reply| reply.wait().unwrap());
        gate.open();
    }
}

#[test]
fn every_caller_is_woken_behind_a_long_job_though_none_is_polled_again() {
    struct Raise(Signal);
    impl Wake for Raise {
        fn wake(self: Arc<Self>) {
            self.0.raise();
        }
    }
    let pool = start(Pool::builder().workers(2));
    for _ in 0..20 {
        let (held, woken, long) = (Gate::holding(&pool, 2), Signal::default(), Gate::default());
        let waker = Waker::from(Arc::new(Raise(woken.clone())));
        let mut tiny = tiny_jobs(&pool, 3000);
        assert!(tiny.iter_mut().all(|reply| Pin::new(reply).poll(&mut Context::from_waker(&waker)).is_pending()));
        let _long = [(); 2].map(|()| pool.send(long.job()));
        held.open();
        woken.wait_for(3000);
        long.open();
    }
}

#[test]
fn every_submission_gets_its_own_outcome_under_mixed_load() {
    const CALLERS: u64 = 32;
    const JOBS: u64 = 400;
    let pool = start(Pool::builder().max_workers(4));
    let caller = async |pool: Pool, seed: u64| {
        let (mut random, address) = (fastrand::Rng::with_seed(seed), pool.address());
        for number in seed * JOBS..(seed + 1) * JOBS {
            let job = Submit::new(job_fn(move |_, _| Ok::<_, Infallible>(number)));
            let outcome = match random.u8(..20) {
                0 => {
                    drop(pool.send(job));
                    continue;
                }
                1 => {
                    let handle = pool.submit(job).unwrap();
                    handle.cancel();
                    handle.await.or_else(|error| if error.code() == "cancelled" { Ok(number) } else { Err(error) })
                }
                2 => {
                    let outcome = pool.send(job.timeout(Duration::from_micros(random.u64(..200)))).await;
                    outcome.or_else(|error| if error.code() == "timeout" { Ok(number) } else { Err(error) })
                }
                3 | 4 => pool.send(job.priority(random.i32(-2..3))).await,
                5..9 => address.send(job).await.unwrap(),
                _ => pool.send(job).await,
            };
            assert_eq!(outcome, Ok(number));
        }
    };
    thread::scope(|scope| {
        for thread in 0..3 {
            let pool = &pool;
            let spawn = move |index| actix_rt::spawn(caller(pool.clone(), thread * CALLERS + index));
            scope.spawn(move || {
                let joined = System::new().block_on(async { join_all((0..CALLERS).map(spawn)).await });
                joined.into_iter().for_each(Result::unwrap);
            });
        }
        // Each snapshot is checked to add up.
        (0..2000).for_each(|_| drop(stats(&pool)));
    });
    assert_eq!(drained(&pool).submitted, 3 * CALLERS * JOBS);
}
