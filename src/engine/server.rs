//! What the service decides for one port: it joins the kernel's queries, the [`Engine`] and the [`Keeper`].

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tables::Term;
use tables::counters::Counter;
use wire::mad::{SaReply, SaRequest};
use wire::{CheckedPath, Endpoints, Moment, PathKey, PathQuery};

use crate::keeper::{Keeper, Pacer};
use crate::sa_client::{SaClient, SaError, SaEvent};
use crate::{Action, Engine, ErrandId, Evidence, Need, Outcome, Plea, Verdict};

/// The kernel does not say how long its caller would wait, so this is librdmacm's usual timeout. Once
/// the SA has been silent for that long, the kernel is left to ask for itself.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How long the kernel waits for the service's reply before it asks the SA itself. That covers a backlog of
/// 200 peers at 50 replies a second. It also bounds what a hung service costs a route, and how long a process
/// with pending routes takes to exit. Changing it moves the deadlines of waiting queries, cancelled ones
/// included, so it is set only when the service starts and stops.
pub const LONGEST_HOLD: Duration = Duration::from_secs(5);
const MOST_HELD: usize = 16_384;

/// `Q` stands for one of the kernel's queries.
pub enum Order<Q> {
    Probe(ErrandId, Endpoints, CheckedPath),
    Cancel(ErrandId),
    /// Without a path, the kernel asks the SA itself.
    Reply(Q, Option<CheckedPath>),
}

struct HeldQuery<Q> {
    asker: Q,
    query: PathQuery,
    key: PathKey,
    since: Moment,
    is_miss: bool,
}

pub struct Server<Q> {
    pub keeper: Keeper,
    /// Its waiters are numbered as they come.
    engine: Engine<u64, ()>,
    held: BTreeMap<u64, HeldQuery<Q>>,
    arrivals: u64,
    asked: BTreeMap<ErrandId, PathKey>,
    declined: VecDeque<Q>,
}

impl<Q> Server<Q> {
    pub fn new(keeper: Keeper) -> Self {
        let (held, asked, declined) = Default::default();
        Self { keeper, engine: Engine::new(0), held, arrivals: 0, asked, declined }
    }

    pub fn due_at(&self) -> Moment {
        self.keeper.next_due().min(self.engine.due_at())
    }

    /// The asker gets one reply: at once, or when the peer or the SA has given one.
    pub fn answer(&mut self, evidence: &Evidence, asker: Q, query: PathQuery, now: Moment) {
        let Some(key) = self.keeper.key(query).filter(|_| self.held.len() < MOST_HELD) else {
            return self.declined.push_back(asker);
        };
        let is_miss = matches!(evidence.judge(&key, Need::Connection, now, now), Verdict::Ask);
        if is_miss {
            self.keeper.note_miss(&key, now);
        }
        self.arrivals += 1;
        self.held.insert(self.arrivals, HeldQuery { asker, query, key, since: now, is_miss });
        self.engine.wait(evidence, self.arrivals, key, (), plea(now), now);
    }

    /// A user says that a connection failed. The path stays in use until the SA has spoken.
    pub fn check(&mut self, evidence: &Evidence, ends: Endpoints, now: Moment) {
        if let Some(key) = self.keeper.key(PathQuery::general(ends)).filter(|key| evidence.own.get(key).is_some()) {
            self.engine.refresh(evidence, key, (), now);
        }
    }

    pub fn hear(&mut self, evidence: &Evidence, event: SaEvent, now: Moment) {
        match event {
            SaEvent::Trap(notice) => self.keeper.hear_trap(evidence.own, &notice, now),
            SaEvent::Done { errand: Some(errand), result, .. } => self.take_path(evidence, errand, result, now),
            SaEvent::Done { request, asked_at, result, .. } => {
                if self.keeper.hear(evidence.own, request, asked_at, result, now) {
                    self.engine.table_changed(now);
                }
                if request == SaRequest::ClassPortInfo {
                    self.follow_qos(evidence, now);
                }
            }
        }
    }

    /// Takes what became of a probe.
    pub fn report(&mut self, evidence: &Evidence, errand: ErrandId, outcome: Outcome, now: Moment) {
        self.engine.report(evidence, errand, outcome, now);
    }

    pub fn step(&mut self, evidence: &Evidence, sa: &mut SaClient, now: Moment) {
        self.drop_expired(now);
        self.pause_for_table(evidence, now);
        self.engine.step(evidence, now);
        while let Some(request) = self.keeper.take_due(evidence.own, now) {
            sa.submit(request, None);
        }
    }

    /// What is for the SA goes to its client instead.
    pub fn next_order(&mut self, evidence: &Evidence, sa: &mut SaClient) -> Option<Order<Q>> {
        let counters = evidence.own.counters();
        while let Some(action) = self.engine.next_action() {
            match action {
                Action::Ask(errand, key, ()) => {
                    self.asked.insert(errand, key);
                    sa.submit(SaRequest::Path(key.query()), Some(errand));
                }
                Action::Probe(errand, key, path) => return Some(Order::Probe(errand, key.ends, path)),
                Action::Cancel(errand) if self.asked.remove(&errand).is_some() => sa.cancel(errand),
                Action::Cancel(errand) => return Some(Order::Cancel(errand)),
                Action::Answer(number, answer) => {
                    let Some(held) = self.held.remove(&number) else { continue };
                    let is_from_table = answer.is_ok_and(|usable| usable.table.is_some());
                    let is_hit = is_from_table && !held.is_miss;
                    counters.add(if is_hit { Counter::RouteHits } else { Counter::RouteMisses }, 1);
                    counters.add(Counter::Coalesced, (is_from_table && held.is_miss).into());
                    return Some(Order::Reply(held.asker, answer.ok().map(|usable| usable.record)));
                }
                Action::Count(counter) => counters.add(counter, 1),
            }
        }
        self.declined.pop_front().map(|asker| Order::Reply(asker, None))
    }

    /// Call when the port changes. Returns what outlives that, and who has had no reply.
    pub fn close(mut self, evidence: &Evidence, now: Moment) -> (Pacer, impl Iterator<Item = Q> + use<Q>) {
        self.keeper.doubt(evidence.own, now);
        drop(self.engine.abandon(evidence, now));
        (self.keeper.pacer, self.held.into_values().map(|held| held.asker).chain(self.declined))
    }

    /// The kernel has asked the SA itself about these, or their ids are gone.
    fn drop_expired(&mut self, now: Moment) {
        while let Some(oldest) = self.held.first_entry().filter(|oldest| now > oldest.get().since + LONGEST_HOLD) {
            self.engine.withdraw(*oldest.key());
            self.declined.push_back(oldest.remove().asker);
        }
    }

    fn pause_for_table(&mut self, evidence: &Evidence, now: Moment) {
        if self.keeper.awaits_table(now) {
            self.engine.await_table(evidence, self.keeper.gid(), now);
        }
    }

    fn take_path(&mut self, evidence: &Evidence, errand: ErrandId, result: Result<SaReply, SaError>, now: Moment) {
        let Some(key) = self.asked.remove(&errand) else { return };
        let outcome = match result.map(|reply| reply.path()) {
            Ok(Some(record)) => {
                let term = CheckedPath::new(record, &key)
                    .map_or(Term::Short, |path| self.keeper.term_of_miss(evidence.own, &key, &path, now));
                Outcome::Path(record, term)
            }
            Err(SaError::Refused(_)) => Outcome::NoPath,
            _ => Outcome::Lost,
        };
        self.pause_for_table(evidence, now);
        self.engine.report(evidence, errand, outcome, now);
    }

    /// Whether QoS is on decides which queries share a key.
    fn follow_qos(&mut self, evidence: &Evidence, now: Moment) {
        let outdated: Vec<_> =
            self.held.extract_if(.., |_, held| self.keeper.key(held.query) != Some(held.key)).collect();
        for (number, held) in outdated {
            self.engine.withdraw(number);
            match self.keeper.key(held.query) {
                Some(key) => {
                    self.engine.wait(evidence, number, key, (), plea(held.since), now);
                    self.held.insert(number, HeldQuery { key, ..held });
                }
                None => self.declined.push_back(held.asker),
            }
        }
    }
}

fn plea(since: Moment) -> Plea {
    Plea { need: Need::Connection, since, timeout: TIMEOUT, is_urgent: true }
}
