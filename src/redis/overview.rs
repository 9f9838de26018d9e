//! What the replicas share, for the dashboard and the metrics.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use serde::Serialize;

use super::operation::{Operation, number};
use super::{DurableId, Shared};
use crate::Error;

/// A scrape must answer at once, so after this it makes do with the last figures.
const TIME_FOR_A_SCRAPE: Duration = Duration::from_millis(250);

/// The counts that a pool's replicas share, from [`DurableQueue::stats`](crate::DurableQueue::stats).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SharedStats {
    /// Durable jobs that wait for a replica.
    pub ready: u64,
    /// Durable jobs that wait for the end of a delay or a backoff.
    pub delayed: u64,
    /// Durable jobs that a replica has taken.
    pub leased: u64,
    /// Dead letters.
    pub dead: u64,
    /// Keys, durable jobs and their outcomes, which together count toward [`max_keys`](crate::Builder::max_keys).
    pub keys: u64,
    /// The host and the process id of each replica that is connected.
    pub replicas: Vec<String>,
}

/// A durable job that has been given up on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeadLetter {
    /// For [`DurableQueue::retry_dead_letter`](crate::DurableQueue::retry_dead_letter).
    pub id: DurableId,
    /// Its registered name and its version, as `name@1`.
    pub job: String,
    /// The number of its last attempt.
    pub attempts: u32,
    /// The [code](Error::code) of its last error.
    pub code: String,
    /// That error's text, shortened if it is long.
    pub message: String,
    /// How long ago it was given up on.
    pub age: Duration,
}

impl Shared {
    pub(crate) fn overview(&self) -> impl Future<Output = Result<SharedStats, Error>> + use<> {
        let reply = self.call(Operation::new("overview"));
        async {
            let mut reply = reply.await?;
            let [ready, delayed, leased, dead, keys] = std::array::from_fn(|_| reply.number().unwrap_or(0));
            let mut replicas: Vec<_> = std::iter::from_fn(|| reply.has_more().then(|| reply.text())).collect();
            replicas.sort();
            Ok(SharedStats { ready, delayed, leased, dead, keys, replicas })
        }
    }

    pub(crate) fn dead_letters(&self, most: usize) -> impl Future<Output = Result<Vec<DeadLetter>, Error>> + use<> {
        let reply = self.call(Operation::new("dead_letters").with(number(most.min(1 << 30))));
        async {
            let (mut reply, mut letters) = (reply.await?, Vec::new());
            while reply.has_more() {
                let (id, job, attempts) = (DurableId(reply.id()), reply.text(), reply.number().unwrap_or(0));
                let (code, message, age) = (reply.text(), reply.text(), reply.duration().unwrap_or_default());
                letters.push(DeadLetter { id, job, attempts, code, message, age });
            }
            Ok(letters)
        }
    }

    /// The latest figures, and whether they are fresh. It blocks for a moment.
    pub(crate) fn scrape(self: &Arc<Self>) -> (SharedStats, bool) {
        let (overview, (sender, fresh)) = (self.overview(), mpsc::channel());
        self.runtime.spawn(async move { sender.send(overview.await) });
        match fresh.recv_timeout(TIME_FOR_A_SCRAPE) {
            Ok(Ok(fresh)) => {
                self.last_overview.lock().clone_from(&fresh);
                (fresh, true)
            }
            _ => (self.last_overview.lock().clone(), false),
        }
    }
}
