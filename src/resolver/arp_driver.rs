//! Carries out the ARP engine's actions, and tells it which neighbours the kernel has learned.

use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::network_state::NeighbourState;
use drivers::private_ids::PrivateIds;
use drivers::rtnetlink::Monitor;
use engine::addresses::NetworkChange;
use engine::arp::{ArpAction, ArpAdmission, ArpEngine, ArpRequest, Neighbour};
use tables::counters::Counter;
use wire::Target;

use crate::caches::Caches;
use crate::route_driver::{Client, hurry_service, process_tag};

pub struct ArpDriver {
    engine: ArpEngine<Client, Target>,
    /// Both are open only while neighbours are being asked for.
    monitor: Option<Monitor>,
    private_ids: PrivateIds,
}

impl ArpDriver {
    pub fn new() -> Self {
        Self { engine: ArpEngine::new(process_tag()), monitor: None, private_ids: PrivateIds::default() }
    }

    pub fn engine(&self) -> &ArpEngine<Client, Target> {
        &self.engine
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
            caches.neighbours.socket.keep_open();
        }
        let is_watched = self.monitor.as_mut().is_some_and(|monitor| monitor.watch(request.neighbour.ip).is_ok());
        let Some(evidence) = caches.evidence().filter(|_| is_watched) else { return ArpAdmission::Go };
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
        let drained = monitor.drain(|change| match change {
            NetworkChange::Neighbour(ip, Some(_)) => self.engine.learn(&evidence, ip, clock::now()),
            NetworkChange::Anything => may_have_missed = true,
            NetworkChange::Neighbour(_, None) | NetworkChange::Prefix(..) => {}
        });
        if drained.is_err() {
            return self.abandon(caches);
        }
        if may_have_missed {
            let is_known = |neighbour: &Neighbour| state_of(caches, neighbour).is_some_and(NeighbourState::is_known);
            for neighbour in self.engine.solicited().filter(is_known).collect::<Vec<_>>() {
                self.engine.learn(&evidence, neighbour.ip, clock::now());
            }
        }
        if self.private_ids.needs_poll(ready) {
            let _ = self.private_ids.poll();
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
        (self.monitor, self.private_ids) = Default::default();
        caches.neighbours.socket.close();
    }

    /// `None` if nothing was sent.
    fn solicit(&mut self, caches: &Caches, neighbour: &Neighbour, target: &Target) -> Option<()> {
        state_of(caches, neighbour).filter(|&state| state == NeighbourState::Unknown)?;
        self.private_ids.solicit(target).ok()
    }

    fn report_tests(&mut self, caches: &Caches) {
        for (test, outcome) in self.private_ids.take_outcomes() {
            if let Some(evidence) = caches.evidence() {
                self.engine.report(&evidence, test, outcome, clock::now());
            }
        }
    }
}

fn state_of(caches: &Caches, neighbour: &Neighbour) -> Option<NeighbourState> {
    caches.neighbours.socket.ask(|network| network.neighbour(neighbour)).flatten().ok()
}
