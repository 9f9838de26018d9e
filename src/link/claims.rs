//! How a worker process records that it starts a job, where its pool can see that even after a crash.
//!
//! The pool writes each job's id into a pipe before it sends the job. The worker reads the id out
//! before it starts the job. The pool can read from the pipe too, so each id goes to just one of
//! them, and a job whose id the pool gets back has not started and never will.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub(super) const FEATURE: &str = "claims";

/// Their ids fit in any system's pipe.
pub(super) const MOST_UNCLAIMED: usize = 512;

const ID_LEN: usize = size_of::<u64>();

/// The pool's side.
pub(super) struct Offers {
    reader: PipeReader,
    writer: PipeWriter,
    unwritten: Vec<u8>,
}

impl Offers {
    pub(super) fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        Ok(Offers { reader, writer, unwritten: Vec::new() })
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }

    pub(super) fn add(&mut self, id: u64) {
        self.unwritten.extend(id.to_le_bytes());
    }

    /// To be called before the jobs' frames are sent.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        let written = self.writer.write_all(&self.unwritten);
        self.unwritten.clear();
        written
    }

    /// The ids that the worker has not claimed, lowest first.
    pub(super) fn withdraw(&mut self) -> Vec<u64> {
        let mut ids = Vec::new();
        // Ends with `WouldBlock`, and keeps what it has read.
        _ = self.reader.read_to_end(&mut ids);
        ids.append(&mut self.unwritten);
        ids.as_chunks::<ID_LEN>().0.iter().copied().map(u64::from_le_bytes).collect()
    }
}

/// The worker's side.
pub(super) struct Claims {
    pipe: File,
    /// An id that was read on behalf of a job before it, which had been withdrawn.
    held: Option<u64>,
}

impl Claims {
    pub(super) fn new(pipe: OwnedFd) -> Self {
        Claims { pipe: pipe.into(), held: None }
    }

    /// Whether the job may start. To be asked of every job, in the order that they came.
    pub(super) fn claim(&mut self, id: u64) -> bool {
        let mut next = [0; ID_LEN];
        self.held = self.held.or_else(|| self.pipe.read_exact(&mut next).ok().map(|()| u64::from_le_bytes(next)));
        self.held.take_if(|held| *held == id).is_some()
    }
}
