//! Several jobs in one admission: batches, broadcasts and stopping the press.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::contain::{contain, discard};
use crate::engine::{Admission, Engine, Grouped, Slot, Taken};
use crate::error::Outcome;
use crate::queue::Route;
use crate::{Error, Job, Pending, Reply, Submit, clock};

/// A batch sleeps until the last of so many jobs has ended, so that it is not woken for each.
const AWAITED_TOGETHER: usize = 512;

pub(crate) type Outcomes<J> = Vec<Outcome<<J as Job>::Output, <J as Job>::Error>>;
pub(crate) type WorkerOutcomes<J> = BTreeMap<usize, Outcome<<J as Job>::Output, <J as Job>::Error>>;
type Admissions<J> = Vec<Admission<J, Slot<<J as Job>::Output, <J as Job>::Error>>>;

/// What [`Pool::stop_the_press`](crate::Pool::stop_the_press) does with the workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PressWorkers {
    /// They keep their state.
    Keep,
    /// Each is replaced, with fresh state, before it runs another job.
    Rebuild,
}

pub(crate) fn admit<J: Job>(engine: &Engine, jobs: impl Iterator<Item = Submit<J>>, route: Route) -> Admissions<J> {
    let (now, mut workers) = (clock::now(), None);
    let mut admissions: Vec<_> = jobs.map(|submit| engine.prepare(submit, Slot::new(), now, &mut workers)).collect();
    engine.admit_all(&mut admissions, route);
    admissions
}

pub(crate) fn send<J: Job>(
    engine: &Arc<Engine>,
    jobs: impl Iterator<Item = Submit<J>>,
    route: Route,
) -> Pending<Outcomes<J>> {
    if !route.can_wait {
        return outcomes(engine, admit(engine, jobs, route), route);
    }
    match engine.admit_group(jobs, route) {
        Ok(group) => Pending::new(collect(group.len(), group, Grouped::take)),
        Err(jobs) => outcomes(engine, admit(engine, jobs, route), route),
    }
}

async fn collect<J, T, E>(len: usize, mut jobs: J, take: impl Fn(&mut J, usize) -> Taken<T, E>) -> Vec<Outcome<T, E>> {
    let mut outcomes = Vec::with_capacity(len);
    while outcomes.len() < len {
        let last = len.min(outcomes.len() + AWAITED_TOGETHER) - 1;
        let last_outcome = match take(&mut jobs, last) {
            Ok(outcome) => outcome,
            Err(reply) => reply.await,
        };
        for index in outcomes.len()..last {
            match take(&mut jobs, index) {
                Ok(outcome) => outcomes.push(outcome),
                Err(reply) => outcomes.push(reply.await),
            }
        }
        outcomes.push(last_outcome);
    }
    outcomes
}

fn outcomes<J: Job>(engine: &Arc<Engine>, admissions: Admissions<J>, route: Route) -> Pending<Outcomes<J>> {
    let mut replies: Vec<_> = admissions.into_iter().map(|admission| Some(Reply::of(engine, admission))).collect();
    if !route.can_wait {
        // It came by `do_send`.
        replies.drain(..).flatten().for_each(Reply::detach);
    }
    Pending::new(collect(replies.len(), replies, |replies, index| {
        Err(replies[index].take().expect("it is taken once"))
    }))
}

pub(crate) fn broadcast<J: Job + Clone>(engine: &Arc<Engine>, job: J, route: Route) -> Pending<WorkerOutcomes<J>> {
    let workers: Vec<usize> = engine.update(|queue| {
        let seats = queue.crew().seats();
        (0..seats.len()).filter(|&id| seats[id].is_addressable()).collect()
    });
    // This may be the Scheduler's thread. If one copy cannot be made, no worker runs any.
    let copy = |&id: &usize| Submit::new(job.clone()).worker(id).priority(i32::MAX);
    let copies = contain(|| workers.iter().map(copy).collect::<Vec<_>>());
    discard(job);
    match copies.map(|copies| send(engine, copies.into_iter(), route)) {
        Ok(outcomes) => Pending::new(async { workers.into_iter().zip(outcomes.await).collect() }),
        Err(message) => Pending::new(async move {
            workers.into_iter().map(|id| (id, Err(Error::Panicked { message: message.clone() }))).collect()
        }),
    }
}

pub(crate) fn stop_the_press<J: Job>(
    engine: &Arc<Engine>,
    workers: PressWorkers,
    replacement: impl Iterator<Item = Submit<J>>,
    route: Route,
) -> Pending<Outcomes<J>> {
    // Collected first, so that no code of the caller's can panic while the press is stopped.
    let replacement: Vec<_> = replacement.collect();
    let press = engine.update(|queue| {
        if workers == PressWorkers::Rebuild {
            queue.replace_workers();
        }
        queue.stop_press()
    });
    let admissions = admit(engine, replacement.into_iter(), Route { replaces: Some(press), ..route });
    engine.update(|queue| queue.restart_press());
    outcomes(engine, admissions, route)
}
