//! Those who wait for a record in Redis to end.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Shared;
use crate::ledger::KeyDigest;

#[derive(Default)]
pub(super) struct Watchers(Mutex<Table>);

#[derive(Default)]
struct Table {
    waiting: BTreeMap<(u128, u64), oneshot::Sender<Option<Bytes>>>,
    numbered: u64,
}

impl Watchers {
    pub(super) fn tell(&self, id: KeyDigest, output: Option<Bytes>) {
        let id = u128::from_ne_bytes(id.0);
        let told: Vec<_> = self.0.lock().waiting.extract_if((id, 0)..=(id, u64::MAX), |_, _| true).collect();
        told.into_iter().for_each(|(_, watcher)| _ = watcher.send(output.clone()));
    }

    pub(super) fn tell_all(&self) {
        let told = mem::take(&mut self.0.lock().waiting);
        drop(told);
    }
}

/// Hears, once, that a record may have changed since it was made.
pub(super) struct Watcher {
    shared: Arc<Shared>,
    name: (u128, u64),
    told: oneshot::Receiver<Option<Bytes>>,
}

impl Watcher {
    pub(super) fn new(shared: &Arc<Shared>, id: KeyDigest) -> Self {
        let ((tell, told), mut table) = (oneshot::channel(), shared.watchers.0.lock());
        table.numbered += 1;
        let name = (u128::from_ne_bytes(id.0), table.numbered);
        table.waiting.insert(name, tell);
        Watcher { shared: shared.clone(), name, told }
    }

    /// Gives the record's output, if that came with the news. Also ends after `at_most`, when a lease would have lapsed.
    pub(super) async fn changed(mut self, at_most: Option<Duration>) -> Option<Bytes> {
        let told = async { (&mut self.told).await.ok().flatten() };
        let Some(at_most) = at_most else { return told.await };
        let lapsed = self.shared.on_own_runtime(async move { tokio::time::sleep(at_most).await });
        told.or(async { lapsed.await.and(None) }).await
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if !self.told.is_terminated() {
            let _untold = self.shared.watchers.0.lock().waiting.remove(&self.name);
        }
    }
}
