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
use crate::window::Window;

/// A reply that is read this long after a step was due has waited for a stopped or starved process.
const READ_LATE: Duration = Duration::from_millis(50);
/// After so many replies that raced a change, callers get the next, as they would from stock.
const MOST_RACES: u32 = 3;

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    pub fn report(&mut self, evidence: &Evidence, id: TransactionId, outcome: Outcome, now: Moment) {
        let Some(index) = self.transactions.iter().position(|transaction| transaction.id == id) else { return };
        match outcome {
            Outcome::Left => {
                let transaction = &mut self.transactions[index];
                transaction.left_at = now;
                if transaction.stage != Stage::Overdue {
                    transaction.stage = Stage::AwaitedUntil(now + transaction.wait);
                }
            }
            // It keeps its slot until it is overdue, or a fault that recurs would be retried without pause.
            Outcome::Lost => {}
            _ => {
                let transaction = self.transactions.swap_remove(index);
                self.end(evidence, transaction, outcome, now);
            }
        }
    }

    fn end(&mut self, evidence: &Evidence, mut transaction: Transaction, outcome: Outcome, now: Moment) {
        let (key, traffic) = (transaction.key, evidence.own.traffic(transaction.key.ends.sgid, now));
        match (transaction.purpose, outcome) {
            (Purpose::Probe(path), _) => {
                self.take_probe(evidence, &transaction, &path, outcome == Outcome::Confirmed, now)
            }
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
            Window(traffic).on_abandoned(transaction.began, now);
        }
        if !self.pending.is_empty() {
            self.review(evidence, &id_of(&key), None, now);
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
        Window(evidence.own.traffic(key.ends.sgid, now)).on_reply(false, now);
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
        let traffic = evidence.own.traffic(key.ends.sgid, now);
        Window(traffic).on_reply(traffic.queries().in_flight() > usize::from(query.lease.is_some()), now);
        if now < self.times.next_step + READ_LATE {
            Window(traffic).on_sample(now.since(query.left_at), query.in_flight, query.timeout, now);
        }
        let has_raced = asked_at <= evidence.voided_at(&key);
        if has_raced {
            let Some(path) = self.pending.get(&id_of(&key)) else { return };
            path.races += 1;
            if path.races <= MOST_RACES {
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
        let is_earlier =
            |other: &mut Transaction| other.key == *key && other.purpose.is_query() && other.began <= entry.asked_at;
        for mut earlier in self.transactions.extract_if(.., is_earlier) {
            earlier.release_slot(evidence.own.traffic(key.ends.sgid, now));
            self.actions.push_back(Action::Cancel(earlier.id));
        }
    }
}
