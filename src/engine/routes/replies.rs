//! What the outcome of a query or probe changes: the window, the table, and those who wait.

use std::time::Duration;

use tables::counters::Counter;
use tables::{Entry, Lifetime, Sighting};
use wire::{CheckedPath, Moment, PathFault, PathKey};

use super::interface::{Action, Outcome, RouteError, TransactionId};
use super::pending::id_of;
use super::state::RouteEngine;
use super::transactions::{Purpose, Stage, Transaction};
use crate::judge::{Evidence, SIGHTING_LIFETIME, Usable};
use crate::store::{self, Stored};

/// A reply that is read this long after a step was due has waited for a stopped or starved process.
const READ_LATE: Duration = Duration::from_millis(50);
/// After so many replies that raced a change, callers get the next, as they would from stock.
const MOST_RACES: u32 = 3;

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    pub fn report(&mut self, evidence: &Evidence, id: TransactionId, outcome: Outcome, now: Moment) {
        let Ok(index) = self.transactions.binary_search_by_key(&id, |transaction| transaction.id) else { return };
        match outcome {
            Outcome::Left => {
                let transaction = &mut self.transactions[index];
                transaction.left_at = now;
                if transaction.stage == Stage::Leaving {
                    transaction.stage = Stage::Sent;
                }
            }
            // It keeps its slot as one lost on the wire does, or a fault that recurs would be retried without pause.
            Outcome::Lost => self.transactions[index].stage = Stage::Sent,
            _ => {
                if let Some(transaction) = self.transactions.remove(index) {
                    self.end(evidence, transaction, outcome, now);
                }
            }
        }
    }

    fn end(&mut self, evidence: &Evidence, mut transaction: Transaction, outcome: Outcome, now: Moment) {
        let (key, traffic) = (transaction.key, evidence.own.traffic(transaction.key.ends.sgid, now));
        match (transaction.purpose, outcome) {
            (Purpose::Probe(path), Outcome::Confirmed) => {
                self.probe_timer.on_answer(transaction.left_at, now.since(transaction.began));
                self.take_probe(evidence, &transaction, &path, true, now);
            }
            (Purpose::Probe(_), _) if transaction.stage == Stage::Overdue => {}
            (Purpose::Probe(path), _) => self.take_probe(evidence, &transaction, &path, false, now),
            (_, Outcome::Path(record, lifetime)) => match CheckedPath::new(record, &key) {
                Ok(path) => self.take_reply(evidence, &transaction, Some(path), lifetime, now),
                Err(fault) => self.refuse_reply(evidence, &key, fault, now),
            },
            (_, Outcome::NoPath) => self.take_reply(evidence, &transaction, None, Lifetime::Ttl, now),
            (_, Outcome::NotSent(errno)) => {
                self.answer_all(evidence, &id_of(&key), |_| Some(Err(RouteError::NotSent(errno))))
            }
            _ => {}
        }
        transaction.release_slot(traffic);
        let will_never_be_heard = matches!(outcome, Outcome::Abandoned | Outcome::NotSent(_));
        if will_never_be_heard && transaction.purpose.is_query() && traffic.queries().in_flight() == 0 {
            evidence.window(key.ends.sgid, now).on_abandoned(transaction.began, now);
        }
        if !self.pending.is_empty() {
            self.review(evidence, &id_of(&key), None, now);
            if self.pending.get(&id_of(&key)).is_some() || will_never_be_heard {
                self.pending.forget_asked();
            }
            self.dispatch(evidence, now);
        }
    }

    pub(super) fn take_probe(
        &mut self,
        evidence: &Evidence,
        probe: &Transaction,
        path: &CheckedPath,
        is_there: bool,
        now: Moment,
    ) {
        let at = if is_there { self.earliest_arrival(probe) } else { now };
        evidence.own.note_sighting(&probe.key.ends, path, Sighting { at, is_there }, now);
        evidence.own.announce(probe.key.ends.dgid);
        if !is_there {
            self.actions.push_back(Action::Count(Counter::ProbesUnanswered));
        }
    }

    /// A reply is read at once unless the process is stopped. This is the last time at which it cannot have come yet.
    fn earliest_arrival(&self, transaction: &Transaction) -> Moment {
        match transaction.purpose {
            Purpose::OwnQuery => transaction.left_at,
            Purpose::Query | Purpose::Probe(_) => transaction.left_at.max(self.times.last_step),
        }
    }

    /// Whatever made this reply unreadable will do the same to the next, so for a while we stand aside.
    fn refuse_reply(&mut self, evidence: &Evidence, key: &PathKey, fault: PathFault, now: Moment) {
        evidence.window(key.ends.sgid, now).on_reply(Moment::PAST, false, now);
        self.times.stands_aside_until = now + evidence.rules.ttl;
        self.actions.push_back(Action::Count(store::refuse(key, fault)));
        self.answer_all(evidence, &id_of(key), |_| Some(Err(RouteError::Unreadable(fault))));
    }

    /// `record` is `None` if the SA has no path.
    fn take_reply(
        &mut self,
        evidence: &Evidence,
        query: &Transaction,
        record: Option<CheckedPath>,
        lifetime: Lifetime,
        now: Moment,
    ) {
        let (key, asked_at, seen_at) = (query.key, query.began, self.earliest_arrival(query));
        let window = evidence.window(key.ends.sgid, now);
        window.on_reply(asked_at, window.traffic.queries().has_more_than(query.lease.is_some().into()), now);
        // We hear of a refusal on the application's id only when it fetches the event.
        let is_timed = record.is_some() || query.purpose != Purpose::OwnQuery;
        if is_timed && now < self.times.next_step + READ_LATE {
            window.on_sample(now.since(query.left_at), query.in_flight, query.timeout, now);
        }
        // A query that the service had to send again comes late, as one that queued does. The service can tell which.
        if let Some(served) = evidence.services_window(key.ends.sgid).filter(|_| evidence.live_service(now).is_some()) {
            window.open_to(served.size(now), now);
        }
        let has_raced = asked_at <= evidence.voided_at(&key);
        if has_raced {
            let Some(path) = self.pending.get(&id_of(&key)) else { return };
            path.races += 1;
            // A refusal cannot mislead a connection. The change is mostly the service's own note of that refusal.
            if record.is_some() && path.races <= MOST_RACES {
                return;
            }
        } else {
            self.learn(evidence, &key, Entry::from_sa(record, asked_at, lifetime), seen_at, now);
        }
        // Waiters are answered from the reply, since the table may have had no room. The first counts as having
        // asked for it, and the others as having shared its query.
        let mut table = None;
        self.answer_all(evidence, &id_of(&key), |request| {
            let was_waiting = request.since <= asked_at;
            match record {
                None => was_waiting.then_some(Err(RouteError::NoPath)),
                Some(_) if has_raced && !was_waiting => None,
                Some(_) if seen_at <= request.since - SIGHTING_LIFETIME => None,
                Some(record) => {
                    Some(Ok(Usable { record, table: table.replace(evidence.own.kind), seen_at, expires: Moment::PAST }))
                }
            }
        });
    }

    /// Stores a reply, tells the other processes, and cancels our earlier queries for the same path.
    fn learn(&mut self, evidence: &Evidence, key: &PathKey, entry: Entry, seen_at: Moment, now: Moment) {
        match store::store(evidence.own, key, entry, now) {
            Stored::Outdated => return,
            Stored::Kept => {}
            Stored::Replaced(old) => {
                let last = old.record.and_then(|path| evidence.last_sighting(key, &path, &old, now));
                if last.is_some_and(|sighting| !sighting.is_there) {
                    self.actions.push_back(Action::Count(Counter::ProbesCaught));
                }
            }
        }
        if let Some(path) = entry.record {
            evidence.own.note_sighting(&key.ends, &path, Sighting { at: seen_at, is_there: true }, now);
        }
        evidence.own.announce(key.ends.dgid);
        let (is_earlier, is_same) = (
            |other: &&Transaction| other.began <= entry.asked_at,
            |other: &Transaction| other.key == *key && other.purpose.is_query(),
        );
        while let Some(index) = self.transactions.iter().take_while(is_earlier).position(is_same)
            && let Some(mut earlier) = self.transactions.remove(index)
        {
            earlier.release_slot(evidence.own.traffic(key.ends.sgid, now));
            self.actions.push_back(Action::Cancel(earlier.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{MS, START, key, record};
    use crate::routes::rig::{Rig, peers, times};
    use crate::routes::{Admission, Caller};

    fn asking() -> Rig {
        let mut rig = Rig::new();
        rig.ask(9);
        rig.run_to(20);
        rig
    }

    #[test]
    fn a_path_answers_all_who_wait_and_is_stored_as_of_the_query() {
        let mut rig = asking();
        rig.ask(9);
        rig.reply(0);
        assert_eq!(rig.answers, [(20, 1, Ok(9)), (20, 2, Ok(9))]);
        assert_eq!(rig.host.own.get(&key(9)).unwrap().asked_at, START);
        assert!(rig.engine.is_idle() && rig.window().silent_since(rig.now).is_none());
    }

    #[test]
    fn a_refusal_fails_only_those_who_were_waiting_when_it_was_asked() {
        let mut rig = asking();
        rig.ask(9);
        rig.report(rig.queries[0].id, Outcome::of_route_error(-libc::EINVAL));
        assert_eq!((times(&rig.queries), rig.answers), (vec![0, 20], vec![(20, 1, Err(RouteError::NoPath))]));
    }

    #[test]
    fn a_lost_query_is_sent_again_but_not_at_once() {
        let mut rig = asking();
        rig.report(rig.queries[0].id, Outcome::of_route_error(-libc::ETIMEDOUT));
        rig.run_to(300);
        assert_eq!(times(&rig.queries), [0, 204]);
    }

    #[test]
    fn a_reply_cancels_the_earlier_copies_of_its_query_and_no_other() {
        let mut rig = asking();
        rig.ask(8);
        rig.run_to(620);
        assert_eq!(peers(&rig.queries), [9, 8, 9, 9]);
        rig.reply(2);
        assert_eq!(rig.cancelled, [(620, rig.queries[0].id)]);
    }

    #[test]
    fn a_query_that_cannot_be_sent_hands_its_waiters_back_and_is_no_silence() {
        let mut rig = asking();
        rig.report(rig.queries[0].id, Outcome::NotSent(libc::EMFILE));
        assert_eq!(rig.answers, [(20, 1, Err(RouteError::NotSent(libc::EMFILE)))]);
        assert_eq!(rig.window().silent_since(rig.now), None);
    }

    #[test]
    fn an_unreadable_reply_is_counted_and_not_stored_and_ids_ask_for_themselves_for_ttl() {
        let mut rig = asking();
        rig.report(rig.queries[0].id, Outcome::Path(record(8), Lifetime::Ttl));
        assert!(matches!(rig.answers[..], [(20, 1, Err(RouteError::Unreadable(_)))]));
        assert!(rig.counted([Counter::PathsRefused]) == [1] && rig.host.own.get(&key(9)).is_none());
        let is_held = [10_019, 10_020].map(|ms| {
            rig.stall_to(ms);
            matches!(rig.ask(7), Admission::Held)
        });
        assert_eq!(is_held, [false, true]);
    }

    #[test]
    fn a_reply_that_raced_a_change_is_never_stored_and_only_the_fourth_is_used() {
        let mut rig = asking();
        for nth in 0..4 {
            assert!(rig.answers.is_empty());
            rig.host.own.note_change(rig.now);
            rig.run_to(40 + 20 * nth);
            rig.reply(nth as usize);
        }
        assert!(rig.answers == [(100, 1, Ok(9))] && rig.host.own.get(&key(9)).is_none());
    }

    #[test]
    fn a_refusal_that_raced_a_change_is_not_stored_but_is_not_asked_for_again() {
        let mut rig = asking();
        rig.host.own.note_peer_change(key(9).ends.dgid, rig.now);
        rig.report(rig.queries[0].id, Outcome::NoPath);
        assert_eq!((&rig.answers[..], rig.queries.len()), (&[(20, 1, Err(RouteError::NoPath))][..], 1));
        assert!(rig.host.own.get(&key(9)).is_none());
    }

    #[test]
    fn a_reply_that_lay_unread_is_no_sighting_for_a_later_request_and_no_sample() {
        let mut rig = asking();
        rig.stall_to(1100);
        rig.ask_as(Caller::Kernel, 9, true);
        rig.reply(0);
        assert_eq!((&rig.answers[..], peers(&rig.probes)), (&[(1100, 1, Ok(9))][..], vec![9]));
        assert_eq!(rig.window().traffic.timing(rig.now).recent, Duration::ZERO);
    }

    #[test]
    fn a_refusal_that_the_application_fetched_late_is_no_sample() {
        let mut rig = Rig::new().warmed(4, 1);
        let Admission::OwnQuery(query) = rig.ask(9) else { panic!() };
        rig.run_to(5000);
        rig.report(query, Outcome::NoPath);
        assert_eq!(rig.window().traffic.timing(rig.now).recent, MS);
    }

    #[test]
    fn a_peer_that_ignored_its_probe_and_had_moved_counts_as_caught() {
        for (lid, caught) in [(9u16, 0), (77, 1)] {
            let mut rig = Rig::new().knowing([9]);
            rig.ask(9);
            rig.run_to(60);
            let moved = wire::PathRecord { dlid: wire::Lid(lid.into()), ..record(9) };
            rig.report(rig.queries[0].id, Outcome::Path(moved, Lifetime::Ttl));
            assert_eq!(rig.answers, [(60, 1, Ok(lid))]);
            assert_eq!(rig.counted([Counter::ProbesUnanswered, Counter::ProbesCaught]), [1, caught]);
        }
    }

    #[test]
    fn a_probe_that_fails_has_the_sa_asked_at_once_and_is_counted_once() {
        for (fails_at, asked_at) in [(5, 5), (60, 50)] {
            let mut rig = Rig::new().knowing([9]);
            rig.ask(9);
            rig.run_to(fails_at);
            rig.report(rig.probes[0].id, Outcome::NotSent(libc::EINVAL));
            assert_eq!((times(&rig.queries), rig.counted([Counter::ProbesUnanswered])), (vec![asked_at], [1]));
            assert_eq!(rig.now, START + fails_at * MS);
        }
    }

    #[test]
    fn even_the_fourth_is_not_given_to_a_request_made_after_it_was_asked() {
        let mut rig = asking();
        for nth in 0..4 {
            rig.host.own.note_change(rig.now);
            rig.run_to(40 + 20 * nth);
            if nth == 3 {
                rig.ask(9);
            }
            rig.reply(nth as usize);
        }
        assert_eq!(rig.answers, [(100, 1, Ok(9))]);
    }

    #[test]
    fn a_late_reply_leaves_the_window_as_wide_as_the_services() {
        let mut rig = Rig::with_service().warmed(8, 20);
        let port = key(9).ends.sgid;
        rig.host.system().traffic(port, rig.now).change_timing(rig.now, |timing| timing.window = 30);
        rig.ask(9);
        rig.run_to(150);
        rig.reply(0);
        assert_eq!(rig.window().size(rig.now), 30);
    }
}
