//! The priority heap: one FIFO for each priority in use.

use std::collections::BTreeMap;

use super::fifo::{Entry, Fifo, Terms, Ticket};

/// Sorts jobs, lowest first. The ticket's number breaks ties.
pub(super) type Rank = (i128, u64);

/// An order other than by priority, in which the front of a FIFO is still its first.
#[derive(Clone, Copy)]
enum Order {
    ByAge,
    /// Waiting this many nanoseconds is worth one priority. With one rate for all jobs, the
    /// order between two never changes.
    Aged(u64),
}

impl Order {
    fn rank(self, terms: &Terms) -> Rank {
        let first = match self {
            Order::ByAge => 0,
            Order::Aged(step) => i128::from(terms.submitted.0) - i128::from(terms.ticket.priority) * i128::from(step),
        };
        (first, terms.ticket.number)
    }
}

struct Level<T> {
    jobs: Fifo<T>,
    /// This level's key in each index.
    indexed_as: [Rank; 2],
}

/// Each level's priority, by the rank that its front job once had. Removals only make a front
/// rank later, so a stale key sorts too early, and `Levels::first_in` corrects it on sight.
struct Index {
    order: Order,
    priorities: BTreeMap<Rank, i32>,
}

const BY_AGE: usize = 0;
const AGED: usize = 1;

pub(super) struct Levels<T> {
    /// No level is empty, except that the last one stays when it runs dry: the next job
    /// usually has the same priority.
    levels: BTreeMap<i32, Level<T>>,
    indexes: [Option<Index>; 2],
    len: usize,
    weight: u128,
}

impl<T: Clone> Levels<T> {
    pub(super) fn new(aging_step_nanos: Option<u64>) -> Self {
        let orders = [Some(Order::ByAge), aging_step_nanos.map(Order::Aged)];
        let indexes = orders.map(|order| Some(Index { order: order?, priorities: BTreeMap::new() }));
        Levels { levels: BTreeMap::new(), indexes, len: 0, weight: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn weight(&self) -> u128 {
        self.weight
    }

    /// For `count` jobs that are younger than any that has been here, and differ only in their numbers.
    #[inline(always)]
    pub(super) fn push_newest(&mut self, entry: Entry<T>, count: u32) {
        self.len += count as usize;
        self.weight += entry.terms.weight as u128 * u128::from(count);
        match self.levels.get_mut(&entry.terms.ticket.priority) {
            Some(level) => level.jobs.push_row(entry, count),
            None => self.add_level(&entry.terms).push_row(entry, count),
        }
    }

    pub(super) fn push(&mut self, entry: Entry<T>) {
        let terms = entry.terms;
        self.push_newest(entry, 1);
        let level = self.levels.get_mut(&terms.ticket.priority).expect("the job has just been pushed");
        for (index, key) in self.indexes.iter_mut().flatten().zip(&mut level.indexed_as) {
            index.rekey(key, index.order.rank(&terms).min(*key));
        }
    }

    fn add_level(&mut self, first: &Terms) -> &mut Fifo<T> {
        let dry =
            self.levels.first_key_value().filter(|(_, level)| level.jobs.is_empty()).map(|(&priority, _)| priority);
        let mut level =
            Level { jobs: dry.map_or_else(Fifo::default, |dry| self.drop_level(dry)), indexed_as: [(0, 0); 2] };
        for (index, key) in self.indexes.iter_mut().flatten().zip(&mut level.indexed_as) {
            *key = index.order.rank(first);
            index.priorities.insert(*key, first.ticket.priority);
        }
        &mut self.levels.entry(first.ticket.priority).or_insert(level).jobs
    }

    fn drop_level(&mut self, priority: i32) -> Fifo<T> {
        let level = self.levels.remove(&priority).expect("the level exists");
        self.indexes
            .iter_mut()
            .flatten()
            .zip(level.indexed_as)
            .for_each(|(index, key)| _ = index.priorities.remove(&key));
        level.jobs
    }

    /// The job that runs next.
    pub(super) fn first(&mut self) -> Option<(Rank, Terms)> {
        if self.indexes[AGED].is_some() {
            return self.first_in(AGED);
        }
        let terms = self.levels.last_key_value()?.1.jobs.front()?;
        Some((self.rank_of(&terms), terms))
    }

    /// Where a job stands, or would stand, in the order of running.
    pub(super) fn rank_of(&self, terms: &Terms) -> Rank {
        let by_priority = (-i128::from(terms.ticket.priority), terms.ticket.number);
        self.indexes[AGED].as_ref().map_or(by_priority, |index| index.order.rank(terms))
    }

    pub(super) fn find(&self, ticket: Ticket) -> Option<&T> {
        self.levels.get(&ticket.priority)?.jobs.find(ticket)
    }

    /// From the highest priority down.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Terms, &T)> {
        self.levels.values().rev().flat_map(|level| level.jobs.iter())
    }

    /// Removes the job that runs next.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Entry<T>> {
        let priority = match self.indexes[AGED] {
            Some(_) if self.levels.len() > 1 => self.first_in(AGED)?.1.ticket.priority,
            _ => *self.levels.last_key_value()?.0,
        };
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
            self.drop_level(priority);
        }
        Some(entry)
    }

    /// How many jobs in a row run next, if this one does.
    pub(super) fn row_len_from(&mut self, ticket: Ticket) -> u32 {
        let is_next = self.first().is_some_and(|(_, first)| first.ticket == ticket);
        if is_next { self.levels[&ticket.priority].jobs.row_len_from(ticket) } else { 0 }
    }

    /// Drops the first jobs of such a row, which must have more.
    pub(super) fn skip(&mut self, priority: i32, count: u32) {
        let jobs = &mut self.levels.get_mut(&priority).expect("the row is still there").jobs;
        self.weight -= jobs.weight();
        jobs.skip(count);
        self.len -= count as usize;
        self.weight += jobs.weight();
    }

    /// A job that is likely to run soon, about `places` after the next.
    #[inline]
    pub(super) fn peek(&self, places: usize) -> Option<&T> {
        self.levels.last_key_value()?.1.jobs.peek(places)
    }

    /// The newest job of the lowest priority.
    pub(super) fn last(&self) -> Option<Terms> {
        self.levels.first_key_value()?.1.jobs.back()
    }

    /// The job that has waited longest.
    pub(super) fn oldest(&mut self) -> Option<Terms> {
        self.first_in(BY_AGE).map(|(_, terms)| terms)
    }

    fn first_in(&mut self, which: usize) -> Option<(Rank, Terms)> {
        let index = self.indexes[which].as_mut()?;
        loop {
            let level = self.levels.get_mut(index.priorities.first_key_value()?.1)?;
            let front = level.jobs.front()?;
            let rank = index.order.rank(&front);
            if rank == level.indexed_as[which] {
                return Some((rank, front));
            }
            index.rekey(&mut level.indexed_as[which], rank);
        }
    }

    /// The count and weight of each level's jobs, for the priorities below `priority`.
    pub(super) fn sizes_below(&self, priority: i64) -> impl Iterator<Item = (usize, u128)> {
        let below = self.levels.iter().take_while(move |(level, _)| i64::from(**level) < priority);
        below.map(|(_, level)| (level.jobs.len(), level.jobs.weight()))
    }
}

impl Index {
    fn rekey(&mut self, key: &mut Rank, rank: Rank) {
        if rank != *key
            && let Some(priority) = self.priorities.remove(key)
        {
            self.priorities.insert(rank, priority);
            *key = rank;
        }
    }
}
