//! The boundary around user code, which includes every `Drop`, `Display`, serde impl and waker.

use std::any::Any;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs user code, and turns a panic into its message.
#[inline(always)]
pub(crate) fn contain<R>(code: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(code)).map_err(panic_message)
}

/// Runs user code whose panic belongs to no caller.
#[inline(always)]
pub(crate) fn contain_and_log<R>(code: impl FnOnce() -> R) -> Option<R> {
    match catch_unwind(AssertUnwindSafe(code)) {
        Ok(value) => Some(value),
        Err(payload) => {
            log(payload);
            None
        }
    }
}

#[cold]
fn log(payload: Box<dyn Any + Send>) {
    let panic = panic_message(payload);
    tracing::error!(panic, "user code panicked outside a job");
}

/// Drops a user's value.
#[inline(always)]
pub(crate) fn discard<T>(value: T) {
    contain_and_log(|| drop(value));
}

#[cold]
fn panic_message(payload: Box<dyn Any + Send>) -> String {
    let message = match (payload.downcast_ref::<&str>(), payload.downcast_ref::<String>()) {
        (Some(text), _) => (*text).to_owned(),
        (_, Some(text)) => text.clone(),
        _ => "a panic whose payload is not text".to_owned(),
    };
    // The payload's `Drop` can panic, and so could that panic's payload: stop the chain.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        mem::forget(second);
    }
    message
}
