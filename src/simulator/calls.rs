//! A program's calls for an id, and carrying out what its library decides.

use std::time::Duration;

use engine::arp::{ArpAction, ArpAdmission};
use engine::{Action, Admission, Outcome, Timeout, TransactionId};
use wire::PathQuery;

use crate::fabric::Fabric;
use crate::kernel::Asker;
use crate::library::{Process, View};
use crate::service::RULES;
use crate::speed::ReceiveQueue;
use crate::timeline::{Driver, Happening, Rank};
use crate::world::{Contender, Host, IdLog, World};

const PRIVATE_TIMEOUT: Duration = Duration::from_secs(200);

impl World {
    pub(crate) fn process(&mut self, rank: Rank) -> (&mut Process, View<'_>) {
        let (Host { table, processes, service, .. }, now) = (&mut self.hosts[rank.0], self.timeline.now);
        let view = View { user: table, system: service.as_ref().map(|service| service.beat(now)), rules: &RULES, now };
        (processes.entry(rank.1).or_insert_with(|| Process::new(rank.1 as u64)), view)
    }

    pub(crate) fn has_library(&self) -> bool {
        matches!(self.contender, Contender::Library | Contender::Service)
    }

    pub(crate) fn begin_id(&mut self, rank: Rank, peer: usize, timeout: Duration) {
        let (id, host) = (self.ids.len(), &self.hosts[rank.0]);
        if host.processes.get(&rank.1).is_some_and(|process| !process.is_running()) {
            return;
        }
        let is_known = host.neighbours.knows(peer);
        self.ids.push(IdLog { rank, peer, asked: self.elapsed(), timeout, events: Vec::new() });
        self.unanswered += 1;
        if is_known {
            self.resolve_route(id);
        } else if self.has_library() {
            let (process, view) = self.process(rank);
            if process.request_address(view, (id, peer), Fabric::neighbour(rank.0, peer), timeout) == ArpAdmission::Go {
                self.resolve_address(id, timeout);
            }
            self.act(rank);
        } else {
            self.resolve_address(id, timeout);
        }
    }

    pub(crate) fn resolve_route(&mut self, id: usize) {
        let IdLog { rank, peer, timeout, .. } = self.ids[id];
        let key = Fabric::key(rank.0, peer);
        if !self.has_library() {
            self.ask_kernel(rank.0, Asker::Id(id), key.query(), timeout);
            return;
        }
        let (process, view) = self.process(rank);
        match process.request(view, id, key, timeout) {
            Admission::Hit(usable) => self.end_id(id, Ok(*usable.record)),
            Admission::OwnQuery(query) => self.ask_itself(id, query),
            Admission::Held => {}
        }
        self.act(rank);
    }

    pub(crate) fn announce_neighbour(&mut self, host: usize, peer: usize) {
        for number in self.hosts[host].processes.keys().copied().collect::<Vec<_>>() {
            if self.process(Rank(host, number)).0.deliver_neighbour(Fabric::neighbour(host, peer).ip) {
                self.advance(Rank(host, number));
            }
        }
    }

    pub(crate) fn advance(&mut self, rank: Rank) {
        let (process, view) = self.process(rank);
        if process.is_running() {
            process.advance(view);
            self.act(rank);
        }
    }

    fn ask_itself(&mut self, id: usize, query: TransactionId) {
        let IdLog { rank, peer, timeout, .. } = self.ids[id];
        self.ask_kernel(rank.0, Asker::Library(rank, query, Some(id)), Fabric::key(rank.0, peer).query(), timeout);
    }

    fn hurry_service(&mut self, host: usize, timeout: Timeout) {
        if let Some(service) = &mut self.hosts[host].service {
            service.server.hurry(timeout, self.timeline.now);
            self.timeline.wake(Driver::Service(host), &mut service.wakes_at, self.timeline.now);
        }
    }

    fn act(&mut self, rank: Rank) {
        while let Some(action) = self.process(rank).0.next_action() {
            self.act_for_routes(rank, action);
        }
        while let Some(action) = self.process(rank).0.next_arp_action() {
            self.act_for_addresses(rank, action);
        }
        let process = self.hosts[rank.0].processes.get_mut(&rank.1).expect("it has just acted");
        let due_at = process.due_at();
        self.timeline.wake(Driver::Library(rank), &mut process.wakes_at, due_at);
    }

    fn act_for_routes(&mut self, rank: Rank, action: Action<usize, ()>) {
        match action {
            Action::Ask(query, key, ()) => {
                let number = self.ask_kernel(rank.0, Asker::Library(rank, query, None), key.query(), PRIVATE_TIMEOUT);
                self.private_ids.insert((rank, query), number);
                self.timeline.after(Duration::ZERO, Happening::Report(Driver::Library(rank), query, Outcome::Left));
            }
            Action::AskItself(query, id) => self.ask_itself(id, query),
            Action::Probe(probe, _, path) => self.probe(Driver::Library(rank), probe, &path),
            Action::Hurry(timeout) => self.hurry_service(rank.0, timeout),
            Action::Recheck(query, is_awaited) => {
                // It competes with the probes for a CPU.
                self.hosts[rank.0].probes.take(self.speed.message, ReceiveQueue::UNLIMITED, self.timeline.now);
                if let Some(service) = &mut self.hosts[rank.0].service {
                    service.server.recheck(&service.evidence(), query, is_awaited, self.timeline.now);
                    self.timeline.wake(Driver::Service(rank.0), &mut service.wakes_at, self.timeline.now);
                }
            }
            Action::Cancel(transaction) => {
                if let Some(number) = self.private_ids.remove(&(rank, transaction)) {
                    self.cancel(number);
                }
            }
            Action::Answer(id, answer) => self.end_id(id, answer.map(|usable| *usable.record)),
            Action::Count(_) => {}
        }
    }

    fn act_for_addresses(&mut self, rank: Rank, action: ArpAction<usize, usize>) {
        match action {
            ArpAction::Solicit(_, peer) if self.hosts[rank.0].neighbours.is_unasked(peer) => self.solicit(rank.0, peer),
            ArpAction::Solicit(neighbour, _) => {
                let (process, view) = self.process(rank);
                process.skip_neighbour(view, &neighbour);
            }
            ArpAction::Release(id, timeout) => self.resolve_address(id, timeout),
            ArpAction::TestSa(test, ends) => {
                let number =
                    self.ask_kernel(rank.0, Asker::SaTest(rank, test), PathQuery::general(ends), PRIVATE_TIMEOUT);
                self.test_ids.insert((rank, test), number);
            }
            ArpAction::CountPackets(link) => {
                let so_far = (self.arp_broadcasts as f64 * self.crowd) as u64;
                let (process, view) = self.process(rank);
                process.hear_broadcasts(view, link, so_far);
            }
            ArpAction::Hurry(timeout) => self.hurry_service(rank.0, timeout),
            ArpAction::Cancel(test) => {
                if let Some(number) = self.test_ids.remove(&(rank, test)) {
                    self.cancel(number);
                }
            }
        }
    }
}
