//! Whether a request is a hit, the id's own query, or held.

use std::time::Duration;

use tables::counters::Counter;
use tables::{Claim, PortTraffic};
use wire::{Moment, PathKey};

use super::interface::{Action, Admission, Caller, RouteError, RouteRequest, TransactionId};
use super::pending::{Waiter, id_of};
use super::state::RouteEngine;
use super::transactions::Purpose;
use crate::judge::{Evidence, Need, Verdict};
use crate::timeout::Timeout;
use crate::window::LONGEST_REPLY;

const REFRESH_TIMEOUT: Timeout = Timeout(Duration::from_secs(4));
/// A connection is part of a burst unless there has been none for this long.
const LONE_AFTER: Duration = Duration::from_millis(100);

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// `exact` is the caller's own key, and its answer is kept under `key`. `can_finish` says whether the driver could give an id its
    /// event later. Finding that out takes system calls, so it is called only if it matters.
    pub fn request(
        &mut self,
        evidence: &Evidence,
        (who, how): (W, H),
        (exact, key): (PathKey, PathKey),
        request: RouteRequest,
        can_finish: impl FnOnce() -> bool,
        now: Moment,
    ) -> Admission {
        let RouteRequest { caller, timeout, since } = request;
        let awaits_recheck_until = self.tell_service(evidence, &exact, &key, &request, now);
        let is_miss = match evidence.judge(&key, caller.need(), since, now) {
            Verdict::Use(_) if now < awaits_recheck_until => false,
            Verdict::Use(usable) => {
                self.count_for(&request, now, usable.hit_counters(evidence.own.kind));
                return Admission::Hit(usable);
            }
            Verdict::Probe(_) => false,
            Verdict::Refused | Verdict::Ask => true,
        };
        let may_ask_itself = is_miss && matches!(caller, Caller::Id | Caller::RealTimeId);
        let mut own_query = if may_ask_itself { self.offer_own_query(evidence, key, timeout, now) } else { None };
        if own_query.is_none() && !self.may_hold(caller, can_finish, now) {
            own_query = Some(self.begin(evidence, key, Purpose::OwnQuery, None, timeout, now));
        }
        if is_miss || own_query.is_some() {
            self.count_for(&request, now, [Counter::RouteMisses]);
        }
        if let Some(transaction) = own_query {
            return Admission::OwnQuery(transaction);
        }
        self.hold(
            evidence,
            (who, how),
            key,
            Waiter { request, is_miss, counts_silence_from: is_miss.then_some(since), awaits_recheck_until },
            now,
        );
        Admission::Held
    }

    /// Has the SA asked once more, when nothing more urgent waits.
    pub fn refresh(&mut self, evidence: &Evidence, key: PathKey, how: H, now: Moment) {
        self.step_by(now);
        self.pending.get_or_add(key, how, REFRESH_TIMEOUT).refresh_until = Some(now + LONGEST_REPLY);
        self.review(evidence, &id_of(&key), None, now);
        // Whoever waits for a recheck must find it in flight.
        self.dispatch(evidence, now);
    }

    /// Returns until when the request may wait for the SA's word on an old path. One that is part of a burst does not.
    fn tell_service(
        &mut self,
        evidence: &Evidence,
        exact: &PathKey,
        key: &PathKey,
        request: &RouteRequest,
        now: Moment,
    ) -> Moment {
        if request.caller.need() != Need::Connection {
            return Moment::PAST;
        }
        let is_lone = self.pending.is_empty() && now.since(self.times.last_connection) > LONE_AFTER;
        (self.times.last_connection, self.is_last_connection_lone) = (now, is_lone);
        if !evidence.has_news(exact, now) {
            return Moment::PAST;
        }
        evidence.note_told(exact, now);
        let waits = is_lone && evidence.may_ask_first(key, now) && evidence.is_old(key, now);
        self.actions.push_back(Action::Recheck(exact.query(), waits));
        if waits { now + request.timeout.wait_before_grace() } else { Moment::PAST }
    }

    fn may_hold(&self, caller: Caller, can_finish: impl FnOnce() -> bool, now: Moment) -> bool {
        match caller {
            Caller::Kernel | Caller::Lookup(_) => true,
            Caller::RealTimeId => false,
            Caller::Id | Caller::PromisedId => now >= self.times.stands_aside_until && can_finish(),
        }
    }

    /// Only if nobody is waiting for a turn.
    fn offer_own_query(
        &mut self,
        evidence: &Evidence,
        key: PathKey,
        timeout: Timeout,
        now: Moment,
    ) -> Option<TransactionId> {
        if !self.pending.is_empty() || !self.may_ask_itself(evidence, &key, timeout, now) {
            return None;
        }
        let window = evidence.window(key.ends.sgid, now);
        let claim = window.traffic.queries().claim(Purpose::OwnQuery.question(&key), window.size(now), now);
        let Claim::Granted { lease, in_flight } = claim else { return None };
        // Another process may have stored the answer and freed its slot since we looked.
        if !matches!(evidence.judge(&key, Need::Connection, now, now), Verdict::Ask) {
            window.traffic.queries().release(lease);
            return None;
        }
        Some(self.begin(evidence, key, Purpose::OwnQuery, Some((lease, in_flight)), timeout, now))
    }

    fn hold(&mut self, evidence: &Evidence, (who, how): (W, H), key: PathKey, waiter: Waiter, now: Moment) {
        // All held requests may be answered and counted at once, when the process has no memory left to give.
        if self.actions.try_reserve(3 * self.held.len()).is_err() {
            self.actions.push_back(Action::Answer(who, Err(RouteError::NotSent(libc::ENOMEM))));
            return;
        }
        let (id, timeout) = (id_of(&key), waiter.request.timeout);
        self.step_by(Moment::NEVER);
        self.shortest_held = if self.holds_any() { self.shortest_held.min(timeout) } else { timeout };
        self.pending.get_or_add(key, how, timeout).waiters.insert(who, Box::new(waiter));
        self.held.insert(who, id);
        self.times.last_request = now;
        evidence.window(key.ends.sgid, now).forget_if_idle(now);
        self.review(evidence, &id, Some(who), now);
        // In a large batch, the next reply or step dispatches for all of them at once.
        if self.pending.len() <= PortTraffic::PROBE_SLOTS {
            self.dispatch(evidence, now);
        }
        self.step_by(now + self.poll_interval(now));
    }

    /// A request that is made again, as after its id has moved, was counted the first time.
    fn count_for(&mut self, request: &RouteRequest, now: Moment, counters: impl IntoIterator<Item = Counter>) {
        if request.caller.is_counted() && request.since == now {
            self.actions.extend(counters.into_iter().map(Action::Count));
        }
    }
}

#[cfg(test)]
mod tests {
    use Counter::{RouteHits, RouteMisses};

    use super::*;
    use crate::fixtures::{MS, START, changed_path, gid, key, path, served_key};
    use crate::routes::rig::{Rig, peers};

    fn kind(admission: Admission) -> &'static str {
        match admission {
            Admission::Hit(_) => "hit",
            Admission::OwnQuery(_) => "own",
            Admission::Held => "held",
        }
    }

    #[test]
    fn a_fresh_path_is_a_hit_and_an_older_one_is_probed() {
        let mut rig = Rig::new().knowing([8]);
        rig.host.learn(9, START - MS);
        assert_eq!([9, 8].map(|peer| kind(rig.ask(peer))), ["hit", "held"]);
        assert_eq!(
            (rig.counted([RouteHits, RouteMisses]), peers(&rig.probes), rig.queries.len()),
            ([1, 0], vec![8], 0)
        );
    }

    #[test]
    fn an_id_asks_for_itself_only_on_a_prompt_sa_with_no_service() {
        let rigs = [Rig::new().warmed(4, 1), Rig::new(), Rig::new().warmed(4, 20), Rig::with_service().warmed(4, 1)];
        let found = rigs.map(|mut rig| (kind(rig.ask(9)), rig.counted([RouteMisses])));
        assert_eq!(found, [("own", [1]), ("held", [1]), ("held", [1]), ("held", [1])]);
    }

    #[test]
    fn but_not_beyond_the_window_nor_twice_for_one_path_nor_ahead_of_others() {
        let kinds = |size, peers: [u16; 3]| {
            let mut rig = Rig::new().warmed(size, 1);
            peers.map(|peer| kind(rig.ask(peer)))
        };
        assert_eq!(kinds(2, [7, 8, 9]), ["own", "own", "held"]);
        assert_eq!(kinds(8, [7, 7, 9]), ["own", "held", "held"]);
    }

    #[test]
    fn an_id_that_we_could_not_finish_asks_for_itself_whatever_the_window() {
        let cases = [
            (Caller::Id, false, "own"),
            (Caller::PromisedId, false, "own"),
            (Caller::PromisedId, true, "held"),
            (Caller::RealTimeId, true, "own"),
            (Caller::Kernel, false, "held"),
            (Caller::Lookup(Need::Connection), false, "held"),
        ];
        for (caller, can_finish, expected) in cases {
            let mut rig = Rig::new().knowing([9]);
            assert_eq!(kind(rig.ask_as(caller, 9, can_finish)), expected, "{caller:?}");
            assert_eq!(rig.counted([RouteMisses]), [usize::from(expected == "own")]);
        }
    }

    #[test]
    fn neither_a_lookup_nor_a_request_made_again_counts_as_a_route() {
        let mut rig = Rig::new();
        rig.ask_as(Caller::Lookup(Need::Hint), 8, true);
        let again = RouteRequest::new(Caller::Id, Timeout::USUAL, START - MS);
        rig.engine.request(&rig.host.evidence(), (7, ()), (key(9), key(9)), again, || true, START);
        rig.act();
        assert_eq!(rig.counted([RouteMisses]), [0]);
    }

    #[test]
    fn a_refresh_is_one_query_that_nobody_waits_for() {
        let mut rig = Rig::new().knowing([9]);
        rig.engine.refresh(&rig.host.evidence(), key(9), (), START);
        rig.run_to(1000);
        assert!(peers(&rig.queries) == [9] && !rig.engine.holds_any() && !rig.engine.is_idle());
        rig.reply(0);
        assert!(rig.engine.is_idle() && rig.answers.is_empty());
    }

    /// A service whose paths to peers 8 and 9 are old, and which would ask first.
    fn with_old_paths() -> Rig {
        let rig = Rig::with_service();
        let system = rig.host.system();
        for peer in [8, 9] {
            let entry =
                tables::Entry::from_sa(Some(path(peer)), START - 900_000 * MS, tables::Lifetime::WhileSamplesAgree);
            system.put(&served_key(peer), entry);
            rig.host.sight(peer, true, START);
        }
        system.note_sample(&served_key(9), START);
        offer_rechecks(&rig, 1, true);
        rig
    }

    fn offer_rechecks(rig: &Rig, port: u16, may_ask_first: bool) {
        let traffic = rig.host.system().traffic(gid(port), START);
        traffic.change_timing(START, |timing| timing.may_ask_first = may_ask_first);
    }

    #[test]
    fn a_lone_connection_waits_for_the_sas_word_on_an_old_path_and_the_next_does_not() {
        let mut rig = with_old_paths();
        rig.ask(9);
        rig.run_to(500);
        assert_eq!(rig.answers, [(500, 1, Ok(9))]);
        assert!(matches!(rig.ask(8), Admission::Hit(_)));
    }

    #[test]
    fn in_a_burst_only_the_first_waits_and_not_for_long() {
        let mut rig = with_old_paths();
        assert!(matches!([rig.ask(9), rig.ask(8)], [Admission::Held, Admission::Hit(_)]));
        rig.run_to(30);
        rig.engine.table_changed(rig.now);
        rig.run_to(1000);
        assert_eq!((&rig.rechecks[..], &rig.answers[..]), (&[true, false][..], &[(50, 1, Ok(9))][..]));
    }

    #[test]
    fn a_steady_run_of_connections_is_a_burst_too() {
        let mut rig = with_old_paths();
        rig.host.learn(7, START);
        rig.host.sight(7, true, START);
        for ms in [0, 60, 120] {
            rig.run_to(ms);
            assert_eq!(kind(rig.ask(7)), "hit");
        }
        assert_eq!(kind(rig.ask(9)), "hit");
    }

    #[test]
    fn the_wait_is_short_if_the_service_turns_out_not_to_ask_for_that_path() {
        let waited = [8, 9].map(|asked| {
            let mut rig = with_old_paths();
            rig.ask(9);
            offer_rechecks(&rig, 1, false);
            offer_rechecks(&rig, 2, true);
            let question = Purpose::Query.question(&served_key(asked));
            rig.host.system().traffic(gid(1), START).queries().claim(question, 1, START);
            rig.run_to(1000);
            rig.answers[0].0
        });
        assert_eq!(waited, [50, 500]);
    }

    #[test]
    fn it_takes_the_new_path_as_soon_as_the_service_has_it() {
        let answers_if_stored_at = |ms| {
            let mut rig = with_old_paths();
            rig.ask(9);
            rig.run_to(ms);
            let moved = changed_path(9, |path| path.dlid = wire::Lid(90.into()));
            let entry = tables::Entry::from_sa(Some(moved), rig.now, tables::Lifetime::ServiceTtl);
            rig.host.system().put(&served_key(9), entry);
            rig.host.system().announce(key(9).ends.dgid);
            rig.run_to(1000);
            rig.answers
        };
        assert_eq!(answers_if_stored_at(5), [(5, 1, Ok(90))]);
        let late = answers_if_stored_at(200);
        assert!(matches!(late[..], [(200..=210, 1, Ok(90))]), "{late:?}");
    }
}
