//! All that the ARP engine remembers.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use tables::{Lease, hash};
use wire::{Gid, Moment};

use super::capacity::Pair;
use super::crowd::Listening;
use super::interface::{ArpAction, ArpRequest, Link, Neighbour};
use crate::hurry::Hurry;
use crate::judge::Evidence;
use crate::routes::TransactionId;
use crate::timeout::Timeout;
use crate::window::Window;

/// An address, and the index of its link.
pub(super) type NeighbourId = (IpAddr, u32);

pub(super) fn id_of(neighbour: &Neighbour) -> NeighbourId {
    (neighbour.ip, neighbour.link.index)
}

/// A neighbour that requests wait for.
pub(super) struct Wanted<W, H> {
    pub neighbour: Neighbour,
    pub how: H,
    pub waiters: BTreeMap<W, ArpRequest>,
    /// Its place in its port's queue, which it leaves when its turn comes.
    pub place: u64,
    /// Whether the kernel has asked for it, in our turn or another process's.
    pub is_solicited: bool,
}

/// The kernel is asking for a neighbour, in a slot that we hold.
pub(super) struct Turn {
    pub neighbour: Neighbour,
    pub began: Moment,
    pub lease: Option<Lease>,
    /// How many were in flight with it.
    pub in_flight: usize,
}

pub(super) struct SaTest {
    pub id: TransactionId,
    pub link: Link,
    pub began: Moment,
    pub left_at: Moment,
    pub lease: Option<Lease>,
    /// How many turns the window had room for.
    pub window: usize,
}

/// `W` names a waiting request, and `H` is whatever the driver needs in order to solicit.
pub struct ArpEngine<W, H> {
    /// Tells this engine from the others that share its table, route engines included.
    pub(super) process: u64,
    pub(super) wanted: BTreeMap<NeighbourId, Wanted<W, H>>,
    pub(super) held: BTreeMap<W, NeighbourId>,
    /// For each port, the neighbours that wait for a turn, by their places.
    pub(super) queues: BTreeMap<Gid, BTreeMap<u64, NeighbourId>>,
    pub(super) turns: BTreeMap<NeighbourId, Turn>,
    pub(super) tests: Vec<SaTest>,
    /// Links on which an answer was late, and only the SA can say why. Each gets a test.
    pub(super) in_doubt: Vec<Link>,
    pub(super) actions: VecDeque<ArpAction<W, H>>,
    /// Numbers places and tests.
    pub(super) count: u64,
    pub(super) takes_newest: bool,
    /// Among the requests since the engine was last idle.
    pub(super) shortest: Timeout,
    /// It means nothing while the engine is idle.
    pub(super) next_step: Moment,
    /// No request is given up before then.
    pub(super) next_review: Moment,
    /// When a request of ours was last released.
    pub(super) progressed_at: Moment,
    pub(super) pair: Option<Pair>,
    /// By the link's index.
    pub(super) listening: BTreeMap<u32, Listening>,
    /// Packets are not counted again before then.
    pub(super) next_count: Moment,
    pub(super) told_service: Hurry,
}

impl Evidence<'_> {
    /// A port's window for ARP. Its slots are turns, and those for probes are tests of the SA.
    pub(super) fn arp_window(&self, port: Gid, now: Moment) -> Window<'static> {
        Window { traffic: self.own.arp_traffic(port, now), tick: self.rules.tick }
    }
}

impl<W: Ord + Copy, H: Copy> ArpEngine<W, H> {
    pub fn new(process: u64) -> Self {
        Self {
            process: hash(&[!process]),
            wanted: BTreeMap::new(),
            held: BTreeMap::new(),
            queues: BTreeMap::new(),
            turns: BTreeMap::new(),
            tests: Vec::new(),
            in_doubt: Vec::new(),
            actions: VecDeque::new(),
            count: 0,
            takes_newest: false,
            shortest: Timeout::USUAL,
            next_step: Moment::NEVER,
            next_review: Moment::NEVER,
            progressed_at: Moment::PAST,
            pair: None,
            listening: BTreeMap::new(),
            next_count: Moment::PAST,
            told_service: Hurry::default(),
        }
    }

    pub fn next_action(&mut self) -> Option<ArpAction<W, H>> {
        self.actions.pop_front()
    }

    /// When to call `step`, if nothing happens before.
    pub fn due_at(&self) -> Moment {
        if self.is_idle() { Moment::NEVER } else { self.next_step }
    }

    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.wanted.is_empty() && self.turns.is_empty() && self.tests.is_empty()
    }

    /// The neighbours whose turn it is.
    pub fn solicited(&self) -> impl Iterator<Item = Neighbour> {
        self.turns.values().map(|turn| turn.neighbour)
    }

    /// The request is not released. A turn that has begun for it goes on.
    pub fn withdraw(&mut self, who: W) {
        let Some(id) = self.held.remove(&who) else { return };
        let Some(wanted) = self.wanted.get_mut(&id) else { return };
        wanted.waiters.remove(&who);
        if wanted.waiters.is_empty() {
            self.take_wanted(&id);
        }
    }

    /// Gives up every slot, and releases every request as it came.
    pub fn abandon(&mut self, evidence: &Evidence, now: Moment) {
        while let Some(&id) = self.turns.keys().next() {
            self.end_turn(evidence, &id, now);
        }
        while let Some(&id) = self.wanted.keys().next() {
            self.release(&id, |request| request.timeout.0, now);
        }
        self.cancel_tests(evidence, |_| true, now);
        self.cancel_pair();
    }

    pub(super) fn take_wanted(&mut self, id: &NeighbourId) -> Option<Wanted<W, H>> {
        let wanted = self.wanted.remove(id)?;
        self.leave_queue(wanted.neighbour.link.port, wanted.place);
        Some(wanted)
    }

    pub(super) fn leave_queue(&mut self, port: Gid, place: u64) {
        if let Some(queue) = self.queues.get_mut(&port) {
            queue.remove(&place);
            if queue.is_empty() {
                self.queues.remove(&port);
            }
        }
    }

    pub(super) fn end_turn(&mut self, evidence: &Evidence, id: &NeighbourId, now: Moment) -> Option<Turn> {
        let turn = self.turns.remove(id)?;
        if let Some(lease) = turn.lease {
            evidence.arp_window(turn.neighbour.link.port, now).traffic.queries().release(lease);
        }
        Some(turn)
    }
}
