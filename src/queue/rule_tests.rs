//! Rules of the queue that change no job's outcome in the simulations, one by one.

use std::ops::Range;
use std::time::Duration;

use super::*;
use crate::{AdaptiveLimit, Overflow, RateLimit};

pub(super) const NOW: Time = Time(1000);

/// With two seats, and a searching worker in the first.
pub(super) fn queue(change: impl FnOnce(&mut Settings)) -> Queue<()> {
    let mut settings = Settings { max_workers: Some(2), ..Settings::default() };
    change(&mut settings);
    let mut queue = Queue::new(&settings);
    queue.worker_ready(0, Time(0));
    queue
}

pub(super) fn two_workers() -> Queue<()> {
    let mut queue = queue(|settings| settings.min_workers = 2);
    queue.worker_ready(1, Time(0));
    queue
}

pub(super) fn terms(number: u64) -> Terms {
    Terms { ticket: Ticket { number, priority: 0 }, weight: 0, submitted: NOW, deadline: Time::NEVER }
}

pub(super) fn ending(number: u64, ran: Range<Time>) -> Ending<'static> {
    Ending { number, ran, failure: None, panic: None, retry_at: None }
}

pub(super) fn offer(queue: &mut Queue<()>, number: u64) {
    offer_with(queue, number, Needs::default());
}

pub(super) fn offer_with(queue: &mut Queue<()>, number: u64, needs: Needs) {
    queue.offer(Entry { terms: terms(number), task: () }, needs, Route::default()).unwrap();
    queue.settle();
}

fn run_next(queue: &mut Queue<()>) {
    let Next::Run(job) = queue.take(0, NOW, Look::First) else { panic!("no job was ready") };
    queue.finish(0, ending(job.number, NOW..Time(1500)));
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
    let (mut queue, terms) = (queue(|_| ()), terms(0));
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
            queue.finish(0, ending(number, ran.clone()));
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
    queue.worker_exited(0, Time(3000));
    assert_eq!((queue.crew[0].ready_nanos, queue.crew[0].counts.slow), (3000, 0));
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

#[test]
fn an_allowance_covers_no_job_that_the_queue_would_refuse_or_set_its_timer_for() {
    let mut queue = queue(|settings| settings.queue.bytes = 10);
    assert!(!queue.room().spend(&Terms { deadline: NOW, ..terms(0) }));
    assert_eq!([3, 11].map(|weight| queue.room().spend_on_row(&Terms { weight, ..terms(0) }, 9)), [3, 0]);
    queue.add_due(Time(5000), Due::Refill);
    let delayed = |time| Needs { not_before: Some(Time(time)), ..Needs::default() };
    assert_eq!([4999, 5000].map(|time| queue.allowance().covers(&delayed(time))), [false, true]);
    let press = queue.stop_press();
    assert!(!queue.allowance().spend(&terms(0)));
    let later_press = queue.stop_press();
    let admits = [None, Some(press), Some(later_press)].map(|replaces| {
        queue
            .offer(Entry { terms: terms(0), task: () }, Needs::default(), Route { replaces, ..Route::default() })
            .is_ok()
    });
    assert_eq!(admits, [false, false, true]);
}

/// With one worker, which runs a job, and as many more as fit.
fn full_queue(capacity: usize, change: impl FnOnce(&mut Settings)) -> Queue<()> {
    let mut queue = queue(|settings| {
        (settings.max_workers, settings.queue.jobs) = (Some(1), capacity);
        change(settings);
    });
    offer(&mut queue, 0);
    queue.take(0, NOW, Look::First);
    (1..=capacity as u64).for_each(|number| offer(&mut queue, number));
    queue
}

#[test]
fn retry_after_is_the_time_that_the_waiting_jobs_will_take() {
    let seconds = |queue: &mut Queue<()>, later: u64| match queue.refuse_early(0, NOW.after(Duration::from_secs(later)))
    {
        Err(Error::QueueFull { retry_after }) => retry_after.as_secs(),
        other => panic!("{other:?}"),
    };
    let mut queue = full_queue(10, |_| ());
    assert_eq!([0, 2, 100].map(|later| seconds(&mut queue, later)), [1, 20, 60]);
    [4, 9].into_iter().for_each(|seconds| queue.crew[0].record_run(seconds * 1_000_000_000, false));
    assert_eq!(seconds(&mut queue, 0), 50);
    queue.finish(0, ending(0, NOW..NOW));
    offer(&mut queue, 11);
    assert_eq!(seconds(&mut queue, 0), 44);
    queue.set_paused(true);
    assert_eq!(seconds(&mut queue, 0), 60);
    let mut limited = full_queue(10, |settings| settings.rate_limit = Some(RateLimit::new(1, Duration::from_secs(4))));
    assert_eq!(seconds(&mut limited, 0), 40);
}

#[test]
fn a_job_is_refused_early_only_if_no_option_could_get_it_in() {
    let might_get_in = |(capacity, overflow)| {
        full_queue(capacity, |settings| settings.queue.overflow = overflow).refuse_early(0, NOW).is_ok()
    };
    let cases = [(1, Overflow::Reject), (1, Overflow::Wait), (1, Overflow::DropOldest), (0, Overflow::DropOldest)];
    assert_eq!(cases.map(might_get_in), [false, true, true, false]);
    let mut queue = full_queue(1, |_| ());
    queue.withdraw(terms(1).ticket, Interruption::Cancelled);
    assert!(queue.refuse_early(0, NOW).is_ok());
    offer_with(&mut queue, 2, Needs { owner: Owner::Tenant(KeyDigest::default()), ..Needs::default() });
    assert!(queue.refuse_early(0, NOW).is_ok());
    queue.cancel_all();
    assert_eq!(queue.waiting(), 0);
}

#[test]
fn a_tenant_evicts_only_from_one_that_would_still_have_as_many() {
    let tenant = |name| Needs { owner: Owner::Tenant(KeyDigest([name; 16])), ..Needs::default() };
    let mut queue = full_queue(3, |_| ());
    let admits =
        [4, 5].map(|number| queue.offer(Entry { terms: terms(number), task: () }, tenant(1), Route::default()));
    assert_eq!(admits.map(|verdict| verdict.is_ok()), [true, false]);
}

#[test]
fn after_a_late_start_was_wasted_hopeless_jobs_are_shed_but_never_the_last() {
    let mut queue = queue(|_| ());
    for (number, deadline) in (0..).zip([11_000, 13_000, 13_000, 13_000].map(Time)) {
        queue
            .offer(Entry { terms: Terms { deadline, ..terms(number) }, task: () }, Needs::default(), Route::default())
            .unwrap();
    }
    queue.take(0, Time(10_000), Look::First);
    queue.finish(0, ending(0, Time(10_000)..Time(12_000)));
    assert!(!queue.can_continue(0, Time(12_000)));
    let steps = [(); 2].map(|()| queue.take(0, Time(12_000), Look::First));
    assert_eq!(steps, [Next::Retry, Next::Run(Numbered { task: (), number: 3 })]);
}

#[test]
fn a_retiring_worker_takes_only_its_own_jobs_while_another_stays() {
    let mut queue = two_workers();
    offer(&mut queue, 0);
    offer_with(&mut queue, 1, Needs { owner: Owner::Worker(1), ..Needs::default() });
    queue.retire_worker(1);
    assert_eq!(queue.take(1, NOW, Look::First), Next::Run(Numbered { task: (), number: 1 }));
}

#[test]
fn a_worker_leaves_its_family_for_a_more_urgent_job_or_offer_unless_another_is_coming() {
    let start = |queue: &mut Queue<()>, seat: usize, priority| {
        let terms = Terms { ticket: Ticket { number: seat as u64, priority }, ..terms(0) };
        queue.offer(Entry { terms, task: () }, Needs::default(), Route::default()).unwrap();
        queue.is_wanted_elsewhere(0)
    };
    for priority in [0, 1] {
        let mut queue = two_workers();
        start(&mut queue, 0, 0);
        queue.take(0, NOW, Look::First);
        assert!(!start(&mut queue, 1, priority), "the other worker is searching");
        queue.take(1, NOW, Look::First);
        queue.set_offering(1, true);
        assert_eq!(queue.is_wanted_elsewhere(0), priority == 1);
    }
}

#[test]
fn idle_workers_retire_down_to_the_minimum_and_then_need_no_timer() {
    let mut queue = two_workers();
    queue.resize(1..=2);
    [0, 1].into_iter().for_each(|seat| _ = queue.take(seat, NOW, Look::Last));
    let due = [1500, 2000].map(|now| queue.retire_idle(Duration::from_micros(1), Time(now)));
    assert_eq!((due, queue.crew.size()), ([Time(2000), Time::NEVER], 1));
}

#[test]
fn work_calls_the_supervisor_of_a_pool_that_was_idle_and_lasts_until_the_job_ends() {
    let (mut queue, mut seen) = (full_queue(0, |_| ()), 0);
    assert_eq!([(); 2].map(|()| queue.watch_activity(&mut seen)), [true, true]);
    queue.finish(0, ending(0, NOW..NOW));
    assert!(!queue.watch_activity(&mut seen));
    queue.offer(Entry { terms: terms(1), task: () }, Needs::default(), Route::default()).unwrap();
    assert!(queue.settle().iter().any(|effect| matches!(effect, Effect::Supervise)));
}

#[test]
fn a_worker_is_hired_only_for_a_job_that_none_is_coming_for() {
    let mut queue = queue(|_| ());
    let sizes = [0, 1].map(|number| {
        offer(&mut queue, number);
        queue.crew.size()
    });
    assert_eq!(sizes, [1, 2]);
}

#[test]
fn a_seat_that_is_backing_off_goes_first_and_does_not_stand_for_the_minimum() {
    let mut queue = two_workers();
    queue.resize(1..=2);
    queue.worker_failed_to_start(0, "no", NOW);
    queue.take(1, NOW, Look::Last);
    assert_eq!((queue.retire_idle(Duration::ZERO, NOW), queue.crew.size()), (Time::NEVER, 2));
    queue.scale_to(1);
    queue.worker_backing_off(0);
    assert_eq!([0, 1].map(|seat| queue.crew[seat].duty), [Duty::Vacant, Duty::Parked]);
}

#[test]
fn with_no_capacity_a_job_needs_a_free_place_on_a_worker() {
    let admits = |needs: Needs| {
        let mut queue = two_workers();
        (queue.settings.jobs, queue.settings.async_jobs_per_worker) = (0, 2);
        let admit = |&number: &u64| {
            let verdict = queue.offer(Entry { terms: terms(number), task: () }, needs, Route::default());
            let (owner, seat) = (queue.needs_of(terms(number).ticket).owner, number as usize % 2);
            queue.take(seat, NOW, Look::First);
            verdict.is_ok() && (owner == needs.owner || seat == 1)
        };
        (0..9).take_while(admit).count()
    };
    let chosen = Needs { owner: Owner::Worker(0), owner_is_preference: true, ..Needs::default() };
    assert_eq!([Needs { is_async: true, ..Needs::default() }, chosen].map(admits), [4, 2]);
}

#[test]
fn a_family_makes_way_for_another_tenant_but_not_for_its_own() {
    let tenant = |name| Owner::Tenant(KeyDigest([name; 16]));
    let is_wanted = |owner| {
        let mut queue = queue(|settings| settings.max_workers = Some(1));
        offer_with(&mut queue, 0, Needs { owner: tenant(1), ..Needs::default() });
        queue.take(0, NOW, Look::First);
        offer_with(&mut queue, 1, Needs { owner, ..Needs::default() });
        queue.is_wanted_elsewhere(0)
    };
    assert_eq!([tenant(1), tenant(2), Owner::Shared].map(is_wanted), [false, true, true]);
}

#[test]
fn a_wait_for_room_is_a_deadlock_unless_a_delay_will_make_some() {
    for not_before in [None, Some(Time(5000))] {
        let mut queue = two_workers();
        (queue.settings.jobs, queue.settings.overflow) = (1, Overflow::Wait);
        let chained = Needs { ordering_key: Some(KeyDigest::default()), ..Needs::default() };
        offer_with(&mut queue, 0, chained);
        [0, 1].into_iter().for_each(|seat| _ = queue.take(seat, NOW, Look::Last));
        offer_with(
            &mut queue,
            1,
            if not_before.is_some() { Needs { not_before, ..Needs::default() } } else { chained },
        );
        for (number, needs) in [(2, chained), (3, Needs::default())] {
            let route = Route { can_wait: true, ..Route::default() };
            queue.offer(Entry { terms: terms(number), task: () }, needs, route).unwrap();
        }
        queue.begin_wait(0, None, Place::Job(terms(3).ticket), terms(3).ticket);
        let is_deadlock = queue.settle().iter().any(|effect| matches!(effect, Effect::Deadlock(_)));
        assert_eq!(is_deadlock, not_before.is_none());
    }
}
