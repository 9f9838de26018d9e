//! What threads cannot survive.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{env, fs, thread};

use actix_workpool::{Error, Event, Health, Processes, Retry, Submit};
use rustix::process::{Pid, Signal, kill_process};

use crate::jobs::*;
use crate::running::{runs_in, warm_up};
use crate::support::*;

crate::tests![
    a_crash_fails_only_its_job_and_names_the_signal,
    a_worker_that_is_killed_is_noticed_busy_or_idle,
    a_frozen_worker_is_replaced_whether_or_not_its_jobs_time_out,
    long_frames_that_wait_do_not_count_against_a_running_jobs_memory,
    a_lost_job_runs_again_only_if_its_submitter_asks,
    a_kill_in_the_middle_of_a_long_frame_harms_no_other_job,
    a_job_that_goes_on_after_its_timeout_or_cancellation_is_killed,
    a_job_that_stops_in_time_leaves_no_timer_for_the_next,
    a_memory_limit_costs_only_the_job_that_passes_it,
    a_worker_that_cannot_start_backs_off_and_recovers,
    a_close_names_and_kills_a_job_that_never_returns,
    a_close_kills_a_worker_that_is_stuck_starting,
    no_worker_outlives_a_parent_that_is_killed,
    ctrl_c_lets_the_parent_finish_its_jobs,
    a_thousand_kills_lose_no_outcome_and_leak_nothing,
];

#[track_caller]
fn cause<T, E>(outcome: Result<T, Error<E>>) -> String {
    let Err(Error::WorkerLost { cause }) = outcome else { panic!("the worker was not lost") };
    cause
}

fn a_crash_fails_only_its_job_and_names_the_signal() {
    let pool = in_processes(workers(1));
    let crashes = [
        (Act::Abort, "SIGABRT"),
        (Act::Segfault, "SIGSEGV"),
        (Act::Overflow, "SIGABRT"),
        (Act::Exit(7), "exit status: 7"),
    ];
    for (crash, named) in crashes {
        let mut outcomes = pool.send_batch(warm_up().chain([crash]).chain(warm_up())).wait();
        assert!(cause(outcomes.remove(1000)).contains(named));
        assert!(outcomes.into_iter().eq((0..1000).chain(0..1000).map(Ok)));
        assert!(tree(&pool).workers[0].last_failure.as_ref().unwrap().cause.contains(named));
    }
    assert!(cause(pool.send(Poison(0)).wait()).contains("SIGABRT"));
    assert_eq!((pool.send(Act::Count).wait(), drained(&pool).worker_restarts), (Ok(1), 5));
}

fn a_worker_that_is_killed_is_noticed_busy_or_idle() {
    let (pool, door) = (in_processes(workers(1)), Door::new());
    let (reply, held) = (pool.send(door.job(Act::Count)), door.hold());
    signal("KILL", held.pid);
    assert!(cause(reply.wait()).contains("SIGKILL"));
    assert_eq!(stats(&pool).running, 0);

    let (idle, mut events) = (pool.send(Act::Pid).wait().unwrap(), pool.events().unwrap());
    signal("KILL", idle);
    next_event(&mut events, |event| matches!(event, Event::WorkerExited { .. }).then_some(()));
    assert_eq!((state_of(idle), pool.send(Act::Count).wait()), (None, Ok(1)));
}

fn a_frozen_worker_is_replaced_whether_or_not_its_jobs_time_out() {
    let pool = in_processes(workers(1));
    for timeout in [PATIENCE, 15 * SOON] {
        let frozen = pool.send(Act::Pid).wait().unwrap();
        signal("STOP", frozen);
        until(|| state_of(frozen) == Some('T'));
        until(|| pool.send(Submit::new(Act::Pid).timeout(timeout)).wait().is_ok());
        assert!(!is_running(frozen));
    }
}

fn long_frames_that_wait_do_not_count_against_a_running_jobs_memory() {
    let (pool, door) = (in_processes(workers(1)), Door::new());
    pool.pause();
    let short: Vec<_> = warm_up().chain([door.job(Act::Give(0))]).map(|job| pool.send(job)).collect();
    let long: Vec<_> = (0..40).map(|_| pool.send(Reverse(vec![1; 2 << 20].into()))).collect();
    pool.resume();
    let held = door.hold();
    until(|| stats(&pool).waiting == 40);
    let resident = Command::new("ps").args(["-o", "rss=", "-p", &held.pid.to_string()]).output().unwrap().stdout;
    assert!(str::from_utf8(&resident).unwrap().trim().parse::<u32>().unwrap() < 50_000);
    drop(held);
    assert!(short.into_iter().all(|reply| reply.wait().is_ok()) && long.into_iter().all(|reply| reply.wait().is_ok()));
}

fn a_lost_job_runs_again_only_if_its_submitter_asks() {
    let (pool, door) = (in_processes(workers(1)), Door::new());
    let keyed = || Submit::new(Act::Abort).idempotency_key("k").retry(Retry::attempts(3));
    assert_eq!([code(pool.send(keyed()).wait()), code(pool.send(keyed()).wait())], ["worker_lost", "key_spent"]);
    let when_lost = Retry::attempts(2).backoff(SOON, SOON).when(|error| error.code() == "worker_lost");
    let reply = pool.send(Submit::new(door.job(Act::FailBefore { attempt: 2 })).retry(when_lost));
    let held = door.hold();
    signal("KILL", held.pid);
    door.hold();
    assert_eq!((reply.wait(), drained(&pool).worker_restarts), (Ok(2), 2));
}

fn a_kill_in_the_middle_of_a_long_frame_harms_no_other_job() {
    let pool = in_processes(workers(4));
    let frozen = pids(&pool)[0];
    signal("STOP", frozen);
    until(|| state_of(frozen) == Some('T'));
    let long = pool.send(Submit::new(Reverse(vec![7; 10 << 20].into())).worker(0));
    until(|| stats(&pool).running == 1);
    signal("KILL", frozen);
    // It had not started, so even this job is not lost.
    assert_eq!(long.wait().unwrap().len(), 10 << 20);
    assert!(pool.send_batch((0..100).map(Act::Give)).wait().into_iter().eq((0..100).map(Ok)));
}

fn a_job_that_goes_on_after_its_timeout_or_cancellation_is_killed() {
    let (pool, door) = (workers(1).start_processes(quietly().grace(SOON)).wait().unwrap(), Door::new());
    let subprocess = pool.send(Act::Subprocess).wait().unwrap();
    assert_eq!(pool.send(Submit::new(Act::Spin).run_timeout(SOON * 10)).wait(), Err(Error::Timeout { started: true }));
    let (handle, held) = (pool.submit(door.job(Act::Spin)).unwrap(), door.hold());
    handle.cancel();
    assert_eq!((handle.wait(), pool.send(Act::Count).wait()), (Err(Error::Cancelled { started: true }), Ok(1)));
    assert_eq!((state_of(held.pid), is_running(subprocess), drained(&pool).worker_restarts), (None, false, 2));
    assert!(tree(&pool).workers[0].last_failure.as_ref().unwrap().cause.contains("went on after it was told to stop"));
}

fn a_job_that_stops_in_time_leaves_no_timer_for_the_next() {
    let (grace, door) = (Duration::from_secs(2), Door::new());
    let pool = workers(1).start_processes(quietly().grace(grace)).wait().unwrap();
    let (handle, pid) = (pool.submit(door.job(Act::UntilCancelled)).unwrap(), door.hold().pid);
    handle.cancel();
    let (long, held) = (pool.send(door.job(Act::Pid)), door.hold());
    assert!(pool.drain(grace + SOON * 10).wait().is_err());
    drop(held);
    assert_eq!(long.wait(), Ok(pid.into()));
}

fn a_memory_limit_costs_only_the_job_that_passes_it() {
    let started = workers(1).start_processes(quietly().memory_limit(100 << 20)).wait();
    if cfg!(not(target_os = "linux")) {
        return assert!(started.unwrap_err().to_string().contains("needs Linux"));
    }
    let pool = started.unwrap();
    assert!(cause(pool.send(Act::Allocate(200 << 20)).wait()).contains("SIGABRT"));
    assert_eq!(pool.send(Act::Allocate(20 << 20)).wait(), Ok(20 << 20));

    // This one kills each process while it is being received, before it can start.
    let pool = workers(1).start_processes(quietly().memory_limit(30 << 20)).wait().unwrap();
    assert!(cause(pool.send(Reverse(vec![0; 40 << 20].into())).wait()).contains("SIGABRT"));
    assert_eq!((pool.send(Act::Count).wait(), drained(&pool).worker_restarts), (Ok(1), 3));
}

fn a_worker_that_cannot_start_backs_off_and_recovers() {
    let broken = TempPath::new();
    let pool = workers(1).start_processes(with_variable("BROKEN", &broken.0)).wait().unwrap();
    fs::write(&broken.0, "").unwrap();
    cause(pool.send(Act::Abort).wait());
    assert_eq!(pool.send(Act::Count).wait(), Err(Error::Unavailable { cause: "the database is down".into() }));
    drop(broken);
    until(|| pool.health() == Health::Ready);
    assert_eq!(pool.send(Act::Count).wait(), Ok(1));
}

fn a_close_names_and_kills_a_job_that_never_returns() {
    let (pool, door) = (workers(2).start_processes(quietly().grace(PATIENCE)).wait().unwrap(), Door::new());
    let (endless, held) = (pool.send(door.job(Act::Spin)), door.hold());
    let report = pool.close(SOON).wait();
    assert_eq!((report.workers_left, state_of(held.pid), code(endless.wait())), (0, None, "closed"));
    assert_eq!(report.still_running.iter().map(|job| job.name).collect::<Vec<_>>(), ["processes::jobs::Act"]);
}

const ROLE: &str = "WORKPOOL_TEST_ROLE";

/// This executable again as a pool's parent, in a process group of its own, and what it prints.
fn start_role(role: &str) -> (Child, impl Iterator<Item = String> + use<>) {
    let mut command = Command::new(env::current_exe().unwrap());
    let mut parent =
        command.env(ROLE, role).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(parent.stdout.take().unwrap()).lines();
    (parent, lines.map(Result::unwrap))
}

pub fn play_any_role() {
    match env::var(ROLE).as_deref() {
        Ok("spinning") => spin(),
        Ok("draining") => drain_on_ctrl_c(),
        Ok("killing") => kill_at_random(),
        _ => return,
    }
    process::exit(0);
}

fn spin() {
    let (pool, door) = (workers(2).start_processes(Processes::new()).wait().unwrap(), Door::new());
    let subprocess = pool.send(Act::Subprocess).wait().unwrap();
    let _endless = pool.send(door.job(Act::Spin));
    door.hold();
    drop(door);
    pids(&pool).into_iter().map(u64::from).chain([subprocess]).for_each(|pid| println!("{pid}"));
    _ = std::io::stdin().read_line(&mut String::new());
}

fn a_close_kills_a_worker_that_is_stuck_starting() {
    let stuck = TempPath::new();
    let pool = workers(1).start_processes(with_variable("STUCK", &stuck.0)).wait().unwrap();
    fs::write(&stuck.0, "").unwrap();
    assert_eq!(code(pool.send(Act::Exit(1)).wait()), "worker_lost");
    let pid = || fs::read_to_string(&stuck.0).unwrap();
    until(|| !pid().is_empty());
    pool.shutdown().wait();
    until(|| !is_running(pid()));
}

fn no_worker_outlives_a_parent_that_is_killed() {
    let (mut parent, said) = start_role("spinning");
    let descendants: Vec<_> = said.take(3).collect();
    assert_eq!(descendants.iter().filter(|pid| is_running(pid)).count(), 3);
    parent.kill().unwrap();
    parent.wait().unwrap();
    until(|| !descendants.iter().any(is_running));
}

#[tokio::main(flavor = "current_thread")]
async fn drain_on_ctrl_c() {
    let mut ctrl_c = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt()).unwrap();
    let (pool, door) = (workers(1).start_processes(Processes::new()).await.unwrap(), Door::new());
    let (jobs, held) = (pool.send_batch([door.job(Act::Count), Act::Count]), door.hold());
    println!("{}", held.pid);
    ctrl_c.recv().await;
    let closing = pool.close(PATIENCE);
    drop(held);
    println!("{:?}, {} left", jobs.await, closing.await.workers_left);
}

fn ctrl_c_lets_the_parent_finish_its_jobs() {
    let (mut parent, mut said) = start_role("draining");
    // As a service manager would, and then as a terminal does.
    signal("TERM", said.next().unwrap());
    signal("INT", format!("-{}", parent.id()));
    assert_eq!((said.next().unwrap().as_str(), parent.wait().unwrap().success()), ("[Ok(1), Ok(2)], 0 left", true));
}

/// In a process of its own, so that its descriptors and children can be counted.
fn kill_at_random() {
    let descriptors = || fs::read_dir("/dev/fd").unwrap().count();
    let cycle = |kills: u64| {
        let (pool, record, is_over) = (in_processes(workers(4)), TempPath::new(), AtomicBool::new(false));
        let call = |caller: u64| {
            let mut outcomes = Vec::new();
            while !is_over.load(SeqCst) {
                let numbers = (outcomes.len() as u64..).take(40).map(|index| index * 2 + caller);
                let long = pool.send(Reverse(vec![1; 100_000].into()));
                outcomes.extend(
                    numbers
                        .clone()
                        .zip(pool.send_batch(numbers.map(|number| Act::Record(record.0.clone(), number))).wait()),
                );
                assert!(
                    long.wait().map_or_else(|error| error.code() == "worker_lost", |output| output == vec![1; 100_000])
                );
            }
            outcomes
        };
        let outcomes = thread::scope(|scope| {
            let callers = [0, 1].map(|caller| scope.spawn(move || call(caller)));
            let (mut random, mut killed) = (fastrand::Rng::with_seed(1), HashSet::new());
            while (killed.len() as u64) < kills {
                let seen = pool.stats().succeeded;
                until(|| pool.stats().succeeded > seen + random.u64(..40));
                if let Some(pid) = random.choice(pids(&pool)).filter(|&pid| killed.insert(pid)) {
                    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
                }
            }
            is_over.store(true, SeqCst);
            callers.map(|caller| caller.join().unwrap()).concat()
        });
        let (stats, runs) = (drained(&pool), runs_in(&record));
        let ran: HashSet<_> = runs.iter().collect();
        assert_eq!((ran.len(), stats.submitted), (runs.len(), outcomes.len() as u64 / 40 * 41));
        for (number, outcome) in outcomes {
            assert!(outcome.map_or_else(
                |error| error.code() == "worker_lost",
                |output| output == number && ran.contains(&number)
            ));
        }
        assert!(stats.failures.get("worker_lost").is_none_or(|&lost| lost <= kills), "{:?}", stats.failures);
        assert_eq!(pool.close(PATIENCE).wait().workers_left, 0);
        stats
    };
    cycle(1);
    let before = descriptors();
    let stats = cycle(1000);
    assert_eq!(rustix::process::wait(rustix::process::WaitOptions::NOHANG).err(), Some(rustix::io::Errno::CHILD));
    assert_eq!(descriptors(), before);
    println!("{} jobs, {:?}", stats.submitted, stats.failures);
}

fn a_thousand_kills_lose_no_outcome_and_leak_nothing() {
    let (mut parent, said) = start_role("killing");
    said.for_each(|summary| println!("{summary}"));
    assert!(parent.wait().unwrap().success());
}
