//! Monotonic time, in a form that fits one atomic word and means the same in every process.

use std::ops::Add;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Nanoseconds on `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Moment(pub u64);

impl Moment {
    pub const PAST: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    /// Exact enough to order a query against an event.
    pub fn now() -> Self {
        Self::read(ClockId::Monotonic)
    }

    /// Up to a scheduler tick behind, but never a system call. For expiry only.
    #[inline]
    pub fn coarse() -> Self {
        Self::read(ClockId::MonotonicCoarse)
    }

    #[inline]
    fn read(clock: ClockId) -> Self {
        let time = clock_gettime(clock);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    #[inline]
    pub fn load(word: &AtomicU64) -> Self {
        Self(word.load(Relaxed))
    }

    pub fn store(self, word: &AtomicU64) {
        word.store(self.0, Relaxed);
    }

    /// Stores this moment unless the word holds a later one.
    pub fn raise(self, word: &AtomicU64) {
        word.fetch_max(self.0, Relaxed);
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}
