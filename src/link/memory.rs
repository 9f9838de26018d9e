//! The memory that a pool shares with a worker process. `docs/protocol.md` specifies its layout.
//!
//! It has no name, so it goes when the last process that holds it does, however that ends.

use std::fs::File;
use std::io;
use std::ops::{Range, RangeInclusive};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use bytes::{Bytes, BytesMut};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

use crate::wire::{Area, Frame};

pub(super) const FEATURE: &str = "shared_memory";

// Words, each on cache lines of its own.
const NEXT_UNCLAIMED: usize = 0;
const RING_WRITTEN: usize = 128;
const RING_READ: usize = 256;
const POOL_SLEEPS: usize = 384;

const RING: usize = 4096;
const RING_LEN: usize = 256 << 10;
const AREA_LEN: usize = 65 << 20;
const LEN: usize = RING + RING_LEN + 2 * AREA_LEN;

/// Where an area lies. Its word is 1 while it holds a frame.
#[derive(Clone, Copy)]
struct Direction {
    is_full: usize,
    start: usize,
}

const TO_WORKER: Direction = Direction { is_full: 512, start: RING + RING_LEN };
const TO_POOL: Direction = Direction { is_full: 640, start: RING + RING_LEN + AREA_LEN };

/// A shorter frame fits the ring, or the socket's own buffer.
const SHORTEST_IN_AREA: usize = 64 << 10;
/// Up to this much stays allocated for the next frame, since fresh pages cost more than the copy.
const MOST_KEPT: usize = 8 << 20;

pub(super) struct Memory {
    file: Arc<File>,
    region: MmapRegion,
    outgoing: Direction,
    incoming: Direction,
}

/// Sealed, so that no worker can shrink it from under the pool's mapping.
#[cfg(target_os = "linux")]
fn nameless_file() -> io::Result<File> {
    use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
    let file = File::from(memfd_create("workpool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

#[cfg(not(target_os = "linux"))]
fn nameless_file() -> io::Result<File> {
    tempfile::tempfile()
}

impl Memory {
    /// For the pool.
    pub(super) fn create() -> io::Result<Memory> {
        let file = nameless_file()?;
        file.set_len(LEN as u64)?;
        Memory::map(file, TO_WORKER, TO_POOL)
    }

    /// For the worker.
    pub(super) fn open(file: File) -> io::Result<Memory> {
        Memory::map(file, TO_POOL, TO_WORKER)
    }

    fn map(file: File, outgoing: Direction, incoming: Direction) -> io::Result<Memory> {
        let file = Arc::new(file);
        let region = MmapRegion::from_file(FileOffset::from_arc(file.clone(), 0), LEN).map_err(io::Error::other)?;
        Ok(Memory { file, region, outgoing, incoming })
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        self.region.get_atomic_ref(offset).expect("the word is in the layout")
    }

    fn bytes(&self, offset: usize, len: usize) -> VolatileSlice<'_> {
        self.region.get_slice(offset, len).expect("the length has been checked")
    }

    /// For the worker: whether it may start this job. The pool can read that it has, even after a crash.
    pub(super) fn claim_job(&self, id: u64) -> bool {
        self.word(NEXT_UNCLAIMED).compare_exchange(id, id + 1, SeqCst, SeqCst).is_ok()
    }

    /// For the pool: whether a job that it has not withdrawn has started.
    pub(super) fn is_claimed(&self, id: u64) -> bool {
        self.word(NEXT_UNCLAIMED).load(SeqCst) > id
    }

    /// For the pool: the ids below `end` that have not been claimed, and now never will be.
    pub(super) fn withdraw(&self, end: u64) -> Range<u64> {
        self.word(NEXT_UNCLAIMED).swap(end, SeqCst)..end
    }

    /// Takes the frame that the other side has put in its area. `last` keeps a buffer for the next call.
    pub(super) fn fetch(&self, len: usize, last: &mut Bytes) -> io::Result<Frame> {
        let area = self.incoming;
        if !self.lens().contains(&len) {
            return Err(io::Error::other(format!("a shared frame cannot be {len} bytes long")));
        }
        let mut buffer = std::mem::take(last).try_into_mut().unwrap_or_default();
        buffer.resize(len, 0);
        self.bytes(area.start, len).copy_to(&mut buffer[..]);
        let bytes = buffer.freeze();
        match len.checked_sub(MOST_KEPT) {
            Some(excess) => self.release(area.start + MOST_KEPT, excess),
            None => *last = bytes.clone(),
        }
        self.word(area.is_full).store(0, SeqCst);
        Ok(Frame::new(bytes))
    }

    #[cfg(target_os = "linux")]
    fn release(&self, offset: usize, len: usize) {
        use rustix::fs::{FallocateFlags, fallocate};
        _ = fallocate(&*self.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset as u64, len as u64);
    }

    /// Elsewhere the memory is a file's cache, which the system takes back by itself.
    #[cfg(not(target_os = "linux"))]
    fn release(&self, _: usize, _: usize) {}

    /// The two stretches of the ring that hold `len` bytes from `position`.
    fn ring(&self, position: u64, len: usize) -> [VolatileSlice<'_>; 2] {
        let start = (position % RING_LEN as u64) as usize;
        let first = len.min(RING_LEN - start);
        [self.bytes(RING + start, first), self.bytes(RING, len - first)]
    }

    /// For the worker, one thread at a time: adds a frame to the ring, if it has room.
    pub(super) fn push_reply(&self, frame: &[u8]) -> bool {
        let written = self.word(RING_WRITTEN).load(SeqCst);
        let has_room = written - self.word(RING_READ).load(SeqCst) + frame.len() as u64 <= RING_LEN as u64;
        if has_room {
            let [first, second] = self.ring(written, frame.len());
            first.copy_from(&frame[..first.len()]);
            second.copy_from(&frame[first.len()..]);
            self.word(RING_WRITTEN).store(written + frame.len() as u64, SeqCst);
        }
        has_room
    }

    /// For the worker, after a push: whether it must wake the pool.
    pub(super) fn must_wake_pool(&self) -> bool {
        self.word(POOL_SLEEPS).load(SeqCst) == 1 && self.word(POOL_SLEEPS).swap(0, SeqCst) == 1
    }

    /// For the pool: takes all the frames in the ring.
    pub(super) fn take_replies(&self) -> io::Result<BytesMut> {
        self.word(POOL_SLEEPS).store(0, SeqCst);
        let (read, written) = (self.word(RING_READ).load(SeqCst), self.word(RING_WRITTEN).load(SeqCst));
        let len = usize::try_from(written.wrapping_sub(read)).ok().filter(|&len| len <= RING_LEN);
        let mut frames = BytesMut::zeroed(len.ok_or_else(|| io::Error::other("its ring is corrupt"))?);
        let [first, second] = self.ring(read, frames.len());
        first.copy_to(&mut frames[..first.len()]);
        second.copy_to(&mut frames[first.len()..]);
        self.word(RING_READ).store(written, SeqCst);
        Ok(frames)
    }

    /// For the pool: asks to be woken for the next reply, and says whether there is none yet.
    pub(super) fn may_sleep(&self) -> bool {
        self.word(POOL_SLEEPS).store(1, SeqCst);
        !self.has_replies()
    }

    pub(super) fn has_replies(&self) -> bool {
        self.word(RING_WRITTEN).load(SeqCst) != self.word(RING_READ).load(SeqCst)
    }
}

/// The area that this side writes.
impl Area for Memory {
    fn lens(&self) -> RangeInclusive<usize> {
        SHORTEST_IN_AREA..=AREA_LEN
    }

    fn claim(&self) -> bool {
        self.word(self.outgoing.is_full).swap(1, SeqCst) == 0
    }

    fn free(&self) {
        self.release(self.outgoing.start + MOST_KEPT, AREA_LEN - MOST_KEPT);
        self.word(self.outgoing.is_full).store(0, SeqCst);
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.bytes(self.outgoing.start + offset, bytes.len()).copy_from(bytes);
    }

    fn read(&self, into: &mut [u8]) {
        self.bytes(self.outgoing.start, into.len()).copy_to(into);
    }
}
