//! Warns when two live pools share a name, which is what building a pool inside the
//! `HttpServer::new` closure looks like: each HTTP worker gets its own, and no bound holds.

use parking_lot::Mutex;

static LIVE_NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(crate) struct NameInUse(String);

impl NameInUse {
    pub(crate) fn new(name: &str) -> Self {
        let mut live = LIVE_NAMES.lock();
        let is_shared = live.iter().any(|other| other == name);
        live.push(name.to_owned());
        drop(live);
        if is_shared {
            tracing::warn!(
                pool = name,
                "another live pool has this name; build one pool outside `HttpServer::new` and clone it, or name each"
            );
        }
        NameInUse(name.to_owned())
    }
}

impl Drop for NameInUse {
    fn drop(&mut self) {
        let mut live = LIVE_NAMES.lock();
        if let Some(position) = live.iter().position(|name| *name == self.0) {
            live.swap_remove(position);
        }
    }
}
