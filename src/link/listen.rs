//! The socket at which other processes attach.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use tokio::runtime;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::connection;
use crate::engine::Engine;
use crate::secret::{Token, random_id};
use crate::{Builder, Pool, StartError};

const MOST_CONNECTIONS: usize = 256;
/// Accepting fails while the process is out of descriptors.
const AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

/// Where other processes can attach to a pool, for [`Builder::listen`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Listen {
    path: PathBuf,
    token: Token,
}

impl Listen {
    /// A Unix socket at `path`, with a random [join token](Pool::join_token).
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Listen { path: path.into(), token: Token(random_id()) }
    }

    /// Sets the join token, so that attached processes can reconnect after the pool has restarted.
    pub fn token(self, token: impl AsRef<str>) -> Self {
        Listen { token: Token(token.as_ref().trim().to_owned()), ..self }
    }

    pub(crate) fn start(self, engine: &Arc<Engine>) -> Result<Listening, StartError> {
        let started = if self.token.0.is_empty() {
            Err(io::Error::other("the token is empty"))
        } else {
            listen(&self.path, engine)
        };
        started.map_err(|error| StartError::Setting {
            setting: "listen",
            problem: format!("cannot use {:?}: {error}", self.path),
        })
    }
}

impl<S> Builder<S> {
    /// Lets other processes of the same user [attach](Self::attach) and run the
    /// [registered jobs](Self::jobs), if they have the join token. Unix only. Default: off.
    pub fn listen(mut self, listen: Listen) -> Self {
        self.settings.join_token = Some(listen.token.clone());
        self.listen = Some(listen);
        self
    }
}

impl<S> Pool<S> {
    /// What another process needs to [attach](Builder::attach), if this pool [listens](Builder::listen).
    pub fn join_token(&self) -> Option<&str> {
        self.engine.settings.join_token.as_ref().map(|token| token.0.as_str())
    }
}

/// Dropping it sends the last replies, and removes the socket.
pub(crate) struct Listening {
    path: PathBuf,
    inode: u64,
    closed: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    // What a pool that crashed has left.
    if is_socket && UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
        fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}

/// On a thread of its own, so that no client can make the pool's timers late.
fn listen(path: &Path, engine: &Arc<Engine>) -> io::Result<Listening> {
    let (listener, path) = (bind(path)?, std::path::absolute(path)?);
    let mut listening =
        Listening { inode: fs::metadata(&path)?.ino(), path, closed: CancellationToken::new(), thread: None };
    // Whoever connects before this is turned away by their user id.
    fs::set_permissions(&listening.path, Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    let (engine, closed, name) = (engine.clone(), listening.closed.clone(), format!("{}-socket", engine.settings.name));
    let (report, started) = std::sync::mpsc::channel();
    let serve = move || {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let listener = listener.try_into()?;
            _ = report.send(());
            accept(listener, engine, closed).await;
            io::Result::Ok(())
        })
    };
    let thread = thread::Builder::new()
        .name(name)
        .spawn(move || _ = serve().inspect_err(|error| tracing::error!(%error, "cannot listen")))?;
    listening.thread = Some(thread);
    started.recv().map(|()| listening).map_err(|_| io::Error::other("its runtime did not start"))
}

async fn accept(listener: tokio::net::UnixListener, engine: Arc<Engine>, closed: CancellationToken) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = closed.cancelled() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) if connections.len() < MOST_CONNECTIONS => {
                    connections.spawn(connection::serve(stream, engine.clone(), closed.clone()));
                }
                Ok((stream, _)) => connection::turn_away(&stream, "unavailable", "the pool has all the clients that it takes", Default::default()),
                Err(_) => tokio::time::sleep(AFTER_FAILED_ACCEPT).await,
            }
        }
    }
    while connections.join_next().await.is_some() {}
}

impl Drop for Listening {
    fn drop(&mut self) {
        // Another pool may have taken the path since.
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            _ = fs::remove_file(&self.path);
        }
        self.closed.cancel();
        _ = mem::take(&mut self.thread).map(JoinHandle::join);
    }
}
