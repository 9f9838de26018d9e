//! Submitting jobs durably, and finding them again by id.

use std::any::type_name;
use std::convert::Infallible;
use std::fmt::{self, Debug, Display};
use std::marker::PhantomData;
use std::num::ParseIntError;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Serialize, Serializer};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::operation::{Operation, Record, millis, number};
use super::{DeadLetter, Shared, SharedStats, replica};
use crate::contain::contain;
use crate::engine::Engine;
use crate::error::Outcome;
use crate::ledger::{Fingerprint, KeyDigest};
use crate::wire::{Codec, Directions, Envelope, Frame, Incoming, Limits, SubmitEnvelope, bad_frame, stored};
use crate::{Error, Job, Pending, Pool, Submit};

/// Names a durable job on every replica. As text it is 32 hexadecimal digits. It is random, unless the
/// job has an idempotency key, which then determines it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DurableId(pub(crate) KeyDigest);

impl Display for DurableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0.0))
    }
}

impl Debug for DurableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl FromStr for DurableId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        u128::from_str_radix(text.trim(), 16).map(|id| DurableId(KeyDigest(id.to_be_bytes())))
    }
}

impl Serialize for DurableId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A job that is ready to be stored.
pub(crate) struct Enqueue {
    id: KeyDigest,
    operation: Operation,
}

impl Enqueue {
    /// The outcome will be in `codec` too. `id` is for a job with no key.
    pub(crate) fn new<J: Job>(engine: &Engine, submit: &Submit<J>, id: KeyDigest, codec: Codec) -> Result<Self, Error> {
        let portable =
            engine.jobs.portable::<J>().ok_or(Error::<Infallible>::Unregistered { name: type_name::<J>() })?;
        let (defaults, basics) = (Default::default(), submit.basics);
        let options = submit.options.as_deref().unwrap_or(&defaults);
        let retry = options.retry.as_ref().map(|(retry, _)| retry);
        let local_only = [
            ("a retry's predicate", retry.is_some_and(|retry| retry.predicate.is_some())),
            ("a cancellation token", options.token.is_some()),
            ("an ordering key", options.ordering_key.is_some()),
            ("a worker", options.worker.is_some()),
        ];
        if let Some((option, _)) = local_only.into_iter().find(|(_, is_set)| *is_set) {
            return Err(bad_frame(format!("a durable job cannot have {option}, which holds only in one process")));
        }
        let priority = basics.priority.unwrap_or(engine.settings.default_priority);
        let mut envelope = SubmitEnvelope::new(0, &portable.name, &submit.job);
        envelope.priority = Some(priority);
        let write = || (portable.write)(envelope, &Directions::durable(options), codec, engine.settings.frames);
        let frame = contain(write).map_err(|panic| bad_frame(format!("writing the job panicked: {panic}")))??;
        let (fingerprint, id) =
            options.keying.scoped()?.map_or((None, id), |(key, digest)| (Some(key.fingerprint), digest));
        let operation = Operation::new("enqueue")
            .id(id)
            .with(fingerprint.map(Fingerprint::to_bytes).unwrap_or_default())
            .with(crate::wire::kind(&portable.name, J::VERSION))
            .with(priority.to_string())
            .with(millis(options.delay))
            .with(basics.timeout.map(millis).unwrap_or_default())
            .with(number(retry.map_or(1, |retry| retry.attempts)))
            .with(retry.map(replica::backoff).unwrap_or_default())
            .flag(options.keying.release_on_failure)
            .with(frame.into_bytes());
        Ok(Enqueue { id, operation })
    }
}

impl Shared {
    /// Runs `work` where its timers run too, whether or not anyone waits for it.
    fn begin<T: Send + 'static, E: Send + 'static>(
        &self,
        work: impl Future<Output = Outcome<T, E>> + Send + 'static,
    ) -> Pending<Outcome<T, E>> {
        let task = self.runtime.spawn(work);
        Pending::new(async { task.await.unwrap_or(Err(Error::Closed { started: true })) })
    }

    pub(crate) fn enqueue(self: &Arc<Self>, Enqueue { id, operation }: Enqueue) -> Pending<Result<KeyDigest, Error>> {
        let bytes = operation.len();
        let refusal = match self.settings.queue_bytes {
            _ if self.closed.is_cancelled() => Some(Error::Closed { started: false }),
            limit if bytes > limit => {
                Some(Error::TooLarge { cause: format!("the job takes {bytes} bytes, and queue_bytes is {limit}") })
            }
            _ => None,
        };
        if let Some(error) = refusal {
            return Pending::new(async { Err(error) });
        }
        let (this, first_try) = (self.clone(), self.call(operation.clone()));
        self.begin(self.reports.track_future(async move {
            let reply = match first_try.await {
                Err(down) if down.was_sent => {
                    timeout(this.settings.timeout, this.insist(operation)).await.map_err(|_| <Error>::OutcomeUnknown)?
                }
                answered => answered?,
            };
            reply.accepted().map(|_| id)
        }))
    }

    pub(crate) fn look(&self, id: KeyDigest) -> impl Future<Output = Result<Record, Error>> + use<> {
        let reply = self.call(Operation::new("look").id(id));
        async { Ok(reply.await?.record()) }
    }

    pub(crate) fn cancel(&self, id: KeyDigest) -> Pending<Result<(), Error>> {
        self.ask_about(Operation::new("cancel").id(id))
    }

    fn ask_about(&self, operation: Operation) -> Pending<Result<(), Error>> {
        let reply = self.call(operation);
        Pending::new(async { if reply.await?.accepted()?.is("unknown") { Err(Error::UnknownResult) } else { Ok(()) } })
    }

    /// Waits through any outage.
    async fn await_end(self: Arc<Self>, id: KeyDigest) -> Result<Bytes, Error> {
        let mut watcher = self.watch(id);
        loop {
            match self.insist(Operation::new("look").id(id)).await.record() {
                Record::UnderWay(lapses_in) => watcher.changed(lapses_in).await,
                Record::Ended(envelope) => return envelope,
                Record::Unknown => return Err(Error::UnknownResult),
            }
        }
    }
}

/// The queue in Redis that a pool's replicas share, from [`Pool::durable_queue`]. Its jobs run **at least
/// once**, on whichever replica has room, and outlive any of them.
pub struct DurableQueue<S: 'static = ()> {
    pool: Pool<S>,
    shared: Arc<Shared>,
}

impl<S> Pool<S> {
    /// The durable queue, if the pool was given [Redis](crate::Builder::redis).
    pub fn durable_queue(&self) -> Option<DurableQueue<S>> {
        Some(DurableQueue { pool: self.clone(), shared: self.engine.redis.get()?.clone() })
    }
}

impl<S> DurableQueue<S> {
    /// Stores a [registered](crate::Builder::jobs) job, and resolves once Redis has it. Its priority, delay,
    /// timeouts, retry policy and key hold across replicas. A repeat of its key gives the same job.
    ///
    /// # Errors
    ///
    /// A refusal, such as `queue_full` or `unavailable`. With `outcome_unknown`, Redis went away
    /// mid-call, and the job may have been stored.
    pub fn submit<J: Job<State = S>>(&self, job: impl Into<Submit<J>>) -> Pending<Result<DurableJob<J>, Error>> {
        let (queue, id) = (self.clone(), self.shared.new_id());
        let stored = Enqueue::new(&self.pool.engine, &job.into(), id, Codec::Cbor).map(|job| self.shared.enqueue(job));
        Pending::new(async move { Ok(queue.job(DurableId(stored?.await?))) })
    }

    /// The job with this id, whichever replica submitted it.
    pub fn job<J: Job<State = S>>(&self, id: DurableId) -> DurableJob<J> {
        DurableJob { queue: self.clone(), id, job: PhantomData }
    }

    /// The queue's counts, and the replicas that are connected.
    pub fn stats(&self) -> Pending<Result<SharedStats, Error>> {
        Pending::new(self.shared.overview())
    }

    /// The jobs that used up their attempts, panicked or kept killing their replica, the newest first.
    pub fn dead_letters(&self) -> Pending<Result<Vec<DeadLetter>, Error>> {
        Pending::new(self.shared.dead_letters(usize::MAX))
    }

    /// Queues a dead letter again under the same id, with all of its attempts and no timeout.
    pub fn retry_dead_letter(&self, id: DurableId) -> Pending<Result<(), Error>> {
        self.shared.ask_about(Operation::new("retry_dead").id(id.0))
    }
}

impl<S> Clone for DurableQueue<S> {
    fn clone(&self) -> Self {
        DurableQueue { pool: self.pool.clone(), shared: self.shared.clone() }
    }
}

impl<S> Debug for DurableQueue<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DurableQueue").field(&self.pool.name()).finish()
    }
}

/// A job in a [`DurableQueue`]. Dropping this leaves the job alone. Its outcome can be read any number of times
/// for [`key_ttl`](crate::Builder::key_ttl), and after that is `unknown_result`.
pub struct DurableJob<J: Job> {
    queue: DurableQueue<J::State>,
    id: DurableId,
    job: PhantomData<fn() -> J>,
}

impl<J: Job> DurableJob<J> {
    /// What any replica can [find](DurableQueue::job) the job by.
    pub fn id(&self) -> DurableId {
        self.id
    }

    /// Waits for the outcome, also through an outage of Redis.
    pub fn outcome(&self) -> Pending<Result<J::Output, Error<J::Error>>> {
        let (shared, pool) = (&self.queue.shared, self.queue.pool.clone());
        let ended = AbortOnDropHandle::new(shared.runtime.spawn(shared.clone().await_end(self.id.0)));
        Pending::new(
            async move { read::<J>(&pool.engine, ended.await.unwrap_or(Err(Error::Closed { started: true }))) },
        )
    }

    /// The outcome if the job has ended, and `None` while it waits or runs.
    pub fn try_outcome(&self) -> Pending<Outcome<Option<J::Output>, J::Error>> {
        let (record, pool) = (self.queue.shared.look(self.id.0), self.queue.pool.clone());
        Pending::new(async move {
            match record.await.map_err(Error::widen::<J::Error>)? {
                Record::UnderWay(_) => Ok(None),
                Record::Ended(envelope) => read::<J>(&pool.engine, envelope).map(Some),
                Record::Unknown => Err(Error::UnknownResult),
            }
        })
    }

    /// Cancels the job wherever it waits or runs, unless it has ended.
    pub fn cancel(&self) -> Pending<Result<(), Error>> {
        self.queue.shared.cancel(self.id.0)
    }
}

impl<J: Job> Debug for DurableJob<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DurableJob").field(&self.id).finish()
    }
}

fn read<J: Job>(engine: &Engine, envelope: Result<Bytes, Error>) -> Outcome<J::Output, J::Error> {
    let portable = engine.jobs.portable::<J>().ok_or(Error::<J::Error>::Unregistered { name: type_name::<J>() })?;
    portable.outcome(match Frame::new(envelope.map_err(Error::widen::<J::Error>)?).read(Limits::NONE) {
        Ok(Incoming::Envelope(Envelope::Result { payload, .. }, _)) => Ok(payload),
        Ok(Incoming::Envelope(Envelope::Error { failure, .. }, payload)) => Err((failure.into_error(), payload)),
        _ => Err((stored::unreadable("it is not an outcome"), None)),
    })
}
