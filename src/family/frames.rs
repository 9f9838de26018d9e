//! A branch as its own worker sees it: a stack of frames, and a slot for each frame's children.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use crossbeam_deque::Worker;

use super::child::{Offspring, Spawned};
use super::{Branch, JobName};
use crate::engine::here::Here;
use crate::sync::thread_local;

thread_local! {
    /// Never borrowed while user code runs.
    static FRAMES: RefCell<Option<Frames>> = const { RefCell::new(None) };
}

pub(super) enum Slot {
    /// The child is in the deque, or with a thief.
    Pending,
    /// The same, but nobody wants its outcome.
    Abandoned,
    Ended(Box<dyn Offspring>),
    /// With the frame's next free slot.
    Free(Option<usize>),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Frame {
    /// Tells it from the frames before and after it.
    pub(super) serial: u64,
    /// How many ancestors its job has.
    pub(super) depth: usize,
    name: Option<JobName>,
    /// Its slots are this one and all above.
    pub(super) first_slot: usize,
    first_free: Option<usize>,
    /// None of its slots is in use when this is 0.
    pub(super) unclaimed: usize,
}

pub(super) struct Frames {
    pub(super) here: Rc<Here>,
    pub(super) branch: Arc<Branch>,
    pub(super) deque: Worker<Spawned>,
    pub(super) slots: Vec<Slot>,
    pub(super) top: Frame,
    pub(super) deepest: usize,
    /// The depth of the branch's first job, if an idle worker stole it.
    pub(super) outermost_depth: Option<usize>,
    /// A panic has passed through a job on this worker.
    pub(super) is_poisoned: bool,
    serials: u64,
}

#[inline(always)]
pub(super) fn with<R>(act: impl FnOnce(&mut Frames) -> R) -> R {
    try_with(act).expect("a job's children can be spawned and waited for only by that job, on its own thread")
}

#[inline(always)]
pub(super) fn try_with<R>(act: impl FnOnce(&mut Frames) -> R) -> Option<R> {
    // `with` is not inlined, and `try_with` is.
    FRAMES
        .try_with(
            #[inline(always)]
            |frames| frames.borrow_mut().as_mut().map(act),
        )
        .ok()?
}

/// Apart from `push`, because it updates the queue, whose effects can run user code.
#[cold]
pub(super) fn offer() {
    let (branch, here) = with(|frames| (frames.branch.clone(), frames.here.clone()));
    branch.offer(&here.engine);
}

/// Makes `frames` this thread's, and returns those that were.
pub(super) fn replace(frames: Option<Frames>) -> Option<Frames> {
    if let Some(frames) = &frames {
        let before = frames.here.desk.branch.lock().replace(frames.branch.clone());
        drop(before);
        frames.show_top();
    }
    let before = FRAMES.with(|own| own.replace(frames));
    if let Some(before) = before.as_ref().filter(|_| try_with(|_| ()).is_none()) {
        before.here.desk.branch.lock().take();
    }
    before
}

impl Frames {
    pub(super) fn new(here: Rc<Here>, branch: Arc<Branch>, deque: Worker<Spawned>) -> Self {
        // Random, so that a child kept from one job is not taken for one of the next.
        let serials = fastrand::u64(..u64::MAX / 2);
        Frames {
            deepest: here.engine.settings.deepest_nesting(),
            here,
            branch,
            deque,
            slots: Vec::new(),
            top: Frame { serial: serials, ..Frame::default() },
            outermost_depth: None,
            is_poisoned: false,
            serials,
        }
    }

    #[inline(always)]
    fn show_top(&self) {
        self.here.desk.innermost.store(self.top.name);
        self.here.desk.depth.set(self.top.depth as u64);
    }

    /// Returns the frame below, for `leave`. With no `name`, the frame is a part of the same job.
    #[inline(always)]
    pub(super) fn enter(&mut self, depth: usize, name: Option<JobName>) -> Frame {
        self.serials += 1;
        let (name, first_slot) = (name.or(self.top.name), self.slots.len());
        let frame = Frame { serial: self.serials, depth, name, first_slot, first_free: None, unclaimed: 0 };
        let below = mem::replace(&mut self.top, frame);
        self.show_top();
        below
    }

    /// All of the frame's slots must be free.
    #[inline(always)]
    pub(super) fn leave(&mut self, below: Frame) {
        self.slots.truncate(self.top.first_slot);
        self.top = below;
        self.show_top();
    }

    /// Says whether `offer` must follow.
    #[inline(always)]
    #[must_use]
    pub(super) fn push(&self, child: Spawned) -> bool {
        self.deque.push(child);
        self.branch.wants_notice()
    }

    #[inline(always)]
    pub(super) fn fill_slot(&mut self, content: Slot) -> usize {
        self.top.unclaimed += 1;
        let Some(slot) = self.top.first_free else {
            self.slots.push(content);
            return self.slots.len() - 1;
        };
        let Slot::Free(next) = mem::replace(&mut self.slots[slot], content) else {
            unreachable!("it was listed as free")
        };
        self.top.first_free = next;
        slot
    }

    /// For a slot of the top frame.
    #[inline(always)]
    pub(super) fn free_slot(&mut self, slot: usize) -> Slot {
        self.top.unclaimed -= 1;
        mem::replace(&mut self.slots[slot], Slot::Free(self.top.first_free.replace(slot)))
    }

    /// Keeps a child that has ended, or returns it if it is not wanted.
    #[inline]
    pub(super) fn keep(&mut self, Spawned { job, slot, .. }: Spawned) -> Option<Box<dyn Offspring>> {
        if matches!(self.slots[slot], Slot::Abandoned) {
            self.branch.forget_cancelled(slot);
            if slot >= self.top.first_slot {
                self.free_slot(slot);
            } else {
                self.slots[slot] = Slot::Free(None);
            }
            return Some(job);
        }
        self.slots[slot] = Slot::Ended(job);
        None
    }

    /// Cancels a child of the top frame. Returns it if it has ended.
    pub(super) fn abandon(&mut self, slot: usize) -> Option<Slot> {
        match self.slots[slot] {
            Slot::Pending => {
                self.slots[slot] = Slot::Abandoned;
                self.branch.cancel_child(slot);
                None
            }
            Slot::Ended(_) => Some(self.free_slot(slot)),
            Slot::Abandoned | Slot::Free(_) => None,
        }
    }
}
