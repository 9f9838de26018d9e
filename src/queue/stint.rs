//! Runs through a row of brisk jobs without the queue's lock.
//!
//! On a *stint*, the lead ends one job and starts the next just by moving a shared cursor. Whoever takes the lock
//! stops the cursor and catches the queue up with it. So nothing else ever sees a stint, and the jobs that it has not
//! reached are still anyone's to take, cancel or evict.

use std::ops::Range;

use super::{Queue, Ticket};
use crate::clock::Time;

impl<T: Clone> Queue<T> {
    /// Gives how many more jobs the worker may start, of the `most` that follow its own in their group.
    pub(super) fn begin_stint(&mut self, seat: usize, most: usize) -> u64 {
        let run = &self.crew[seat].runs[0];
        let next = Ticket { number: run.terms.ticket.number + 1, ..run.terms.ticket };
        let is_plain = run.interruption.is_none() && run.deadline == Time::NEVER && self.goes_on_plainly(seat);
        if !is_plain || self.pace.lead() != Some(seat) {
            return 0;
        }
        // The last of a row, and the last before recycling, are started under the lock.
        let left = u64::from(self.lanes.shared.ready.row_len_from(next)).min(self.crew[seat].jobs_before_recycling);
        let len = left.saturating_sub(1).min(most as u64);
        self.stint = (len > 0).then_some(seat);
        len
    }

    /// The stint has got to the job with this number, and those before it have succeeded.
    #[cold]
    pub(super) fn end_stint(&mut self, number: u64) {
        let Some(seat) = self.stint.take().map(|seat| &mut self.crew[seat]) else { return };
        let terms = &mut seat.runs[0].terms;
        let passed = number - std::mem::replace(&mut terms.ticket.number, number);
        self.lanes.shared.ready.skip(terms.ticket.priority, passed as u32);
        seat.counts.succeeded += passed;
        seat.jobs_before_recycling -= passed;
    }

    /// Takes the times of the jobs that a worker ended on its stint, each of which started another.
    pub(crate) fn record_stint(&mut self, seat: usize, runs: &[Range<Time>]) {
        let seat = &mut self.crew[seat];
        let submitted = seat.runs[0].terms.submitted;
        for ran in runs {
            let nanos = ran.end.nanos_since(ran.start);
            seat.record_run(nanos, nanos >= self.settings.slow_nanos);
            seat.counts.wait_time.record(ran.end.nanos_since(submitted));
            self.pace.job_ended(nanos);
        }
    }
}
