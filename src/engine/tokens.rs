//! Cancellation by a token that many jobs share.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::{Departure, Engine};
use crate::queue::Place;

/// Stays registered with the token until it is dropped.
pub(super) type TokenWatch = Pin<Box<WaitForCancellationFutureOwned>>;

struct OnCancel {
    engine: Arc<Engine>,
    place: Place,
}

impl Wake for OnCancel {
    /// Leaves the work to the Scheduler, because a parent token is locked while its child wakes
    /// this, and ending a job may drop tokens.
    fn wake(self: Arc<Self>) {
        self.engine.cancelled_by_token.lock().push(self.place);
        self.engine.scheduler_bell.ring();
    }
}

impl Engine {
    pub(super) fn watch_token(&self, token: &CancellationToken, place: Place) -> TokenWatch {
        let waker = Waker::from(Arc::new(OnCancel { engine: self.shared(), place }));
        let mut watch = Box::pin(token.clone().cancelled_owned());
        if watch.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
        watch
    }

    pub(crate) fn act_on_tokens(&self) {
        let places = mem::take(&mut *self.cancelled_by_token.lock());
        places.into_iter().for_each(|place| self.leave(place, Departure::Cancelled));
    }
}
