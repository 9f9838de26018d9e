//! The pool through its public API.

mod basics;
mod brisk;
mod cancelling;
mod closing;
mod frames;
mod http;
mod keys;
mod monitoring;
mod queueing;
mod sizing;
mod supervision;
mod support;
mod wire;
