//! What the service decides for one port. It joins the kernel's queries, the [`RouteEngine`] and the [`Upkeep`].

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tables::Lifetime;
use tables::counters::Counter;
use wire::mad::{SaReply, SaRequest};
use wire::{CheckedPath, Class, Endpoints, Moment, PathKey, PathQuery};

use crate::arp::Neighbour;
use crate::early_probes::EarlyProbes;
use crate::ipoib_paths::IpoibPaths;
use crate::judge::Evidence;
use crate::map::MapAddress;
use crate::rechecks::PROMPT_RECHECK;
use crate::routes::{Action, Admission, Caller, Outcome, RouteEngine, RouteRequest, TransactionId};
use crate::sa_client::{SaClient, SaError, SaEvent};
use crate::timeout::Timeout;
use crate::unicast_arp::UnicastArp;
use crate::upkeep::{MOST_SPARE_QUERIES, Pacer, Upkeep};

/// How long the kernel waits for the service's reply before it asks the SA itself. That covers a backlog of
/// 200 peers at 50 replies a second. It also bounds what a hung service costs a route, and how long a process
/// with pending routes takes to exit. Changing it moves the deadlines of waiting queries, cancelled ones
/// included, so it is set only when the service starts and stops.
pub const LONGEST_HOLD: Duration = Duration::from_secs(5);
const MOST_HELD: usize = 16_384;
/// Queries wait for the map's survey only while the SA answers this often. That is a round of 40,000 hosts, and some more.
const LONGEST_SURVEY_SILENCE: Duration = Duration::from_millis(1200);
const MOST_WAITING_RECHECKS: usize = 256;
const IPOIB_REVIEW: Duration = Duration::from_secs(5);

/// What the service's driver is to do. `Q` stands for one of the kernel's queries.
#[derive(Debug, PartialEq, Eq)]
pub enum Order<Q> {
    Probe(TransactionId, Endpoints, CheckedPath),
    Cancel(TransactionId),
    /// Without a path, the kernel asks the SA itself.
    Reply(Q, Option<CheckedPath>),
    /// Send an ARP request to this port, or else to all.
    Arp(Neighbour, Option<MapAddress>),
}

struct HeldQuery<Q> {
    asker: Q,
    query: PathQuery,
    /// `None` while it waits for the survey that lets the map be used.
    key: Option<PathKey>,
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
    /// Until when queries wait for the map's survey. `None` while none does.
    awaits_map_until: Option<Moment>,
    early_probes: EarlyProbes,
    /// The old paths that connections have used, the latest last.
    rechecks: VecDeque<PathKey>,
    /// What the SA client said at the last step. It knows of surveys too, which the window does not.
    sa_delay: Duration,
    arp: UnicastArp,
    ipoib: IpoibPaths,
    reviewed_ipoib_at: Moment,
}

impl<Q> Server<Q> {
    pub fn new(upkeep: Upkeep) -> Self {
        let (held, asked, replies, awaits_map_until, rechecks, arp, ipoib, reviewed_ipoib_at) = Default::default();
        Self {
            upkeep,
            routes: RouteEngine::new(0),
            held,
            arrivals: 0,
            asked,
            replies,
            awaits_map_until,
            early_probes: EarlyProbes::default(),
            rechecks,
            sa_delay: Duration::ZERO,
            arp,
            ipoib,
            reviewed_ipoib_at,
        }
    }

    pub fn due_at(&self) -> Moment {
        let others = [
            self.routes.due_at(),
            self.arp.due_at(),
            self.next_recheck_at(),
            self.awaits_map_until.unwrap_or(Moment::NEVER),
        ];
        others.into_iter().fold(self.upkeep.next_due(), Moment::min)
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// The kernel is about to broadcast for this neighbour.
    pub fn solicit(&mut self, neighbour: Neighbour, now: Moment) {
        let partition = self.upkeep.map().and_then(|map| map.partition(self.upkeep.gid(), neighbour.link.pkey));
        self.arp.solicit(neighbour, partition.and_then(|partition| partition.address(neighbour.ip)).copied(), now);
    }

    /// The kernel has learned where an address is, on the link with this index.
    pub fn learn_neighbour(&mut self, evidence: &Evidence, link: u32, found: MapAddress) {
        evidence.own.counters().add(Counter::MapWrongGuesses, self.arp.learn(link, found).into());
    }

    /// Tells the table's readers whether a lone connection on this port should wait for a recheck.
    pub fn offer_rechecks(&self, evidence: &Evidence, now: Moment) {
        let may_ask_first = self.may_ask_first(evidence, now);
        evidence.own.traffic(self.upkeep.gid(), now).change_timing(now, |timing| timing.may_ask_first = may_ask_first);
    }

    /// Whether the share allows a query for an old path now, and its answer would come in time for a connection.
    fn may_ask_first(&self, evidence: &Evidence, now: Moment) -> bool {
        let timing = evidence.window(self.upkeep.gid(), now).traffic.timing(now);
        now >= self.upkeep.pacer.next_spare_query_at(0) && timing.delay(now).max(self.sa_delay) < PROMPT_RECHECK
    }

    /// A connection is using this query's path. If that is old, it is asked for again: at once if the connection waits
    /// and the share allows, and otherwise when there is share to spare.
    pub fn recheck(&mut self, evidence: &Evidence, query: PathQuery, is_awaited: bool, now: Moment) {
        self.upkeep.note_use(query, now);
        let Some(key) = self.upkeep.key(query).filter(|key| evidence.is_old(key, now)) else { return };
        if is_awaited && self.may_ask_first(evidence, now) {
            return self.ask_again(evidence, key, now);
        }
        self.rechecks.push_back(key);
        if self.rechecks.len() > MOST_WAITING_RECHECKS {
            self.rechecks.pop_front();
        }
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

    /// A program says that its routes have this timeout.
    pub fn hurry(&mut self, timeout: Timeout, now: Moment) {
        self.routes.hurry(timeout, now);
    }

    pub fn hear(&mut self, evidence: &Evidence, event: SaEvent, now: Moment) {
        match event {
            SaEvent::Trap(notice) => self.upkeep.hear_trap(evidence.own, &notice, now),
            SaEvent::Done { query: Some(query), result, .. } => self.take_path(evidence, query, result, now),
            SaEvent::Done { request, asked_at, result, .. } => {
                // Queries may be waiting behind the upkeep's request, and the SA is not silent.
                if result.is_ok() {
                    let window = evidence.window(self.upkeep.gid(), now);
                    window.on_reply(Moment::PAST, window.traffic.queries().in_flight() != 0, now);
                }
                if self.upkeep.hear(evidence.own, request, asked_at, result, now) {
                    self.routes.table_changed(now);
                }
                self.admit_again(evidence, now);
            }
        }
    }

    /// Takes what became of a probe.
    pub fn report(&mut self, evidence: &Evidence, probe: TransactionId, outcome: Outcome, now: Moment) {
        self.early_probes.report(evidence.own, probe, outcome, now);
        self.routes.report(evidence, probe, outcome, now);
    }

    /// Every reply that had come by `polled_at` has been reported.
    pub fn step(&mut self, evidence: &Evidence, sa: &mut SaClient, polled_at: Moment, now: Moment) {
        self.sa_delay = sa.delay(now);
        self.drop_expired(now);
        if self.upkeep.awaits_table(now) {
            evidence.window(self.upkeep.gid(), now).excuse_silence(now);
        }
        if self.awaits_map_until.is_some_and(|until| now >= until) {
            self.upkeep.stop_awaiting_survey();
            self.admit_again(evidence, now);
        }
        while now >= self.next_recheck_at()
            && let Some(key) = self.rechecks.pop_back()
        {
            if evidence.is_old(&key, now) {
                self.ask_again(evidence, key, now);
            }
        }
        if now >= self.arp.due_at() {
            let awaited: BTreeSet<_> = self.held.values().map(|held| held.query.ends.dgid).collect();
            self.arp.step(self.sa_delay, |peer| awaited.contains(&peer), now);
        }
        self.review_ipoib(evidence, now);
        self.routes.step(evidence, polled_at, now);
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
                    self.routes.report(evidence, query, Outcome::Left, now);
                }
                Action::Probe(probe, key, path) => return Some(Order::Probe(probe, key.ends, path)),
                Action::Cancel(query) if self.asked.remove(&query).is_some() => sa.cancel(query),
                Action::Cancel(probe) => return Some(Order::Cancel(probe)),
                Action::Answer(number, answer) => {
                    if let Some(held) = self.held.remove(&number) {
                        self.reply(held.asker, &held.query, answer.ok().map(|usable| usable.record));
                    }
                }
                Action::Recheck(query, is_awaited) => self.recheck(evidence, query, is_awaited, now),
                // These are for a library's requests.
                Action::AskItself(..) | Action::Hurry(_) => {}
                Action::Count(counter) => evidence.own.counters().add(counter, 1),
            }
        }
        if let Some(order) = self.early_probes.next_order(now) {
            evidence.own.counters().add(Counter::Probes, matches!(order, Order::Probe(..)).into());
            return Some(order);
        }
        if let Some((neighbour, guess)) = self.arp.next_order() {
            evidence.own.counters().add(Counter::MapArpRequests, guess.is_some().into());
            return Some(Order::Arp(neighbour, guess));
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
        if self.upkeep.will_guess(&query, now)
            && self.upkeep.key(query).is_none_or(|key| evidence.own_entry_expires(&key).is_none())
        {
            self.awaits_map_until.get_or_insert(now + LONGEST_SURVEY_SILENCE);
            self.held.insert(number, HeldQuery { asker, query, key: None, since });
            let key = self.upkeep.key(query).filter(|key| key.attachment.may_probe());
            if let Some(guess) = key.and_then(|key| evidence.own.get(&key)?.record) {
                self.early_probes.add(query.ends, guess);
            }
            return;
        }
        // The kernel takes no refusal from us. It asks again, so a second query of ours would be wasted.
        let was_refused = |key: &PathKey| {
            evidence.own.get(key).is_some_and(|entry| entry.record.is_none())
                && evidence.own_entry_expires(key).is_some_and(|end| now < end)
        };
        let Some(key) = self.upkeep.key(query).filter(|key| !was_refused(key)) else {
            return self.replies.push_back((asker, None));
        };
        let request = RouteRequest::new(Caller::Kernel, Timeout::USUAL, since);
        if let Admission::Hit(usable) = self.routes.request(
            evidence,
            (number, ()),
            (PathKey::new(query, key.attachment), key),
            request,
            || true,
            now,
        ) {
            self.reply(asker, &query, Some(usable.record));
        } else {
            self.held.insert(number, HeldQuery { asker, query, key: Some(key), since });
        }
    }

    fn reply(&mut self, asker: Q, query: &PathQuery, path: Option<CheckedPath>) {
        // Only IPoIB names no service.
        if let (None, Some(path)) = (query.service, &path) {
            self.ipoib.note(path);
        }
        self.replies.push_back((asker, path));
    }

    fn review_ipoib(&mut self, evidence: &Evidence, now: Moment) {
        if now.since(self.reviewed_ipoib_at) < IPOIB_REVIEW {
            return;
        }
        self.reviewed_ipoib_at = now;
        let sgid = self.upkeep.gid();
        let key_of = |dgid, pkey| {
            self.upkeep
                .key(PathQuery { class: Class::Traffic(0), ..PathQuery::general(Endpoints { sgid, dgid, pkey }) })
        };
        let stale = self.ipoib.take_stale(evidence.own, key_of);
        evidence.own.counters().add(Counter::IpoibStalePaths, stale.len() as u64);
        if let Some(first) = stale.first() {
            log::warn!(
                "IPoIB keeps {} paths that have changed, such as that to {first}, until its link is set down and up",
                stale.len()
            );
        }
    }

    /// Rechecks that nobody waits for leave most of the spare queries to those that somebody does. Nor do they go
    /// ahead of the queries that peers need in order to answer ARP.
    fn next_recheck_at(&self) -> Moment {
        if self.rechecks.is_empty() || self.arp.awaits_answers() {
            Moment::NEVER
        } else {
            self.upkeep.pacer.next_spare_query_at(MOST_SPARE_QUERIES - 1)
        }
    }

    fn ask_again(&mut self, evidence: &Evidence, key: PathKey, now: Moment) {
        self.upkeep.pacer.spend_spare_query(now);
        evidence.own.counters().add(Counter::Rechecks, 1);
        self.routes.refresh(evidence, key, (), now);
    }

    /// The kernel has asked the SA itself about these, or their ids are gone.
    fn drop_expired(&mut self, now: Moment) {
        while let Some(oldest) = self.held.first_entry().filter(|oldest| now > oldest.get().since + LONGEST_HOLD) {
            self.routes.withdraw(*oldest.key());
            self.replies.push_back((oldest.remove().asker, None));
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
        self.routes.report(evidence, query, outcome, now);
    }

    /// What the upkeep learns decides which queries share a key, and which wait for the map.
    fn admit_again(&mut self, evidence: &Evidence, now: Moment) {
        let outdated: Vec<_> =
            self.held.extract_if(.., |_, held| held.key.is_none() || self.upkeep.key(held.query) != held.key).collect();
        self.awaits_map_until = None;
        for (number, HeldQuery { asker, query, since, .. }) in outdated {
            self.routes.withdraw(number);
            self.admit(evidence, number, (asker, query, since), now);
        }
        if self.awaits_map_until.is_none() {
            self.early_probes.stop();
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use tables::Entry;
    use wire::PKey;
    use wire::mad::{Notice, trap};

    use super::*;
    use crate::fixtures::{Host, MS, START, gid, key, path, served_key};
    use crate::sa_client::MadAddress;
    use crate::upkeep::rig::{self, Sa};

    /// A server whose askers are named by the peer that they ask for.
    struct Rig {
        host: Host,
        server: Server<u16>,
        client: SaClient,
        sa: Sa,
        now: Moment,
    }

    impl Rig {
        /// Its table has peers 2 to 9, last seen a second ago. The SA knows 20 as well.
        fn new() -> Self {
            let rig::Rig { host, upkeep, mut sa, now } = rig::Rig::settled(Sa::new());
            sa.paths.push(*path(20));
            let client = SaClient::new(MadAddress::default(), vec![PKey::DEFAULT], Rng::with_seed(1));
            Self { host, server: Server::new(upkeep), client, sa, now: now + 100 * MS }
        }

        fn ask(&mut self, peer: u16) -> Vec<Order<u16>> {
            self.server.request(&self.host.evidence(), peer, key(peer).query(), self.now);
            self.orders()
        }

        fn orders(&mut self) -> Vec<Order<u16>> {
            std::iter::from_fn(|| self.server.next_order(&self.host.evidence(), &mut self.client, self.now)).collect()
        }

        fn wait(&mut self, span: Duration) -> Vec<Order<u16>> {
            let (end, mut orders) = (self.now + span, Vec::new());
            while self.server.due_at() <= end {
                self.now = self.now.max(self.server.due_at());
                self.server.step(&self.host.evidence(), &mut self.client, self.now, self.now);
                orders.extend(self.orders());
            }
            self.now = end;
            orders
        }

        /// The SA answers the oldest query that is out.
        fn answer(&mut self) -> Vec<Order<u16>> {
            let (&query, key) = self.server.asked.first_key_value().unwrap();
            self.hear(SaRequest::Path(key.query()), Some(query))
        }

        fn hear(&mut self, request: SaRequest, query: Option<TransactionId>) -> Vec<Order<u16>> {
            let event = SaEvent::Done { request, query, asked_at: self.now, result: self.sa.answer(request) };
            self.server.hear(&self.host.evidence(), event, self.now);
            self.orders()
        }

        fn requests_sent(&mut self) -> usize {
            std::iter::from_fn(|| self.client.next_to_send(self.now)).count()
        }
    }

    #[test]
    fn a_miss_is_asked_once_and_is_then_a_hit() {
        let mut rig = Rig::new();
        assert!(rig.ask(20).is_empty() && rig.ask(20).is_empty());
        let replies = [(); 2].map(|()| Order::Reply(20, Some(path(20))));
        assert_eq!(rig.answer(), replies);
        assert_eq!((&rig.ask(20)[..], rig.requests_sent()), (&replies[..1], 1));
        assert_eq!(rig.host.own.get(&served_key(20)).unwrap().lifetime, Lifetime::WhileSamplesAgree);
    }

    #[test]
    fn a_tables_path_is_given_once_the_peer_has_answered_a_probe() {
        let mut rig = Rig::new();
        let [Order::Probe(probe, ..)] = rig.ask(9)[..] else { panic!() };
        rig.server.report(&rig.host.evidence(), probe, Outcome::Confirmed, rig.now);
        assert_eq!((rig.orders(), rig.requests_sent()), (vec![Order::Reply(9, Some(path(9)))], 0));
    }

    #[test]
    fn a_probe_that_is_given_up_is_the_drivers_to_cancel() {
        let mut rig = Rig::new();
        let [Order::Probe(probe, ..)] = rig.ask(9)[..] else { panic!() };
        assert_eq!(rig.wait(1000 * MS), [Order::Cancel(probe)]);
    }

    #[test]
    fn a_refusal_leaves_the_kernel_to_ask_and_for_ttl_we_do_not_ask_as_well() {
        let mut rig = Rig::new();
        rig.ask(21);
        assert_eq!(rig.answer(), [Order::Reply(21, None)]);
        rig.wait(9999 * MS);
        assert_eq!(rig.ask(21), [Order::Reply(21, None)]);
        rig.wait(MS);
        assert_eq!(rig.ask(21), []);
    }

    #[test]
    fn a_silent_sa_leaves_the_kernel_to_ask_after_the_usual_timeout() {
        let mut rig = Rig::new();
        rig.ask(20);
        assert_eq!([2200, 200].map(|ms| rig.wait(ms * MS)), [vec![], vec![Order::Reply(20, None)]]);
    }

    #[test]
    fn nothing_is_held_beyond_the_kernels_wait_even_while_a_table_is_awaited() {
        let mut rig = Rig::new();
        for _ in 0..256 {
            rig.server.upkeep.take_miss(&rig.host.own, &served_key(9), &path(9), rig.now);
        }
        rig.ask(20);
        assert_eq!([5000, 20].map(|ms| rig.wait(ms * MS)), [vec![], vec![Order::Reply(20, None)]]);
    }

    #[test]
    fn so_many_are_held_and_no_more() {
        let mut rig = Rig::new();
        assert_eq!((0..20_000).position(|_| !rig.ask(20).is_empty()), Some(16_384));
    }

    #[test]
    fn a_table_answers_those_who_wait() {
        let mut rig = Rig::new();
        rig.ask(20);
        rig.hear(SaRequest::AllPaths(gid(1), Some(PKey::DEFAULT)), None);
        assert_eq!(rig.wait(Duration::ZERO), [Order::Reply(20, Some(path(20)))]);
    }

    #[test]
    fn when_qos_comes_on_held_queries_are_asked_again_in_full() {
        let mut rig = Rig::new();
        rig.ask(20);
        rig.sa.qos_is_on = true;
        rig.hear(SaRequest::ClassPortInfo, None);
        rig.wait(MS);
        assert_eq!(rig.answer(), []);
        assert_eq!(rig.server.asked.values().collect::<Vec<_>>(), [&key(20).without_sm()]);
    }

    #[test]
    fn a_user_can_have_a_cached_path_checked_and_no_other() {
        let mut rig = Rig::new();
        [20, 9].into_iter().for_each(|peer| rig.server.check(&rig.host.evidence(), key(peer).ends, rig.now));
        rig.wait(MS);
        assert_eq!(rig.server.asked.values().collect::<Vec<_>>(), [&served_key(9)]);
    }

    #[test]
    fn a_recheck_that_nobody_awaits_lets_peers_answer_arp_first() {
        let mut rig = Rig::new();
        let found = MapAddress { ip: crate::arp::rig::ip(9), gid: gid(9), queue_pair: 2 };
        rig.server.rechecks.push_back(served_key(9));
        rig.server.arp.solicit(crate::arp::rig::neighbour(9), Some(found), rig.now);
        assert_eq!(rig.server.next_recheck_at(), Moment::NEVER);
        rig.server.learn_neighbour(&rig.host.evidence(), 1, found);
        assert!(rig.server.next_recheck_at() <= rig.now);
    }

    #[test]
    fn the_last_spare_query_is_seen_in_flight_before_the_offer_ends() {
        let mut rig = Rig::new();
        let evidence = rig.host.evidence();
        while rig.server.upkeep.pacer.next_spare_query_at(1) <= rig.now {
            rig.server.upkeep.pacer.spend_spare_query(rig.now);
        }
        rig.server.ask_again(&evidence, served_key(9), rig.now);
        rig.server.offer_rechecks(&evidence, rig.now);
        rig.host.beat(rig.now);
        assert!(!evidence.may_ask_first(&key(9), rig.now));
        assert_eq!([9, 8].map(|peer| evidence.is_recheck_coming(&key(peer), rig.now)), [true, false]);
    }

    #[test]
    fn no_connection_waits_for_an_sa_that_is_slow_to_answer_the_upkeep() {
        let mut rig = Rig::new();
        rig.client.submit(SaRequest::ClassPortInfo, None);
        rig.requests_sent();
        let may_ask_first = [49, 1].map(|ms| {
            rig.now = rig.now + ms * MS;
            rig.server.step(&rig.host.evidence(), &mut rig.client, rig.now, rig.now);
            rig.server.may_ask_first(&rig.host.evidence(), rig.now)
        });
        assert_eq!(may_ask_first, [true, false]);
    }

    #[test]
    fn a_hurry_has_a_lost_query_sent_again_sooner() {
        let mut rig = Rig::new();
        rig.ask(20);
        rig.server.hurry(Timeout(500 * MS), rig.now);
        rig.wait(60 * MS);
        assert_eq!(rig.requests_sent(), 2);
    }

    #[test]
    fn a_trap_reaches_the_table() {
        let mut rig = Rig::new();
        rig.server.hear(
            &rig.host.evidence(),
            SaEvent::Trap(Notice { trap: trap::PORT_VANISHED, gid: gid(9) }),
            rig.now,
        );
        assert!(matches!(rig.host.own.get(&served_key(9)), Some(Entry { record: None, .. })));
    }

    #[test]
    fn closing_names_all_who_have_had_no_reply_and_doubts_the_table() {
        let mut rig = Rig::new();
        rig.ask(20);
        let unanswered: Vec<_> = rig.server.close(&rig.host.evidence(), rig.now).1.collect();
        assert!(unanswered == [20] && rig.host.own.port_doubted_at(&key(9).ends) > START);
    }
}
