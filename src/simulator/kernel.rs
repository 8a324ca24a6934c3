//! The kernel's requests to the SA. It sends a path query up to eleven times, a tenth of its timeout apart, and
//! takes a reply to any of them. If someone listens, it asks there first.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use engine::{Timeout, TransactionId};
use wire::Moment;

use crate::timeline::Rank;

/// Debian's jiffy.
pub const TICK: Duration = Duration::from_millis(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelKind {
    /// Any number of requests may be in flight.
    Unlimited,
    /// A port has 16 places, as with OFED. The other requests wait, and their timeouts do not run.
    Capped,
}

/// Who has the kernel ask.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    Id(usize),
    /// A private id, or else the application's id that carries the query.
    Library(Rank, TransactionId, Option<usize>),
    /// For its reply to this peer's ARP request.
    Ipoib(usize),
    /// A private id that tests the SA.
    SaTest(Rank, TransactionId),
    Ibacm,
    /// By umad, with this transaction ID.
    Service(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The service or ibacm has it, or it has only just been made.
    NotPosted,
    Backlogged,
    InFlight,
}

pub struct Request {
    pub host: usize,
    pub asker: Asker,
    pub mad: Vec<u8>,
    pub interval: Duration,
    pub sends_left: u32,
    pub stage: Stage,
}

impl Request {
    pub fn with_resends(host: usize, asker: Asker, mad: Vec<u8>, timeout: Duration) -> Self {
        let interval = Timeout(timeout).resend_interval(TICK);
        Self { host, asker, mad, interval, sends_left: Timeout::TRIES, stage: Stage::NotPosted }
    }

    /// Timers fire on ticks.
    pub fn next_timer(&self, now: Moment) -> Moment {
        Moment(now.0 - now.0 % TICK.as_nanos() as u64) + self.interval
    }
}

#[derive(Default)]
struct Port {
    in_flight: usize,
    backlog: VecDeque<u64>,
}

/// Every host's, by number.
pub struct Kernels {
    places: usize,
    requests: BTreeMap<u64, Request>,
    ports: BTreeMap<usize, Port>,
    count: u64,
}

impl Kernels {
    pub fn new(kind: KernelKind) -> Self {
        let places = if kind == KernelKind::Capped { 16 } else { usize::MAX };
        Self { places, requests: BTreeMap::new(), ports: BTreeMap::new(), count: 0 }
    }

    pub fn add(&mut self, request: Request) -> u64 {
        self.count += 1;
        self.requests.insert(self.count, request);
        self.count
    }

    pub fn get(&mut self, number: u64) -> Option<&mut Request> {
        self.requests.get_mut(&number)
    }

    pub fn has_asker(&self, host: usize, asker: Asker) -> bool {
        self.requests.values().any(|request| request.host == host && request.asker == asker)
    }

    /// Queues a request for a place, unless it is past that. Returns its host.
    pub fn post(&mut self, number: u64) -> Option<usize> {
        let request = self.requests.get_mut(&number).filter(|request| request.stage == Stage::NotPosted)?;
        request.stage = Stage::Backlogged;
        self.ports.entry(request.host).or_default().backlog.push_back(number);
        Some(request.host)
    }

    /// The next of a host's requests that gets a place.
    pub fn next_to_send(&mut self, host: usize) -> Option<u64> {
        let port = self.ports.get_mut(&host).filter(|port| port.in_flight < self.places)?;
        let number =
            std::iter::from_fn(|| port.backlog.pop_front()).find(|number| self.requests.contains_key(number))?;
        port.in_flight += 1;
        self.requests.get_mut(&number)?.stage = Stage::InFlight;
        Some(number)
    }

    pub fn remove(&mut self, number: u64) -> Option<Request> {
        let request = self.requests.remove(&number)?;
        if request.stage == Stage::InFlight {
            self.ports.entry(request.host).or_default().in_flight -= 1;
        }
        Some(request)
    }
}
