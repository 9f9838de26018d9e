//! The hook that hears of each stage in each job's life.

use std::fmt::{self, Debug};
use std::sync::Arc;

use crate::JobId;
use crate::contain::contain_and_log;

/// What the hook given to [`Builder::on_job`](crate::Builder::on_job) is told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobEvent {
    /// The job's type name.
    pub name: &'static str,
    /// The job's correlation id. A child has that of the job that was submitted.
    pub id: JobId,
    /// What has happened.
    pub stage: JobStage,
}

/// A stage in a job's life. Every submission is `Submitted` once and `Answered` once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobStage {
    /// The job is about to be admitted or refused.
    Submitted,
    /// The job's code is about to run. A retry starts again, and so does a paused map.
    Started {
        /// The worker's id.
        worker: usize,
        /// Which attempt this is, from 1.
        attempt: u32,
    },
    /// The job's code has returned or panicked, and its children have ended.
    Returned {
        /// The worker's id.
        worker: usize,
    },
    /// The submission has its outcome. If the job was interrupted, it may return later.
    Answered {
        /// The [code](crate::Error::code) of its error, if it has one.
        error: Option<&'static str>,
    },
    /// A nested job's code is about to run.
    ChildStarted {
        /// The worker's id.
        worker: usize,
    },
    /// A nested job's code has returned or panicked, and its own children have ended.
    ChildReturned {
        /// The worker's id.
        worker: usize,
    },
}

#[derive(Clone)]
pub(crate) struct Hook(Arc<dyn Fn(&JobEvent) + Send + Sync>);

impl Hook {
    pub(crate) fn new(hook: impl Fn(&JobEvent) + Send + Sync + 'static) -> Self {
        Hook(Arc::new(hook))
    }

    #[cold]
    pub(crate) fn tell(&self, event: &JobEvent) {
        contain_and_log(|| (self.0)(event));
    }
}

impl Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hook").finish_non_exhaustive()
    }
}
