//! Waiting jobs in order of arrival, any of which can be removed in O(log n).

use std::collections::{BTreeMap, VecDeque};

use crate::clock::Time;

/// Names a job in the queue and says where to look for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    /// Counts up in order of arrival.
    pub(crate) number: u64,
    pub(crate) priority: i32,
}

impl Ticket {
    /// Names no job.
    pub(crate) const NONE: Ticket = Ticket { number: u64::MAX, priority: i32::MAX };
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) ticket: Ticket,
    pub(crate) weight: usize,
    pub(crate) submitted: Time,
    pub(crate) deadline: Time,
}

pub(crate) struct Entry<T> {
    pub(crate) terms: Terms,
    pub(crate) task: T,
}

/// A buffer no larger than this is kept for the next burst.
pub(super) const KEPT_CAPACITY: usize = 4096;

pub(super) struct Fifo<T> {
    /// Sorted by ticket number. A removed job leaves a hole, though never at either end.
    slots: VecDeque<(Terms, Option<T>)>,
    /// Jobs that were pushed after younger ones, such as retries. They keep their turn.
    latecomers: BTreeMap<u64, Entry<T>>,
    len: usize,
    /// Wide enough for any sum of declared weights.
    weight: u128,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Fifo { slots: VecDeque::new(), latecomers: BTreeMap::new(), len: 0, weight: 0 }
    }
}

impl<T> Fifo<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn weight(&self) -> u128 {
        self.weight
    }

    pub(super) fn front(&self) -> Option<&Terms> {
        let late = self.latecomers.values().next().map(|entry| &entry.terms);
        self.slots.front().map(|(terms, _)| terms).into_iter().chain(late).min_by_key(|terms| terms.ticket.number)
    }

    pub(super) fn back(&self) -> Option<&Terms> {
        let late = self.latecomers.values().next_back().map(|entry| &entry.terms);
        self.slots.back().map(|(terms, _)| terms).into_iter().chain(late).max_by_key(|terms| terms.ticket.number)
    }

    /// A job about `places` behind the front.
    #[inline]
    pub(super) fn peek(&self, places: usize) -> Option<&T> {
        self.slots.get(places)?.1.as_ref()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry<T>) {
        self.len += 1;
        self.weight += entry.terms.weight as u128;
        if self.slots.back().is_none_or(|(last, _)| last.ticket.number < entry.terms.ticket.number) {
            self.slots.push_back((entry.terms, Some(entry.task)));
        } else {
            self.latecomers.insert(entry.terms.ticket.number, entry);
        }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Entry<T>> {
        if self.latecomers.is_empty() { self.remove_at(0) } else { self.remove(self.front()?.ticket) }
    }

    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Entry<T>> {
        if let Some(entry) = self.latecomers.remove(&ticket.number) {
            self.count_out(&entry);
            return Some(entry);
        }
        self.remove_at(self.index_of(ticket)?)
    }

    fn index_of(&self, ticket: Ticket) -> Option<usize> {
        self.slots.binary_search_by_key(&ticket.number, |(terms, _)| terms.ticket.number).ok()
    }

    pub(super) fn find(&self, ticket: Ticket) -> Option<&T> {
        let late = self.latecomers.get(&ticket.number).map(|entry| &entry.task);
        late.or_else(|| self.peek(self.index_of(ticket)?))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Terms, &T)> {
        let late = self.latecomers.values().map(|entry| (&entry.terms, &entry.task));
        late.chain(self.slots.iter().filter_map(|(terms, task)| Some((terms, task.as_ref()?))))
    }

    #[inline(always)]
    fn count_out(&mut self, entry: &Entry<T>) {
        self.len -= 1;
        self.weight -= entry.terms.weight as u128;
    }

    #[inline(always)]
    fn remove_at(&mut self, index: usize) -> Option<Entry<T>> {
        let (terms, task) = self.slots.get_mut(index)?;
        let entry = Entry { task: task.take()?, terms: *terms };
        self.count_out(&entry);
        while self.slots.front().is_some_and(|(_, task)| task.is_none()) {
            self.slots.pop_front();
        }
        if self.slots.len() > self.len - self.latecomers.len() {
            self.close_holes();
        }
        if self.slots.capacity() > KEPT_CAPACITY && self.slots.len() < self.slots.capacity() / 8 {
            self.slots.shrink_to(KEPT_CAPACITY.max(self.slots.len() * 2));
        }
        Some(entry)
    }

    #[cold]
    fn close_holes(&mut self) {
        while self.slots.back().is_some_and(|(_, task)| task.is_none()) {
            self.slots.pop_back();
        }
        // Only once holes outnumber jobs, so that each removal pays for a constant share.
        if self.slots.len() > 2 * self.len {
            self.slots.retain(|(_, task)| task.is_some());
        }
    }
}
