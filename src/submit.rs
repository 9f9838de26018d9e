//! A job together with its options.

use std::any::type_name;
use std::fmt::{self, Debug};
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use crate::clock::Time;
use crate::ledger::{Fingerprint, KeyDigest};
use crate::wire::{Id, Origin, stored};
use crate::{Async, AsyncJob, Error, Job, Retry};

/// A job with its options, for [`Pool::send`](crate::Pool::send) or as a message to
/// [`Pool::address`](crate::Pool::address).
#[must_use = "a job does nothing until it is sent to a pool"]
pub struct Submit<J: Job> {
    pub(crate) job: J,
    pub(crate) basics: Basics,
    /// Boxed, so that a job without any stays small.
    pub(crate) options: Option<Box<Options<J>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Basics {
    pub(crate) priority: Option<i32>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) weight: usize,
}

impl Basics {
    #[inline]
    pub(crate) fn deadline(&self, now: Time) -> Time {
        self.timeout.map_or(Time::NEVER, |timeout| now.after(timeout))
    }
}

pub(crate) struct Options<J: Job> {
    pub(crate) span: Span,
    pub(crate) id: Option<Id>,
    pub(crate) keying: Keying<J::Output>,
    /// With the job's `Clone`, which a plain job need not have.
    pub(crate) retry: Option<(Retry<J::Error>, Duplicate<J>)>,
    pub(crate) token: Option<CancellationToken>,
    pub(crate) delay: Duration,
    pub(crate) run_timeout: Option<Duration>,
    pub(crate) tenant: Option<KeyDigest>,
    pub(crate) ordering_key: Option<KeyDigest>,
    pub(crate) worker: Option<usize>,
    /// Set in a worker process.
    pub(crate) origin: Option<Origin>,
    /// These two are set for a durable job.
    pub(crate) earlier_attempts: u32,
    pub(crate) gate: Option<Gate>,
}

/// Asked just before the job starts, on its worker.
pub(crate) type Gate = Box<dyn Fn() -> Result<(), Error> + Send + Sync>;

type Duplicate<J> = fn(&J) -> J;

impl<J: Job> Default for Options<J> {
    fn default() -> Self {
        Options {
            span: Span::none(),
            id: None,
            keying: Keying { key: None, scope: None, release_on_failure: false },
            retry: None,
            token: None,
            delay: Duration::ZERO,
            run_timeout: None,
            tenant: None,
            ordering_key: None,
            worker: None,
            origin: None,
            earlier_attempts: 0,
            gate: None,
        }
    }
}

impl<J: Job> Options<J> {
    #[inline(never)]
    fn for_current_span() -> Option<Box<Self>> {
        Some(Span::current())
            .filter(|span| !span.is_none())
            .map(|span| Box::new(Options { span, ..Options::default() }))
    }
}

pub(crate) struct Keying<T> {
    pub(crate) key: Option<Result<Key<T>, Error>>,
    pub(crate) scope: Option<KeyDigest>,
    pub(crate) release_on_failure: bool,
}

impl<T> Keying<T> {
    /// The key, and its digest within its scope.
    pub(crate) fn scoped(&self) -> Result<Option<(&Key<T>, KeyDigest)>, Error> {
        let key = self.key.as_ref().map(|key| key.as_ref().map_err(Error::clone)).transpose()?;
        Ok(key.map(|key| (key, self.scope.map_or(key.digest, |scope| key.digest.within(scope)))))
    }
}

pub(crate) struct Key<T> {
    pub(crate) digest: KeyDigest,
    pub(crate) fingerprint: Fingerprint,
    /// Captured here, where the serde bounds are known, so that plain jobs need none.
    pub(crate) store: fn(&T) -> Result<Bytes, Error>,
    pub(crate) replay: fn(&Bytes) -> Result<T, Error>,
}

impl<J: Job> Submit<J> {
    /// The job with the pool's default priority and no other options. It will run in the
    /// `tracing` span that is current here.
    #[inline(always)]
    pub fn new(job: J) -> Self {
        let options = if tracing::dispatcher::has_been_set() { Options::for_current_span() } else { None };
        Submit { basics: Basics { priority: None, timeout: None, weight: job.weight() }, job, options }
    }

    /// Higher runs first. Jobs of equal priority run in order of arrival.
    pub fn priority(mut self, priority: i32) -> Self {
        self.basics.priority = Some(priority);
        self
    }

    /// Gives up with `timeout` this long after admission. A job that is still waiting then never
    /// starts; one that runs sees [`JobContext::is_cancelled`](crate::JobContext::is_cancelled).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.basics.timeout = Some(timeout);
        self
    }

    /// The bytes that the job holds while it waits, in place of [`Job::weight`]. A closure or a
    /// [`Map`](crate::Map) otherwise weighs nothing.
    pub fn weight(mut self, bytes: usize) -> Self {
        self.basics.weight = bytes;
        self
    }

    /// As [`timeout`](Self::timeout), but counts from the job's start, however long it waited.
    pub fn run_timeout(mut self, timeout: Duration) -> Self {
        self.options().run_timeout = Some(timeout);
        self
    }

    /// Cancels the job, as [`JobHandle::cancel`](crate::JobHandle::cancel) does, when `token` is
    /// cancelled. If it already is, the job is refused with `cancelled`.
    pub fn cancel_on(mut self, token: &CancellationToken) -> Self {
        self.options().token = Some(token.clone());
        self
    }

    /// Starts the job no sooner than this long after admission. Meanwhile it has a place in the
    /// queue, and its timeout counts.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.options().delay = delay;
        self
    }

    /// Runs a clone of the job again if it fails. The timeout covers all attempts together.
    pub fn retry(mut self, retry: Retry<J::Error>) -> Self
    where
        J: Clone,
    {
        self.options().retry = Some((retry, J::clone));
        self
    }

    /// Shares the pool fairly among tenants. They take turns at the workers, and priority orders
    /// only a tenant's own jobs. In a full queue, a tenant evicts from one that has more waiting.
    /// Jobs with no tenant count as one.
    pub fn tenant(mut self, tenant: impl AsRef<[u8]>) -> Self {
        self.options().tenant = Some(KeyDigest::of(tenant.as_ref()));
        self
    }

    /// Jobs with the same ordering key run one at a time, in order of arrival whatever their
    /// priority. Each waits for the one before to end, retries included.
    pub fn ordering_key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.options().ordering_key = Some(KeyDigest::of(key.as_ref()));
        self
    }

    /// Runs the job on this worker only. It is refused with `no_such_worker` if there is none,
    /// and with `queue_full` past [`Builder::worker_capacity`](crate::Builder::worker_capacity).
    pub fn worker(mut self, id: usize) -> Self {
        self.options().worker = Some(id);
        self
    }

    /// Supplies the job's correlation id, in place of a generated one. An id that is in flight in
    /// this pool is refused with `duplicate_id`.
    pub fn id(mut self, id: impl Into<Id>) -> Self {
        self.options().id = Some(id.into());
        self
    }

    /// Runs the job at most once for this key. A repeat joins the job while it waits or runs, and
    /// gets its stored output afterwards. The same key with another job type or payload is
    /// `key_reused`.
    ///
    /// A job that never started frees its key. One that started and failed keeps it, and repeats
    /// get `key_spent`. A timeout or a dropped future releases that caller only: the job is
    /// cancelled when it is still waiting and no caller is left.
    pub fn idempotency_key(self, key: impl AsRef<[u8]>) -> Self
    where
        J: Serialize,
        J::Output: Serialize + DeserializeOwned,
    {
        self.key_digest(Some(key.as_ref()).filter(|key| !key.is_empty()).map(KeyDigest::of))
    }

    /// `None` is an empty key.
    pub(crate) fn key_digest(mut self, digest: Option<KeyDigest>) -> Self
    where
        J: Serialize,
        J::Output: Serialize + DeserializeOwned,
    {
        let key = match digest {
            // Usually a missing header, which would make strangers share one key.
            None => Err("it is empty".to_owned()),
            Some(digest) => Fingerprint::of_value(&self.job)
                .map_err(|error| error.to_string())
                .map(|fingerprint| Key { digest, fingerprint, store: stored::output, replay: stored::replay }),
        };
        self.options().keying.key = Some(key.map_err(|cause| Error::BadKey { cause }));
        self
    }

    /// Keeps the key apart from the same key in other scopes. Give the user's id here whenever
    /// keys come from clients, so that one user's output is never replayed to another.
    pub fn key_scope(self, scope: impl AsRef<[u8]>) -> Self {
        self.key_scope_digest(KeyDigest::of(scope.as_ref()))
    }

    pub(crate) fn key_scope_digest(mut self, scope: KeyDigest) -> Self {
        self.options().keying.scope = Some(scope);
        self
    }

    /// Frees the key if the job starts and then fails, panics or is cancelled, so that a retry
    /// runs it again. For jobs whose failed runs leave no effects.
    pub fn release_key_on_failure(mut self) -> Self {
        self.options().keying.release_on_failure = true;
        self
    }

    /// The job, without its options.
    pub fn into_job(self) -> J {
        self.job
    }

    pub(crate) fn options(&mut self) -> &mut Options<J> {
        self.options.get_or_insert_default()
    }
}

impl<J: AsyncJob> Submit<Async<J>> {
    /// As [`Submit::new`], for an [`AsyncJob`].
    pub fn new_async(job: J) -> Self {
        Submit::new(Async(job))
    }
}

impl<J: Job> From<J> for Submit<J> {
    #[inline(always)]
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
            .field("priority", &self.basics.priority)
            .field("timeout", &self.basics.timeout)
            .finish_non_exhaustive()
    }
}

/// A refusal from [`Pool::submit`](crate::Pool::submit), which hands the job back.
///
/// `?` turns it into an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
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
