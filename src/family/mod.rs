//! Nested jobs. A submitted job is the *root* of a *family*.
//!
//! The root, and each child that another worker steals, begins a [`Branch`] with a deque of its
//! own. So all that is in a branch's deque descends from that branch's first job, which is how a
//! waiting job finds work that descends from it. Children that are not stolen run on their
//! parent's stack, each in a *frame*.
//!
//! A job ends only after its children have, so a branch outlives every branch stolen from it.

mod branch;
mod child;
mod frames;
mod running;
mod stealing;

pub(crate) use self::branch::Branch;
pub use self::child::Child;
pub(crate) use self::running::{advance, end, in_frame};
pub(crate) use self::stealing::{help, is_outermost_helper, keep_returned};

/// `type_name` itself, which fits in an atomic where its result does not.
pub(crate) type JobName = fn() -> &'static str;
