//! An ARP engine with a clock and a log of its actions, for the unit tests. Times are milliseconds from the start.

use std::net::{IpAddr, Ipv4Addr};

use tables::SaTiming;
use wire::{Moment, PKey};

use super::answers::take_sample;
use super::interface::{ArpAction, ArpAdmission, ArpRequest, Link, Neighbour, PacketCounts};
use super::pause::Sample;
use super::state::ArpEngine;
use crate::fixtures::{Host, MS, START, gid};
use crate::routes::{Outcome, TransactionId};
use crate::timeout::Timeout;
use crate::window::Window;

pub fn ip(peer: u8) -> IpAddr {
    Ipv4Addr::new(192, 0, 2, peer).into()
}

pub fn neighbour(peer: u8) -> Neighbour {
    Neighbour { ip: ip(peer), link: Link { index: 1, port: gid(1), pkey: PKey::DEFAULT } }
}

/// Each request is named by its peer.
pub struct Rig {
    pub host: &'static Host,
    pub engine: ArpEngine<u8, u8>,
    pub now: Moment,
    /// For the requests to come.
    pub timeout: Timeout,
    pub has_fallback: bool,
    /// How fast the kernel's counts grow.
    pub packets_each_ms: PacketCounts,
    pub solicited: Vec<u8>,
    /// When, who, and with what timeout.
    pub released: Vec<(u32, u8, u32)>,
    pub tests: Vec<(u32, TransactionId)>,
    pub cancelled: usize,
    pub hurries: Vec<u32>,
}

impl Rig {
    pub fn new() -> Self {
        Self::on(Box::leak(Box::new(Host::library())), 1)
    }

    pub fn with_service() -> Self {
        let rig = Self::on(Box::leak(Box::new(Host::library_with_service())), 1);
        rig.host.beat(START);
        rig
    }

    /// Another process of the same user.
    pub fn sibling(&self) -> Self {
        Self { now: self.now, ..Self::on(self.host, 2) }
    }

    fn on(host: &'static Host, process: u64) -> Self {
        let (has_fallback, packets_each_ms, solicited, released, tests, cancelled, hurries) = Default::default();
        let (engine, now, timeout) = (ArpEngine::new(process), START, Timeout::USUAL);
        Self {
            host,
            engine,
            now,
            timeout,
            has_fallback,
            packets_each_ms,
            solicited,
            released,
            tests,
            cancelled,
            hurries,
        }
    }

    /// As if neighbours had just answered in this time, with a window of this size.
    pub fn warmed(self, size: usize, answer_ms: u32) -> Self {
        self.window().traffic.change_timing(self.now, |timing| {
            (timing.window, timing.heard_at) = (size, self.now);
            [timing.quickest, timing.recent, timing.least] = [answer_ms * MS; 3];
        });
        self
    }

    /// As if a crowd had just been heard.
    pub fn in_crowd(self) -> Self {
        self.window().traffic.change_timing(self.now, |timing| timing.crowd_heard_at = self.now);
        self
    }

    /// As if one of so many turns had been answered in this time.
    pub fn sample(&mut self, answer_ms: u32, in_flight: usize) {
        let sample = Sample { took: answer_ms * MS, in_flight, is_test: false };
        take_sample(&self.host.evidence(), self.window(), sample, self.now);
    }

    pub fn window(&self) -> Window<'static> {
        self.host.evidence().arp_window(gid(1), self.now)
    }

    pub fn timing(&self) -> SaTiming {
        self.window().traffic.timing(self.now)
    }

    pub fn ask(&mut self, peer: u8) -> ArpAdmission {
        self.ask_for(peer, neighbour(peer))
    }

    pub fn ask_for(&mut self, peer: u8, neighbour: Neighbour) -> ArpAdmission {
        let request = ArpRequest { neighbour, timeout: self.timeout, since: self.now, has_fallback: self.has_fallback };
        let admission = self.engine.request(&self.host.evidence(), (peer, peer), request, || true, self.now);
        self.act();
        admission
    }

    pub fn ask_all(&mut self, peers: impl IntoIterator<Item = u8>) {
        for peer in peers {
            self.ask(peer);
        }
    }

    pub fn answer(&mut self, peer: u8) {
        self.engine.learn(&self.host.evidence(), ip(peer), self.now);
        self.step();
    }

    /// The SA answers the nth test, from 0.
    pub fn answer_test(&mut self, nth: usize) {
        self.engine.report(&self.host.evidence(), self.tests[nth].1, Outcome::NoPath, self.now);
        self.step();
    }

    pub fn run_to(&mut self, ms: u32) {
        while self.engine.due_at() <= START + ms * MS {
            self.now = self.now.max(self.engine.due_at());
            self.step();
        }
        self.now = START + ms * MS;
    }

    pub fn test_times(&self) -> Vec<u32> {
        self.tests.iter().map(|&(at, _)| at).collect()
    }

    pub fn step(&mut self) {
        self.engine.step(&self.host.evidence(), self.now, self.now);
        self.act();
    }

    pub fn act(&mut self) {
        let at = self.now.since(START).as_millis() as u32;
        while let Some(action) = self.engine.next_action() {
            match action {
                ArpAction::Solicit(_, peer) => self.solicited.push(peer),
                ArpAction::Release(who, timeout) => self.released.push((at, who, timeout.as_millis() as u32)),
                ArpAction::TestSa(test, _) => self.tests.push((at, test)),
                ArpAction::Cancel(_) => self.cancelled += 1,
                ArpAction::CountPackets(link) => {
                    let PacketCounts { arp_lookups, received } = self.packets_each_ms;
                    let counts =
                        PacketCounts { arp_lookups: arp_lookups * u64::from(at), received: received * u64::from(at) };
                    self.engine.hear(&self.host.evidence(), link, Some(counts), self.now);
                }
                ArpAction::Hurry(_) => self.hurries.push(at),
            }
        }
    }
}
