//! What a pool tells its subscribers.

use std::any::Any;
use std::fmt::{self, Debug, Display};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures_lite::{Stream, StreamExt};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::broadcast;
use tokio_stream::wrappers::BroadcastStream;
use tokio_stream::wrappers::errors::BroadcastStreamRecvError;

use crate::contain::{contain_and_log, discard};
use crate::pending::block_on;
use crate::wire::Id;
use crate::{ControlError, Failure, RunningJob};

/// How many events a subscriber may fall behind before it misses some.
const BACKLOG: usize = 1024;
pub(crate) const MOST_SUBSCRIBERS: usize = 256;

/// A job's correlation id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
pub enum JobId {
    /// Made by the pool, and different from every other in the process.
    Generated(u64),
    /// Given to [`Submit::id`](crate::Submit::id).
    Supplied(Id),
}

impl Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            JobId::Generated(number) => write!(f, "#{number:x}"),
            JobId::Supplied(id) => Display::fmt(id, f),
        }
    }
}

/// Something that happened in a pool, from [`Pool::events`](crate::Pool::events) or
/// [`Pool::subscribe`](crate::Pool::subscribe).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The last job has ended, and none waits.
    Idle,
    /// The queue has reached [`Builder::queue_high`](crate::Builder::queue_high). It is not sent
    /// again until the queue has been seen below that.
    QueueHigh {
        /// Jobs that wait.
        waiting: u64,
    },
    /// The pool starts no more jobs.
    Paused,
    /// The pool starts jobs again.
    Resumed,
    /// The pool's size has changed. It counts workers that are starting, and none that is leaving.
    Scaled {
        /// The size before.
        from: usize,
        /// The size now.
        to: usize,
    },
    /// A worker has ended, or failed to start.
    WorkerExited {
        /// The worker's id.
        worker: usize,
        /// Why.
        reason: WorkerExit,
    },
    /// A job has run for [`Builder::stuck_after`](crate::Builder::stuck_after).
    JobStuck(RunningJob),
    /// A job that nobody awaits has ended: its handle was dropped, or it came by `do_send`.
    Detached {
        /// The job's type name.
        name: &'static str,
        /// Absent only for a refused job with no supplied id.
        id: Option<JobId>,
        /// What it gave.
        outcome: Result<DetachedOutput, Failure>,
    },
    /// This subscriber was too slow. The pool never waits for one.
    Lagged {
        /// How many events it has missed.
        missed: u64,
    },
}

impl actix::Message for Event {
    type Result = ();
}

/// Why a worker ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WorkerExit {
    /// It was idle, or the pool shrank.
    Retired,
    /// It was recycled or rebuilt, and another takes its place.
    Replaced,
    /// It panicked, died or could not start, and is restarted.
    Failed {
        /// What happened.
        cause: String,
    },
    /// The pool closed.
    Closed,
}

/// A detached job's output. Outputs cannot be cloned, so the first subscriber to ask gets it.
#[derive(Clone)]
pub struct DetachedOutput(Arc<Takeable>);

struct Takeable(Mutex<Option<Box<dyn Any + Send>>>);

impl DetachedOutput {
    pub(crate) fn new(output: impl Any + Send) -> Self {
        DetachedOutput(Arc::new(Takeable(Mutex::new(Some(Box::new(output))))))
    }

    /// The output, if it is a `T` and has not been taken.
    pub fn take<T: Any>(&self) -> Option<T> {
        let output = self.0.0.lock().take_if(|output| output.is::<T>())?;
        output.downcast().ok().map(|output| *output)
    }
}

impl Drop for Takeable {
    fn drop(&mut self) {
        discard(self.0.get_mut().take());
    }
}

impl Debug for DetachedOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DetachedOutput").finish_non_exhaustive()
    }
}

/// A stream of a pool's [`Event`]s, which ends when the pool has closed.
#[derive(Debug)]
pub struct Events(BroadcastStream<Event>);

impl Events {
    /// Blocks this thread until the next event, or the end.
    pub fn wait(&mut self) -> Option<Event> {
        block_on(self.next())
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        let lagged = |BroadcastStreamRecvError::Lagged(missed)| Event::Lagged { missed };
        self.0.poll_next(cx).map(|received| received.map(|event| event.unwrap_or_else(lagged)))
    }
}

#[derive(Default)]
enum Channel {
    /// Its buffer is not made until someone subscribes.
    #[default]
    Unused,
    Open(broadcast::Sender<Event>),
    Closed,
}

#[derive(Default)]
pub(crate) struct Announcer {
    has_had_subscribers: AtomicBool,
    channel: Mutex<Channel>,
}

impl Announcer {
    pub(crate) fn subscribe(&self) -> Result<Events, ControlError> {
        let mut channel = self.channel.lock();
        if let Channel::Unused = *channel {
            *channel = Channel::Open(broadcast::Sender::new(BACKLOG));
            self.has_had_subscribers.store(true, Ordering::Release);
        }
        match &*channel {
            Channel::Open(sender) if sender.receiver_count() < MOST_SUBSCRIBERS => {
                Ok(Events(sender.subscribe().into()))
            }
            Channel::Open(_) => Err(ControlError::TooManySubscribers),
            Channel::Unused | Channel::Closed => Err(ControlError::Closed),
        }
    }

    #[inline]
    pub(crate) fn announce(&self, event: impl FnOnce() -> Event) {
        if !self.has_had_subscribers.load(Ordering::Acquire) {
            return;
        }
        let sender = match &*self.channel.lock() {
            Channel::Open(sender) if sender.receiver_count() > 0 => sender.clone(),
            _ => return,
        };
        // Sending wakes subscribers, and their wakers are user code.
        contain_and_log(|| drop(sender.send(event())));
    }

    pub(crate) fn close(&self) {
        let channel = std::mem::replace(&mut *self.channel.lock(), Channel::Closed);
        discard(channel);
    }
}
