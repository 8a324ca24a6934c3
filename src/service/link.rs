//! Serving one port for as long as its LID, partitions and SM stay the same: the engine's driver
//! between the kernel's queries and the SA.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::couriers::Couriers;
use drivers::kernel_queries::KernelQuery;
use drivers::port::Port;
use drivers::sa_session::Session;
use drivers::sys::descriptor::wait;
use drivers::verbs::PortEvents;
use engine::keeper::{Keeper, Pacer, PortFacts, TRAPS};
use engine::sa_client::{SaError, SaEvent};
use engine::{Action, Engine, ErrandId, Need, Outcome, Plea, Verdict};
use tables::counters::Counter;
use wire::mad::{SaReply, SaRequest};
use wire::{Endpoints, Moment, PathKey, PathQuery};

use crate::Shared;

/// The kernel does not say how long its caller would wait, so this is librdmacm's usual timeout. Once
/// the SA has been silent for that long, the kernel is left to ask for itself.
const TIMEOUT: Duration = Duration::from_secs(2);
const MOST_HELD: usize = 16_384;

/// A query of the kernel's that waits for its answer.
struct HeldQuery {
    query: KernelQuery,
    key: PathKey,
    since: Moment,
    is_miss: bool,
}

pub struct Link {
    session: Session,
    couriers: Couriers,
    pub keeper: Keeper,
    /// Its waiters are numbered as they come.
    engine: Engine<u64, ()>,
    held: BTreeMap<u64, HeldQuery>,
    arrivals: u64,
    asked: BTreeMap<ErrandId, PathKey>,
}

impl Link {
    pub fn open(port: &Port, events: &PortEvents, shared: &Shared, pacer: Pacer) -> io::Result<Self> {
        let subnet = port.subnet().ok_or_else(|| io::Error::other(format!("the port is {}", port.state())))?;
        let (session, mut couriers) = (Session::open(port, events, true)?, Couriers::default());
        couriers.open_channel();
        if !couriers.channel_is_usable() {
            log::warn!("{port}: cannot open rdma_cm to probe peers, so the SA has to confirm each path");
        }
        let pkeys = port.pkeys().filter(|&pkey| port.membership(pkey) == Some(pkey));
        let facts = PortFacts {
            name: port.to_string(),
            gid: port.gids().next().unwrap_or_default(),
            subnet,
            partitions: pkeys.filter_map(|pkey| Some((pkey, port.attachment(pkey)?))).collect(),
            hears_traps: session.hears_traps(),
        };
        let keeper = Keeper::new(facts, pacer, &shared.table, clock::now());
        Ok(Self {
            session,
            couriers,
            keeper,
            engine: Engine::new(0),
            held: BTreeMap::new(),
            arrivals: 0,
            asked: BTreeMap::new(),
        })
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.couriers.fds().chain([self.session.fd()])
    }

    pub fn next_due(&self) -> Moment {
        self.session.client.next_due().min(self.keeper.next_due()).min(self.engine.due_at())
    }

    pub fn held_since(&self) -> Option<Moment> {
        self.held.values().next().map(|held| held.since)
    }

    pub fn serve(&mut self, shared: &Shared) -> io::Result<()> {
        for event in self.session.pump()? {
            let now = clock::now();
            match event {
                SaEvent::Trap(notice) => self.keeper.hear_trap(&shared.table, &notice, now),
                SaEvent::Done { errand: Some(errand), result, .. } => self.take_path(shared, errand, result, now),
                SaEvent::Done { request, asked_at, result, .. } => {
                    if self.keeper.hear(&shared.table, request, asked_at, result, now) {
                        self.engine.table_changed(now);
                    }
                    if request == SaRequest::ClassPortInfo {
                        self.follow_qos(shared, now);
                    }
                }
            }
        }
        // A channel that was lost has been opened again, and has no other ids.
        let _ = self.couriers.poll();
        self.act(shared);
        let now = clock::now();
        if self.keeper.awaits_table(now) {
            self.engine.await_table(&shared.evidence(), self.keeper.gid(), now);
        }
        self.engine.step(&shared.evidence(), now);
        self.act(shared);
        while let Some(request) = self.keeper.take_due(&shared.table, now) {
            self.session.client.submit(request, None);
        }
        Ok(())
    }

    /// Replies to the kernel at once, or when the peer or the SA has.
    pub fn answer(&mut self, shared: &Shared, query: KernelQuery) {
        let key = query.wanted.as_ref().and_then(|wanted| self.keeper.key(wanted.query));
        let (Some(key), now) = (key.filter(|_| self.held.len() < MOST_HELD), clock::now()) else {
            return shared.kernel.reply(&query, None);
        };
        let is_miss = matches!(shared.evidence().judge(&key, Need::Connection, now, now), Verdict::Ask);
        if is_miss {
            self.keeper.note_miss(&key, now);
        }
        self.arrivals += 1;
        self.held.insert(self.arrivals, HeldQuery { query, key, since: now, is_miss });
        self.engine.wait(&shared.evidence(), self.arrivals, key, (), plea(now), now);
        self.act(shared);
    }

    /// A user says that a connection failed. The path stays in use until the SA has spoken.
    pub fn check(&mut self, shared: &Shared, ends: Endpoints) {
        if let Some(key) = self.keeper.key(PathQuery::general(ends)).filter(|key| shared.table.get(key).is_some()) {
            self.engine.refresh(&shared.evidence(), key, (), clock::now());
        }
    }

    pub fn close(mut self, shared: &Shared) -> Pacer {
        let now = clock::now();
        self.keeper.doubt(&shared.table, now);
        drop(self.engine.abandon(&shared.evidence(), now));
        self.held.values().for_each(|held| shared.kernel.reply(&held.query, None));
        self.keeper.pacer
    }

    /// Otherwise the SM would go on sending reports that nobody acknowledges.
    pub fn unsubscribe(&mut self) {
        self.session.client.clear();
        for request in TRAPS.map(SaRequest::Unsubscribe).into_iter().filter(|_| self.keeper.is_subscribed()) {
            self.session.client.submit(request, None);
        }
        let deadline = clock::now() + Duration::from_millis(500);
        while self.session.pump().is_ok() && self.session.client.next_due() != Moment::NEVER && clock::now() < deadline
        {
            wait(&[self.session.fd()], deadline.since(clock::now()));
        }
    }

    fn take_path(&mut self, shared: &Shared, errand: ErrandId, result: Result<SaReply, SaError>, now: Moment) {
        let Some(key) = self.asked.remove(&errand) else { return };
        let outcome = match result.map(|reply| reply.path()) {
            Ok(Some(path)) => Outcome::Path(path, self.keeper.term_of_miss(&shared.table, &key, &path, now)),
            Err(SaError::Refused(_)) => Outcome::NoPath,
            _ => Outcome::Lost,
        };
        if self.keeper.awaits_table(now) {
            self.engine.await_table(&shared.evidence(), self.keeper.gid(), now);
        }
        self.engine.report(&shared.evidence(), errand, outcome, now);
    }

    /// Whether QoS is on decides which queries share a key.
    fn follow_qos(&mut self, shared: &Shared, now: Moment) {
        for (&number, held) in &mut self.held {
            let key = held.query.wanted.as_ref().and_then(|wanted| self.keeper.key(wanted.query));
            if key != Some(held.key) {
                self.engine.withdraw(number);
                held.key = key.unwrap_or(held.key);
                match key {
                    Some(key) => self.engine.wait(&shared.evidence(), number, key, (), plea(held.since), now),
                    None => held.query.wanted = None,
                }
            }
        }
        self.held
            .extract_if(.., |_, held| held.query.wanted.is_none())
            .for_each(|(_, held)| shared.kernel.reply(&held.query, None));
    }

    fn act(&mut self, shared: &Shared) {
        let counters = shared.table.counters();
        loop {
            for (errand, outcome) in self.couriers.take_outcomes() {
                self.engine.report(&shared.evidence(), errand, outcome, clock::now());
            }
            match self.engine.next_action() {
                None => return,
                Some(Action::Ask(errand, key, ())) => {
                    self.asked.insert(errand, key);
                    self.session.client.submit(SaRequest::Path(key.query()), Some(errand));
                }
                Some(Action::Probe(errand, key, path)) => self.couriers.probe(errand, key.ends, path),
                Some(Action::Cancel(errand)) => {
                    self.asked.remove(&errand);
                    self.session.client.cancel(errand);
                    self.couriers.cancel(errand);
                }
                Some(Action::Answer(number, answer)) => {
                    let Some(held) = self.held.remove(&number) else { continue };
                    shared.kernel.reply(&held.query, answer.ok().map(|usable| usable.record));
                    let is_from_table = answer.is_ok_and(|usable| usable.table.is_some());
                    let is_hit = is_from_table && !held.is_miss;
                    counters.add(if is_hit { Counter::RouteHits } else { Counter::RouteMisses }, 1);
                    counters.add(Counter::Coalesced, (is_from_table && held.is_miss).into());
                }
                Some(Action::Count(counter)) => counters.add(counter, 1),
            }
        }
    }
}

fn plea(since: Moment) -> Plea {
    Plea { need: Need::Connection, since, timeout: TIMEOUT, is_urgent: true }
}
