//! The pool through its public API.

mod async_jobs;
mod basics;
mod batches;
mod brisk;
mod cancelling;
mod closing;
mod controls;
mod events;
mod frames;
mod http;
mod keys;
mod monitoring;
mod queueing;
mod retries;
mod sharing;
mod sizing;
mod supervision;
mod support;
mod targeting;
mod wire;
