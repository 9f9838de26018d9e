//! The pool through each of its interfaces, and its peers.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use actix::{Actor, Addr, Arbiter, Handler, SyncArbiter, SyncContext};
use actix_workpool::wire::{Codec, Envelope, Frame, JobRegistry, SubmitEnvelope};
use actix_workpool::{Job, Pool, Retry, Scheduler, Submit};
use futures_util::FutureExt;
use prometheus::{Registry, TextEncoder};
use ractor::factory::queues::StandardPriority;
use ractor::factory::{self, Factory, FactoryArguments, FactoryRef, WorkerId, queues, routing};
use ractor::{ActorProcessingErr, RpcReplyPort};
use tokio::sync::oneshot;

use crate::work::Work;

/// One caller thread's way to run a job. It panics on any refusal.
pub trait Runner: 'static {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static;

    async fn check_burst(&self, works: impl Iterator<Item = Work>) {
        for (reply, work) in works.map(|work| (self.run(work), work)).collect::<Vec<_>>() {
            assert_eq!(reply.await, work.expected());
        }
    }

    async fn check_batch(&self, works: impl Iterator<Item = Work> + Clone) {
        self.check_burst(works).await;
    }
}

/// Default settings, metrics on, and only the capacities raised to hold the loads.
pub fn start_pool(workers: usize) -> Pool {
    start_pool_in(workers, &Registry::new())
}

pub fn start_pool_in(workers: usize, registry: &Registry) -> Pool {
    let builder = Pool::builder().workers(workers).queue_capacity(1 << 20).max_keys(1 << 27);
    let builder = builder.jobs(JobRegistry::new().register::<Work>("work"));
    builder.metrics(registry).start().wait().unwrap()
}

pub struct PoolSend(pub Pool);

impl Runner for PoolSend {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        self.0.send(Submit::new(work)).map(Result::unwrap)
    }

    async fn check_batch(&self, works: impl Iterator<Item = Work> + Clone) {
        assert!(self.0.send_batch(works.clone()).await.into_iter().eq(works.map(|work| Ok(work.expected()))));
    }
}

pub struct PoolRun(pub Pool);

impl Runner for PoolRun {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        self.0.run(move || work.perform()).map(Result::unwrap)
    }
}

/// `pool.send` of whatever the function makes of the work.
pub struct PoolWith<F>(pub Pool, pub F);

impl<J: Job<State = (), Output = u64>, F: Fn(Work) -> Submit<J> + 'static> Runner for PoolWith<F> {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        self.0.send(self.1(work)).map(Result::unwrap)
    }
}

/// As a web handler would submit.
pub fn with_priority_and_timeout(work: Work) -> Submit<Work> {
    Submit::new(work).priority((work.number % 4) as i32).timeout(Duration::from_secs(30))
}

pub fn with_tenant_and_retry(work: Work) -> Submit<Work> {
    Submit::new(work).tenant([work.number as u8 % 16]).retry(Retry::attempts(3))
}

pub fn with_new_key(work: Work) -> Submit<Work> {
    static KEYS: AtomicU64 = AtomicU64::new(0);
    Submit::new(work).idempotency_key(KEYS.fetch_add(1, Ordering::Relaxed).to_le_bytes())
}

/// `pool.send`, beside a thread that reads the stats and scrapes the metrics once for each 10,000 jobs.
pub struct PoolScraped(Pool, mpsc::SyncSender<()>, Cell<u32>);

impl PoolScraped {
    pub fn new(pool: Pool, registry: Registry) -> Self {
        let ((scrape, scrapes), watched) = (mpsc::sync_channel(1), pool.clone());
        let read = move |()| drop((watched.stats(), TextEncoder.encode_to_string(&registry.gather()).unwrap()));
        thread::spawn(move || scrapes.into_iter().for_each(read));
        PoolScraped(pool, scrape, Cell::new(0))
    }
}

impl Runner for PoolScraped {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        if self.2.replace((self.2.get() + 1) % 10_000) == 0 {
            _ = self.1.try_send(());
        }
        self.0.send(work).map(Result::unwrap)
    }
}

pub struct PoolAddress(pub Addr<Scheduler>);

impl Runner for PoolAddress {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        self.0.send(Submit::new(work)).map(|reply| reply.unwrap().unwrap())
    }
}

/// Includes encoding the request and decoding the reply.
pub struct PoolFrames(pub Addr<Scheduler>);

impl Runner for PoolFrames {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        let request = Frame::encode(&SubmitEnvelope::new(work.number, "work", work).into(), Codec::Cbor).unwrap();
        self.0.send(request).map(|reply| match reply.unwrap().decode().unwrap() {
            Envelope::Result { payload, .. } => payload.decode().unwrap(),
            other => panic!("{other:?}"),
        })
    }
}

/// Runs on the blocking threads of the caller's own runtime.
pub struct WebBlock;

impl Runner for WebBlock {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        actix_web::web::block(move || work.perform()).map(Result::unwrap)
    }
}

#[derive(Clone)]
pub struct Rayon(pub Arc<rayon::ThreadPool>);

impl Rayon {
    pub fn start(workers: usize) -> Self {
        Rayon(Arc::new(rayon::ThreadPoolBuilder::new().num_threads(workers).build().unwrap()))
    }
}

impl Runner for Rayon {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        let (sender, receiver) = oneshot::channel();
        self.0.spawn(move || _ = sender.send(work.perform()));
        receiver.map(Result::unwrap)
    }
}

pub struct SyncWorker;

impl Actor for SyncWorker {
    type Context = SyncContext<Self>;
}

impl Handler<Work> for SyncWorker {
    type Result = u64;

    fn handle(&mut self, work: Work, _: &mut Self::Context) -> u64 {
        work.perform()
    }
}

/// A `SyncArbiter` forwards its mailbox from the thread that started it. Which thread is best
/// depends on the load, so both placements are measured.
pub fn sync_arbiter(workers: usize, on_own_thread: bool) -> impl Fn() -> Addr<SyncWorker> + Send + Sync {
    let address = OnceLock::new();
    let start = move || SyncArbiter::start(workers, || SyncWorker);
    let start_elsewhere = move || {
        let (sender, receiver) = mpsc::channel();
        Arbiter::new().spawn_fn(move || sender.send(start()).unwrap());
        receiver.recv().unwrap()
    };
    move || address.get_or_init(|| if on_own_thread { start_elsewhere() } else { start() }).clone()
}

impl Runner for Addr<SyncWorker> {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        self.send(work).map(Result::unwrap)
    }
}

type RactorJob = (Work, RpcReplyPort<u64>);

struct RactorWorker;

impl factory::Worker for RactorWorker {
    type Key = bool;
    type Message = RactorJob;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: WorkerId, _: &FactoryRef<bool, RactorJob>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle(
        &self,
        _: WorkerId,
        _: &FactoryRef<bool, RactorJob>,
        job: factory::Job<bool, RactorJob>,
        (): &mut (),
    ) -> Result<bool, ActorProcessingErr> {
        let (work, reply) = job.msg;
        _ = reply.send(work.perform());
        Ok(job.key)
    }
}

struct ByUrgency;

impl queues::PriorityManager<bool, StandardPriority> for ByUrgency {
    fn is_discardable(&self, _: &bool) -> bool {
        false
    }

    fn get_priority(&self, is_urgent: &bool) -> Option<StandardPriority> {
        Some(if *is_urgent { StandardPriority::Highest } else { StandardPriority::Normal })
    }
}

#[derive(Clone)]
pub struct Ractor {
    factory: FactoryRef<bool, RactorJob>,
    _runtime: Arc<tokio::runtime::Runtime>,
}

impl Ractor {
    pub fn start(workers: usize) -> Self {
        Ractor::with_queue(workers, queues::DefaultQueue::default())
    }

    /// Its jobs' keys say whether they are urgent.
    pub fn with_priorities(workers: usize) -> Self {
        Ractor::with_queue(workers, queues::PriorityQueue::<_, _, _, _, { StandardPriority::size() }>::new(ByUrgency))
    }

    pub fn dispatch(&self, work: Work, is_urgent: bool) -> impl Future<Output = u64> + use<> {
        let (sender, receiver) = oneshot::channel();
        assert!(self.factory.dispatch(is_urgent, (work, sender.into())).is_ok());
        receiver.map(Result::unwrap)
    }

    fn with_queue(workers: usize, queue: impl queues::Queue<bool, RactorJob>) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build().unwrap();
        let arguments = FactoryArguments::builder()
            .worker_builder(Box::new(factory::worker_builder(|_| (RactorWorker, ()))))
            .queue(queue)
            .router(routing::QueuerRouting::default())
            .num_initial_workers(workers)
            .build();
        let (factory, _) = runtime.block_on(ractor::Actor::spawn(None, Factory::default(), arguments)).unwrap();
        Ractor { factory, _runtime: Arc::new(runtime) }
    }
}

impl Runner for Ractor {
    fn run(&self, work: Work) -> impl Future<Output = u64> + 'static {
        self.dispatch(work, false)
    }
}
