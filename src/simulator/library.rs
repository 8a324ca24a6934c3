//! One process with the library: what `resolver::route_calls` and the helper thread do with the engine.

use std::net::IpAddr;
use std::time::Duration;

use engine::arp::{ArpAction, ArpAdmission, ArpEngine, ArpRequest, Link, Neighbour, PacketCounts};
use engine::{Action, Admission, Caller, Evidence, Outcome, RouteEngine, RouteRequest, Rules, Timeout, TransactionId};
use tables::PathTable;
use wire::{Moment, PathKey};

pub struct Process {
    engine: RouteEngine<usize, ()>,
    /// Each request is an id, with its peer.
    arp: ArpEngine<usize, usize>,
    ports_changed: Moment,
    has_port_event: bool,
    /// What has come for it and waits to be read.
    inbox: Vec<(TransactionId, Outcome)>,
    tested: Vec<(TransactionId, Outcome)>,
    learned: Vec<IpAddr>,
    pub is_stopped: bool,
    pub is_dead: bool,
    pub wakes_at: Moment,
}

/// What a process sees of its host.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub user: &'a PathTable,
    pub system: Option<&'a PathTable>,
    pub rules: &'a Rules,
    pub now: Moment,
}

impl Process {
    pub fn new(me: u64) -> Self {
        let (ports_changed, has_port_event, inbox, tested, learned, is_stopped, is_dead) = Default::default();
        Self {
            engine: RouteEngine::new(me),
            arp: ArpEngine::new(me),
            ports_changed,
            has_port_event,
            inbox,
            tested,
            learned,
            is_stopped,
            is_dead,
            wakes_at: Moment::NEVER,
        }
    }

    pub fn is_running(&self) -> bool {
        !self.is_stopped && !self.is_dead
    }

    fn evidence<'a>(&self, view: View<'a>) -> Evidence<'a> {
        Evidence { own: view.user, system: view.system, rules: view.rules, ports_changed: self.ports_changed }
    }

    pub fn request(&mut self, view: View, id: usize, key: PathKey, timeout: Duration) -> Admission {
        self.take_port_event(view);
        view.user.catch_up();
        let request = RouteRequest::new(Caller::Id, Timeout(timeout), view.now);
        let evidence = self.evidence(view);
        self.engine.request(&evidence, (id, ()), (key, evidence.shared_key(&key)), request, || true, view.now)
    }

    pub fn request_address(
        &mut self,
        view: View,
        (id, peer): (usize, usize),
        neighbour: Neighbour,
        timeout: Duration,
    ) -> ArpAdmission {
        let request = ArpRequest { neighbour, timeout: Timeout(timeout), since: view.now, has_fallback: false };
        self.arp.request(&self.evidence(view), (id, peer), request, || true, view.now)
    }

    pub fn skip_neighbour(&mut self, view: View, neighbour: &Neighbour) {
        self.arp.skip(&self.evidence(view), neighbour, view.now);
    }

    pub fn hear_broadcasts(&mut self, view: View, link: Link, so_far: u64) {
        self.arp.hear(
            &self.evidence(view),
            link,
            Some(PacketCounts { arp_lookups: so_far, received: so_far }),
            view.now,
        );
    }

    /// False if it is not listening for neighbours.
    pub fn deliver_neighbour(&mut self, ip: IpAddr) -> bool {
        self.learned.extend((!self.arp.is_idle()).then_some(ip));
        !self.arp.is_idle()
    }

    pub fn deliver_test(&mut self, test: TransactionId, outcome: Outcome) {
        self.tested.push((test, outcome));
    }

    pub fn deliver(&mut self, transaction: TransactionId, outcome: Outcome) {
        self.inbox.push((transaction, outcome));
    }

    pub fn deliver_port_event(&mut self) {
        self.has_port_event = true;
    }

    fn take_port_event(&mut self, view: View) {
        if std::mem::take(&mut self.has_port_event) {
            view.user.note_change(view.now);
            self.ports_changed = view.now;
        }
    }

    /// One round of the helper thread.
    pub fn advance(&mut self, view: View) {
        self.take_port_event(view);
        let evidence = self.evidence(view);
        self.inbox
            .drain(..)
            .for_each(|(transaction, outcome)| self.engine.report(&evidence, transaction, outcome, view.now));
        self.engine.step(&evidence, view.now, view.now);
        self.learned.drain(..).for_each(|ip| self.arp.learn(&evidence, ip, view.now));
        self.tested.drain(..).for_each(|(test, outcome)| self.arp.report(&evidence, test, outcome, view.now));
        self.arp.step(&evidence, view.now, view.now);
    }

    pub fn next_arp_action(&mut self) -> Option<ArpAction<usize, usize>> {
        self.arp.next_action()
    }

    pub fn next_action(&mut self) -> Option<Action<usize, ()>> {
        self.engine.next_action()
    }

    pub fn due_at(&self) -> Moment {
        self.engine.due_at().min(self.arp.due_at())
    }
}
