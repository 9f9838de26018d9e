//! A batch of plain jobs in one allocation. To the queue, each is a job like any other.

use std::any::{Any, type_name};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{iter, vec};

use futures_util::future::LocalBoxFuture;

use super::submission::{OWN_STATE, Submission};
use super::{Engine, RemoteTask, Slot, SlotOwner, Task, Turn};
use crate::clock::{self, Time};
use crate::contain::{contain_and_log, discard};
use crate::error::{Ended, Outcome};
use crate::prefetch::Spot;
use crate::queue::{Entry, Interruption, Offer, Place, Route, Ticket};
use crate::submit::Basics;
use crate::{Error, Job, JobContext, JobHandle, JobId, Reply, Submit};

type Member<J> = Submission<J, Slot<<J as Job>::Output, <J as Job>::Error>>;

/// A job's outcome if it is there, and otherwise a reply that will give it.
pub(crate) type Taken<T, E> = Result<Outcome<T, E>, Reply<T, E>>;

struct Group<J: Job> {
    members: Vec<Member<J>>,
    /// The first member's ticket's, and the others count up from it. Set under the queue's lock.
    first_number: AtomicU64,
    /// Whether any members are a row in the queue, so that it is worth asking for a stint.
    has_rows: bool,
}

impl<J: Job> Group<J> {
    #[inline]
    fn index_of(&self, number: u64) -> usize {
        (number - self.first_number.load(Relaxed)) as usize
    }

    #[inline]
    fn member(&self, number: u64) -> &Member<J> {
        &self.members[self.index_of(number)]
    }
}

/// The jobs of a group that has been admitted. Dropping it cancels those whose outcome has not been taken.
pub(crate) struct Grouped<J: Job> {
    engine: Arc<Engine>,
    group: Arc<Group<J>>,
    rows: Vec<Row>,
    outcomes_left: usize,
}

/// Members with the same basics.
struct Row {
    basics: Basics,
    indexes: Range<usize>,
}

impl Engine {
    /// Admits the jobs as a group if all are plain, and otherwise gives them back.
    pub(crate) fn admit_group<J: Job>(
        self: &Arc<Self>,
        mut jobs: impl Iterator<Item = Submit<J>>,
        route: Route,
    ) -> Result<Grouped<J>, vec::IntoIter<Submit<J>>> {
        let (mut members, mut rows) = (Vec::<Member<J>>::with_capacity(jobs.size_hint().0), Vec::<Row>::new());
        while let Some(Submit { job, basics, options }) = jobs.next() {
            if options.is_some() || self.gives_extras_to::<J>() {
                let all_basics = rows.into_iter().flat_map(|row| row.indexes.map(move |_| row.basics));
                let earlier = members.iter().filter_map(Submission::take_job).zip(all_basics);
                let earlier = earlier.map(|(job, basics)| Submit { job, basics, options: None });
                return Err(Vec::from_iter(earlier.chain([Submit { job, basics, options }]).chain(jobs)).into_iter());
            }
            match rows.last_mut() {
                Some(row) if row.basics == basics => row.indexes.end += 1,
                _ => rows.push(Row { basics, indexes: members.len()..members.len() + 1 }),
            }
            // Made in place, since a copy would wait for the stores that made it.
            members.extend(iter::once_with(|| Submission::new(job, None, Slot::new())));
        }
        let has_rows = rows.iter().any(|row| row.indexes.len() > 1 && row.basics.timeout.is_none());
        let group = Arc::new(Group { members, first_number: AtomicU64::new(0), has_rows });
        let (now, mut refusals) = (clock::now(), Vec::new());
        let offer = |row: &Row| {
            let entry = Entry { terms: self.terms(&row.basics, now), task: group.clone() as _ };
            Offer { entry, needs: None, count: row.indexes.len() }
        };
        let offers = |first_number| {
            group.first_number.store(first_number, Relaxed);
            rows.iter().map(offer)
        };
        self.apply(self.queue.offer_all(offers, route, |ticket, verdict| {
            refusals.extend(verdict.err().map(|error| (ticket.number, error)));
        }));
        refusals.into_iter().for_each(|(number, error)| group.member(number).refuse(self, error));
        Ok(Grouped { engine: self.clone(), outcomes_left: group.members.len(), group, rows })
    }
}

impl<J: Job> Grouped<J> {
    pub(crate) fn len(&self) -> usize {
        self.group.members.len()
    }

    fn ticket(&self, index: usize) -> Ticket {
        let row = &self.rows[self.rows.partition_point(|row| row.indexes.end <= index)];
        let number = self.group.first_number.load(Relaxed) + index as u64;
        Ticket { number, ..self.engine.terms(&row.basics, Time::default()).ticket }
    }

    /// Once for each job.
    #[inline]
    pub(crate) fn take(&mut self, index: usize) -> Taken<J::Output, J::Error> {
        self.outcomes_left -= 1;
        let slot = &self.group.members[index].caller;
        if slot.is_awaited() { Err(self.reply(index)) } else { Ok(slot.take()) }
    }

    #[cold]
    fn reply(&self, index: usize) -> Reply<J::Output, J::Error> {
        let (owner, place) = (Arc::new(Awaited(self.group.clone(), index)), Place::Job(self.ticket(index)));
        Reply(JobHandle::new(owner, &self.engine, Some(place), false))
    }
}

impl<J: Job> Drop for Grouped<J> {
    fn drop(&mut self) {
        if self.outcomes_left > 0 {
            let close = |&index: &usize| contain_and_log(|| self.group.members[index].caller.close()) == Some(true);
            let unanswered = (0..self.len()).filter(close);
            let tickets: Vec<_> = unanswered.map(|index| self.ticket(index)).collect();
            self.engine.update(|queue| tickets.iter().for_each(|&job| queue.interrupt(job, Interruption::Abandoned)));
        }
    }
}

/// The member at this index, as a handle holds it.
struct Awaited<J: Job>(Arc<Group<J>>, usize);

impl<J: Job> SlotOwner<J::Output, J::Error> for Awaited<J> {
    fn slot(&self) -> &Slot<J::Output, J::Error> {
        &self.0.members[self.1].caller
    }

    fn id(&self, number: Option<u64>) -> Option<JobId> {
        number.map(JobId::Generated)
    }

    fn report_unawaited(&self, engine: &Engine, number: Option<u64>, outcome: Ended<J::Output, J::Error>) {
        self.0.members[self.1].report_unawaited(engine, number, outcome);
    }
}

fn only_with_extras() -> ! {
    unreachable!("a job that is async or runs in another process is never in a group")
}

impl<J: Job> Task for Group<J> {
    fn name(&self) -> &'static str {
        type_name::<J>()
    }

    fn id(&self, number: u64) -> JobId {
        JobId::Generated(number)
    }

    fn attempt(&self) -> u32 {
        1
    }

    fn worker_at_origin(&self) -> Option<usize> {
        None
    }

    fn is_cancelled(&self, number: u64) -> bool {
        self.member(number).is_cancelled(number)
    }

    fn run(self: Arc<Self>, state: &mut dyn Any, turn: &mut Turn<'_>) {
        let (state, mut cx) =
            (state.downcast_mut().expect(OWN_STATE), JobContext::new(self.clone(), turn.seat, turn.number));
        turn.followers = if self.has_rows { self.members.len() - 1 - self.index_of(turn.number) } else { 0 };
        loop {
            let wake = self.member(turn.number).run_blocking(state, &cx, turn);
            turn.wake_caller(wake, Spot::default());
            if cx.has_family() {
                discard(cx.branch.take());
            }
            if !turn.follow_on() {
                return discard((cx, self));
            }
            cx.number = turn.number;
        }
    }

    fn fail(&self, engine: &Engine, number: u64, error: Error) {
        self.member(number).fail(engine, number, error);
    }

    fn interrupt(&self, engine: &Engine, number: u64, error: Error) {
        self.member(number).interrupt(engine, number, error);
    }

    fn host<'a>(self: Arc<Self>, _: &'a dyn Any, _: Turn<'a>) -> LocalBoxFuture<'a, ()> {
        only_with_extras()
    }

    fn remote(&self) -> &dyn RemoteTask {
        only_with_extras()
    }
}
