//! What the service decides for one port. It joins the kernel's queries, the [`RouteEngine`] and the [`Upkeep`].

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tables::Lifetime;
use wire::mad::{SaReply, SaRequest};
use wire::{CheckedPath, Endpoints, Moment, PathKey, PathQuery};

use crate::judge::Evidence;
use crate::routes::{Action, Admission, Caller, Outcome, RouteEngine, RouteRequest, TransactionId};
use crate::sa_client::{SaClient, SaError, SaEvent};
use crate::timeout::Timeout;
use crate::upkeep::{Pacer, Upkeep};

/// How long the kernel waits for the service's reply before it asks the SA itself. That covers a backlog of
/// 200 peers at 50 replies a second. It also bounds what a hung service costs a route, and how long a process
/// with pending routes takes to exit. Changing it moves the deadlines of waiting queries, cancelled ones
/// included, so it is set only when the service starts and stops.
pub const LONGEST_HOLD: Duration = Duration::from_secs(5);
const MOST_HELD: usize = 16_384;

/// What the service's driver is to do. `Q` stands for one of the kernel's queries.
#[derive(Debug, PartialEq, Eq)]
pub enum Order<Q> {
    Probe(TransactionId, Endpoints, CheckedPath),
    Cancel(TransactionId),
    /// Without a path, the kernel asks the SA itself.
    Reply(Q, Option<CheckedPath>),
}

struct HeldQuery<Q> {
    asker: Q,
    query: PathQuery,
    key: PathKey,
    since: Moment,
}

pub struct Server<Q> {
    pub upkeep: Upkeep,
    /// Its requests are numbered as they come.
    routes: RouteEngine<u64, ()>,
    held: BTreeMap<u64, HeldQuery<Q>>,
    arrivals: u64,
    /// The route engine's queries that the SA client has.
    asked: BTreeMap<TransactionId, PathKey>,
    replies: VecDeque<(Q, Option<CheckedPath>)>,
}

impl<Q> Server<Q> {
    pub fn new(upkeep: Upkeep) -> Self {
        let (held, asked, replies) = Default::default();
        Self { upkeep, routes: RouteEngine::new(0), held, arrivals: 0, asked, replies }
    }

    pub fn due_at(&self) -> Moment {
        self.upkeep.next_due().min(self.routes.due_at())
    }

    /// The asker gets one reply: at once, or when the peer or the SA has given one.
    pub fn request(&mut self, evidence: &Evidence, asker: Q, query: PathQuery, now: Moment) {
        if self.held.len() >= MOST_HELD {
            self.replies.push_back((asker, None));
        } else {
            self.arrivals += 1;
            self.admit(evidence, self.arrivals, (asker, query, now), now);
        }
    }

    /// A user says that a connection failed. The path stays in use until the SA has spoken.
    pub fn check(&mut self, evidence: &Evidence, ends: Endpoints, now: Moment) {
        if let Some(key) = self.upkeep.key(PathQuery::general(ends)).filter(|key| evidence.own.get(key).is_some()) {
            self.routes.refresh(evidence, key, (), now);
        }
    }

    pub fn hear(&mut self, evidence: &Evidence, event: SaEvent, now: Moment) {
        match event {
            SaEvent::Trap(notice) => self.upkeep.hear_trap(evidence.own, &notice, now),
            SaEvent::Done { query: Some(query), result, .. } => self.take_path(evidence, query, result, now),
            SaEvent::Done { request, asked_at, result, .. } => {
                if self.upkeep.hear(evidence.own, request, asked_at, result, now) {
                    self.routes.table_changed(now);
                }
                if request == SaRequest::ClassPortInfo {
                    self.follow_qos(evidence, now);
                }
            }
        }
    }

    /// Takes what became of a probe.
    pub fn report(&mut self, evidence: &Evidence, probe: TransactionId, outcome: Outcome, now: Moment) {
        self.routes.report(evidence, probe, outcome, now);
    }

    pub fn step(&mut self, evidence: &Evidence, sa: &mut SaClient, now: Moment) {
        self.drop_expired(now);
        self.pause_for_table(evidence, now);
        self.routes.step(evidence, now);
        while let Some(request) = self.upkeep.take_due(evidence.own, now) {
            sa.submit(request, None);
        }
    }

    /// What is for the SA goes to its client instead.
    pub fn next_order(&mut self, evidence: &Evidence, sa: &mut SaClient, now: Moment) -> Option<Order<Q>> {
        while let Some(action) = self.routes.next_action() {
            match action {
                Action::Ask(query, key, ()) => {
                    self.upkeep.note_miss(&key, now);
                    self.asked.insert(query, key);
                    sa.submit(SaRequest::Path(key.query()), Some(query));
                }
                Action::Probe(probe, key, path) => return Some(Order::Probe(probe, key.ends, path)),
                Action::Cancel(query) if self.asked.remove(&query).is_some() => sa.cancel(query),
                Action::Cancel(probe) => return Some(Order::Cancel(probe)),
                Action::Answer(number, answer) => {
                    if let Some(held) = self.held.remove(&number) {
                        return Some(Order::Reply(held.asker, answer.ok().map(|usable| usable.record)));
                    }
                }
                Action::Count(counter) => evidence.own.counters().add(counter, 1),
            }
        }
        self.replies.pop_front().map(|(asker, path)| Order::Reply(asker, path))
    }

    /// Call when the port changes. Returns what outlives that, and who has had no reply.
    pub fn close(mut self, evidence: &Evidence, now: Moment) -> (Pacer, impl Iterator<Item = Q> + use<Q>) {
        self.upkeep.doubt(evidence.own, now);
        drop(self.routes.abandon(evidence, now));
        let unanswered = self.replies.into_iter().map(|(asker, _)| asker);
        (self.upkeep.pacer, self.held.into_values().map(|held| held.asker).chain(unanswered))
    }

    /// The kernel does not say how long its caller would wait, so we take the usual timeout. Once the SA has
    /// been silent for that long, the kernel is left to ask for itself.
    fn admit(&mut self, evidence: &Evidence, number: u64, (asker, query, since): (Q, PathQuery, Moment), now: Moment) {
        let Some(key) = self.upkeep.key(query) else { return self.replies.push_back((asker, None)) };
        let request = RouteRequest::new(Caller::Kernel, Timeout::USUAL, since);
        if let Admission::Hit(usable) = self.routes.request(evidence, (number, ()), key, request, || true, now) {
            self.replies.push_back((asker, Some(usable.record)));
        } else {
            self.held.insert(number, HeldQuery { asker, query, key, since });
        }
    }

    /// The kernel has asked the SA itself about these, or their ids are gone.
    fn drop_expired(&mut self, now: Moment) {
        while let Some(oldest) = self.held.first_entry().filter(|oldest| now > oldest.get().since + LONGEST_HOLD) {
            self.routes.withdraw(*oldest.key());
            self.replies.push_back((oldest.remove().asker, None));
        }
    }

    fn pause_for_table(&mut self, evidence: &Evidence, now: Moment) {
        if self.upkeep.awaits_table(now) {
            self.routes.await_table(evidence, self.upkeep.gid(), now);
        }
    }

    fn take_path(&mut self, evidence: &Evidence, query: TransactionId, result: Result<SaReply, SaError>, now: Moment) {
        let Some(key) = self.asked.remove(&query) else { return };
        let outcome = match result.map(|reply| reply.path()) {
            Ok(Some(record)) => {
                let checked = CheckedPath::new(record, &key);
                Outcome::Path(
                    record,
                    checked.map_or(Lifetime::Ttl, |path| self.upkeep.take_miss(evidence.own, &key, &path, now)),
                )
            }
            Err(SaError::Refused(_)) => Outcome::NoPath,
            Ok(None) | Err(SaError::Silent | SaError::Busy) => Outcome::Lost,
        };
        self.pause_for_table(evidence, now);
        self.routes.report(evidence, query, outcome, now);
    }

    /// Whether QoS is on decides which queries share a key.
    fn follow_qos(&mut self, evidence: &Evidence, now: Moment) {
        let outdated: Vec<_> =
            self.held.extract_if(.., |_, held| self.upkeep.key(held.query) != Some(held.key)).collect();
        for (number, HeldQuery { asker, query, since, .. }) in outdated {
            self.routes.withdraw(number);
            self.admit(evidence, number, (asker, query, since), now);
        }
    }
}
