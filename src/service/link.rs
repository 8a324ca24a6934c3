//! Serving one port for as long as its LID, partitions and SM stay the same: the engine's driver
//! between the kernel's queries and the SA.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::kernel_queries::KernelQuery;
use drivers::port::Port;
use drivers::private_ids::PrivateIds;
use drivers::sa_session::Session;
use drivers::sys::descriptor::wait;
use engine::arp::Neighbour;
use engine::map::MapAddress;
use engine::upkeep::{Pacer, PortFacts, TRAPS, Upkeep};
use engine::{Order, Server};
use wire::Moment;
use wire::mad::SaRequest;

use crate::Shared;

pub struct PortLink {
    session: Session,
    private_ids: PrivateIds,
    pub server: Server<KernelQuery>,
    /// For the service to send: each to one port, or else to all.
    pub arp_requests: Vec<(Neighbour, Option<MapAddress>)>,
}

impl PortLink {
    pub fn open(port: &Port, shared: &Shared, pacer: Pacer) -> io::Result<Self> {
        let subnet = port.subnet().ok_or_else(|| io::Error::other(format!("the port is {}", port.state())))?;
        let (session, mut private_ids) = (Session::open(port, true)?, PrivateIds::default());
        private_ids.open_channel();
        if !private_ids.channel_is_usable() {
            log::warn!("{port}: cannot open rdma_cm to probe peers, so the SA has to confirm each path");
        }
        let pkeys = port.memberships().into_iter();
        let facts = PortFacts {
            name: port.to_string(),
            gid: port.gids().next().unwrap_or_default(),
            subnet,
            partitions: pkeys.filter_map(|pkey| Some((pkey, port.attachment(pkey)?))).collect(),
            hears_traps: session.hears_traps(),
            rate_gbps: port.rate_gbps(),
            qos_ports: shared.rules.qos_ports,
        };
        let mut upkeep = Upkeep::new(facts, pacer, &shared.table, clock::now());
        upkeep.set_map(&shared.table, shared.map.clone(), clock::now());
        Ok(Self { session, private_ids, server: Server::new(upkeep), arp_requests: Vec::new() })
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.private_ids.fd().into_iter().chain([self.session.fd()])
    }

    pub fn next_due(&self) -> Moment {
        self.session.client.next_due().min(self.server.due_at())
    }

    pub fn serve(&mut self, shared: &Shared) -> io::Result<()> {
        let polled_at = clock::now();
        for event in self.session.pump()? {
            self.server.hear(&shared.evidence(), event, clock::now());
        }
        // A channel that was lost has been opened again, and has no other ids.
        let _ = self.private_ids.poll();
        self.act(shared);
        self.server.step(&shared.evidence(), &mut self.session.client, polled_at, clock::now());
        self.act(shared);
        self.private_ids.destroy_unused();
        Ok(())
    }

    pub fn answer(&mut self, shared: &Shared, asker: KernelQuery) {
        match asker.wanted.as_ref().map(|wanted| wanted.query) {
            Some(query) => self.server.request(&shared.evidence(), asker, query, clock::now()),
            None => shared.kernel.reply(&asker, None),
        }
        self.act(shared);
    }

    pub fn close(self, shared: &Shared) -> Pacer {
        let (pacer, unanswered) = self.server.close(&shared.evidence(), clock::now());
        unanswered.for_each(|asker| shared.kernel.reply(&asker, None));
        pacer
    }

    /// Otherwise the SM would go on sending reports that nobody acknowledges.
    pub fn unsubscribe(&mut self) {
        self.session.client.clear();
        for request in TRAPS.map(SaRequest::Unsubscribe).into_iter().filter(|_| self.server.upkeep.is_subscribed()) {
            self.session.client.submit(request, None);
        }
        let deadline = clock::now() + Duration::from_millis(500);
        while self.session.pump().is_ok() && self.session.client.next_due() != Moment::NEVER && clock::now() < deadline
        {
            wait(&[self.session.fd()], deadline.since(clock::now()));
        }
    }

    pub fn act(&mut self, shared: &Shared) {
        loop {
            for (transaction, outcome) in self.private_ids.take_outcomes() {
                self.server.report(&shared.evidence(), transaction, outcome, clock::now());
            }
            match self.server.next_order(&shared.evidence(), &mut self.session.client, clock::now()) {
                None => return,
                Some(Order::Probe(transaction, ends, path)) => self.private_ids.probe(transaction, ends, path),
                Some(Order::Cancel(transaction)) => self.private_ids.cancel(transaction),
                Some(Order::Arp(neighbour, guess)) => self.arp_requests.push((neighbour, guess)),
                Some(Order::Reply(asker, path)) => shared.kernel.reply(&asker, path),
            }
        }
    }
}
