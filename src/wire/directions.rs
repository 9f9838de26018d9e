//! What one process of this crate tells another about a job, in an envelope's `with` field.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Id;
use crate::ledger::KeyDigest;
use crate::submit::Options;
use crate::{Job, Submit};

/// What a job in a worker process is told by its context.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(from = "(u64, u32, usize)", into = "(u64, u32, usize)")]
pub(crate) struct Origin {
    pub(crate) number: u64,
    pub(crate) attempt: u32,
    pub(crate) worker: usize,
}

impl From<(u64, u32, usize)> for Origin {
    fn from((number, attempt, worker): (u64, u32, usize)) -> Self {
        Origin { number, attempt, worker }
    }
}

impl From<Origin> for (u64, u32, usize) {
    fn from(origin: Origin) -> Self {
        (origin.number, origin.attempt, origin.worker)
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Directions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) id: Option<Id>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) origin: Option<Origin>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) options: Option<Box<Forwarded>>,
    /// In a result from a worker process, which alone can tell the job's time from the crossing's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) run_ns: Option<u64>,
}

/// The options that the pool which runs a job must apply, for them to hold across its clients.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Forwarded {
    key: Option<KeyDigest>,
    release_key: bool,
    tenant: Option<KeyDigest>,
    ordering_key: Option<KeyDigest>,
    delay: Duration,
    run_timeout: Option<Duration>,
    worker: Option<usize>,
}

impl Forwarded {
    fn unless_empty(self) -> Option<Box<Self>> {
        (self != Forwarded::default()).then(|| Box::new(self))
    }
}

impl Directions {
    /// A key is freed by a failure that `will_be_retried`, or the next attempt would find it spent.
    pub(crate) fn forward<J: Job>(&mut self, options: &Options<J>, will_be_retried: bool, is_first_attempt: bool) {
        let key = options.keying.scoped().ok().flatten().map(|(_, digest)| digest);
        let forwarded = Forwarded {
            key,
            release_key: key.is_some() && (options.keying.release_on_failure || will_be_retried),
            tenant: options.tenant,
            ordering_key: options.ordering_key,
            delay: if is_first_attempt { options.delay } else { Duration::ZERO },
            run_timeout: options.run_timeout,
            worker: options.worker,
        };
        self.options = forwarded.unless_empty();
    }

    /// The options that the replica which takes a durable job applies. Redis sees to the rest.
    pub(crate) fn durable<J: Job>(options: &Options<J>) -> Self {
        let forwarded = Forwarded { tenant: options.tenant, run_timeout: options.run_timeout, ..Forwarded::default() };
        Directions { options: forwarded.unless_empty(), ..Directions::default() }
    }

    pub(super) fn apply<J>(self, mut submit: Submit<J>) -> Submit<J>
    where
        J: Job<Output: Serialize + DeserializeOwned> + Serialize,
    {
        if self.id.is_some() || self.origin.is_some() {
            (submit.options().id, submit.options().origin) = (self.id, self.origin);
        }
        let Some(forwarded) = self.options else { return submit };
        let Forwarded { key, release_key, tenant, ordering_key, delay, run_timeout, worker } = *forwarded;
        let options = submit.options();
        (options.tenant, options.ordering_key, options.worker) = (tenant, ordering_key, worker);
        (options.delay, options.run_timeout, options.keying.release_on_failure) = (delay, run_timeout, release_key);
        if key.is_some() { submit.key_digest(key) } else { submit }
    }
}
