//! The dump and the hook.

use std::sync::{Arc, Mutex};

use actix_workpool::{Builder, JobEvent, JobId, JobStage, Overflow, Pool, Retry, Submit, WaitReason, job_fn};

use crate::nesting::{Sum, spawn_elsewhere};
use crate::support::*;

#[test]
fn a_dump_says_what_each_worker_runs_and_waits_for() {
    let (pool, gate) = (start(Pool::builder().name("hung").workers(3)), Gate::default());
    let grandchild = gate.job();
    let child = job_fn(|state, cx| cx.wait(cx.spawn(grandchild), state).map(|_| cx.worker_id()));
    let held = Gate::holding(&pool, 1);
    let parent = pool.submit(job_fn(|state, cx| cx.wait(spawn_elsewhere(cx, child), state))).unwrap();
    gate.entered.wait_for(1);
    held.open();
    let delayed = pool.submit(Submit::new(Log::default().job(1)).delay(PATIENCE)).unwrap();
    let delayed_id = delayed.id();
    let _waiter = pool.run(|| delayed.wait());
    until(|| pool.dump().workers.iter().any(|worker| worker.waits_for_jobs == [delayed_id.clone()]));
    until(|| pool.dump().workers.iter().any(|worker| !worker.waits_for_workers.is_empty()));

    let dump = pool.dump();
    let family: Vec<_> = dump.workers.iter().filter(|worker| worker.jobs[0].id == parent.id()).collect();
    let sleeper = family.iter().find(|worker| !worker.waits_for_workers.is_empty()).unwrap();
    let deepest = family.iter().find(|worker| worker.child.as_ref().is_some_and(|child| child.depth == 2)).unwrap();
    assert_eq!((family.len(), &sleeper.waits_for_workers[..]), (2, &[deepest.status.id][..]));
    assert!(deepest.child.as_ref().unwrap().name.contains("Gate") && sleeper.status.parks > 0);
    let report = dump.to_string();
    assert!(report.contains("waits for a child on worker") && report.contains("for its delay to end"), "{report}");
    assert_eq!(serde_json::to_value(&dump).unwrap()["waiting_jobs"][0]["reason"], "delay");
    gate.open();
    pool.cancel_all();
}

#[test]
fn a_dump_says_why_each_job_waits_and_stays_short() {
    let (pool, log) = (start(one_worker().queue_capacity(3).overflow(Overflow::Wait)), Log::default());
    let gate = Gate::holding(&pool, 1);
    let job = || Submit::new(log.job(0));
    let _first = pool.send_batch([job().ordering_key("k").priority(1), job().ordering_key("k"), job().worker(0)]);
    let _rest = pool.send_batch((0..2000).map(|_| job()));
    let dump = pool.dump();
    let reasons: Vec<_> = dump.waiting_jobs.iter().take(4).map(|job| job.reason).collect();
    assert_eq!(reasons, [WaitReason::AnyWorker, WaitReason::OrderingKey, WaitReason::Worker(0), WaitReason::Room]);
    assert_eq!((dump.waiting, dump.waiting_jobs.len()), (2003, 1000));
    pool.pause();
    assert_eq!(pool.dump().waiting_jobs[0].reason, WaitReason::Throttle);
    gate.open();
}

#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Vec<JobEvent>>>);

impl Heard {
    fn on(builder: Builder) -> (Pool, Heard) {
        let heard = Heard::default();
        let hook = heard.clone();
        (start(builder.on_job(move |event| hook.0.lock().unwrap().push(event.clone()))), heard)
    }

    fn of(&self, id: &JobId) -> Vec<JobStage> {
        self.0.lock().unwrap().iter().filter(|event| event.id == *id).map(|event| event.stage).collect()
    }
}

#[test]
fn the_hook_hears_each_stage_in_order() {
    let (pool, heard) = Heard::on(one_worker());
    let (started, returned) = (|attempt| JobStage::Started { worker: 0, attempt }, JobStage::Returned { worker: 0 });
    let (child_started, child_returned) = (JobStage::ChildStarted { worker: 0 }, JobStage::ChildReturned { worker: 0 });
    let nested = pool.submit(Sum(0, 2)).unwrap();
    let failing = pool.submit(Submit::new(Account::open().charge(0)).retry(Retry::attempts(2))).unwrap();
    drained(&pool);
    let children = [child_started, child_returned, child_started, child_returned];
    let expected = [&[JobStage::Submitted, started(1)][..], &children, &[returned, JobStage::Answered { error: None }]];
    assert_eq!(heard.of(&nested.id()), expected.concat());
    let failed = JobStage::Answered { error: Some("failed") };
    assert_eq!(heard.of(&failing.id()), [JobStage::Submitted, started(1), returned, started(2), returned, failed]);
}

#[test]
fn the_hook_hears_of_refusals_and_replays_by_every_route() {
    let (pool, heard) = Heard::on(one_worker().queue_capacity(0));
    let (account, log) = (Account::open(), Log::default());
    (0..2).for_each(|_| assert_eq!(pool.send(Submit::new(account.charge(1)).idempotency_key("k")).wait(), Ok(1)));
    let gate = Gate::holding(&pool, 1);
    assert!(pool.submit(log.job(0)).is_err() && pool.send(log.job(0)).wait().is_err());
    pool.address().do_send(Submit::new(log.job(0)));
    flush_mailbox(&pool);
    gate.open();
    assert_eq!(drained(&pool).submitted, 6);
    let events = heard.0.lock().unwrap().clone();
    let submitted = events.iter().filter(|event| event.stage == JobStage::Submitted);
    let (ok, full) = (JobStage::Answered { error: None }, JobStage::Answered { error: Some("queue_full") });
    let ends: Vec<_> = submitted.map(|event| heard.of(&event.id).pop().unwrap()).collect();
    assert_eq!(ends, [ok, ok, ok, full, full, full]);
}

#[test]
fn a_hook_that_panics_harms_no_job() {
    let pool = start(one_worker().on_job(|_| panic!("the hook")));
    assert_eq!(pool.send(Sum(0, 4)).wait(), Ok(6));
    assert_eq!(drained(&pool).worker_restarts, 0);
}
