//! All that works on threads works in processes.

use std::collections::HashSet;
use std::{fs, process};

use actix_workpool::wire::{Codec, JobRegistry};
use actix_workpool::{Error, ItemError, Job, JobContext, Pool, Processes, Retry, Submit};
use bytes::Bytes;

use crate::jobs::*;
use crate::support::*;

crate::tests![
    jobs_run_in_children_that_keep_their_state_and_may_print,
    what_cannot_cross_is_refused_with_the_reason,
    a_start_that_cannot_work_says_why,
    errors_cross_as_values_or_as_text_and_are_retried,
    a_panic_replaces_the_process,
    priorities_and_keys_hold,
    broadcasts_resizing_and_recycling_work,
    many_short_jobs_each_run_once,
    a_job_that_was_sent_ahead_is_recalled_for_an_idle_worker,
    a_job_that_is_cancelled_while_it_waits_never_starts,
    long_payloads_and_results_cross_whole,
    async_jobs_share_a_process_and_are_dropped_when_cancelled,
    jobs_nest_and_map,
    a_close_drops_each_state_and_leaves_no_process,
];

fn jobs_run_in_children_that_keep_their_state_and_may_print() {
    let pool = workers(1).start_processes(Processes::new()).wait().unwrap();
    assert_eq!(pool.send_batch([Act::Count, Act::Print, Act::Count]).wait(), [Ok(1), Ok(1), Ok(2)]);
    let agreed = tree(&pool).workers[0].process.clone().unwrap();
    assert_eq!((pool.send(Act::Pid).wait(), agreed.pid == process::id()), (Ok(agreed.pid.into()), false));
    assert_eq!((agreed.version, agreed.codec), (1, Codec::Cbor));
    assert_eq!(
        (agreed.jobs.join(" "), agreed.features.join(" ")),
        ("act meet poison reverse".into(), "shared_memory".into())
    );
}

fn what_cannot_cross_is_refused_with_the_reason() {
    let pool = in_processes(workers(1).max_frame_bytes(1000));
    for error in [pool.run(|| ()).wait().unwrap_err(), pool.map([1], |n| n).wait().unwrap_err()] {
        assert!(
            error.code() == "unknown_job"
                && !error.started()
                && error.to_string().contains("cannot cross to another process")
        );
    }
    assert_eq!(code(pool.send(Reverse(vec![0; 1001].into())).wait()), "too_large");
    assert_eq!((pool.send(Act::Count).wait(), drained(&pool).refused), (Ok(1), 2));
}

fn a_start_that_cannot_work_says_why() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Stateless;
    impl Job for Stateless {
        type State = ();
        type Output = ();
        type Error = String;

        fn run(self, _: &mut (), _: &JobContext) -> Result<(), String> {
            Ok(())
        }
    }
    let forgotten =
        Pool::builder().jobs(JobRegistry::new().register::<Stateless>("a")).start_processes(Processes::new());
    assert!(forgotten.wait().unwrap_err().to_string().contains("needs main to begin with a call of serve_if_worker"));

    let shell = |script: &'static str| {
        Processes::command(move || {
            let mut command = process::Command::new("sh");
            command.args(["-c", script]);
            command
        })
    };
    let failures = [
        (workers(2), with_variable("BROKEN", "/"), "the database is down"),
        (workers(1).jobs(registry().register::<Act>("extra")), quietly(), "does not have the jobs [\"extra\"]"),
        (Pool::builder(), quietly(), "needs the jobs"),
        (
            workers(1),
            Processes::command(|| process::Command::new("/no/such/program")),
            "cannot run \"/no/such/program\"",
        ),
        (workers(1), shell("exit 3"), "exit status: 3"),
        (workers(1), shell("echo hello >&0; sleep 60"), "unknown protocol version 104"),
        (workers(1).start_timeout(SOON), shell("sleep 60"), "20ms"),
    ];
    for (builder, processes, cause) in failures {
        let error = builder.start_processes(processes).wait().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

fn errors_cross_as_values_or_as_text_and_are_retried() {
    let (pool, thrice) = (in_processes(workers(2)), Act::FailBefore { attempt: 3 });
    let retried =
        |attempts| pool.send(Submit::new(thrice.clone()).retry(Retry::attempts(attempts).backoff(SOON, SOON))).wait();
    assert_eq!((retried(2), retried(3)), (Err(Error::Failed("attempt 2".into())), Ok(3)));
    let error =
        pool.send(Submit::new(Reverse(Bytes::new())).retry(Retry::attempts(2).backoff(SOON, SOON))).wait().unwrap_err();
    assert_eq!(
        (error.code(), error.to_string(), drained(&pool).retries),
        ("failed", "there is nothing to turn".into(), 4)
    );
}

fn a_panic_replaces_the_process() {
    let pool = in_processes(workers(1));
    let before = pids(&pool);
    let outcomes = pool.send_batch((0..400).map(|index| if index == 300 { Act::Panic } else { Act::Count })).wait();
    let counts = (1..=300).map(Ok).chain([Err(Error::Panicked { message: "asked to".into() })]).chain((1..100).map(Ok));
    assert_eq!(outcomes, counts.collect::<Vec<_>>());
    assert_eq!((drained(&pool).worker_restarts, state_of(before[0])), (1, None));
}

fn priorities_and_keys_hold() {
    let (pool, door) = (in_processes(workers(1)), Door::new());
    let (_first, held) = (pool.send_batch([door.job(Act::Give(0))].into_iter().chain(warm_up())), door.hold());
    assert_eq!(stats(&pool).wait_time.unwrap().count, 1, "nothing is sent ahead until jobs are known to be short");
    let counts = pool.send_batch([1, 3, 2].map(|priority| Submit::new(Act::Count).priority(priority)));
    let keyed = || pool.send(Submit::new(Act::Count).idempotency_key("k"));
    let (first, joined) = (keyed(), keyed());
    drop(held);
    assert_eq!(counts.wait(), [Ok(3), Ok(1), Ok(2)]);
    assert_eq!([first.wait(), joined.wait(), keyed().wait()], [Ok(4), Ok(4), Ok(4)]);
}

fn broadcasts_resizing_and_recycling_work() {
    let pool = in_processes(workers(2));
    pool.resize(3..=3).unwrap();
    assert!(pool.broadcast(Act::WorkerId).wait().into_iter().eq((0..3).map(|id| (id, Ok(id as u64)))));
    let before = pids(&pool);
    pool.resize(1..=1).unwrap();
    until(|| before.iter().filter_map(state_of).count() == 1);

    let pool = in_processes(workers(1).recycle_after(100));
    assert!(pool.send_batch(vec![Act::Count; 350]).wait().into_iter().eq((0..350).map(|index| Ok(index % 100 + 1))));

    // Jobs that are recalled from behind a held one do not count.
    let (pool, door) = (in_processes(workers(1).recycle_after(100)), Door::new());
    let counts = pool.send_batch((0..100).map(|index| if index == 90 { door.job(Act::Count) } else { Act::Count }));
    let held = door.hold();
    until(|| stats(&pool).waiting == 9);
    drop(held);
    assert!(counts.wait().into_iter().eq((1..=100).map(Ok)));
}

pub fn runs_in(record: &TempPath) -> Vec<u64> {
    fs::read_to_string(&record.0).unwrap_or_default().lines().map(|line| line.parse().unwrap()).collect()
}

fn many_short_jobs_each_run_once() {
    let (pool, record) = (in_processes(workers(3)), TempPath::new());
    let outputs = pool.send_batch((0..5000).map(|number| Act::Record(record.0.clone(), number))).wait();
    assert!(outputs.into_iter().eq((0..5000).map(Ok)));
    let runs = runs_in(&record);
    assert_eq!((runs.len(), HashSet::<u64>::from_iter(runs).len(), drained(&pool).succeeded), (5000, 5000, 5000));
}

/// Short jobs, so that those after them are sent ahead.
pub fn warm_up() -> impl Iterator<Item = Act> {
    (0..1000).map(Act::Give)
}

fn a_job_that_was_sent_ahead_is_recalled_for_an_idle_worker() {
    let (pool, door) = (in_processes(workers(2)), Door::new());
    let mut handles = pool.submit_batch(warm_up().chain([door.job(Act::Give(0))]).chain(warm_up()));
    let held = door.hold();
    assert!(handles.drain(1001..).map(|handle| handle.unwrap().wait()).eq((0..1000).map(Ok)));
    until(|| stats(&pool).running == 1);
    drop(held);
}

fn a_job_that_is_cancelled_while_it_waits_never_starts() {
    let (pool, door, record) = (in_processes(workers(1)), Door::new(), TempPath::new());
    let recorded = (0..50).map(|number| Act::Record(record.0.clone(), number));
    let mut handles = pool.submit_batch(warm_up().chain([door.job(Act::Give(0))]).chain(recorded));
    let held = door.hold();
    handles.drain(1001..).for_each(|handle| handle.unwrap().cancel());
    until(|| stats(&pool).running == 1);
    drop(held);
    assert_eq!(
        (drained(&pool).failures["cancelled"], stats(&pool).worker_restarts, runs_in(&record).len()),
        (50, 0, 0)
    );
}

fn long_payloads_and_results_cross_whole() {
    let pool = in_processes(workers(2));
    let payloads = [1, 65_000, 66_000, 3_300_000, 20_000_000, 3_300_001, 100_000, 200_000].map(|len| {
        let mut random = fastrand::Rng::with_seed(len as u64);
        Bytes::from_iter(std::iter::repeat_with(|| random.u128(..).to_ne_bytes()).flatten().take(len))
    });
    for (output, payload) in pool.send_batch(payloads.clone().map(Reverse)).wait().into_iter().zip(payloads) {
        assert!(output.unwrap() == [&payload[1..], &payload[..1]].concat());
    }
}

fn async_jobs_share_a_process_and_are_dropped_when_cancelled() {
    let pool = in_processes(workers(1));
    let pid = pids(&pool)[0];
    assert!(
        pool.send_batch((0..50).map(|_| Submit::new_async(Meet(50))))
            .wait()
            .into_iter()
            .all(|output| output == Ok(pid))
    );
    assert_eq!(code(pool.send(Submit::new_async(Meet(1000)).timeout(SOON * 5)).wait()), "timeout");
    assert_eq!((pool.send(Act::Pid).wait(), drained(&pool).worker_restarts), (Ok(pid.into()), 0));
}

fn jobs_nest_and_map() {
    for pool in [
        in_processes(workers(2).queue_capacity(10)),
        workers(2).queue_capacity(0).start_with(Scratch::open).wait().unwrap(),
    ] {
        assert!(pool.map_jobs((0..3000).map(Act::Give)).wait().unwrap().into_iter().eq(0..3000));
        assert_eq!(pool.send(Act::SumBelow(1000)).wait(), Ok(999 * 500));
        drained(&pool);
        let failing =
            (0..3000).map(|index| if index % 700 == 699 { Act::FailBefore { attempt: 2 } } else { Act::Give(0) });
        assert_eq!(
            pool.map_jobs(failing).wait(),
            Err(ItemError { index: 699, error: Error::Failed("attempt 1".into()) })
        );
        assert!(drained(&pool).submitted < 9000);
    }
}

fn a_close_drops_each_state_and_leaves_no_process() {
    let dropped = TempPath::new();
    let pool = workers(2).start_processes(with_variable("DROPPED", &dropped.0).grace(PATIENCE)).wait().unwrap();
    let (before, subprocess) = (pids(&pool), pool.send(Act::Subprocess).wait().unwrap());
    let accepted = pool.send_batch(warm_up());
    assert_eq!((pool.close(PATIENCE).wait().workers_left, accepted.wait().iter().flatten().count()), (0, 1000));
    assert!(before.iter().all(|pid| state_of(pid).is_none()) && dropped.0.exists());
    until(|| !is_running(subprocess));
}
