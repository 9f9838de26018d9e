//! The priority heap: one FIFO for each priority in use.

use std::collections::BTreeMap;

use super::fifo::{Entry, Fifo, Terms, Ticket};

struct Level<T> {
    jobs: Fifo<T>,
    /// This level's key in `Levels::by_age`.
    indexed_as: u64,
}

pub(super) struct Levels<T> {
    /// No level is empty, except that the last one stays when it runs dry: the next job
    /// usually has the same priority.
    levels: BTreeMap<i32, Level<T>>,
    /// Each level's priority, by the number that its front job once had. Fronts only get
    /// younger, so a stale key sorts too early, and `oldest` corrects it on sight.
    by_age: BTreeMap<u64, i32>,
    len: usize,
    weight: u128,
}

impl<T> Default for Levels<T> {
    fn default() -> Self {
        Levels { levels: BTreeMap::new(), by_age: BTreeMap::new(), len: 0, weight: 0 }
    }
}

impl<T> Levels<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn weight(&self) -> u128 {
        self.weight
    }

    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry<T>) {
        let ticket = entry.terms.ticket;
        self.len += 1;
        self.weight += entry.terms.weight as u128;
        match self.levels.get_mut(&ticket.priority) {
            Some(level) => level.jobs.push(entry),
            None => self.add_level(ticket).push(entry),
        }
    }

    fn add_level(&mut self, first: Ticket) -> &mut Fifo<T> {
        let dry = self.levels.first_entry().filter(|level| level.get().jobs.is_empty()).map(|level| level.remove());
        let jobs = dry.map_or_else(Fifo::default, |level| {
            self.by_age.remove(&level.indexed_as);
            level.jobs
        });
        self.by_age.insert(first.number, first.priority);
        &mut self.levels.entry(first.priority).or_insert(Level { jobs, indexed_as: first.number }).jobs
    }

    /// Removes the job that runs next.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Entry<T>> {
        let (&priority, _) = self.levels.last_key_value()?;
        self.remove_from(priority, Fifo::pop)
    }

    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Entry<T>> {
        self.remove_from(ticket.priority, |jobs| jobs.remove(ticket))
    }

    #[inline(always)]
    fn remove_from(&mut self, priority: i32, pick: impl FnOnce(&mut Fifo<T>) -> Option<Entry<T>>) -> Option<Entry<T>> {
        let level = self.levels.get_mut(&priority)?;
        let entry = pick(&mut level.jobs)?;
        self.len -= 1;
        self.weight -= entry.terms.weight as u128;
        if level.jobs.is_empty() && self.len > 0 {
            self.by_age.remove(&level.indexed_as);
            self.levels.remove(&priority);
        }
        Some(entry)
    }

    /// A job that will run soon, about `places` after the next.
    #[inline]
    pub(super) fn peek(&self, places: usize) -> Option<&T> {
        self.levels.last_key_value()?.1.jobs.peek(places)
    }

    /// The job that would run last.
    pub(super) fn last(&self) -> Option<Terms> {
        self.levels.first_key_value()?.1.jobs.back().copied()
    }

    /// The job that has waited longest.
    pub(super) fn oldest(&mut self) -> Option<Terms> {
        loop {
            let (&indexed_as, &priority) = self.by_age.first_key_value()?;
            let level = self.levels.get_mut(&priority)?;
            let front = *level.jobs.front()?;
            if front.ticket.number == indexed_as {
                return Some(front);
            }
            level.indexed_as = front.ticket.number;
            self.by_age.pop_first();
            self.by_age.insert(level.indexed_as, priority);
        }
    }

    /// Whether the jobs below `priority` are at least this many and this heavy.
    pub(super) fn has_below(&self, priority: i32, mut jobs: usize, mut weight: u128) -> bool {
        self.levels.range(..priority).any(|(_, level)| {
            jobs = jobs.saturating_sub(level.jobs.len());
            weight = weight.saturating_sub(level.jobs.weight());
            jobs == 0 && weight == 0
        })
    }
}
