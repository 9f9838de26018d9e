//! The lock that every job passes through several times.

/// For a lock that is seldom contended, and never held across a system call or user code. It
/// costs one atomic operation where a parking lock costs two.
pub(crate) type BriefLock<T> = ::spin::mutex::SpinMutex<T, ::spin::relax::Yield>;
