//! Long frames, which cross in shared memory rather than bit by bit through the socket.
//!
//! The memory has no name, so it goes when the last process that holds it does, however that ends.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::{io, mem};

use bytes::Bytes;

use crate::wire::{Codec, Control, Frame, HEADER_LEN, Limits};

pub(super) const FEATURE: &str = "shared_memory";

/// A shorter frame fits the socket's own buffer.
const SHORTEST_SHARED: usize = 64 * 1024;
/// Up to this much stays allocated for the next frame, since fresh pages cost more than the copy.
const MOST_KEPT: usize = 8 << 20;

/// Holds one frame at a time. While it does, others go through the socket.
pub(super) struct Outbound {
    memory: File,
    unread: Option<usize>,
}

pub(super) struct Inbound {
    memory: File,
    /// The last frame, whose buffer the next one reuses if it can.
    last: Bytes,
}

#[cfg(target_os = "linux")]
fn nameless_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("workpool", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

#[cfg(not(target_os = "linux"))]
fn nameless_file() -> io::Result<File> {
    tempfile::tempfile()
}

pub(super) fn create() -> io::Result<(Outbound, Inbound)> {
    Ok(open(nameless_file()?.into(), nameless_file()?.into()))
}

pub(super) fn open(outbound: OwnedFd, inbound: OwnedFd) -> (Outbound, Inbound) {
    (Outbound { memory: outbound.into(), unread: None }, Inbound { memory: inbound.into(), last: Bytes::new() })
}

impl Outbound {
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.memory.as_fd()
    }

    /// What to put on the socket for `frame`.
    pub(super) fn stow(&mut self, frame: Frame, codec: Codec) -> Frame {
        let len = frame.as_bytes().len();
        if len < SHORTEST_SHARED || self.unread.is_some() || self.memory.write_all_at(frame.as_bytes(), 0).is_err() {
            return frame;
        }
        self.unread = Some(len);
        Control::Shared { len }.to_frame(codec)
    }

    pub(super) fn free(&mut self) {
        if self.unread.take().is_some_and(|len| len > MOST_KEPT) {
            _ = self.memory.set_len(0);
        }
    }
}

impl Inbound {
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.memory.as_fd()
    }

    /// The sender is to be told `freed` afterwards.
    pub(super) fn fetch(&mut self, len: usize, limits: Limits) -> io::Result<Frame> {
        if len > limits.bytes.saturating_add(HEADER_LEN) {
            return Err(io::Error::other(format!("a shared frame of {len} bytes is over the limit")));
        }
        let mut buffer = mem::take(&mut self.last).try_into_mut().unwrap_or_default();
        buffer.resize(len, 0);
        self.memory.read_exact_at(&mut buffer, 0)?;
        let bytes = buffer.freeze();
        if len <= MOST_KEPT {
            self.last = bytes.clone();
        }
        Ok(Frame::new(bytes))
    }
}
