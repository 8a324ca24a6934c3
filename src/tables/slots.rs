//! Shared slots for the queries or probes that are in flight on one port.
//!
//! A slot does two things: it counts towards the window, and it keeps other processes from asking the same
//! question. It is held on a lease, which its holder renews to show that it is still running.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use wire::Moment;

/// The first word names the process for which the next free slot is reserved. The slots follow it.
#[derive(Clone, Copy)]
pub struct Slots<'a>(pub(crate) &'a [AtomicU64]);

/// A tag, above the millisecond at which its holder last renewed it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp(u64);

impl Stamp {
    const FREE: Self = Self(0);
    const TIME_BITS: u32 = 36;

    fn new(tag: u64, now: Moment) -> Self {
        Self((tag | 1) << Self::TIME_BITS | (now.0 / 1_000_000 % (1 << Self::TIME_BITS)))
    }

    fn is_for(self, tag: u64) -> bool {
        (self.0 ^ (tag | 1) << Self::TIME_BITS) >> Self::TIME_BITS == 0
    }

    /// Its holder may have read the clock after we did, so a stamp slightly in the future is live too.
    fn is_live(self, now: Moment, lease: Duration) -> bool {
        let since_lease_end = Self::new(0, now + lease).0.wrapping_sub(self.0) % (1 << Self::TIME_BITS);
        self != Self::FREE && u128::from(since_lease_end) <= 2 * lease.as_millis()
    }
}

/// The right to one slot.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    position: usize,
    stamp: u64,
}

/// What comes of trying to take a slot.
#[derive(Debug)]
pub enum Claim {
    Granted {
        lease: Lease,
        /// How many are in flight, this one included.
        in_flight: usize,
    },
    /// Someone is already asking this question.
    AlreadyAsked,
    WindowFull,
}

impl Slots<'_> {
    /// `question` is a hash of what is being asked.
    pub fn claim(self, question: u64, window: usize, now: Moment) -> Claim {
        let stamp = Stamp::new(question, now).0;
        for _ in 1..self.0.len() {
            let (mut free, mut in_flight) = (None, 1);
            for (position, held) in self.stamps() {
                match held {
                    Stamp::FREE => free = free.or(Some(position)),
                    _ if held.is_for(question) => return Claim::AlreadyAsked,
                    _ => in_flight += 1,
                }
            }
            let Some(position) = free.filter(|_| in_flight <= window) else { break };
            if self.0[position].compare_exchange(0, stamp, Acquire, Acquire).is_ok() {
                return Claim::Granted { lease: Lease { position, stamp }, in_flight };
            }
        }
        Claim::WindowFull
    }

    /// `None` if the lease had lapsed and another process has freed the slot.
    pub fn renew(self, lease: Lease, now: Moment) -> Option<Lease> {
        let stamp = Stamp::new(lease.stamp >> Stamp::TIME_BITS, now).0;
        let renewed = self.0[lease.position].compare_exchange(lease.stamp, stamp, Relaxed, Relaxed);
        renewed.ok().map(|_| Lease { stamp, ..lease })
    }

    /// Call after storing the answer, so that whoever claims the question next finds it.
    pub fn release(self, lease: Lease) {
        let _ = self.0[lease.position].compare_exchange(lease.stamp, 0, Release, Relaxed);
    }

    /// Frees the slots of holders that were killed or stopped.
    pub fn free_lapsed(self, now: Moment, lease: Duration) {
        for (position, stamp) in self.stamps().filter(|&(_, stamp)| stamp != Stamp::FREE && !stamp.is_live(now, lease))
        {
            let _ = self.0[position].compare_exchange(stamp.0, 0, Relaxed, Relaxed);
        }
    }

    pub fn is_asked(self, question: u64) -> bool {
        self.stamps().any(|(_, stamp)| stamp != Stamp::FREE && stamp.is_for(question))
    }

    pub fn in_flight(self) -> usize {
        self.stamps().filter(|&(_, stamp)| stamp != Stamp::FREE).count()
    }

    /// Cheaper than counting them all.
    pub fn has_more_than(self, in_flight: usize) -> bool {
        self.stamps().filter(|&(_, stamp)| stamp != Stamp::FREE).nth(in_flight).is_some()
    }

    /// Whether a running process holds any slot.
    pub fn is_in_use(self, now: Moment) -> bool {
        /// Longer than any holder goes without renewing.
        const LONGEST_LEASE: Duration = Duration::from_secs(1);
        self.stamps().any(|(_, stamp)| stamp.is_live(now, LONGEST_LEASE))
    }

    /// Reserves the next free slot for this process. Otherwise the one that frees a slot always takes it again.
    pub fn reserve(self, process: u64, now: Moment) {
        self.0[0].store(Stamp::new(process, now).0, Relaxed);
    }

    pub fn end_reservation(self, process: u64) {
        let _ = self.0[0].fetch_update(Relaxed, Relaxed, |first| Stamp(first).is_for(process).then_some(0));
    }

    pub fn is_reserved_for_another(self, process: u64, now: Moment, lease: Duration) -> bool {
        let first = Stamp(self.0[0].load(Relaxed));
        first.is_live(now, lease) && !first.is_for(process)
    }

    fn stamps(self) -> impl Iterator<Item = (usize, Stamp)> {
        (1..self.0.len()).map(move |position| (position, Stamp(self.0[position].load(Acquire))))
    }
}
