//! Carries out the ARP engine's actions, and tells it which neighbours the kernel has learned.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::network_state::{NeighbourState, NetworkState};
use drivers::private_ids::PrivateIds;
use drivers::rtnetlink::Monitor;
use engine::addresses::NetworkChange;
use engine::arp::{
    AddressRange, ArpAction, ArpAdmission, ArpEngine, ArpRequest, InRange, Link, Neighbour, bulk_read_due,
};
use tables::counters::Counter;
use wire::Target;

use crate::caches::{Caches, origin};
use crate::route_driver::{Client, hurry_service, process_tag};

/// After so many requests outside any range, the range around the last one is read.
const BEFORE_RANGE: usize = 4;

pub struct ArpDriver {
    engine: ArpEngine<Client, Target>,
    /// These three are open only while neighbours are being asked for.
    monitor: Option<Monitor>,
    network: Option<NetworkState>,
    private_ids: PrivateIds,
    outside_ranges: usize,
}

impl ArpDriver {
    pub fn new() -> Self {
        let (monitor, network, private_ids, outside_ranges) = Default::default();
        Self { engine: ArpEngine::new(process_tag()), monitor, network, private_ids, outside_ranges }
    }

    pub fn engine(&self) -> &ArpEngine<Client, Target> {
        &self.engine
    }

    pub fn is_idle(&self) -> bool {
        self.engine.is_idle() && self.private_ids.is_settled()
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.monitor.as_ref().map(Monitor::fd).into_iter().chain(self.private_ids.fd())
    }

    /// The calling thread must be in the helper's namespace.
    pub fn request(
        &mut self,
        caches: &Caches,
        (client, target): (Client, Target),
        request: ArpRequest,
        can_release: impl FnOnce() -> bool,
    ) -> ArpAdmission {
        if self.monitor.is_none() {
            self.monitor = Monitor::open(request.neighbour.ip).ok();
            self.private_ids.open_channel();
            self.network = NetworkState::open().ok();
        }
        let is_watched = self.monitor.as_mut().is_some_and(|monitor| monitor.watch(request.neighbour.ip).is_ok());
        let Some(evidence) = caches.evidence().filter(|_| is_watched) else { return ArpAdmission::Go };
        let in_range = || find_in_range(caches, &request.neighbour, &target);
        if in_range().or_else(|| self.add_range_if_due(caches, request.neighbour, &target)) == Some(InRange::Known) {
            return ArpAdmission::Go;
        }
        self.engine.request(&evidence, (client, target), request, can_release, clock::now())
    }

    pub fn withdraw(&mut self, client: Client) {
        self.engine.withdraw(client);
    }

    /// Takes what has come, and then lets the engine look at the time. `ready` are the descriptors that woke the helper.
    pub fn step(&mut self, caches: &Caches, ready: &[RawFd]) {
        let (Some(evidence), Some(monitor), polled_at) = (caches.evidence(), &self.monitor, clock::now()) else {
            return;
        };
        let mut may_have_missed = false;
        let drained = monitor.drain(|change| {
            caches.neighbours.ranges.follow(&change);
            match change {
                NetworkChange::Neighbour(ip, Some(_)) => self.engine.learn(&evidence, ip, clock::now()),
                NetworkChange::Anything => may_have_missed = true,
                NetworkChange::Neighbour(_, None) | NetworkChange::Prefix(..) => {}
            }
        });
        if drained.is_err() {
            return self.abandon(caches);
        }
        if may_have_missed {
            for neighbour in self.engine.solicited().collect::<Vec<_>>() {
                if self.state_of(&neighbour).is_some_and(NeighbourState::is_known) {
                    self.engine.learn(&evidence, neighbour.ip, clock::now());
                }
            }
        }
        if self.private_ids.needs_poll(ready) {
            let _ = self.private_ids.poll();
            // No notification comes for a neighbour that a range took for unknown, and the kernel knew.
            for ip in self.private_ids.take_found() {
                self.engine.learn(&evidence, ip, clock::now());
            }
            self.private_ids.destroy_unused();
        }
        self.report_tests(caches);
        self.engine.step(&evidence, polled_at, clock::now());
    }

    /// Does what the engine has decided, until a client is to go to the kernel with this timeout.
    pub fn next_release(&mut self, caches: &Caches) -> Option<(Client, Duration)> {
        loop {
            match self.engine.next_action()? {
                ArpAction::Release(client, timeout) => return Some((client, timeout)),
                ArpAction::Solicit(neighbour, target) => {
                    if let (None, Some(evidence)) = (self.solicit(caches, &neighbour, &target), caches.evidence()) {
                        self.engine.skip(&evidence, &neighbour, clock::now());
                    }
                }
                ArpAction::TestSa(test, ends) => {
                    caches.count(Counter::SaQueries);
                    self.private_ids.ask(test, ends, &Target::of_gids(ends));
                }
                ArpAction::CountPackets(link) => self.count_packets(caches, link),
                ArpAction::Hurry(timeout) => hurry_service(caches, timeout),
                ArpAction::Cancel(test) => self.private_ids.cancel(test),
            }
        }
    }

    /// Releases every request, and closes the descriptors.
    pub fn abandon(&mut self, caches: &Caches) {
        if let Some(evidence) = caches.evidence() {
            self.engine.abandon(&evidence, clock::now());
        }
        (self.monitor, self.network, self.private_ids, self.outside_ranges) = Default::default();
        caches.neighbours.ranges.clear();
    }

    /// For a neighbour that no range has. Returns what the new one says of it. The monitor must be watching it.
    fn add_range_if_due(&mut self, caches: &Caches, neighbour: Neighbour, target: &Target) -> Option<InRange> {
        self.outside_ranges += 1;
        let range = read_range(neighbour, bulk_read_due(self.outside_ranges, BEFORE_RANGE)?).ok()?;
        let found = range.find(neighbour.ip);
        caches.neighbours.ranges.add(origin(&target.source, &target.destination), range);
        self.outside_ranges = 0;
        found
    }

    fn state_of(&mut self, neighbour: &Neighbour) -> Option<NeighbourState> {
        self.network.as_mut()?.neighbour(neighbour).ok()
    }

    /// `None` if nothing was sent.
    fn solicit(&mut self, caches: &Caches, neighbour: &Neighbour, target: &Target) -> Option<()> {
        let is_unknown = match find_in_range(caches, neighbour, target) {
            Some(found) => found != InRange::Known,
            None => self.state_of(neighbour) == Some(NeighbourState::Unknown),
        };
        is_unknown.then(|| self.private_ids.solicit(target).ok())?
    }

    fn count_packets(&mut self, caches: &Caches, link: Link) {
        let counts = self.network.as_mut().and_then(|network| network.packet_counts(link.index).ok());
        if counts.is_none() {
            // The socket may have been left in the middle of a dump.
            self.network = NetworkState::open().ok();
        }
        if let Some(evidence) = caches.evidence()
            && self.engine.hear(&evidence, link, counts, clock::now())
        {
            log::debug!("many hosts may be asking for neighbours, so a slow SA will bring long pauses");
        }
    }

    fn report_tests(&mut self, caches: &Caches) {
        for (test, outcome) in self.private_ids.take_outcomes() {
            if let Some(evidence) = caches.evidence() {
                self.engine.report(&evidence, test, outcome, clock::now());
            }
        }
    }
}

fn find_in_range(caches: &Caches, neighbour: &Neighbour, target: &Target) -> Option<InRange> {
    caches.neighbours.ranges.find(origin(&target.source, &target.destination), neighbour.ip)
}

/// Fails if one of the kernel's tables has more than about `most` entries.
fn read_range(neighbour: Neighbour, most: usize) -> io::Result<AddressRange> {
    let (mut network, mut known) = (NetworkState::open()?, BTreeSet::new());
    network.known_beside(&neighbour, most, |ips| known.extend(ips))?;
    let mut prefixes = network.prefixes_beside(neighbour.ip, most)?;
    prefixes.push(Monitor::heard_with(neighbour.ip));
    Ok(AddressRange::around(neighbour, &prefixes, known))
}
