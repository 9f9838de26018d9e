//! Jobs that run in another process: a worker's, or that of the pool that this one is attached to.

use std::sync::atomic::Ordering;

use super::caller::Caller;
use super::extras::{Extras, Tracking};
use super::running::Attempt;
use super::submission::Submission;
use super::{Engine, Task, Turn};
use crate::clock::{self, Time};
use crate::contain::{contain, discard};
use crate::prefetch::Spot;
use crate::settings::Site;
use crate::wire::{Area, Codec, Directions, Frame, Origin, Payload, Portable, SubmitEnvelope};
use crate::{Error, Job, JobId};

pub(crate) trait RemoteTask {
    /// Begins a run, and gives the frame that asks for it. The job stays here too, in case it is recalled.
    fn pack(&self, turn: &Turn<'_>, id: u64, codec: Codec, area: Option<&dyn Area>) -> Result<Frame, Error>;

    /// Undoes `pack`.
    fn unpack(&self, engine: &Engine, seat: usize);

    /// Ends the turn of a packed job, and delivers the outcome. An error may have a payload too.
    fn conclude(&self, reply: Result<Payload, (Error, Option<Payload>)>, turn: &mut Turn<'_>);

    /// Makes `is_cancelled` true, and no more.
    fn ask_to_stop(&self);
}

impl<J: Job, C: Caller<J::Output, J::Error>> Submission<J, C> {
    fn remote_parts<'a>(&'a self, turn: &Turn<'a>) -> (&'a Extras<J>, &'a Portable<J>) {
        self.extras.as_deref().zip(turn.engine.jobs.portable()).expect("only registered jobs are admitted, with extras")
    }
}

impl<J: Job, C: Caller<J::Output, J::Error>> RemoteTask for Submission<J, C> {
    fn pack(&self, turn: &Turn<'_>, id: u64, codec: Codec, area: Option<&dyn Area>) -> Result<Frame, Error> {
        let (Attempt { job, spare }, (extras, portable)) = (self.begin(turn)?, self.remote_parts(turn));
        discard(spare);
        let mut envelope = SubmitEnvelope::new(id, &portable.name, &job);
        let mut directions = Directions { id: extras.options.id.clone(), ..Directions::default() };
        if turn.engine.settings.queue.site == Site::Attached {
            let Tracking { priority, deadline, .. } = *self.tracking().expect("an attached pool tracks every job");
            envelope.priority = priority;
            envelope.timeout = (deadline != Time::NEVER).then(|| deadline.since(clock::now()));
            directions.forward(&extras.options, extras.may_be_retried(), self.attempt() == 1);
        } else {
            let number = if let JobId::Generated(number) = self.id(turn.number) { number } else { turn.number };
            directions.origin = Some(Origin { number, attempt: self.attempt(), worker: turn.seat });
        }
        let packed = contain(|| (portable.write)(envelope, &directions, codec, turn.engine.settings.frames, area));
        *self.job.lock() = Some(job);
        packed.unwrap_or_else(|panic| Err(Error::BadFrame { cause: format!("writing the job panicked: {panic}") }))
    }

    fn unpack(&self, engine: &Engine, seat: usize) {
        self.undo_start(engine, seat);
    }

    fn conclude(&self, reply: Result<Payload, (Error, Option<Payload>)>, turn: &mut Turn<'_>) {
        let (extras, portable) = self.remote_parts(turn);
        let outcome = portable.outcome(reply);
        let mut job = self.take_job();
        let spare = job.take_if(|_| extras.may_be_retried());
        discard(job);
        let wake = self.complete(outcome.map_err(Box::new), spare, turn);
        turn.wake_caller(wake, Spot::default());
    }

    fn ask_to_stop(&self) {
        self.cancelled.store(true, Ordering::Release);
        self.extras.iter().for_each(|extras| extras.on_cancel.wake());
    }
}
