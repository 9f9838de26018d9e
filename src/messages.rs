//! The methods of [`Pool`](crate::Pool) as messages to the pool address, for code that holds only
//! an `Addr` or a `Recipient`. They take effect in order with the jobs sent there.

use std::ops::RangeInclusive;
use std::time::Duration;

use actix::{Message, Recipient};

use crate::batch::{Outcomes, WorkerOutcomes};
use crate::{ControlError, DrainTimeout, Event, Job, PressWorkers, Stats, Submit};

macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident $(($field:ty))? -> $result:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name $((pub $field))?;

        impl Message for $name {
            type Result = $result;
        }
    )*};
}

messages! {
    /// See [`Pool::pause`](crate::Pool::pause).
    Pause -> ();
    /// See [`Pool::resume`](crate::Pool::resume).
    Resume -> ();
    /// See [`Pool::cancel_all`](crate::Pool::cancel_all).
    CancelAll -> ();
    /// See [`Pool::resize`](crate::Pool::resize).
    Resize(RangeInclusive<usize>) -> Result<(), ControlError>;
    /// See [`Pool::add_worker`](crate::Pool::add_worker).
    AddWorker -> Result<usize, ControlError>;
    /// See [`Pool::retire_worker`](crate::Pool::retire_worker).
    RetireWorker(usize) -> Result<(), ControlError>;
    /// See [`Pool::restart_worker`](crate::Pool::restart_worker).
    RestartWorker(usize) -> Result<(), ControlError>;
    /// See [`Pool::subscribe`](crate::Pool::subscribe).
    Subscribe(Recipient<Event>) -> Result<(), ControlError>;
    /// See [`Pool::stats`](crate::Pool::stats).
    GetStats -> Stats;
    /// See [`Pool::drain`](crate::Pool::drain). It holds the timeout.
    Drain(Duration) -> Result<(), DrainTimeout>;
    /// Begins a [`Pool::close`](crate::Pool::close) with this grace, and is answered at once.
    Close(Duration) -> ();
}

/// See [`Pool::send_batch`](crate::Pool::send_batch).
#[derive(Debug)]
pub struct Batch<J: Job>(pub Vec<Submit<J>>);

impl<J: Job> Message for Batch<J> {
    type Result = Outcomes<J>;
}

/// See [`Pool::broadcast`](crate::Pool::broadcast).
#[derive(Debug)]
pub struct Broadcast<J>(pub J);

impl<J: Job> Message for Broadcast<J> {
    type Result = WorkerOutcomes<J>;
}

/// See [`Pool::stop_the_press`](crate::Pool::stop_the_press).
#[derive(Debug)]
pub struct StopThePress<J: Job>(pub PressWorkers, pub Vec<Submit<J>>);

impl<J: Job> Message for StopThePress<J> {
    type Result = Outcomes<J>;
}
