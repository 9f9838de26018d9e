//! A job together with its options.

use std::any::type_name;
use std::fmt::{self, Debug};
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ledger::{Fingerprint, KeyDigest};
use crate::wire::stored;
use crate::{Error, Job};

/// A job with its options, for [`Pool::send`](crate::Pool::send) or as a message to
/// [`Pool::address`](crate::Pool::address).
#[must_use = "a job does nothing until it is sent to a pool"]
pub struct Submit<J: Job> {
    pub(crate) job: J,
    pub(crate) options: Options<J::Output>,
}

pub(crate) struct Options<T> {
    pub(crate) priority: Option<i32>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) weight: usize,
    /// Boxed, so that a job without a key stays small.
    pub(crate) keying: Option<Box<Keying<T>>>,
}

pub(crate) struct Keying<T> {
    pub(crate) key: Option<Result<Key<T>, Error>>,
    pub(crate) scope: Option<KeyDigest>,
    pub(crate) release_on_failure: bool,
}

pub(crate) struct Key<T> {
    pub(crate) digest: KeyDigest,
    pub(crate) fingerprint: Fingerprint,
    /// Captured here, where the serde bounds are known, so that plain jobs need none.
    pub(crate) store: fn(&T) -> Result<Bytes, Error>,
    pub(crate) replay: fn(&Bytes) -> Result<T, Error>,
}

impl<J: Job> Submit<J> {
    /// The job with the pool's default priority, no timeout and no key.
    pub fn new(job: J) -> Self {
        let options = Options { priority: None, timeout: None, weight: job.weight(), keying: None };
        Submit { job, options }
    }

    /// Higher runs first. Jobs of equal priority run in order of arrival.
    pub fn priority(mut self, priority: i32) -> Self {
        self.options.priority = Some(priority);
        self
    }

    /// Gives up with `timeout` this long after admission. A job that is still waiting then never
    /// starts; one that runs sees [`JobContext::is_cancelled`](crate::JobContext::is_cancelled).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Runs the job at most once for this key. A repeat joins the job while it waits or runs, and
    /// gets its stored output afterwards. The same key with another job type or payload is
    /// `key_reused`.
    ///
    /// A job that never started frees its key. One that started and failed keeps it, and repeats
    /// get `key_spent`. A timeout or a dropped future releases that caller only: the job is
    /// cancelled when it is still waiting and no caller is left.
    pub fn idempotency_key(mut self, key: impl AsRef<[u8]>) -> Self
    where
        J: Serialize,
        J::Output: Serialize + DeserializeOwned,
    {
        let key = match key.as_ref() {
            // Usually a missing header, which would make strangers share one key.
            [] => Err("it is empty".to_owned()),
            key => Fingerprint::of(&self.job).map_err(|error| error.to_string()).map(|fingerprint| Key {
                digest: KeyDigest::of(key),
                fingerprint,
                store: stored::output,
                replay: stored::replay,
            }),
        };
        self.keying().key = Some(key.map_err(|cause| Error::BadKey { cause }));
        self
    }

    /// Keeps the key apart from the same key in other scopes. Give the user's id here whenever
    /// keys come from clients, so that one user's output is never replayed to another.
    pub fn key_scope(self, scope: impl AsRef<[u8]>) -> Self {
        self.key_scope_digest(KeyDigest::of(scope.as_ref()))
    }

    pub(crate) fn key_scope_digest(mut self, scope: KeyDigest) -> Self {
        self.keying().scope = Some(scope);
        self
    }

    /// Frees the key if the job starts and then fails, panics or is cancelled, so that a retry
    /// runs it again. For jobs whose failed runs leave no effects.
    pub fn release_key_on_failure(mut self) -> Self {
        self.keying().release_on_failure = true;
        self
    }

    /// The job, without its options.
    pub fn into_job(self) -> J {
        self.job
    }

    fn keying(&mut self) -> &mut Keying<J::Output> {
        self.options
            .keying
            .get_or_insert_with(|| Box::new(Keying { key: None, scope: None, release_on_failure: false }))
    }
}

impl<J: Job> From<J> for Submit<J> {
    fn from(job: J) -> Self {
        Submit::new(job)
    }
}

impl<J: Job> actix::Message for Submit<J> {
    type Result = Result<J::Output, Error<J::Error>>;
}

impl<J: Job> Debug for Submit<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submit")
            .field("job", &type_name::<J>())
            .field("priority", &self.options.priority)
            .field("timeout", &self.options.timeout)
            .finish_non_exhaustive()
    }
}

/// A refusal from [`Pool::submit`](crate::Pool::submit), which hands the job back.
///
/// `?` turns it into an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Refused<J: Job> {
    /// Why the job was refused.
    pub error: Error,
    /// The job with its options, ready to be submitted again.
    pub submit: Box<Submit<J>>,
}

impl<J: Job> Debug for Refused<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).field("submit", &self.submit).finish()
    }
}

impl<J: Job, E> From<Refused<J>> for Error<E> {
    fn from(refused: Refused<J>) -> Self {
        refused.error.widen()
    }
}
