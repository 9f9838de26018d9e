//! What a submission carries only if it has options that need it.

use std::any::type_name;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use atomic_waker::AtomicWaker;
use tracing::Span;

use super::Engine;
use super::keyed::HeldKey;
use super::tokens::TokenWatch;
use crate::clock::Time;
use crate::contain::contain_and_log;
use crate::queue::{Needs, Owner};
use crate::settings::Site;
use crate::submit::{Basics, Options};
use crate::sync::BriefLock;
use crate::wire::IdInFlight;
use crate::{Error, Job, WorkerNode};

/// The balancer's view, once it has been needed. A batch shares one, and adds its own jobs to it.
pub(super) type WorkersSeen = Option<Vec<WorkerNode>>;

/// A worker reads the options only if there is a span or a `Tracking`, since they are many cache lines.
pub(super) struct Extras<J: Job> {
    pub(super) options: Box<Options<J>>,
    pub(super) key: Option<HeldKey<J::Output>>,
    /// `None` if the job is plain as far as the queue can tell.
    pub(super) needs: Option<Needs>,
    has_span: bool,
    /// Wakes an async job to be dropped.
    pub(super) on_cancel: AtomicWaker,
    pub(super) tracking: Option<Box<Tracking<J>>>,
}

/// For a job that may start more than once, or whose start or answer concerns more than its caller.
pub(super) struct Tracking<J: Job> {
    /// The job's number, if there is a hook: that hears of the job before it has a ticket.
    pub(super) hooked_as: Option<u64>,
    /// When the pool that this one is attached to is to give up.
    pub(super) deadline: Time,
    pub(super) priority: Option<i32>,
    pub(super) attempts: AtomicU32,
    /// Why the last attempt failed, while the job backs off.
    pub(super) last_error: BriefLock<Option<Error<J::Error>>>,
    /// `None` once the caller has been answered.
    pub(super) until_answered: BriefLock<Option<UntilAnswered>>,
}

#[derive(Default)]
pub(super) struct UntilAnswered {
    id: Option<IdInFlight>,
    pub(super) token: Option<TokenWatch>,
}

impl<J: Job> Extras<J> {
    /// Also gives a reason to refuse the job, if its options hold one.
    pub(super) fn new(
        engine: &Engine,
        options: Box<Options<J>>,
        basics: Basics,
        now: Time,
        workers: &mut WorkersSeen,
    ) -> (Box<Self>, Option<Error>) {
        let (mut held, earlier_attempts) = (UntilAnswered::default(), options.earlier_attempts);
        let key = options.id.as_ref().map(|id| engine.supplied_ids.claim(id)).transpose().and_then(|id| {
            held.id = id;
            match &options.token {
                Some(token) if token.is_cancelled() => Err(Error::Cancelled { started: false }),
                _ if engine.settings.queue.site != Site::Threads && engine.jobs.portable::<J>().is_none() => {
                    Err(Error::Unregistered { name: type_name::<J>() })
                }
                _ => HeldKey::new::<J>(engine, &options.keying),
            }
        });
        let (key, refusal) = key.map_or_else(|error| (None, Some(error)), |key| (key, None));
        let Options { id, token, retry, gate, .. } = &*options;
        let is_tracked = id.is_some() || token.is_some() || retry.is_some() || gate.is_some() || earlier_attempts > 0;
        let tracking = (is_tracked || J::RUN_PART.is_some() || engine.gives_all_extras).then(|| {
            Box::new(Tracking {
                hooked_as: engine.settings.hook.as_ref().map(|_| engine.hooked_jobs.fetch_add(1, Relaxed)),
                deadline: basics.deadline(now),
                priority: basics.priority,
                attempts: AtomicU32::new(earlier_attempts),
                last_error: BriefLock::new(None),
                until_answered: BriefLock::new(Some(held)),
            })
        });
        let needs = Some(needs(engine, &options, now, workers)).filter(|needs| *needs != Needs::default());
        let (has_span, on_cancel) = (!options.span.is_none(), AtomicWaker::new());
        (Box::new(Extras { options, key, needs, has_span, on_cancel, tracking }), refusal)
    }

    #[inline]
    pub(super) fn span(&self) -> Option<&Span> {
        self.has_span.then_some(&self.options.span)
    }

    /// How many times the job has started, as far as any code that runs in it can tell.
    pub(super) fn attempts(&self) -> u32 {
        self.tracking.as_ref().map_or(1, |tracking| tracking.attempts.load(Relaxed))
    }

    /// A copy of the job, if there may be another attempt after this one.
    pub(super) fn spare(&self, job: &J) -> Option<J> {
        let (_, duplicate) = self.options.retry.as_ref().filter(|_| self.may_be_retried())?;
        contain_and_log(|| duplicate(job))
    }

    pub(super) fn may_be_retried(&self) -> bool {
        self.options.retry.as_ref().is_some_and(|(retry, _)| retry.has_attempts_after(self.attempts()))
    }

    pub(super) fn retry_at(&self, error: &Error<J::Error>, now: Time) -> Option<Time> {
        let (retry, _) = self.options.retry.as_ref()?;
        contain_and_log(|| retry.delay(self.attempts(), error, fastrand::f64()))?.map(|delay| now.after(delay))
    }
}

fn needs<J: Job>(engine: &Engine, options: &Options<J>, now: Time, workers: &mut WorkersSeen) -> Needs {
    let site = engine.settings.queue.site;
    if site == Site::Attached {
        // The other pool sees to the rest.
        return Needs { is_async: true, ..Needs::default() };
    }
    let asked_for = options.worker.map(Owner::Worker).or(options.tenant.map(Owner::Tenant));
    let chosen = || {
        let balancer = engine.settings.balancer.as_ref()?;
        let look = || {
            engine
                .update(|queue| WorkerNode::all(engine, queue, now))
                .into_iter()
                .filter(WorkerNode::takes_jobs)
                .collect()
        };
        let workers = workers.get_or_insert_with(look);
        let id = contain_and_log(|| (balancer.0)(workers))??;
        workers.iter_mut().find(|worker| worker.id == id)?.load += 1;
        Some(Owner::Worker(id))
    };
    Needs {
        owner: asked_for.or_else(chosen).unwrap_or_default(),
        owner_is_preference: asked_for.is_none() && engine.settings.balancer.is_some(),
        not_before: (!options.delay.is_zero()).then(|| now.after(options.delay)),
        ordering_key: options.ordering_key,
        run_timeout: options.run_timeout,
        is_async: J::START_ASYNC.is_some(),
        is_keyed: site == Site::Processes && options.keying.key.is_some(),
    }
}
