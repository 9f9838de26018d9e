//! The jobs that can be named from outside the program.

use std::collections::HashMap;
use std::fmt::{self, Debug};
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::{Admit, Call};
use super::request::Request;
use super::{SubmitEnvelope, excerpt};
use crate::{Error, Job, StartError};

/// What is known of a job whose type is not.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) admit_frame: fn(Request, SubmitEnvelope),
    pub(super) admit_call: Admit,
}

/// A registry without its type of state.
pub(crate) struct Registered(HashMap<String, Entry>);

impl Registered {
    pub(super) fn get(&self, name: &str) -> Result<Entry, Error> {
        self.0.get(name).copied().ok_or_else(|| Error::UnknownJob { name: excerpt(name) })
    }
}

/// The jobs that frames and HTTP requests may name, for [`Builder::jobs`](crate::Builder::jobs).
pub struct JobRegistry<S = ()> {
    jobs: HashMap<String, Entry>,
    registered_twice: Option<String>,
    state: PhantomData<fn(&mut S)>,
}

impl<S> JobRegistry<S> {
    /// A registry with no jobs.
    pub fn new() -> Self {
        JobRegistry { jobs: HashMap::new(), registered_twice: None, state: PhantomData }
    }

    /// Lets frames run `J` under `name`. A frame's payload is the job's value.
    #[must_use]
    pub fn register<J>(mut self, name: impl Into<String>) -> Self
    where
        J: Job<State = S> + Serialize + DeserializeOwned,
        J::Output: Serialize + DeserializeOwned,
    {
        let name = name.into();
        let entry = Entry { admit_frame: Request::admit::<J>, admit_call: Call::admit_as::<J> };
        if self.jobs.insert(name.clone(), entry).is_some() {
            self.registered_twice = Some(name);
        }
        self
    }

    pub(crate) fn check(&self) -> Result<(), StartError> {
        self.registered_twice.as_ref().map_or(Ok(()), |name| {
            Err(StartError::Setting { setting: "jobs", problem: format!("registers {name:?} twice") })
        })
    }

    pub(crate) fn into_registered(self) -> Registered {
        Registered(self.jobs)
    }
}

impl<S> Default for JobRegistry<S> {
    fn default() -> Self {
        JobRegistry::new()
    }
}

impl<S> Debug for JobRegistry<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.jobs.keys()).finish()
    }
}
