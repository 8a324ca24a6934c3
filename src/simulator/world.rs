//! Hosts, their SA and their fabric, and what programs and the outside do to them.

use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use engine::upkeep::GivenMap;
use engine::{Need, Outcome, RouteError, TransactionId, Verdict};
use fastrand::Rng;
use tables::{Heap, Kind, PathTable};
use wire::{Gid, Moment, PathQuery, PathRecord};

use crate::fabric::Fabric;
use crate::kernel::{KernelKind, Kernels};
use crate::library::Process;
use crate::neighbours::Neighbours;
use crate::sa::{self, SaModel, SaTraits};
use crate::service::HostService;
use crate::speed::{Broadcasts, HostSpeed, ReceiveQueue};
use crate::timeline::{Driver, Happening, Incident, Rank, Timeline};

const HELPER_DELAY: Duration = Duration::from_millis(50);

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
    pub kernel: KernelKind,
}

/// One id, from `rdma_resolve_addr` to its route or error. Times are from the start of the run.
#[derive(Debug)]
pub struct IdLog {
    pub rank: Rank,
    pub peer: usize,
    pub asked: Duration,
    pub timeout: Duration,
    pub events: Vec<(Duration, Result<PathRecord, RouteError>)>,
}

pub(crate) struct Host {
    /// It is made on first use, since stock needs none.
    pub(crate) table: LazyCell<PathTable>,
    pub(crate) processes: BTreeMap<usize, Process>,
    pub(crate) service: Option<HostService>,
    /// The kernel's queries that it has, by number. It is asking for the first.
    pub(crate) ibacm_queue: VecDeque<(u64, PathQuery)>,
    pub(crate) ibacm_paths: BTreeMap<Gid, PathRecord>,
    pub(crate) neighbours: Neighbours,
    pub(crate) probes: ReceiveQueue,
}

pub struct World {
    pub(crate) contender: Contender,
    pub(crate) timeline: Timeline,
    pub(crate) kernels: Kernels,
    pub(crate) hosts: Vec<Host>,
    /// The kernel's numbers for the libraries' queries.
    pub(crate) private_ids: BTreeMap<(Rank, TransactionId), u64>,
    pub(crate) test_ids: BTreeMap<(Rank, TransactionId), u64>,
    pub(crate) broadcasts: Broadcasts,
    pub(crate) random: Rng,
    /// How many ids have had no event.
    pub(crate) unanswered: usize,
    pub fabric: Fabric,
    pub sa: SaModel,
    pub ids: Vec<IdLog>,
    pub probes: u64,
    pub arp_broadcasts: u64,
    pub speed: HostSpeed,
    /// How many hosts each simulated one stands for when it broadcasts.
    pub crowd: f64,
    /// Whether a peer's ARP reply takes as long as this host's own would. The lab's virtual nodes have no cache, service
    /// or cap on their queries, and take only the SA's time.
    pub peers_are_alike: bool,
}

impl World {
    pub fn new(setup: Setup) -> Self {
        let (mut random, timeline) = (Rng::with_seed(setup.seed), Timeline::new());
        let host = |host| Host {
            table: LazyCell::new(|| PathTable::new(Heap::leaked(), Kind::User).expect("the heap has room")),
            processes: BTreeMap::new(),
            service: (setup.contender == Contender::Service)
                .then(|| HostService::new(host, random.fork(), timeline.now)),
            ibacm_queue: VecDeque::new(),
            ibacm_paths: BTreeMap::new(),
            neighbours: Neighbours::default(),
            probes: ReceiveQueue::default(),
        };
        let mut world = Self {
            contender: setup.contender,
            hosts: (0..setup.hosts).map(host).collect(),
            timeline,
            kernels: Kernels::new(setup.kernel),
            private_ids: BTreeMap::new(),
            unanswered: 0,
            fabric: Fabric::new(setup.nodes),
            sa: SaModel::new(setup.sa, setup.seed),
            ids: Vec::new(),
            probes: 0,
            arp_broadcasts: 0,
            speed: HostSpeed::SERVER,
            crowd: 1.0,
            peers_are_alike: true,
            test_ids: BTreeMap::new(),
            broadcasts: Broadcasts::default(),
            random,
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
                Happening::Post(number) => self.post(number),
                Happening::Served(number, mad) => self.take_reply(number, sa::answer(&self.fabric, mad)),
                Happening::Resend(number) => self.send(number),
                Happening::Wake(driver) => self.wake(driver),
                Happening::Report(driver, transaction, outcome) => self.report(driver, transaction, outcome),
                Happening::Arp(host, peer, event) => self.take_arp_event(host, peer, event),
                Happening::Addressed(id) => self.resolve_route(id),
                Happening::Tested(rank, test, outcome) => {
                    self.process(rank).0.deliver_test(test, outcome);
                    self.advance(rank);
                }
            }
        }
    }

    /// Each host's service starts with nothing in its table, and with this map.
    pub fn reboot(&mut self, map: &GivenMap) {
        for host in 0..self.hosts.len() {
            let Some(old) = self.hosts[host].service.take() else { continue };
            let service = old.after_reboot(host, map, self.random.fork(), self.timeline.now);
            self.hosts[host].service = Some(service);
            self.serve(host);
        }
        // A survey lifts only doubts from before it, so no program may ask in the very instant of the start.
        self.run_for(Duration::from_micros(1));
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
            Incident::Route { rank, peer, timeout } => self.begin_id(rank, peer, timeout),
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
            Incident::SaStalls(span) => self.sa.stall(span, self.timeline.now),
        }
    }

    fn raise_port_event(&mut self, host: usize) {
        if let Some(service) = self.hosts[host].service.take() {
            let (service, unanswered) = service.reopen(host, self.timeline.now);
            self.hosts[host].service = Some(service);
            unanswered.into_iter().for_each(|number| self.post(number));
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

    pub(crate) fn probe(&mut self, driver: Driver, transaction: TransactionId, path: &PathRecord) {
        self.probes += 1;
        self.timeline.after(Duration::ZERO, Happening::Report(driver, transaction, Outcome::Left));
        let queue = &mut self.hosts[Fabric::node_of(path.sgid)].probes;
        if self.fabric.reaches(path)
            && let Some(at) = queue.take(self.speed.probe, ReceiveQueue::FOR_PROBES, self.timeline.now)
        {
            self.timeline.at(at, Happening::Report(driver, transaction, Outcome::Confirmed));
        }
    }

    pub(crate) fn end_id(&mut self, id: usize, result: Result<PathRecord, RouteError>) {
        let event = (self.elapsed(), result);
        self.unanswered -= usize::from(self.ids[id].events.is_empty());
        self.ids[id].events.push(event);
    }
}
