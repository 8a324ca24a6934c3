//! How requests pass between the kernel, ibacm, the service and the SA.

use std::time::Duration;

use engine::sa_client::{MadAddress, Packet};
use engine::{LONGEST_HOLD, Order, Outcome, RouteError};
use tables::Lifetime;
use wire::mad::{MadHeader, SaReply, SaRequest};
use wire::{PathQuery, PathRecord};

use crate::fabric::Fabric;
use crate::kernel::{Asker, Request, Stage};
use crate::timeline::{Driver, Happening};
use crate::world::{Contender, World};

/// How long the kernel waits for ibacm.
const KERNELS_PATIENCE: Duration = Duration::from_secs(2);
/// ibacm's defaults, with OpenSM's subnet timeout added.
const IBACM_INTERVAL: Duration = Duration::from_secs(3);
const IBACM_SENDS: u32 = 3;

impl World {
    /// Returns the request's number.
    pub(crate) fn ask_kernel(&mut self, host: usize, asker: Asker, query: PathQuery, timeout: Duration) -> u64 {
        let number = self.kernels.add(Request::with_resends(host, asker, SaRequest::Path(query).encode(0), timeout));
        let now = self.timeline.now;
        if self.contender == Contender::Ibacm {
            // Programs block for as long as it takes, but the kernel's patience ends.
            if matches!(asker, Asker::Ipoib(_)) {
                self.timeline.after(KERNELS_PATIENCE, Happening::Post(number));
            }
            self.hosts[host].ibacm_queue.push_back((number, query));
            if self.hosts[host].ibacm_queue.len() == 1 {
                self.run_ibacm(host);
            }
        } else if let Some(service) = &mut self.hosts[host].service {
            service.beat(now);
            service.server.request(&service.evidence(), number, query, now);
            self.timeline.wake(Driver::Service(host), &mut service.wakes_at, now);
            self.timeline.after(LONGEST_HOLD, Happening::Post(number));
        } else {
            self.post(number);
        }
        number
    }

    pub(crate) fn post(&mut self, number: u64) {
        if let Some(host) = self.kernels.post(number) {
            self.send_backlog(host);
        }
    }

    pub(crate) fn cancel(&mut self, number: u64) -> Option<Request> {
        let request = self.kernels.remove(number)?;
        self.send_backlog(request.host);
        Some(request)
    }

    fn send_backlog(&mut self, host: usize) {
        while let Some(number) = self.kernels.next_to_send(host) {
            self.send(number);
        }
    }

    pub(crate) fn send(&mut self, number: u64) {
        match self.kernels.get(number) {
            None => {}
            Some(Request { sends_left: 0, .. }) => self.end_query(number, Err(RouteError::Silent)),
            Some(request) => {
                request.sends_left -= 1;
                self.timeline.at(request.next_timer(self.timeline.now), Happening::Resend(number));
                self.sa.receive(&mut self.timeline, &self.fabric, number, request.mad.clone());
            }
        }
    }

    pub(crate) fn take_reply(&mut self, number: u64, mad: Vec<u8>) {
        if let Some(&mut Request { host, asker: Asker::Service(_), .. }) = self.kernels.get(number) {
            self.cancel(number);
            let (service, now) = (self.hosts[host].service.as_mut().expect("it sent the request"), self.timeline.now);
            if let Some(event) =
                service.client.receive(Packet { address: MadAddress::default(), mad, timed_out: false }, now)
            {
                service.server.hear(&service.evidence(), event, now);
            }
            return self.serve(host);
        }
        let is_refusal = MadHeader::parse(&mad).is_some_and(|header| header.status.get() != 0);
        self.end_query(number, SaReply(mad).path().filter(|_| !is_refusal).ok_or(RouteError::NoPath));
    }

    fn end_query(&mut self, number: u64, result: Result<PathRecord, RouteError>) {
        let Some(Request { host, asker, .. }) = self.cancel(number) else { return };
        match asker {
            Asker::Id(id) => self.end_id(id, result),
            Asker::Library(rank, query, id) => {
                if let Some(id) = id {
                    self.end_id(id, result);
                }
                self.timeline
                    .after(Duration::ZERO, Happening::Report(Driver::Library(rank), query, outcome_of(result)));
            }
            Asker::SaTest(rank, test) => {
                self.timeline.after(Duration::ZERO, Happening::Tested(rank, test, outcome_of(result)))
            }
            Asker::Ipoib(peer) => self.take_ipoib_path(host, peer, result.is_ok()),
            Asker::Service(_) => {}
            Asker::Ibacm => {
                let (first, query) = self.hosts[host].ibacm_queue.pop_front().expect("it asked for the first");
                self.hosts[host].ibacm_paths.extend(result.ok().map(|path| (query.ends.dgid, path)));
                self.end_query(first, result);
                self.run_ibacm(host);
            }
        }
    }

    fn run_ibacm(&mut self, host: usize) {
        while let Some(&(first, query)) = self.hosts[host].ibacm_queue.front() {
            let Some(&path) = self.hosts[host].ibacm_paths.get(&query.ends.dgid) else {
                let (asker, mad, stage) = (Asker::Ibacm, SaRequest::Path(query).encode(0), Stage::NotPosted);
                let number = self.kernels.add(Request {
                    host,
                    asker,
                    mad,
                    interval: IBACM_INTERVAL,
                    sends_left: IBACM_SENDS,
                    stage,
                });
                return self.timeline.after(self.speed.ibacm, Happening::Post(number));
            };
            self.hosts[host].ibacm_queue.pop_front();
            self.end_query(first, Ok(path));
        }
    }

    /// One round of a host's service.
    pub(crate) fn serve(&mut self, host: usize) {
        let (Some(service), now) = (&mut self.hosts[host].service, self.timeline.now) else { return };
        let evidence = service.evidence();
        service.beat(now);
        for event in service.client.expire(now) {
            service.server.hear(&evidence, event, now);
        }
        service.server.step(&evidence, &mut service.client, now, now);
        let orders: Vec<_> =
            std::iter::from_fn(|| service.server.next_order(&evidence, &mut service.client, now)).collect();

        let unwanted: Vec<_> = service.in_kernel.extract_if(.., |&mut (id, _)| !service.client.awaits(id)).collect();
        let mut sent = Vec::new();
        while let Some((Packet { mad, .. }, interval)) = service.client.next_to_send(now) {
            let id = MadHeader::parse(&mad).map_or(0, |header| header.transaction.get());
            let number = self.kernels.add(Request {
                host,
                asker: Asker::Service(id),
                mad,
                interval,
                sends_left: 1,
                stage: Stage::NotPosted,
            });
            service.in_kernel.push((id, number));
            sent.push(number);
        }
        let due_at = service.server.due_at().min(service.client.next_due());
        self.timeline.wake(Driver::Service(host), &mut service.wakes_at, due_at);

        for (_, number) in unwanted {
            self.cancel(number);
        }
        for number in sent {
            self.post(number);
        }
        for order in orders {
            match order {
                Order::Probe(probe, _, path) => self.probe(Driver::Service(host), probe, &path),
                Order::Reply(number, None) => self.post(number),
                Order::Reply(number, Some(path)) => {
                    // The kernel ignores a reply to a query that it has sent itself meanwhile.
                    if self.kernels.get(number).is_some_and(|request| request.stage == Stage::NotPosted) {
                        self.end_query(number, Ok(*path));
                    }
                }
                Order::Arp(neighbour, guess) => self.send_arp(host, Fabric::peer_at(neighbour.ip), guess.is_none()),
                Order::Cancel(_) => {}
            }
        }
    }
}

fn outcome_of(result: Result<PathRecord, RouteError>) -> Outcome {
    match result {
        Ok(path) => Outcome::Path(path, Lifetime::Ttl),
        Err(RouteError::NoPath) => Outcome::NoPath,
        Err(_) => Outcome::Lost,
    }
}
