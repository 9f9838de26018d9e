//! Workers coming and going, as the queue sees it.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Duty, Effect, Numbered, Owner, Phase, Queue};
use crate::clock::Time;
use crate::error::Code;
use crate::settings::Settings;
use crate::{Error, Event, WorkerExit};

pub(super) struct Staffing {
    min: usize,
    max: usize,
    /// The autoscaler's choice, which takes the place of growth on demand.
    scaled_to: Option<usize>,
    recycle_after: u64,
}

impl Staffing {
    pub(super) fn new(settings: &Settings) -> Self {
        Staffing {
            min: settings.min_workers,
            max: settings.max_workers(),
            scaled_to: settings.autoscale.as_ref().map(|_| settings.initial_workers()),
            recycle_after: settings.recycle_after.unwrap_or(u64::MAX),
        }
    }

    fn floor(&self) -> usize {
        self.scaled_to.unwrap_or(self.min)
    }

    pub(super) fn ceiling(&self) -> usize {
        self.scaled_to.unwrap_or(self.max)
    }
}

impl<T: Clone> Queue<T> {
    pub(super) fn can_grow(&self) -> bool {
        self.crew.staffed() < self.staffing.ceiling()
    }

    pub(crate) fn size_range(&self) -> RangeInclusive<usize> {
        self.staffing.min..=self.staffing.max
    }

    pub(super) fn hire(&mut self) -> usize {
        self.effects.push(Effect::Supervise);
        self.crew.hire()
    }

    /// Workers that are retiring count until they have gone, so the maximum holds throughout.
    pub(super) fn hire_up_to_minimum(&mut self) {
        // Only a successful start ends an outage, so one must always be wanted.
        let least = self.staffing.floor().max(usize::from(self.outage.is_some()));
        while self.crew.size() < least && self.can_grow() && self.phase != Phase::Stopped {
            self.hire();
        }
    }

    /// The worker finishes what it runs and what is aimed at it, and then leaves.
    fn dismiss(&mut self, seat: usize) {
        if self.crew[seat].duty == Duty::BackingOff {
            self.crew.assign(seat, Duty::Vacant);
        } else {
            self.crew.set_retiring(seat, true);
            self.rouse(seat);
        }
    }

    pub(crate) fn resize(&mut self, range: RangeInclusive<usize>) {
        (self.staffing.min, self.staffing.max) = range.into_inner();
        self.scale_to(self.crew.size());
    }

    /// Moves the pool to `size`, or as near as its range allows.
    pub(crate) fn scale_to(&mut self, size: usize) {
        let least = self.staffing.min.max(usize::from(self.staffing.scaled_to.is_some()));
        let size = size.clamp(least, self.staffing.max);
        self.staffing.scaled_to = self.staffing.scaled_to.map(|_| size);
        let mut staying: Vec<_> = self.staying().collect();
        // Those that are not working go first.
        staying.sort_by_key(|&id| {
            (
                self.crew[id].duty != Duty::BackingOff,
                self.crew[id].is_occupied(),
                self.crew[id].runs.len(),
                usize::MAX - id,
            )
        });
        staying[..self.crew.size().saturating_sub(size)].iter().for_each(|&seat| self.dismiss(seat));
        self.effects.push(Effect::Supervise);
    }

    fn staying(&self) -> impl Iterator<Item = usize> {
        (0..self.crew.seats().len())
            .filter(|&seat| self.crew[seat].duty != Duty::Vacant && !self.crew[seat].is_retiring)
    }

    /// Changes the range just enough to hold `size`. A fixed size stays fixed.
    fn make_room_for(&mut self, size: usize) {
        let Staffing { min, max, scaled_to, .. } = &mut self.staffing;
        (*min, *max) = if min == max { (size, size) } else { ((*min).min(size), (*max).max(size)) };
        *scaled_to = scaled_to.map(|_| size);
    }

    pub(crate) fn add_worker(&mut self) -> usize {
        self.make_room_for(self.crew.size().max(self.staffing.floor()) + 1);
        self.hire()
    }

    pub(crate) fn has_worker(&self, seat: usize) -> bool {
        self.staying().any(|staying| staying == seat)
    }

    /// Whether the pool could still run jobs with one worker fewer.
    pub(crate) fn can_spare_a_worker(&self) -> bool {
        self.crew.size() > 1 || self.staffing.floor() < self.staffing.ceiling()
    }

    pub(crate) fn retire_worker(&mut self, seat: usize) {
        self.make_room_for(self.crew.size().max(self.staffing.floor()) - 1);
        self.dismiss(seat);
    }

    /// Every worker is replaced before it runs another job.
    pub(crate) fn replace_workers(&mut self) {
        (0..self.crew.seats().len()).for_each(|seat| self.replace_worker(seat));
    }

    pub(crate) fn replace_worker(&mut self, seat: usize) {
        (self.crew[seat].is_spent, self.crew[seat].is_worn_out) = (true, false);
        self.rouse(seat);
    }

    /// Says whether a worker is still wanted there.
    pub(crate) fn worker_starting(&mut self, seat: usize) -> bool {
        let is_wanted = self.crew[seat].duty != Duty::Vacant;
        if is_wanted {
            (self.crew[seat].is_spent, self.crew[seat].is_worn_out) = (false, false);
            self.crew.assign(seat, Duty::Starting);
        }
        is_wanted
    }

    /// Jobs aimed at the worker cannot wait for a start that may never succeed.
    pub(crate) fn worker_backing_off(&mut self, seat: usize) {
        let is_wanted = self.crew[seat].duty != Duty::Vacant && !self.crew[seat].is_retiring;
        self.crew.assign(seat, if is_wanted { Duty::BackingOff } else { Duty::Vacant });
        self.drop_preferences_for(seat);
        self.fail_lane(Owner::Worker(seat), |_| Error::NoSuchWorker { worker: seat });
    }

    pub(crate) fn worker_ready(&mut self, id: usize, now: Time) {
        self.outage = None;
        let seat = &mut self.crew[id];
        (seat.jobs_before_recycling, seat.ready_since, seat.fault) = (self.staffing.recycle_after, Some(now), None);
        self.crew.assign(id, Duty::Searching);
    }

    pub(crate) fn worker_failed_to_start(&mut self, seat: usize, cause: &str, now: Time) {
        self.crew[seat].record_failure(format!("failed to start: {cause}"), now);
        self.announce_exit(seat);
        self.worker_backing_off(seat);
    }

    /// The worker starts no more jobs. Those that it has are still to be ended.
    pub(crate) fn worker_died(&mut self, seat: usize, cause: &str, now: Time) {
        self.crew[seat].record_failure(format!("died: {cause}"), now);
    }

    /// The worker died outside any job's own code.
    pub(crate) fn worker_lost(&mut self, seat: usize, cause: &str, now: Time) {
        self.worker_died(seat, cause, now);
        self.end_help(seat, None, now);
        while let Some(number) = self.crew[seat].runs.last().map(|run| run.terms.ticket.number) {
            let run = self.end_run(seat, number, now);
            self.count_end(seat, &run, Some(Code::WorkerLost));
            let error =
                run.interruption.map_or(Error::WorkerLost { cause: cause.to_owned() }, |reason| reason.error(true));
            self.effects.push(Effect::Fail(Numbered { task: run.task, number }, error));
        }
        self.crew.assign(seat, Duty::Leaving);
    }

    /// The worker's thread has ended. Unless it has retired, it is replaced.
    pub(crate) fn worker_exited(&mut self, id: usize, now: Time) {
        self.announce_exit(id);
        let is_wanted = self.phase != Phase::Stopped && (!self.crew[id].is_retiring || self.waiting_for(id) > 0);
        let seat = &mut self.crew[id];
        seat.ready_nanos += seat.ready_since.take().map_or(0, |since| now.nanos_since(since));
        self.crew.assign(id, if is_wanted { Duty::Starting } else { Duty::Vacant });
    }

    fn announce_exit(&mut self, worker: usize) {
        let reason = match self.crew[worker].fault.take() {
            Some(cause) => WorkerExit::Failed { cause },
            None if self.phase == Phase::Stopped => WorkerExit::Closed,
            None if self.crew[worker].is_retiring => WorkerExit::Retired,
            None => WorkerExit::Replaced,
        };
        self.effects.push(Effect::Announce(Event::WorkerExited { worker, reason }));
    }

    /// Starts keep failing. With no worker left, callers are told so.
    pub(crate) fn starts_keep_failing(&mut self, cause: &str) {
        if self.crew.ready() == 0 {
            self.outage = Some(cause.to_owned());
            self.fail_all_waiting(|_| Error::Unavailable { cause: cause.to_owned() });
        }
    }

    /// Stops retrying starts that neither the minimum nor any waiting job calls for.
    pub(crate) fn abandon_needless_starts(&mut self) {
        if self.waiting() + self.open_offers() == 0 && self.crew.ready() >= self.staffing.floor().max(1) {
            self.crew.with_duty(Duty::BackingOff).collect::<Vec<_>>().into_iter().for_each(|seat| self.dismiss(seat));
        }
    }

    /// Retires workers that have been parked for `timeout`, down to the minimum. Returns when to
    /// look again.
    pub(crate) fn retire_idle(&mut self, timeout: Duration, now: Time) -> Time {
        while self.crew.size() - self.crew.count(Duty::BackingOff) > self.staffing.floor() {
            let longest = self.crew.parked().find(|&seat| !self.crew[seat].is_retiring && self.waiting_for(seat) == 0);
            match longest.map(|seat| (seat, self.crew[seat].parked_since.after(timeout))) {
                Some((seat, due)) if due <= now => self.dismiss(seat),
                Some((_, due)) => return due,
                None => return now.after(timeout),
            }
        }
        Time::NEVER
    }
}
