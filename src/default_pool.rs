//! Finding a pool that was not passed in: the current one, or the default.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::Pool;
use crate::actors::WeakSystem;
use crate::engine::here;

/// A `Pool<S>` by the id of its `S`.
type Pools = BTreeMap<TypeId, Arc<dyn Any + Send + Sync>>;

static DEFAULTS: RwLock<Pools> = RwLock::new(BTreeMap::new());

tokio::task_local! {
    static SCOPED: Pools;
}

impl<S: 'static> Pool<S> {
    /// The pool whose worker runs the caller, if its state is an `S`.
    pub fn current() -> Option<Pool<S>> {
        let engine = here::get()?.engine.clone();
        let system = engine.addresses.get()?.downcast_ref::<WeakSystem<S>>()?()?;
        Some(Pool::new(engine, system))
    }

    /// Sets or clears the process's default pool for this state, and returns the one before. A pool
    /// stays alive while it is the default.
    pub fn set_default(pool: Option<Pool<S>>) -> Option<Pool<S>> {
        let mut defaults = DEFAULTS.write();
        let before = Pool::among(&defaults);
        match pool {
            Some(pool) => defaults.insert(TypeId::of::<S>(), Arc::new(pool)),
            None => defaults.remove(&TypeId::of::<S>()),
        };
        before
    }

    /// The pool of the innermost [scope](Self::scope) for this state, or else the process's default.
    pub fn get_default() -> Option<Pool<S>> {
        SCOPED.try_with(Pool::among).ok().flatten().or_else(|| Pool::among(&DEFAULTS.read()))
    }

    /// For library code that takes an optional pool: `explicit`, or else the
    /// [current](Self::current) pool, or else the [default](Self::get_default).
    pub fn resolve(explicit: Option<&Pool<S>>) -> Option<Pool<S>> {
        explicit.cloned().or_else(Pool::current).or_else(Pool::get_default)
    }

    /// Makes this pool the default for `future` alone, across its awaits and on any runtime. Tasks
    /// that it spawns are outside the scope.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<S, F> {
        let pool = self.clone();
        async move { SCOPED.scope(pool.added_to_scope(), future).await }
    }

    /// As [`scope`](Self::scope), for a closure on this thread.
    pub fn sync_scope<R>(&self, code: impl FnOnce() -> R) -> R {
        SCOPED.sync_scope(self.clone().added_to_scope(), code)
    }

    fn among(pools: &Pools) -> Option<Pool<S>> {
        pools.get(&TypeId::of::<S>())?.downcast_ref().cloned()
    }

    fn added_to_scope(self) -> Pools {
        let mut pools = SCOPED.try_with(Pools::clone).unwrap_or_default();
        pools.insert(TypeId::of::<S>(), Arc::new(self));
        pools
    }
}
