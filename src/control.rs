//! Changing a pool's size while it runs, by method or by message.

use std::ops::RangeInclusive;

use actix::Recipient;
use futures_lite::StreamExt;

use crate::Event;
use crate::engine::{Engine, SharedTask};
use crate::event::MOST_SUBSCRIBERS;
use crate::queue::{Phase, Queue};
use crate::settings::MOST_WORKERS;

/// Why a pool did not do as it was told.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// The pool is closing or has closed.
    #[error("the pool is closed")]
    Closed,
    /// The range is empty, or lets the pool have no worker or too many.
    #[error("{0:?} is not a range of workers: it must have min ≤ max, and max from 1 to {MOST_WORKERS}")]
    BadSize(RangeInclusive<usize>),
    /// There is no worker with this id, or it is already retiring.
    #[error("there is no worker {0}")]
    NoSuchWorker(usize),
    /// The pool has as many subscribers as it takes.
    #[error("the pool already has {MOST_SUBSCRIBERS} subscribers")]
    TooManySubscribers,
}

fn while_open<R>(
    engine: &Engine,
    change: impl FnOnce(&mut Queue<SharedTask>) -> Result<R, ControlError>,
) -> Result<R, ControlError> {
    engine.update(|queue| if queue.phase() == Phase::Open { change(queue) } else { Err(ControlError::Closed) })
}

fn check(workers: RangeInclusive<usize>) -> Result<RangeInclusive<usize>, ControlError> {
    if workers.is_empty() || !(1..=MOST_WORKERS).contains(workers.end()) {
        Err(ControlError::BadSize(workers))
    } else {
        Ok(workers)
    }
}

pub(crate) fn resize(engine: &Engine, workers: RangeInclusive<usize>) -> Result<(), ControlError> {
    while_open(engine, |queue| check(workers).map(|workers| queue.resize(workers)))
}

pub(crate) fn add_worker(engine: &Engine) -> Result<usize, ControlError> {
    while_open(engine, |queue| check(0..=queue.crew().size() + 1).map(|_| queue.add_worker()))
}

pub(crate) fn retire_worker(engine: &Engine, id: usize) -> Result<(), ControlError> {
    while_open(engine, |queue| {
        if !queue.has_worker(id) {
            return Err(ControlError::NoSuchWorker(id));
        }
        if !queue.can_spare_a_worker() {
            return Err(ControlError::BadSize(0..=0));
        }
        queue.retire_worker(id);
        Ok(())
    })
}

pub(crate) fn restart_worker(engine: &Engine, id: usize) -> Result<(), ControlError> {
    while_open(engine, |queue| {
        queue.has_worker(id).then(|| queue.replace_worker(id)).ok_or(ControlError::NoSuchWorker(id))
    })
}

pub(crate) fn subscribe(engine: &Engine, recipient: Recipient<Event>) -> Result<(), ControlError> {
    let mut events = engine.announcer.subscribe()?;
    let runtime = engine.runtime.lock().clone().ok_or(ControlError::Closed)?;
    let relay = async move {
        while let Some(event) = events.next().await
            && recipient.send(event).await.is_ok()
        {}
    };
    engine.tasks.spawn_on(relay, &runtime);
    Ok(())
}
