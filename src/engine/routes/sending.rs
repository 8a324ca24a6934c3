//! Starting one transaction: who carries it, and what is noted of it.

use std::time::Duration;

use tables::Lease;
use tables::counters::Counter;
use wire::{Moment, PathKey};

use super::interface::{Action, Caller, TransactionId};
use super::pending::{PathId, Queue};
use super::state::RouteEngine;
use super::stepping::SLOW_POLL;
use super::transactions::{Purpose, Stage, Transaction};
use crate::judge::Evidence;
use crate::timeout::Timeout;

/// Two losses within this time make an SA lossy. One may be a reply that came out of order.
const LOSS_MEMORY: Duration = Duration::from_secs(1);

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// `slot` comes with the number in flight. False if nothing need be sent: the slot's last holder may have
    /// stored the answer since the path was queued.
    pub(super) fn send(
        &mut self,
        evidence: &Evidence,
        id: &PathId,
        queue: Queue,
        slot: (Lease, usize),
        now: Moment,
    ) -> bool {
        self.review(evidence, id, None, now);
        let Some(path) = self.pending.get(id).filter(|path| path.queues.has(queue)) else { return false };
        let (key, how, timeout) = (path.key, path.how, path.timeout);
        if let Some(probed) = path.queues.probe.filter(|_| queue == Queue::Probe) {
            let probe = self.begin(evidence, key, Purpose::Probe(probed), Some(slot), timeout, now);
            self.actions.push_back(Action::Probe(probe, key, probed));
            return true;
        }
        let was_refresh = path.refresh_until.take().is_some();
        let id_waiting = path.waiters.iter().find(|(_, waiter)| waiter.request.caller == Caller::Id);
        let carrier = id_waiting.map(|(&who, waiter)| (who, waiter.is_miss));
        match carrier.filter(|_| self.may_ask_itself(evidence, &key, timeout, now)) {
            Some((who, is_miss)) => {
                if !is_miss {
                    self.actions.push_back(Action::Count(Counter::RouteMisses));
                }
                self.withdraw(who);
                let query = self.begin(evidence, key, Purpose::OwnQuery, Some(slot), timeout, now);
                self.actions.push_back(Action::AskItself(query, who));
            }
            None => {
                self.actions.extend(self.told_service.is_due(evidence, timeout, now).then_some(Action::Hurry(timeout)));
                let query = self.begin(evidence, key, Purpose::Query, Some(slot), timeout, now);
                self.actions.push_back(Action::Ask(query, key, how));
            }
        }
        if was_refresh {
            self.review(evidence, id, None, now);
        }
        true
    }

    /// An id's own query costs far less than one on a private id. But the kernel resends it and we cannot stop
    /// that, so it is only for an SA that is prompt, with nothing in between. Nor may the SA be losing queries: each
    /// that it loses keeps one of the kernel's few places for a tenth of the timeout.
    pub(super) fn may_ask_itself(&self, evidence: &Evidence, key: &PathKey, timeout: Timeout, now: Moment) -> bool {
        let is_lossy = now < self.times.losses[1] + LOSS_MEMORY;
        evidence.window(key.ends.sgid, now).is_prompt(timeout, now) && !is_lossy && evidence.live_service(now).is_none()
    }

    /// Without a slot, the transaction is outside the window.
    pub(super) fn begin(
        &mut self,
        evidence: &Evidence,
        key: PathKey,
        purpose: Purpose,
        slot: Option<(Lease, usize)>,
        timeout: Timeout,
        now: Moment,
    ) -> TransactionId {
        if purpose.is_query() {
            let window = evidence.window(key.ends.sgid, now);
            evidence.own.mend_change_times(&key.ends, now);
            window.forget_if_idle(now);
            window.on_send(now);
            self.actions.push_back(Action::Count(Counter::SaQueries));
        } else {
            self.probe_timer.on_send(now);
            self.actions.push_back(Action::Count(Counter::Probes));
        }
        self.step_by(now + SLOW_POLL);
        self.last_transaction += 1;
        let (id, (lease, in_flight)) = (TransactionId(self.last_transaction), slot.unzip());
        let (stage, in_flight) =
            (if purpose == Purpose::OwnQuery { Stage::Sent } else { Stage::Leaving }, in_flight.unwrap_or(1));
        self.transactions.push_back(Transaction {
            id,
            key,
            purpose,
            stage,
            began: now,
            left_at: now,
            lease,
            in_flight,
            timeout,
        });
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{MS, record};
    use crate::routes::rig::{Rig, peers};
    use crate::routes::{Admission, Outcome};

    #[test]
    fn on_a_prompt_sa_a_held_id_carries_the_query_for_all_who_wait() {
        let mut rig = Rig::new();
        rig.ask_all([8, 9, 9]);
        rig.run_to(1);
        rig.reply(0);
        let [(2, query)] = rig.own_queries[..] else { panic!("{:?}", rig.own_queries) };
        rig.report(query, Outcome::Path(record(9), tables::Lifetime::Ttl));
        assert_eq!((peers(&rig.queries), &rig.answers[..]), (vec![8], &[(1, 1, Ok(8)), (1, 3, Ok(9))][..]));
        assert_eq!(rig.counted([Counter::SaQueries, Counter::RouteMisses]), [2, 3]);
    }

    #[test]
    fn the_kernel_and_a_promised_id_never_carry_one() {
        for caller in [Caller::Kernel, Caller::PromisedId] {
            let mut rig = Rig::new().warmed(4, 1);
            assert!(matches!(rig.ask_as(caller, 9, true), Admission::Held));
            assert_eq!((peers(&rig.queries), rig.own_queries.len()), (vec![9], 0));
        }
    }

    #[test]
    fn a_service_is_told_of_a_short_timeout_when_it_is_news() {
        let told = |mut rig: Rig| {
            for (peer, (at, timeout)) in (9..).zip([(0, 2000), (0, 900), (0, 900), (0, 800), (50, 800), (51, 800)]) {
                rig.stall_to(at);
                rig.timeout = Timeout(timeout * MS);
                rig.ask(peer);
            }
            rig.hurries.iter().map(|(at, timeout)| (*at, timeout.0.as_millis())).collect::<Vec<_>>()
        };
        assert_eq!(told(Rig::with_service().warmed(8, 20)), [(0, 900), (0, 800), (51, 800)]);
        assert_eq!(told(Rig::new().warmed(8, 20)), []);
    }

    #[test]
    fn an_ids_own_query_has_left_at_once_so_it_can_be_overtaken() {
        let mut rig = Rig::new().warmed(4, 1);
        let Admission::OwnQuery(first) = rig.ask(8) else { panic!() };
        rig.run_to(1);
        let Admission::OwnQuery(second) = rig.ask(9) else { panic!() };
        rig.report(second, Outcome::Path(record(9), tables::Lifetime::Ttl));
        rig.run_to(20);
        assert!(matches!(rig.cancelled[..], [(_, query)] if query == first));
    }
}
