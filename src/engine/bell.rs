//! Tells an actor to look at the shared state, however long its mailbox is.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};

use atomic_waker::AtomicWaker;

use crate::sync::atomic::{AtomicBool, Ordering};

#[derive(Default)]
pub(crate) struct Bell {
    rung: AtomicBool,
    waker: AtomicWaker,
}

impl Bell {
    pub(crate) fn ring(&self) {
        self.rung.store(true, Ordering::Release);
        self.waker.wake();
    }

    pub(crate) async fn rung(&self) {
        poll_fn(|cx| if self.has_rung(cx) { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// Whether the bell has rung since the last call. The next ring wakes `cx`.
    pub(crate) fn has_rung(&self, cx: &Context<'_>) -> bool {
        self.waker.register(cx.waker());
        self.rung.swap(false, Ordering::Acquire)
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
