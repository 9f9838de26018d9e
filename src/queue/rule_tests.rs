//! Rules of the queue that change no job's outcome in the simulations, one by one.

use std::time::Duration;

use super::*;
use crate::AdaptiveLimit;

const NOW: Time = Time(1000);

/// With two seats, and a searching worker in the first.
fn queue(change: impl FnOnce(&mut Settings)) -> Queue<()> {
    let mut settings = Settings { max_workers: Some(2), ..Settings::default() };
    change(&mut settings);
    let mut queue = Queue::new(&settings);
    queue.worker_ready(0, Time(0));
    queue
}

fn offer(queue: &mut Queue<()>, number: u64) {
    offer_with(queue, number, Needs::default());
}

fn offer_with(queue: &mut Queue<()>, number: u64, needs: Needs) {
    let terms = Terms { ticket: Ticket { number, priority: 0 }, weight: 0, submitted: NOW, deadline: Time::NEVER };
    queue.offer(Entry { terms, task: () }, needs, Route::default()).unwrap();
    queue.settle();
}

fn run_next(queue: &mut Queue<()>) {
    let Next::Run(job) = queue.take(0, NOW, Look::First) else { panic!("no job was ready") };
    queue.finish(0, Ending { number: job.number, ran: NOW..Time(1500), failure: None, panic: None, retry_at: None });
    queue.settle();
}

#[test]
fn an_allowance_gives_a_free_seat_to_no_job_that_is_held_back() {
    let chained = Needs { ordering_key: Some(KeyDigest::default()), ..Needs::default() };
    let covers = |capacity| queue(|settings| settings.queue.jobs = capacity).allowance().covers(&chained);
    assert_eq!([0, 1].map(covers), [false, true]);
}

#[test]
fn a_searching_worker_is_reason_enough_for_an_allowance_and_a_parked_one_is_not() {
    let (mut queue, terms) =
        (queue(|_| ()), Terms { ticket: Ticket::NONE, weight: 0, submitted: NOW, deadline: Time::NEVER });
    assert!(queue.allowance().spend(&terms));
    assert_eq!(queue.take(0, NOW, Look::Last), Next::Park);
    assert!(!queue.allowance().spend(&terms));
}

#[test]
fn only_work_counts_as_activity_so_an_idle_or_paused_pool_needs_no_timer() {
    let (mut queue, mut seen) = (queue(|_| ()), 0);
    assert!(!queue.watch_activity(&mut seen));
    offer(&mut queue, 0);
    run_next(&mut queue);
    assert_eq!([(); 2].map(|()| queue.watch_activity(&mut seen)), [true, false]);
    queue.set_paused(true);
    offer(&mut queue, 1);
    assert!(!queue.watch_activity(&mut seen));
}

#[test]
fn successes_raise_an_adaptive_limit() {
    let mut queue = queue(|settings| settings.adaptive_limit = Some(AdaptiveLimit::aimd().between(1, 9)));
    let at_first = queue.throttle.concurrency_limit();
    for round in 0..50 {
        let ran = Time(round * 1000)..Time(round * 1000 + 500);
        for number in 4 * round..4 * round + 4 {
            offer_with(&mut queue, number, Needs { is_async: true, ..Needs::default() });
            queue.take(0, ran.start, Look::First);
        }
        while let Some(number) = queue.crew[0].runs.first().map(|run| run.terms.ticket.number) {
            queue.finish(0, Ending { number, ran: ran.clone(), failure: None, panic: None, retry_at: None });
        }
    }
    assert!(queue.throttle.concurrency_limit() > at_first);
}

#[test]
fn a_seat_counts_its_time_with_a_job_and_with_a_worker() {
    let mut queue = queue(|_| ());
    offer(&mut queue, 0);
    run_next(&mut queue);
    assert_eq!(queue.crew[0].busy_and_ready_nanos(Time(0).after(Duration::from_micros(2))), (500, 2000));
}

#[test]
fn a_failed_start_is_tried_again_only_while_a_job_or_the_minimum_needs_it() {
    let mut queue = queue(|_| ());
    (0..2).for_each(|number| offer(&mut queue, number));
    queue.worker_failed_to_start(1, "no", NOW);
    let duties = [(); 3].map(|()| {
        queue.abandon_needless_starts();
        (queue.waiting() > 0).then(|| run_next(&mut queue));
        queue.crew[1].duty
    });
    assert_eq!(duties, [Duty::BackingOff, Duty::BackingOff, Duty::Vacant]);
}
