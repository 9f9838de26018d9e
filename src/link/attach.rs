//! A pool whose one worker is a link to a pool in another process.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::connection::MOST_IN_FLIGHT;
use super::driver::{Ends, Link};
use super::handshake;
use crate::engine::Engine;
use crate::settings::Site;
use crate::wire::{Codec, Control, Hello, VERSION};
use crate::{Builder, Pending, Pool, ProcessNode, StartError};

const TIME_FOR_HELLO: Duration = Duration::from_secs(10);

impl<S> Builder<S> {
    /// Attaches to the pool that [listens](Self::listen) at `path`. The result is a `Pool` like any
    /// other, whose [registered jobs](Self::jobs) run in that pool, under its bounds and with its keys.
    /// It reconnects by itself. Its stats and controls concern only this side. Unix only.
    pub fn attach(
        mut self,
        path: impl Into<PathBuf>,
        token: impl Into<String>,
    ) -> Pending<Result<Pool<S>, StartError>> {
        let (path, token) = (path.into(), token.into());
        (self.settings.queue.site, self.settings.queue.async_jobs_per_worker) = (Site::Attached, MOST_IN_FLIGHT);
        self.workers(1).start_crew(Link::factory(move |engine, seat| {
            connect(&path, &token, engine, seat)
                .map_err(|error| io::Error::other(format!("cannot attach to {path:?}: {error}")))
        }))
    }
}

fn connect(path: &Path, token: &str, engine: &Arc<Engine>, seat: usize) -> io::Result<Link> {
    let stream = UnixStream::connect(path)?;
    let offer = Hello { token: Some(token.trim().to_owned()), ..Hello::new(&[Codec::Cbor], Vec::new()) };
    let sent = handshake::send(&stream, &Control::Hello(offer).to_frame(Codec::Cbor), &[]);
    // A pool that has turned us away has left its reason to be read.
    let (answer, codec, _) = handshake::receive_hello(&stream, TIME_FOR_HELLO)?;
    let longest_body = answer.max_frame_bytes.unwrap_or(engine.settings.frames.bytes);
    let node =
        ProcessNode { pid: answer.pid.unwrap_or(0), version: VERSION, codec, jobs: answer.jobs, features: Vec::new() };
    sent.and_then(|()| Link::new(engine, seat, Ends { stream, process: None, memory: None, longest_body }, node))
}
