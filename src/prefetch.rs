//! Fetches memory that another core wrote last, ahead of its use. Between distant cores, waiting
//! for one cache line takes longer than all the rest of a brisk job.

use std::ptr;
use std::sync::Arc;

const CACHE_LINE: usize = 64;

/// Where something starts in memory. It is only ever a hint, so it may outlive its target.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spot(usize);

impl Spot {
    /// The allocation behind `shared`, which starts with its two reference counts.
    #[inline]
    pub(crate) fn of<T: ?Sized>(shared: &Arc<T>) -> Self {
        Spot(Arc::as_ptr(shared).addr().wrapping_sub(2 * size_of::<usize>()))
    }

    /// Where `buffer`'s next few items will go.
    #[inline]
    pub(crate) fn after<T>(buffer: &[T]) -> Self {
        Spot(buffer.as_ptr_range().end.addr().wrapping_add(CACHE_LINE))
    }

    /// Fetches as much as a small job takes, for writing.
    #[inline]
    pub(crate) fn prefetch(self) {
        for offset in [0, CACHE_LINE, CACHE_LINE * 3 / 2] {
            branches::prefetch_write_data::<u8, 0>(ptr::without_provenance(self.0.wrapping_add(offset)));
        }
    }
}

/// Fetches all of `value` at once, which is quicker than line by line as it is used.
#[inline]
pub(crate) fn prefetch<T>(value: &T) {
    for offset in (0..size_of::<T>()).step_by(CACHE_LINE) {
        branches::prefetch_read_data::<u8, 0>(ptr::from_ref(value).cast::<u8>().wrapping_add(offset));
    }
}
