//! A vector in pieces that different threads own, so that a map works in place.
//!
//! This is the crate's only `unsafe`. Copying items out and results in costs a third of the speed of a
//! cheap map. Pieces share nothing but the `Arc` that frees their buffer.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
use std::sync::Arc;

/// A vector's allocation. It frees that, and never touches an element.
struct Buffer<T> {
    base: NonNull<T>,
    capacity: usize,
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // SAFETY: these are the parts of a vector, which nothing else frees.
        drop(unsafe { Vec::from_raw_parts(self.base.as_ptr(), 0, self.capacity) });
    }
}

/// Owns the slots `start..end` of its buffer, which no other piece does. Those before `filled` hold a value.
pub(super) struct Piece<T> {
    buffer: Arc<Buffer<T>>,
    /// The buffer's, kept here so that a loop can hold it in a register.
    base: NonNull<T>,
    /// `start <= filled <= end <= buffer.capacity`.
    start: usize,
    filled: usize,
    end: usize,
    /// Invariant in `T`, since pieces of one buffer can be joined again.
    values: PhantomData<Cell<T>>,
}

// SAFETY: a piece owns its values as a vector does, and the shared `Buffer` gives no access to any.
unsafe impl<T: Send> Send for Piece<T> {}

impl<T> Piece<T> {
    /// All of `values`, and then empty slots up to `len` in all.
    pub(super) fn new(mut values: Vec<T>, len: usize) -> Self {
        values.reserve_exact(len.saturating_sub(values.len()));
        let mut values = ManuallyDrop::new(values);
        let base = NonNull::new(values.as_mut_ptr()).expect("a vector's pointer is never null");
        let (buffer, filled) = (Arc::new(Buffer { base, capacity: values.capacity() }), values.len());
        Piece { buffer, base, start: 0, filled, end: len.max(filled), values: PhantomData }
    }

    /// How many values it holds.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.filled - self.start
    }

    /// The index in the buffer of its first empty slot.
    #[inline]
    pub(super) fn next_index(&self) -> usize {
        self.filled
    }

    /// Takes the first `len` slots away.
    pub(super) fn split_front(&mut self, len: usize) -> Self {
        assert!(len <= self.end - self.start);
        let (start, end) = (self.start, self.start + len);
        let filled = self.filled.min(end);
        (self.start, self.filled) = (end, self.filled.max(end));
        Piece { buffer: self.buffer.clone(), base: self.base, start, filled, end, values: PhantomData }
    }

    /// Adds the piece whose slots follow these, which must all be filled.
    pub(super) fn append(&mut self, mut next: Self) {
        assert!(Arc::ptr_eq(&self.buffer, &next.buffer) && self.filled == self.end && self.end == next.start);
        (self.filled, self.end) = (mem::replace(&mut next.filled, next.start), next.end);
    }

    /// Moves up to `most` values through `convert` into the empty slots of `into`, until one fails.
    #[inline]
    pub(super) fn convert_into<U, E>(
        &mut self,
        into: &mut Piece<U>,
        most: usize,
        mut convert: impl FnMut(usize, T) -> Result<U, E>,
    ) -> Result<(), E> {
        for _ in 0..most.min(self.len()).min(into.end - into.filled) {
            // Counted out first, so that a failure or a panic does not drop it again.
            self.start += 1;
            // SAFETY: by the loop's bound the slot was this piece's and held a value. Nothing owns it now.
            let converted = convert(into.filled, unsafe { self.base.add(self.start - 1).read() })?;
            // SAFETY: by the loop's bound the slot is that piece's and empty.
            unsafe { into.base.add(into.filled).write(converted) };
            into.filled += 1;
        }
        Ok(())
    }

    /// Copies nothing if it is the front of its buffer, and the last piece.
    pub(super) fn into_vec(mut self) -> Vec<T> {
        match Arc::get_mut(&mut self.buffer).filter(|_| self.start == 0) {
            Some(buffer) => {
                let Buffer { base, capacity } = *ManuallyDrop::new(mem::replace(buffer, Buffer::EMPTY));
                // SAFETY: these are the parts of a vector whose first `filled` slots hold values. The piece is
                // left with none, and the buffer with nothing to free.
                unsafe { Vec::from_raw_parts(base.as_ptr(), mem::take(&mut self.filled), capacity) }
            }
            None => {
                let mut moved = Piece::new(Vec::new(), self.len());
                let Ok(()) =
                    self.convert_into(&mut moved, usize::MAX, |_, value| Ok::<_, std::convert::Infallible>(value));
                moved.into_vec()
            }
        }
    }
}

impl<T> Buffer<T> {
    const EMPTY: Self = Buffer { base: NonNull::dangling(), capacity: 0 };
}

impl<T> Drop for Piece<T> {
    fn drop(&mut self) {
        // SAFETY: these slots are this piece's and hold values. If there are none, the offset is still
        // within the buffer, or 0.
        unsafe { ptr::slice_from_raw_parts_mut(self.base.add(self.start).as_ptr(), self.len()).drop_in_place() };
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

    use super::*;

    /// Its count shows a value that is dropped twice or never.
    type Value = (usize, Arc<()>);

    /// A piece of the input and of the output, and the numbers that each should hold.
    struct Pair {
        items: Piece<Value>,
        outputs: Piece<Value>,
        model: (VecDeque<usize>, Vec<usize>),
    }

    fn numbers(piece: Piece<Value>) -> Vec<usize> {
        piece.into_vec().into_iter().map(|(number, _)| number).collect()
    }

    #[test]
    fn pieces_on_several_threads_match_plain_vectors_and_drop_each_value_once() {
        for seed in 0..500 {
            let (mut random, count) = (fastrand::Rng::with_seed(seed), Arc::new(()));
            let len = random.usize(0..40);
            let mut items = Piece::new((0..len).map(|number| (number, count.clone())).collect(), len);
            let mut outputs = Piece::new(Vec::new(), len);
            let mut pairs = Vec::new();
            while items.len() > 0 {
                let (first, part) = (len - items.len(), random.usize(0..=items.len()));
                let model = ((first..first + part).collect(), Vec::new());
                pairs.push(Pair { items: items.split_front(part), outputs: outputs.split_front(part), model });
            }
            drop(items);
            let (fails_at, panics_at, most) = (random.usize(0..120), random.usize(0..120), random.usize(0..60));
            let work = |Pair { items, outputs, model }: &mut Pair| {
                let convert = |index, (number, count): Value| {
                    assert_eq!((index, Some(number)), (number, model.0.pop_front()));
                    if number == panics_at {
                        resume_unwind(Box::new(()));
                    }
                    model.1.extend((number != fails_at).then_some(number * 3));
                    if number == fails_at { Err(()) } else { Ok((number * 3, count)) }
                };
                let ran = catch_unwind(AssertUnwindSafe(|| items.convert_into(outputs, most, convert)));
                assert!(ran.err().is_none_or(|panic| panic.is::<()>()));
            };
            std::thread::scope(|scope| pairs.iter_mut().for_each(|pair| _ = scope.spawn(|| work(pair))));

            let mut joined: Option<(Piece<Value>, Vec<usize>)> = None;
            for Pair { items, outputs, model } in pairs {
                assert_eq!(numbers(items), Vec::from(model.0));
                match &mut joined {
                    None => joined = Some((outputs, model.1)),
                    Some((all, expected)) if all.filled == outputs.start => {
                        all.append(outputs);
                        expected.extend(model.1);
                    }
                    Some(_) if random.bool() => assert_eq!(numbers(outputs), model.1),
                    Some(_) => {}
                }
            }
            let _rest = random.bool().then_some(outputs);
            joined.into_iter().for_each(|(all, expected)| assert_eq!(numbers(all), expected));
            assert_eq!(Arc::strong_count(&count), 1, "seed {seed}");
        }
    }

    #[test]
    fn values_of_no_size_are_counted_like_any_other() {
        let (mut items, mut outputs) = (Piece::new(vec![(); 5], 5), Piece::new(Vec::new(), 5));
        assert_eq!(items.split_front(3).convert_into(&mut outputs, 9, |_, ()| Ok::<_, ()>(())), Ok(()));
        assert_eq!((items.into_vec().len(), outputs.into_vec().len()), (2, 3));
    }
}
