//! Monotonic time, in a form that fits one atomic word and means the same in every process.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Nanoseconds on `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Moment(pub u64);

impl Moment {
    pub const PAST: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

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

impl Sub<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}
