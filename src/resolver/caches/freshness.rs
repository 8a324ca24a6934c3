//! What a hit must know to trust an entry, kept in words that it can read without a lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use drivers::clock;
use wire::Moment;

#[derive(Default)]
pub struct Freshness {
    /// Counts changes of any kind, so that a finished answer needs one comparison.
    epoch: AtomicU64,
    ports_changed: AtomicU64,
    addresses_changed: AtomicU64,
    /// Events were checked shortly before this. It lapses if the helper ends, starves or is stopped.
    watched_until: AtomicU64,
    used: AtomicBool,
    /// A wait for a route has run out, so no caller waits before this.
    pub impatient_until: AtomicU64,
    /// The host had no port with an SA, and sysfs need not be read again before this.
    pub no_sa_until: AtomicU64,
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

    /// The same for names and locations.
    pub fn addresses_changed(&self) -> Moment {
        Moment::load(&self.addresses_changed)
    }

    pub fn note_port_change(&self) {
        clock::now().raise(&self.ports_changed);
        self.note_address_change();
    }

    pub fn note_address_change(&self) {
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
