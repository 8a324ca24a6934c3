//! Hosts, their SA and their fabric, and what programs and the outside do to them.

use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use engine::{Action, Admission, Need, Outcome, RouteError, TransactionId, Verdict};
use fastrand::Rng;
use tables::{Heap, Kind, PathTable};
use wire::{Gid, Moment, PathQuery, PathRecord};

use crate::fabric::Fabric;
use crate::kernel::{Asker, KernelKind, Kernels};
use crate::library::{Process, View};
use crate::sa::{self, SaModel, SaTraits};
use crate::service::{HostService, RULES};
use crate::timeline::{Driver, Happening, Incident, Rank, Timeline};

const PROBE_TIME: Duration = Duration::from_micros(50);
const HELPER_DELAY: Duration = Duration::from_millis(50);
const PRIVATE_TIMEOUT: Duration = Duration::from_secs(200);
const IPOIB_TIMEOUT: Duration = Duration::from_secs(1);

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

/// One call of `rdma_resolve_route`. Times are from the start of the run.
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
    table: LazyCell<PathTable>,
    pub(crate) processes: BTreeMap<usize, Process>,
    pub(crate) service: Option<HostService>,
    /// The kernel's queries that it has, by number. It is asking for the first.
    pub(crate) ibacm_queue: VecDeque<(u64, PathQuery)>,
    pub(crate) ibacm_paths: BTreeMap<Gid, PathRecord>,
}

pub struct World {
    pub(crate) contender: Contender,
    pub(crate) timeline: Timeline,
    pub(crate) kernels: Kernels,
    pub(crate) hosts: Vec<Host>,
    /// The kernel's numbers for the libraries' queries.
    private_ids: BTreeMap<(Rank, TransactionId), u64>,
    /// How many ids have had no event.
    pub(crate) unanswered: usize,
    pub fabric: Fabric,
    pub sa: SaModel,
    pub ids: Vec<IdLog>,
    pub probes: u64,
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
                self.ask_kernel(host, Asker::Ipoib, PathQuery::general(Fabric::key(host, peer).ends), IPOIB_TIMEOUT);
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
        if self.fabric.reaches(path) {
            self.timeline.after(PROBE_TIME, Happening::Report(driver, transaction, Outcome::Confirmed));
        }
    }

    pub(crate) fn end_id(&mut self, id: usize, result: Result<PathRecord, RouteError>) {
        let event = (self.elapsed(), result);
        self.unanswered -= usize::from(self.ids[id].events.is_empty());
        self.ids[id].events.push(event);
    }

    fn process(&mut self, rank: Rank) -> (&mut Process, View<'_>) {
        let (Host { table, processes, service, .. }, now) = (&mut self.hosts[rank.0], self.timeline.now);
        let view = View { user: table, system: service.as_ref().map(|service| service.beat(now)), rules: &RULES, now };
        (processes.entry(rank.1).or_insert_with(|| Process::new(rank.1 as u64)), view)
    }

    fn resolve(&mut self, rank: Rank, peer: usize, timeout: Duration) {
        let (id, host, key) = (self.ids.len(), rank.0, Fabric::key(rank.0, peer));
        if self.hosts[host].processes.get(&rank.1).is_some_and(|process| !process.is_running()) {
            return;
        }
        self.ids.push(IdLog { rank, peer, asked: self.elapsed(), timeout, events: Vec::new() });
        self.unanswered += 1;
        match self.contender {
            Contender::Stock | Contender::Ibacm => drop(self.ask_kernel(host, Asker::Id(id), key.query(), timeout)),
            Contender::Library | Contender::Service => {
                let (process, view) = self.process(rank);
                match process.request(view, id, key, timeout) {
                    Admission::Hit(usable) => self.end_id(id, Ok(*usable.record)),
                    Admission::OwnQuery(query) => self.ask_itself(id, query),
                    Admission::Held => {}
                }
                self.act(rank);
            }
        }
    }

    fn ask_itself(&mut self, id: usize, query: TransactionId) {
        let IdLog { rank, peer, timeout, .. } = self.ids[id];
        self.ask_kernel(rank.0, Asker::Library(rank, query, Some(id)), Fabric::key(rank.0, peer).query(), timeout);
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
                Action::Ask(query, key, ()) => {
                    let number =
                        self.ask_kernel(rank.0, Asker::Library(rank, query, None), key.query(), PRIVATE_TIMEOUT);
                    self.private_ids.insert((rank, query), number);
                    self.timeline.after(Duration::ZERO, Happening::Report(Driver::Library(rank), query, Outcome::Left));
                }
                Action::AskItself(query, id) => self.ask_itself(id, query),
                Action::Probe(probe, _, path) => self.probe(Driver::Library(rank), probe, &path),
                Action::Hurry(timeout) => {
                    if let Some(service) = &mut self.hosts[rank.0].service {
                        service.server.hurry(timeout, self.timeline.now);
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
        let process = self.hosts[rank.0].processes.get_mut(&rank.1).expect("it has just acted");
        let due_at = process.due_at();
        self.timeline.wake(Driver::Library(rank), &mut process.wakes_at, due_at);
    }
}
