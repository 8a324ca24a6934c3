//! What a hit must know to trust an entry, kept in words that it can read without a lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use drivers::clock;
use wire::Moment;

/// How long the helper listens for changes after the caches were last used. It is also how long a process
/// lives on after its own last thread has called `pthread_exit`.
pub const HELPER_IDLE_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Freshness {
    /// Counts changes of any kind, so that a finished answer needs one comparison.
    epoch: AtomicU64,
    ports_changed: AtomicU64,
    addresses_changed: AtomicU64,
    /// Events were checked shortly before this. It lapses if the helper ends, starves or is stopped.
    watched_until: AtomicU64,
    used: AtomicBool,
}

impl Freshness {
    /// Read it before the entries that an answer is made from.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    /// Paths and port attributes that were asked for up to this moment are void.
    pub fn ports_changed(&self) -> Moment {
        Moment::load(&self.ports_changed)
    }

    /// Whether a name or location that was asked for then has seen no change to an address or a port since.
    pub fn holds(&self, asked_at: Moment) -> bool {
        asked_at > Moment::load(&self.addresses_changed)
    }

    /// For this process alone.
    pub fn note_port_change(&self) {
        clock::now().raise(&self.ports_changed);
        self.note_address_change();
    }

    pub(super) fn note_address_change(&self) {
        clock::now().raise(&self.addresses_changed);
        self.epoch.fetch_add(1, Release);
    }

    /// How long routes may be given out, if they may now. Asking keeps the helper alive.
    pub fn watched(&self, now: Moment) -> Option<Moment> {
        if !self.used.load(Relaxed) {
            self.used.store(true, Relaxed);
        }
        Some(Moment(self.watched_until.load(Acquire))).filter(|&until| now < until)
    }

    pub fn set_watched_until(&self, until: Moment) {
        self.watched_until.store(until.0, Release);
    }

    pub fn take_used(&self) -> bool {
        self.used.swap(false, Relaxed)
    }
}
