//! `CLOCK_MONOTONIC`, which means the same in every process.

use std::time::Duration;

use rustix::time::{ClockId, clock_getres, clock_gettime};
use wire::Moment;

/// Exact enough to order a query against an event.
pub fn now() -> Moment {
    read(ClockId::Monotonic)
}

/// Up to a scheduler tick behind, but never a system call. For expiry only.
#[inline]
pub fn coarse() -> Moment {
    read(ClockId::MonotonicCoarse)
}

/// The kernel's jiffy.
pub fn tick() -> Duration {
    Duration::from_nanos(clock_getres(ClockId::MonotonicCoarse).tv_nsec.max(1) as u64)
}

#[inline]
fn read(clock: ClockId) -> Moment {
    let time = clock_gettime(clock);
    Moment(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}
