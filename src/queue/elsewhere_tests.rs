//! The queue's rules for jobs that are sent ahead to a process, and for keys that are claimed in Redis.

use super::rule_tests::{NOW, offer, queue, terms};
use super::*;

/// Seat 0 runs job 0, and eleven more wait.
fn with_a_process(change: impl FnOnce(&mut Settings)) -> Queue<()> {
    let mut queue = queue(|settings| {
        settings.queue.site = Site::Processes;
        change(settings);
    });
    (0..12).for_each(|number| offer(&mut queue, number));
    queue.take(0, NOW, Look::Last);
    queue
}

fn ahead(queue: &mut Queue<()>, most: usize) -> Vec<u64> {
    queue.take_ahead(0, most, NOW).into_iter().map(|job| job.number).collect()
}

#[test]
fn a_process_is_sent_its_share_ahead_and_more_only_if_jobs_are_very_short() {
    assert_eq!([2, 20, 64].map(|most| ahead(&mut with_a_process(|_| ()), most).len()), [2, 5, 8]);
}

#[test]
fn nothing_is_sent_ahead_that_might_have_to_be_kept_from_starting() {
    let changes: [fn(&mut Queue<()>); 4] = [
        |queue| queue.set_paused(true),
        |queue| queue.retire_worker(0),
        |queue| queue.note(terms(1).ticket, Needs { is_keyed: true, ..Needs::default() }),
        |queue| {
            let terms = Terms { ticket: Ticket { number: 12, priority: 1 }, deadline: Time(1_000_000), ..terms(12) };
            queue.offer(Entry { terms, task: () }, Needs::default(), Route::default()).unwrap();
        },
    ];
    for change in changes {
        let mut queue = with_a_process(|_| ());
        change(&mut queue);
        assert!(ahead(&mut queue, 4).is_empty());
    }
}

#[test]
fn a_recalled_job_keeps_its_turn_and_does_not_count_toward_recycling() {
    let mut queue = with_a_process(|settings| settings.recycle_after = Some(3));
    assert_eq!(ahead(&mut queue, 4), [1, 2]);
    queue.interrupt(terms(1).ticket, Interruption::Cancelled);
    assert_eq!(queue.take_newly_interrupted(0), [(1, Interruption::Cancelled)]);
    assert_eq!([1, 2].map(|number| queue.recall(0, number, NOW)), [false, true]);
    assert_eq!(ahead(&mut queue, 4), [2]);
    queue.worker_died(0, "killed", NOW);
    assert!(queue.recall(0, 2, NOW) && ahead(&mut queue, 4).is_empty());
}

#[test]
fn a_job_is_given_up_on_once_three_processes_have_died_before_it() {
    let mut queue = with_a_process(|_| ());
    assert_eq!([(); 3].map(|()| queue.may_outlive_a_process(0, 0)), [true, true, false]);
}

fn claim(queue: &mut Queue<()>, number: u64, weight: usize) -> bool {
    let entry = Entry { terms: Terms { weight, ..terms(number) }, task: () };
    queue.offer(entry, Needs::default(), Route { awaits_claim: true, ..Route::default() }).is_ok()
}

#[test]
fn a_job_whose_claim_is_pending_waits_within_bounds_and_then_meets_the_queues_own() {
    let mut queue = queue(|settings| {
        (settings.max_workers, settings.queue.jobs, settings.queue.waiters, settings.queue.bytes) = (Some(1), 0, 4, 10);
    });
    let claims =
        [(0, 6), (1, 5), (2, 4), (3, 0), (4, 0), (5, 0)].map(|(number, weight)| claim(&mut queue, number, weight));
    assert_eq!((claims, queue.waiting()), ([true, false, true, true, true, false], 4));
    assert_eq!(queue.take(0, NOW, Look::Last), Next::Park);

    assert_eq!([(); 2].map(|()| queue.replay_claim(terms(0).ticket)), [Some(()), None]);
    assert!(!claim(&mut queue, 6, 7) && claim(&mut queue, 7, 6));
    [2, 3].into_iter().for_each(|number| queue.decide_claim(terms(number).ticket, Ok(())));
    assert_eq!(queue.take(0, NOW, Look::Last), Next::Run(Numbered { task: (), number: 2 }));
    queue.cancel_all();
    assert_eq!(
        (queue.waiting(), queue.tally.replayed, queue.tally.refused.total(), queue.tally.failed.total()),
        (0, 1, 4, 2)
    );
}

#[test]
fn a_lost_worker_fails_its_job_and_leaves() {
    let mut queue = queue(|_| ());
    offer(&mut queue, 0);
    queue.take(0, NOW, Look::First);
    queue.worker_lost(0, "gone", NOW);
    assert!(queue.settle().iter().any(|effect| matches!(effect, Effect::Fail(_, Error::WorkerLost { .. }))));
    assert_eq!((queue.crew[0].duty, queue.crew[0].restarts, queue.crew.running()), (Duty::Leaving, 1, 0));
}
