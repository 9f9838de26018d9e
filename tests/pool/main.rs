//! The pool through its public API.

mod async_jobs;
mod basics;
mod batches;
mod brisk;
mod cancelling;
mod closing;
mod controls;
mod deadlocks;
mod default_pool;
mod events;
mod frames;
mod keys;
mod maps;
mod monitoring;
mod nesting;
mod observing;
mod queueing;
mod retries;
mod sets;
mod sharing;
mod sizing;
mod supervision;
mod support;
mod targeting;
mod wire;
