//! How the pool behaves with a deep queue, and with more work than it can do.

use std::time::{Duration, Instant};

use actix::System;
use actix_workpool::{Pool, Submit};
use futures_util::future::{FutureExt, LocalBoxFuture, join_all};

use crate::contenders::{Ractor, Rayon, Runner, start_pool};
use crate::harness::quartiles;
use crate::work::Work;

const WORKERS: usize = 2;
const MILLISECOND: Duration = Duration::from_millis(1);

type Measure = fn(usize);

pub const ALL: [(&str, Measure); 3] = [
    ("deep queue: mixed priorities, aging on, half cancelled", deep_queue),
    ("urgent job behind 100 jobs of 1 ms", urgent_job),
    ("overload: 3 times the capacity, 1 ms jobs, 50 ms timeout", overload),
];

fn print_ratio(ratios: impl Iterator<Item = f64>, name: &str) {
    let [low, median, high] = quartiles(ratios);
    println!("  {median:.2}x ({low:.2}-{high:.2})  {name}");
}

fn deep_queue(rounds: usize) {
    let pool =
        Pool::builder().workers(WORKERS).queue_capacity(1 << 20).priority_aging(MILLISECOND).start().wait().unwrap();
    let nanos_per_job = |jobs: u64| {
        let (began, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
        pool.pause();
        let submit = |number| pool.submit(Submit::new(Work::empty(number)).priority(random.i32(0..16))).unwrap();
        let handles: Vec<_> = (0..jobs).map(submit).collect();
        let is_cancelled: Vec<_> =
            handles.iter().map(|handle| random.bool().then(|| handle.cancel()).is_some()).collect();
        pool.resume();
        assert!(
            handles.into_iter().zip(is_cancelled).all(|(handle, is_cancelled)| handle.wait().is_err() == is_cancelled)
        );
        began.elapsed().as_nanos() as f64 / jobs as f64
    };
    let costs: Vec<_> = (0..rounds).map(|_| [100_000, 1_000_000].map(nanos_per_job)).collect();
    let median = |size: usize| quartiles(costs.iter().map(|cost| cost[size]))[1];
    println!("  {:.0} ns a job at 100,000, and {:.0} at 1,000,000", median(0), median(1));
    print_ratio(costs.iter().map(|[small, large]| large / small), "cost at 1,000,000 / cost at 100,000");
}

type Dispatch<'a> = &'a dyn Fn(Work, bool) -> LocalBoxFuture<'static, u64>;

/// How long each of some urgent empty jobs took, with the queue kept full.
async fn urgent_latencies(dispatch: Dispatch<'_>) -> Vec<Duration> {
    let (began, done) = (Instant::now(), std::cell::Cell::new(false));
    let backlog = (0..100).map(async |number| {
        while !done.get() {
            dispatch(Work::lasting(number, MILLISECOND), false).await;
        }
    });
    let urgent = async {
        let mut latencies = Vec::new();
        while began.elapsed() < Duration::from_millis(250) {
            tokio::time::sleep(MILLISECOND).await;
            let sent = Instant::now();
            dispatch(Work::empty(0), true).await;
            latencies.push(sent.elapsed());
        }
        done.set(true);
        latencies
    };
    futures_util::future::join(join_all(backlog), urgent).await.1
}

fn urgent_job(rounds: usize) {
    let (pool, ractor, rayon) = (start_pool(WORKERS), Ractor::with_priorities(WORKERS), Rayon::start(WORKERS));
    let contenders: [(&str, Dispatch); 3] = [
        ("pool.send", &|work, is_urgent| {
            pool.send(Submit::new(work).priority(is_urgent.into())).map(Result::unwrap).boxed_local()
        }),
        ("ractor factory with priorities", &|work, is_urgent| ractor.dispatch(work, is_urgent).boxed_local()),
        ("rayon + oneshot", &|work, _| rayon.run(work).boxed_local()),
    ];
    let (system, mut latencies) = (System::new(), [const { Vec::new() }; 3]);
    for _ in 0..rounds {
        contenders
            .iter()
            .zip(&mut latencies)
            .for_each(|((_, dispatch), all)| all.extend(system.block_on(urgent_latencies(*dispatch))));
    }
    let p99s = latencies.each_mut().map(|all| {
        all.sort_unstable();
        all[(all.len() - 1) * 99 / 100]
    });
    for ((name, _), (p99, all)) in contenders.iter().zip(p99s.iter().zip(&latencies)) {
        let (median, ratio) = (all[all.len() / 2], p99s[0].div_duration_f64(*p99));
        println!("  {name:<32} median {median:>8.2?}, p99 {p99:>8.2?} of {:>5}; ours is {ratio:.2}x that", all.len());
    }
}

fn overload(rounds: usize) {
    const SLICE: Duration = Duration::from_millis(400);
    let (pool, system) = (Pool::builder().workers(WORKERS).start().wait().unwrap(), System::new());
    let work = |number| Work::lasting(number, MILLISECOND);
    let round = async || {
        let began = Instant::now();
        assert!(pool.send_batch((0..400).map(work)).await.iter().all(Result::is_ok));
        let capacity = 400.0 / began.elapsed().as_secs_f64();

        // Counted once the queue has filled, and only while the load lasts.
        let (began, mut replies, mut counts) = (Instant::now(), Vec::new(), Vec::new());
        for until in [SLICE / 4, SLICE] {
            while began.elapsed() < until {
                let due = (3.0 * capacity * began.elapsed().as_secs_f64()) as u64;
                replies.extend(
                    (replies.len() as u64..due)
                        .map(|number| pool.send(Submit::new(work(number)).timeout(50 * MILLISECOND))),
                );
                tokio::time::sleep(MILLISECOND).await;
            }
            counts.push((pool.stats().succeeded as f64, began.elapsed().as_secs_f64()));
        }
        assert!(
            join_all(replies)
                .await
                .iter()
                .flat_map(|outcome| outcome.as_ref().err())
                .all(|error| error.code() == "timeout")
        );
        (counts[1].0 - counts[0].0) / (counts[1].1 - counts[0].1) / capacity
    };
    print_ratio((0..rounds).map(|_| system.block_on(round())), "jobs finished in time / capacity");
}
