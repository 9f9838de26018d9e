//! What a map's runners share: the items that nobody has claimed, and the results so far.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, vec};

use crossbeam_utils::CachePadded;
use tokio::sync::watch;

use crate::contain::contain_and_log;
use crate::sync::BriefLock;

/// Items that follow one another in the input.
pub(super) struct Batch<I> {
    pub(super) first: usize,
    pub(super) items: vec::IntoIter<I>,
}

struct Unclaimed<I> {
    /// None is empty, and the earliest is last.
    batches: Vec<Batch<I>>,
    len: usize,
}

struct Results<T, E> {
    in_order: Vec<T>,
    /// Those that came before an earlier item's, by their first index.
    early: BTreeMap<usize, Vec<T>>,
    failure: Option<E>,
}

pub(super) struct Board<I, T, E> {
    unclaimed: CachePadded<BriefLock<Unclaimed<I>>>,
    results: CachePadded<BriefLock<Results<T, E>>>,
    /// The lowest index that has failed. Written under the lock of `results`.
    failed_at: AtomicUsize,
    total: usize,
    done: OnceLock<watch::Sender<usize>>,
}

impl<I, T, E> Board<I, T, E> {
    pub(super) fn new(items: Vec<I>) -> Self {
        let board = Board {
            unclaimed: BriefLock::new(Unclaimed { batches: Vec::new(), len: 0 }).into(),
            results: BriefLock::new(Results { in_order: Vec::new(), early: BTreeMap::new(), failure: None }).into(),
            failed_at: AtomicUsize::new(usize::MAX),
            total: items.len(),
            done: OnceLock::new(),
        };
        board.give_back(Batch { first: 0, items: items.into_iter() });
        board
    }

    pub(super) fn total(&self) -> usize {
        self.total
    }

    pub(super) fn watch(&self) -> watch::Receiver<usize> {
        self.done.get_or_init(|| watch::Sender::new(0)).subscribe()
    }

    /// Whether the item's result could still be wanted.
    pub(super) fn wants(&self, index: usize) -> bool {
        index < self.failed_at.load(Relaxed)
    }

    pub(super) fn unclaimed(&self) -> usize {
        let unclaimed = self.unclaimed.lock();
        if unclaimed.batches.last().is_some_and(|batch| self.wants(batch.first)) { unclaimed.len } else { 0 }
    }

    /// The earliest items, `most` of them or fewer. Batches shrink toward the end, so that the
    /// `runners` end together.
    pub(super) fn claim(&self, most: usize, runners: usize) -> Option<Batch<I>> {
        let mut unclaimed = self.unclaimed.lock();
        let len = most.min(unclaimed.len.div_ceil(2 * runners));
        let source = unclaimed.batches.last_mut().filter(|batch| self.wants(batch.first))?;
        let (mut items, mut rest) = (Vec::with_capacity(len), mem::take(&mut source.items));
        // From a local, which lets this compile to a block copy.
        items.extend(rest.by_ref().take(len));
        source.items = rest;
        let first = source.first;
        source.first += items.len();
        unclaimed.len -= items.len();
        let _emptied = unclaimed.batches.pop_if(|batch| batch.items.len() == 0);
        drop(unclaimed);
        Some(Batch { first, items: items.into_iter() })
    }

    pub(super) fn give_back(&self, batch: Batch<I>) {
        if batch.items.len() > 0 {
            let mut unclaimed = self.unclaimed.lock();
            unclaimed.len += batch.items.len();
            let place = unclaimed.batches.partition_point(|later| later.first > batch.first);
            unclaimed.batches.insert(place, batch);
        }
    }

    /// Adds the results of the items from `first` on.
    pub(super) fn post(&self, first: usize, mut outputs: Vec<T>) {
        let count = outputs.len();
        let mut results = self.results.lock();
        let Results { in_order, early, .. } = &mut *results;
        if first == in_order.len() {
            in_order.reserve_exact(self.total - first);
            in_order.append(&mut outputs);
            while let Some(mut next) = early.remove(&in_order.len()) {
                in_order.append(&mut next);
            }
        } else if count > 0 {
            early.insert(first, outputs);
        }
        drop(results);
        if let Some(done) = self.done.get() {
            contain_and_log(|| done.send_modify(|done| *done += count));
        }
    }

    pub(super) fn post_failure(&self, index: usize, error: E) {
        let mut results = self.results.lock();
        if self.failed_at.fetch_min(index, Relaxed) > index {
            let _later = results.failure.replace(error);
            drop(results);
        }
    }

    pub(super) fn take_outcome(&self) -> Result<Vec<T>, E> {
        let mut results = self.results.lock();
        results.failure.take().map_or_else(|| Ok(mem::take(&mut results.in_order)), Err)
    }
}
