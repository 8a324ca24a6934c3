//! Simulated time, and what happens in it.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::{Outcome, TransactionId};
use wire::Moment;

use crate::neighbours::ArpEvent;

/// A process, by its host and its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(pub usize, pub usize);

/// What the outside does. Peers are numbered as nodes.
#[derive(Clone, Copy, Debug)]
pub enum Incident {
    /// A program resolves the peer's address and then its route, each with this timeout.
    Route {
        rank: Rank,
        peer: usize,
        timeout: Duration,
    },
    Kill(Rank),
    Stop(Rank),
    Resume(Rank),
    /// Every port has an event, and from then on every path differs.
    Reroute,
    /// Every port has an event, and the paths stay as they were.
    Failover,
    /// With no event, as for the rest.
    MovePeer(usize),
    PeerIsUp(usize, bool),
    SaIsUp(bool),
    /// The SA does nothing for so long, and loses nothing.
    SaStalls(Duration),
}

/// Who steps an engine.
#[derive(Clone, Copy, Debug)]
pub enum Driver {
    Library(Rank),
    Service(usize),
}

pub enum Happening {
    Outside(Incident),
    /// The SA has come to this request of the kernel's.
    Served(u64, Vec<u8>),
    /// The kernel stops waiting for the service or ibacm.
    Post(u64),
    Resend(u64),
    Wake(Driver),
    Report(Driver, TransactionId, Outcome),
    /// Between a host and a peer.
    Arp(usize, usize, ArpEvent),
    /// This id has its address.
    Addressed(usize),
    /// A library's test of the SA has ended.
    Tested(Rank, TransactionId, Outcome),
}

pub struct Timeline {
    pub now: Moment,
    /// Happenings at one moment keep their order.
    pending: BTreeMap<(Moment, u64), Happening>,
    count: u64,
}

impl Timeline {
    /// A host has been up for a while when anything happens.
    pub const START: Moment = Moment(1000 * 1_000_000_000);

    pub fn new() -> Self {
        Self { now: Self::START, pending: BTreeMap::new(), count: 0 }
    }

    pub fn at(&mut self, when: Moment, happening: Happening) {
        self.count += 1;
        self.pending.insert((when.max(self.now), self.count), happening);
    }

    pub fn after(&mut self, span: Duration, happening: Happening) {
        self.at(self.now + span, happening);
    }

    /// Has a driver woken at `due_at`, unless `wakes_at` says that it will be by then.
    pub fn wake(&mut self, driver: Driver, wakes_at: &mut Moment, due_at: Moment) {
        if due_at < *wakes_at {
            *wakes_at = due_at.max(self.now);
            self.at(due_at, Happening::Wake(driver));
        }
    }

    pub fn next_before(&mut self, end: Moment) -> Option<Happening> {
        let Some(first) = self.pending.first_entry().filter(|first| first.key().0 <= end) else {
            self.now = end;
            return None;
        };
        self.now = first.key().0;
        Some(first.remove())
    }
}
