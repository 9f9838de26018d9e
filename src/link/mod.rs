//! Jobs that cross a Unix socket: to a worker process, or from an attached one.
//!
//! A Worker whose jobs run elsewhere has a [`Link`] for its state. A worker process, and a pool that
//! listens, take the frames in through the same admission as any other frame.

mod attach;
mod child;
mod connection;
mod driver;
mod handshake;
mod listen;
mod memory;
mod process;
mod spawn;

pub use self::child::serve_if_worker;
pub(crate) use self::driver::Link;
pub use self::listen::Listen;
pub use self::spawn::Processes;

use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

/// Whether the far end is closed altogether, by `timeout` if there is one. Unread bytes do not hide that.
fn has_hung_up(socket: impl AsFd, timeout: Option<&Timespec>) -> bool {
    let mut watched = [PollFd::new(&socket, PollFlags::HUP)];
    retry_on_intr(|| poll(&mut watched, timeout)).is_ok_and(|events| events > 0)
}

/// Replaces an empty buffer that a long frame has grown.
fn release(buffer: &mut bytes::BytesMut) {
    if buffer.is_empty() && buffer.try_reclaim(1 << 20) {
        *buffer = bytes::BytesMut::with_capacity(8192);
    }
}
