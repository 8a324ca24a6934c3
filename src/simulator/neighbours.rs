//! The kernel's neighbour table, the ARP that fills it, and `rdma_resolve_addr`, which waits for that.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use engine::RouteError;
use wire::PathQuery;

use crate::fabric::Fabric;
use crate::kernel::Asker;
use crate::speed::ReceiveQueue;
use crate::timeline::{Driver, Happening, Rank};
use crate::world::World;

/// The kernel broadcasts so often, this far apart.
const BROADCASTS: u32 = 3;
const RETRANSMIT: Duration = Duration::from_secs(1);
pub const IPOIB_TIMEOUT: Duration = Duration::from_secs(1);

/// One host's. The default knows every peer.
#[derive(Default)]
pub struct Neighbours {
    unknown: BTreeSet<usize>,
    /// How many broadcasts are left for each peer that it is asking for.
    asking: BTreeMap<usize, u32>,
    /// The ids that wait for each peer.
    waiting: BTreeMap<usize, Vec<usize>>,
    /// The peers to which IPoIB has a path, or is asking for one.
    has_path: BTreeSet<usize>,
    requests: ReceiveQueue,
    replies: ReceiveQueue,
}

impl Neighbours {
    pub fn knows(&self, peer: usize) -> bool {
        !self.unknown.contains(&peer)
    }

    pub fn is_unasked(&self, peer: usize) -> bool {
        !self.knows(peer) && !self.asking.contains_key(&peer)
    }
}

#[derive(Clone, Copy)]
pub enum ArpEvent {
    Retransmit,
    /// The peer's request for our address has been read.
    Asked,
    /// Its reply has come, and then has been dealt with.
    Replied,
    Learned,
    /// This id's time is up.
    Deadline(usize),
}

impl World {
    /// As after a boot.
    pub fn forget_neighbours(&mut self, peers: impl Iterator<Item = usize> + Clone) {
        for host in &mut self.hosts {
            host.neighbours = Neighbours { unknown: peers.clone().collect(), ..Neighbours::default() };
        }
    }

    pub(crate) fn resolve_address(&mut self, id: usize, timeout: Duration) {
        let (Rank(host, _), peer) = (self.ids[id].rank, self.ids[id].peer);
        if self.hosts[host].neighbours.knows(peer) {
            return self.timeline.after(Duration::ZERO, Happening::Addressed(id));
        }
        self.hosts[host].neighbours.waiting.entry(peer).or_default().push(id);
        self.timeline.after(timeout, Happening::Arp(host, peer, ArpEvent::Deadline(id)));
        self.solicit(host, peer);
    }

    pub(crate) fn solicit(&mut self, host: usize, peer: usize) {
        if let Entry::Vacant(entry) = self.hosts[host].neighbours.asking.entry(peer) {
            entry.insert(BROADCASTS);
            match self.hosts[host].service.as_mut().filter(|service| service.map.is_some()) {
                Some(service) => {
                    service.server.solicit(Fabric::neighbour(host, peer), self.timeline.now);
                    self.timeline.wake(Driver::Service(host), &mut service.wakes_at, self.timeline.now);
                    self.timeline.after(RETRANSMIT, Happening::Arp(host, peer, ArpEvent::Retransmit));
                }
                None => self.take_arp_event(host, peer, ArpEvent::Retransmit),
            }
        }
    }

    pub(crate) fn take_arp_event(&mut self, host: usize, peer: usize, event: ArpEvent) {
        let neighbours = &mut self.hosts[host].neighbours;
        match event {
            ArpEvent::Retransmit => match neighbours.asking.get_mut(&peer) {
                Some(left @ 1..) => {
                    *left -= 1;
                    self.timeline.after(RETRANSMIT, Happening::Arp(host, peer, event));
                    self.send_arp(host, peer, true);
                }
                _ => drop(neighbours.asking.remove(&peer)),
            },
            ArpEvent::Asked => self.answer_request(host, peer),
            ArpEvent::Replied => self.take_arp_reply(host, peer),
            ArpEvent::Learned => self.learn_neighbour(host, peer),
            ArpEvent::Deadline(id) => {
                let ids = neighbours.waiting.get_mut(&peer);
                if ids.is_some_and(|ids| ids.extract_if(.., |waiting| *waiting == id).count() != 0) {
                    let is_up = self.fabric.nodes[peer].is_up;
                    self.end_id(id, Err(if is_up { RouteError::Silent } else { RouteError::NoPath }));
                }
            }
        }
    }

    /// IPoIB's query for this peer's path has ended.
    pub(crate) fn take_ipoib_path(&mut self, host: usize, peer: usize, is_found: bool) {
        if !is_found {
            self.hosts[host].neighbours.has_path.remove(&peer);
        } else if self.peers_are_alike {
            self.timeline.after(Duration::ZERO, Happening::Arp(host, peer, ArpEvent::Replied));
        }
    }

    /// A request to one port needs the path that a reply to that port would, so it costs no other query.
    pub(crate) fn send_arp(&mut self, host: usize, peer: usize, is_broadcast: bool) {
        let now = self.timeline.now;
        if is_broadcast {
            self.arp_broadcasts += 1;
            self.broadcasts.note(now);
        }
        if self.fabric.nodes[peer].is_up
            && self.finds_room()
            && let Some(at) = self.hosts[host].neighbours.requests.take(self.speed.arp, ReceiveQueue::FOR_IPOIB, now)
        {
            self.timeline.at(at, Happening::Arp(host, peer, ArpEvent::Asked));
            if !self.peers_are_alike
                && let Some(at) = self.sa.would_answer_ipoib_at(&Fabric::key(host, peer).ends, now)
            {
                self.timeline.at(at, Happening::Arp(host, peer, ArpEvent::Replied));
            }
        }
    }

    /// The peer needs a path in order to reply, as this host does for the peer's own request. Only this host's query is
    /// sent. It stands for the peer's too.
    fn answer_request(&mut self, host: usize, peer: usize) {
        let ends = Fabric::key(host, peer).ends;
        if self.hosts[host].neighbours.has_path.insert(peer) {
            self.ask_kernel(host, Asker::Ipoib(peer), PathQuery::general(ends), IPOIB_TIMEOUT);
        } else if self.peers_are_alike && !self.kernels.has_asker(host, Asker::Ipoib(peer)) {
            self.take_ipoib_path(host, peer, true);
        }
    }

    fn finds_room(&mut self) -> bool {
        self.random.f64() < self.broadcasts.chance_of_room(self.crowd, self.speed.broadcast, self.timeline.now)
    }

    fn take_arp_reply(&mut self, host: usize, peer: usize) {
        let (finds_room, neighbours) = (self.finds_room(), &mut self.hosts[host].neighbours);
        if finds_room
            && !neighbours.knows(peer)
            && let Some(at) = neighbours.replies.take(self.speed.neighbour, ReceiveQueue::UNLIMITED, self.timeline.now)
        {
            neighbours.asking.insert(peer, 0);
            self.timeline.at(at, Happening::Arp(host, peer, ArpEvent::Learned));
        }
    }

    fn learn_neighbour(&mut self, host: usize, peer: usize) {
        let neighbours = &mut self.hosts[host].neighbours;
        if !neighbours.unknown.remove(&peer) {
            return;
        }
        neighbours.asking.remove(&peer);
        for id in neighbours.waiting.remove(&peer).unwrap_or_default() {
            self.timeline.after(Duration::ZERO, Happening::Addressed(id));
        }
        // rdma_cm now looks again at every address that it waits for, which has the kernel ask anew for those that it gave up.
        let is_given_up = |(other, ids): (&usize, &Vec<usize>)| {
            (!ids.is_empty() && !neighbours.asking.contains_key(other)).then_some(*other)
        };
        for other in neighbours.waiting.iter().filter_map(is_given_up).collect::<Vec<_>>() {
            self.solicit(host, other);
        }
        if let Some(service) = &mut self.hosts[host].service {
            service.server.learn_neighbour(
                &service.evidence(),
                Fabric::neighbour(host, peer).link.index,
                Fabric::address(peer),
            );
        }
        self.announce_neighbour(host, peer);
    }
}
