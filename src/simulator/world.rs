//! Hosts, their SA and their fabric, and the wiring between them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use engine::sa_client::{MadAddress, Packet};
use engine::{Action, Admission, Need, Order, Outcome, RouteError, TransactionId, Verdict};
use fastrand::Rng;
use tables::{Heap, Kind, Lifetime, PathTable};
use wire::mad::{MadHeader, SaReply, SaRequest};
use wire::{Gid, Moment, PathQuery, PathRecord};

use crate::fabric::Fabric;
use crate::kernel::{Asker, Kernels, PendingQuery, SENDS};
use crate::library::{Process, View};
use crate::sa::{self, SaModel, SaTraits};
use crate::service::{HostService, RULES};
use crate::timeline::{Driver, Happening, Incident, Rank, Sender, Timeline};

const PROBE_TIME: Duration = Duration::from_micros(50);
const HELPER_DELAY: Duration = Duration::from_millis(50);
const PRIVATE_TIMEOUT: Duration = Duration::from_secs(200);
const IPOIB_TIMEOUT: Duration = Duration::from_secs(1);
const KERNELS_PATIENCE: Duration = Duration::from_secs(2);
/// ibacm's defaults, with OpenSM's subnet timeout added.
const IBACM_INTERVAL: Duration = Duration::from_secs(3);
const IBACM_SENDS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Stock,
    /// One query at a time for each host, while its callers block. It keeps each answer.
    Ibacm,
    Library,
    /// With the library too.
    Service,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub seed: u64,
    pub nodes: usize,
    /// The first so many nodes are simulated.
    pub hosts: usize,
    pub contender: Contender,
    pub sa: SaTraits,
}

/// One call of `rdma_resolve_route`. Times are from the start of the run.
#[derive(Debug)]
pub struct IdLog {
    pub rank: Rank,
    pub peer: usize,
    pub asked: Duration,
    pub timeout: Duration,
    pub events: Vec<(Duration, Result<PathRecord, RouteError>)>,
}

struct Host {
    table: PathTable,
    processes: BTreeMap<usize, Process>,
    service: Option<HostService>,
    /// The kernel's queries that it has, by number. It is asking for the first.
    ibacm_queue: VecDeque<(u64, PathQuery)>,
    ibacm_paths: BTreeMap<Gid, PathRecord>,
}

pub struct World {
    contender: Contender,
    timeline: Timeline,
    kernels: Kernels,
    hosts: Vec<Host>,
    pub fabric: Fabric,
    pub sa: SaModel,
    pub ids: Vec<IdLog>,
    pub probes: u64,
}

impl World {
    pub fn new(setup: Setup) -> Self {
        let (mut random, timeline) = (Rng::with_seed(setup.seed), Timeline::new());
        let host = |host| Host {
            table: PathTable::new(Heap::leaked(), Kind::User).expect("the heap has room"),
            processes: BTreeMap::new(),
            service: (setup.contender == Contender::Service)
                .then(|| HostService::new(host, random.fork(), timeline.now)),
            ibacm_queue: VecDeque::new(),
            ibacm_paths: BTreeMap::new(),
        };
        let mut world = Self {
            contender: setup.contender,
            hosts: (0..setup.hosts).map(host).collect(),
            timeline,
            kernels: Kernels::default(),
            fabric: Fabric::new(setup.nodes),
            sa: SaModel::new(setup.sa, random),
            ids: Vec::new(),
            probes: 0,
        };
        (0..setup.hosts).for_each(|host| world.serve(host));
        world
    }

    pub fn elapsed(&self) -> Duration {
        self.timeline.now.since(Timeline::START)
    }

    pub fn after(&mut self, span: Duration, incident: Incident) {
        self.timeline.after(span, Happening::Outside(incident));
    }

    pub fn run_for(&mut self, span: Duration) {
        let end = self.timeline.now + span;
        while let Some(happening) = self.timeline.next_before(end) {
            match happening {
                Happening::Outside(incident) => self.take_incident(incident),
                Happening::Served(sender, mad) => self.take_reply(sender, sa::answer(&self.fabric, mad)),
                Happening::Resend(number) => self.send(number),
                Happening::Wake(driver) => self.wake(driver),
                Happening::Report(driver, transaction, outcome) => self.report(driver, transaction, outcome),
            }
        }
    }

    pub fn is_dead(&self, rank: Rank) -> bool {
        self.hosts[rank.0].processes.get(&rank.1).is_some_and(|process| process.is_dead)
    }

    /// Whether a new process on this host would get the peer's true path with no query.
    pub fn is_served(&self, host: usize, peer: usize) -> bool {
        let (Some(service), key, now) = (&self.hosts[host].service, Fabric::key(host, peer), self.timeline.now) else {
            return false;
        };
        let evidence =
            engine::Evidence { own: &self.hosts[host].table, system: Some(service.beat(now)), ..service.evidence() };
        let (Verdict::Probe(path) | Verdict::Use(engine::Usable { record: path, .. })) =
            evidence.judge(&key, Need::Connection, now, now)
        else {
            return false;
        };
        self.fabric.path(key.query().template()).is_some_and(|truth| truth.essentials() == path.essentials())
    }

    fn take_incident(&mut self, incident: Incident) {
        match incident {
            Incident::Route { rank, peer, timeout } => self.resolve(rank, peer, timeout),
            Incident::Arp { host, peer } => {
                self.ask_kernel(host, Asker::Ipoib, PathQuery::general(Fabric::key(host, peer).ends), IPOIB_TIMEOUT)
            }
            Incident::Kill(rank) => self.process(rank).0.is_dead = true,
            Incident::Stop(rank) => self.process(rank).0.is_stopped = true,
            Incident::Resume(rank) => {
                // Its program may run before its helper does.
                let wakes_at = self.timeline.now + HELPER_DELAY;
                let process = self.process(rank).0;
                (process.is_stopped, process.wakes_at) = (false, wakes_at);
                self.timeline.at(wakes_at, Happening::Wake(Driver::Library(rank)));
            }
            Incident::Reroute | Incident::Failover => {
                self.fabric.generation += u32::from(matches!(incident, Incident::Reroute));
                (0..self.hosts.len()).for_each(|host| self.raise_port_event(host));
            }
            Incident::MovePeer(peer) => {
                self.fabric.top_lid += 1;
                self.fabric.nodes[peer].lid = self.fabric.top_lid;
            }
            Incident::PeerIsUp(peer, is_up) => self.fabric.nodes[peer].is_up = is_up,
            Incident::SaIsUp(is_up) => self.sa.is_up = is_up,
        }
    }

    fn raise_port_event(&mut self, host: usize) {
        if let Some(service) = self.hosts[host].service.take() {
            let (service, unanswered) = service.reopen(host, self.timeline.now);
            self.hosts[host].service = Some(service);
            unanswered.into_iter().for_each(|number| self.send(number));
            self.serve(host);
        }
        for number in self.hosts[host].processes.keys().copied().collect::<Vec<_>>() {
            self.process(Rank(host, number)).0.deliver_port_event();
            self.advance(Rank(host, number));
        }
    }

    fn wake(&mut self, driver: Driver) {
        let now = self.timeline.now;
        let wakes_at = match driver {
            Driver::Library(rank) => &mut self.process(rank).0.wakes_at,
            Driver::Service(host) => &mut self.hosts[host].service.as_mut().expect("it woke before").wakes_at,
        };
        if *wakes_at <= now {
            *wakes_at = Moment::NEVER;
            match driver {
                Driver::Library(rank) => self.advance(rank),
                Driver::Service(host) => self.serve(host),
            }
        }
    }

    fn report(&mut self, driver: Driver, transaction: TransactionId, outcome: Outcome) {
        match driver {
            Driver::Library(rank) => {
                self.process(rank).0.deliver(transaction, outcome);
                self.advance(rank);
            }
            Driver::Service(host) => {
                let service = self.hosts[host].service.as_mut().expect("it sent the probe");
                service.server.report(&service.evidence(), transaction, outcome, self.timeline.now);
                self.serve(host);
            }
        }
    }

    fn probe(&mut self, driver: Driver, transaction: TransactionId, path: &PathRecord) {
        self.probes += 1;
        self.timeline.after(Duration::ZERO, Happening::Report(driver, transaction, Outcome::Left));
        if self.fabric.reaches(path) {
            self.timeline.after(PROBE_TIME, Happening::Report(driver, transaction, Outcome::Confirmed));
        }
    }

    fn end_id(&mut self, id: usize, result: Result<PathRecord, RouteError>) {
        let event = (self.elapsed(), result);
        self.ids[id].events.push(event);
    }

    // Programs, and the library in them.

    fn process(&mut self, rank: Rank) -> (&mut Process, View<'_>) {
        let (Host { table, processes, service, .. }, now) = (&mut self.hosts[rank.0], self.timeline.now);
        let view = View { user: table, system: service.as_ref().map(|service| service.beat(now)), rules: &RULES, now };
        (processes.entry(rank.1).or_insert_with(|| Process::new(rank.1 as u64)), view)
    }

    fn resolve(&mut self, rank: Rank, peer: usize, timeout: Duration) {
        let (id, host, key) = (self.ids.len(), rank.0, Fabric::key(rank.0, peer));
        if !self.process(rank).0.is_running() {
            return;
        }
        self.ids.push(IdLog { rank, peer, asked: self.elapsed(), timeout, events: Vec::new() });
        match self.contender {
            Contender::Stock | Contender::Ibacm => self.ask_kernel(host, Asker::Id(id), key.query(), timeout),
            Contender::Library | Contender::Service => {
                let (process, view) = self.process(rank);
                match process.request(view, id, key, timeout) {
                    Admission::Hit(usable) => self.end_id(id, Ok(*usable.record)),
                    Admission::OwnQuery(transaction) => {
                        self.ask_kernel(host, Asker::Transaction(rank, transaction, Some(id)), key.query(), timeout)
                    }
                    Admission::Held => {}
                }
                self.act(rank);
            }
        }
    }

    fn advance(&mut self, rank: Rank) {
        let (process, view) = self.process(rank);
        if process.is_running() {
            process.advance(view);
            self.act(rank);
        }
    }

    fn act(&mut self, rank: Rank) {
        while let Some(action) = self.process(rank).0.next_action() {
            match action {
                Action::Ask(transaction, key, ()) => {
                    self.ask_kernel(rank.0, Asker::Transaction(rank, transaction, None), key.query(), PRIVATE_TIMEOUT)
                }
                Action::Probe(transaction, _, path) => self.probe(Driver::Library(rank), transaction, &path),
                Action::Cancel(transaction) => self.kernels.cancel(rank, transaction),
                Action::Answer(id, answer) => self.end_id(id, answer.map(|usable| *usable.record)),
                Action::Count(_) => {}
            }
        }
        let process = self.hosts[rank.0].processes.get_mut(&rank.1).expect("it has just acted");
        let due_at = process.due_at();
        self.timeline.wake(Driver::Library(rank), &mut process.wakes_at, due_at);
    }

    // The kernel, and those whom it asks.

    fn ask_kernel(&mut self, host: usize, asker: Asker, query: PathQuery, timeout: Duration) {
        let number =
            self.kernels.begin(PendingQuery { host, asker, query, interval: timeout / (SENDS - 1), sends_left: SENDS });
        if self.contender == Contender::Ibacm {
            // Programs block for as long as it takes, but the kernel's patience ends.
            if asker == Asker::Ipoib {
                self.timeline.after(KERNELS_PATIENCE, Happening::Resend(number));
            }
            self.hosts[host].ibacm_queue.push_back((number, query));
            return if self.hosts[host].ibacm_queue.len() == 1 {
                self.run_ibacm(host)
            };
        }
        let Some(service) = &mut self.hosts[host].service else { return self.send(number) };
        service.beat(self.timeline.now);
        service.server.request(&service.evidence(), number, query, self.timeline.now);
        self.timeline.wake(Driver::Service(host), &mut service.wakes_at, self.timeline.now);
    }

    fn send(&mut self, number: u64) {
        match self.kernels.pending.get_mut(&number) {
            None => {}
            Some(PendingQuery { sends_left: 0, .. }) => self.end_query(number, Err(RouteError::Silent)),
            Some(pending) => {
                pending.sends_left -= 1;
                self.timeline.after(pending.interval, Happening::Resend(number));
                self.sa.receive(
                    &mut self.timeline,
                    &self.fabric,
                    Sender::Kernel(number),
                    SaRequest::Path(pending.query).encode(0),
                );
            }
        }
    }

    fn take_reply(&mut self, sender: Sender, mad: Vec<u8>) {
        match sender {
            Sender::Kernel(number) => {
                let is_refusal = MadHeader::parse(&mad).is_some_and(|header| header.status.get() != 0);
                self.end_query(number, SaReply(mad).path().filter(|_| !is_refusal).ok_or(RouteError::NoPath));
            }
            Sender::Service(host) => {
                let (service, now) =
                    (self.hosts[host].service.as_mut().expect("it sent the request"), self.timeline.now);
                if let Some(event) =
                    service.client.receive(Packet { address: MadAddress::default(), mad, timed_out: false }, now)
                {
                    service.server.hear(&service.evidence(), event, now);
                }
                self.serve(host);
            }
        }
    }

    fn end_query(&mut self, number: u64, result: Result<PathRecord, RouteError>) {
        let Some(PendingQuery { host, asker, .. }) = self.kernels.pending.remove(&number) else { return };
        match asker {
            Asker::Id(id) => self.end_id(id, result),
            Asker::Transaction(rank, transaction, id) => {
                id.into_iter().for_each(|id| self.end_id(id, result));
                let outcome = match result {
                    Ok(path) => Outcome::Path(path, Lifetime::Ttl),
                    Err(RouteError::NoPath) => Outcome::NoPath,
                    Err(_) => Outcome::Lost,
                };
                self.timeline.after(Duration::ZERO, Happening::Report(Driver::Library(rank), transaction, outcome));
            }
            Asker::Ipoib => {}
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
                let number = self.kernels.begin(PendingQuery {
                    host,
                    asker: Asker::Ibacm,
                    query,
                    interval: IBACM_INTERVAL,
                    sends_left: IBACM_SENDS,
                });
                return self.send(number);
            };
            self.hosts[host].ibacm_queue.pop_front();
            self.end_query(first, Ok(path));
        }
    }

    /// One round of a host's service.
    fn serve(&mut self, host: usize) {
        let (Some(service), now) = (&mut self.hosts[host].service, self.timeline.now) else { return };
        let evidence = service.evidence();
        service.beat(now);
        service.client.expire(now).into_iter().for_each(|event| service.server.hear(&evidence, event, now));
        service.server.step(&evidence, &mut service.client, now);
        let orders: Vec<_> =
            std::iter::from_fn(|| service.server.next_order(&evidence, &mut service.client, now)).collect();
        while let Some((packet, _)) = service.client.next_to_send(now) {
            self.sa.receive(&mut self.timeline, &self.fabric, Sender::Service(host), packet.mad);
        }
        self.timeline.wake(
            Driver::Service(host),
            &mut service.wakes_at,
            service.server.due_at().min(service.client.next_due()),
        );
        for order in orders {
            match order {
                Order::Probe(transaction, _, path) => self.probe(Driver::Service(host), transaction, &path),
                Order::Reply(number, Some(path)) => self.end_query(number, Ok(*path)),
                Order::Reply(number, None) => self.send(number),
                Order::Cancel(_) => {}
            }
        }
    }
}
