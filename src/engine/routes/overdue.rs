//! When to give up on a query or probe that has had no reply.
//!
//! A query keeps one of the kernel's places until it is cancelled, and a port may have only 16. But one that
//! is cancelled while the SA is merely slow has cost the SA its time for nothing.

use std::time::Duration;

use wire::{CheckedPath, Moment};

use super::interface::Action;
use super::pending::id_of;
use super::state::RouteEngine;
use super::transactions::{Purpose, Stage, Transaction};
use crate::judge::Evidence;
use crate::probe_timer;
use crate::timeout::Timeout;
use crate::window::LONGEST_REPLY;

/// While the SA is silent, a port keeps as many queries as the kernel would have tried for one id.
const MOST_IN_SILENCE: usize = Timeout::TRIES as usize + 1;
/// A query that nobody waits for any more is kept, to serve a retry, only among so few.
const MOST_WITH_UNWANTED: usize = 4;
/// What a reply that a later one has overtaken may still take. It doubles each time that a path's query is lost.
const REORDERING: Duration = Duration::from_millis(10);
/// Probes share 128 places in the kernel with real connection requests.
const MOST_OVERDUE_PROBES: usize = 16;

enum Fate {
    /// It is looked at again by this time.
    Stays(Moment),
    Cancelled,
}

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// Renews the leases of the transactions that stay, and cancels the others. Every reply that had come by
    /// `polled_at` has been reported. Returns when to look again.
    pub(super) fn expire_transactions(&mut self, evidence: &Evidence, polled_at: Moment, now: Moment) -> Moment {
        let mut transactions = std::mem::take(&mut self.transactions);
        let (mut next, mut overdue_probes) = (Moment::NEVER, 0);
        // Of too many, the newest go. If the SA is merely slow, the oldest will be answered first.
        transactions.make_contiguous().reverse();
        transactions.retain_mut(|transaction| {
            let fate = match transaction.purpose {
                Purpose::Probe(path) => {
                    self.fate_of_probe(evidence, transaction, &path, &mut overdue_probes, polled_at)
                }
                Purpose::Query | Purpose::OwnQuery => self.fate_of_query(evidence, transaction, polled_at, now),
            };
            let traffic = evidence.own.traffic(transaction.key.ends.sgid, now);
            match fate {
                Fate::Stays(until) => {
                    next = next.min(until);
                    transaction.lease =
                        transaction.lease.and_then(|lease| transaction.purpose.slots(traffic).renew(lease, now));
                    true
                }
                Fate::Cancelled => {
                    transaction.release_slot(traffic);
                    self.actions.push_back(Action::Cancel(transaction.id));
                    false
                }
            }
        });
        transactions.make_contiguous().reverse();
        self.transactions = transactions;
        next
    }

    /// An overdue probe gives up its slot, and the SA is asked. A late answer to either will do.
    fn fate_of_probe(
        &mut self,
        evidence: &Evidence,
        probe: &mut Transaction,
        path: &CheckedPath,
        overdue: &mut usize,
        now: Moment,
    ) -> Fate {
        let overdue_at = match probe.stage {
            Stage::Leaving => probe.began + probe_timer::LONGEST_WAIT,
            Stage::Sent => self.probe_overdue_at(evidence, probe, now),
            Stage::Overdue => Moment::PAST,
        };
        if now < overdue_at {
            return Fate::Stays(overdue_at);
        }
        if probe.stage != Stage::Overdue {
            let were_ignored = self.probe_timer.are_probes_ignored(now);
            self.probe_timer.on_overdue(probe.left_at);
            if self.probe_timer.are_probes_ignored(now) && !were_ignored {
                self.times.next_review = now;
            }
            self.take_probe(evidence, probe, path, false, now);
            probe.release_slot(evidence.own.traffic(probe.key.ends.sgid, now));
            probe.stage = Stage::Overdue;
        }
        *overdue += 1;
        let ends_at = probe.left_at + probe_timer::LONGEST_WAIT;
        if now < ends_at && *overdue <= MOST_OVERDUE_PROBES { Fate::Stays(ends_at) } else { Fate::Cancelled }
    }

    fn probe_overdue_at(&self, evidence: &Evidence, probe: &Transaction, now: Moment) -> Moment {
        let (timer, timeout) = (&self.probe_timer, self.hurried(probe.timeout, now));
        let usual = timer.overdue_at(probe.left_at, probe.left_at.since(probe.began), timeout);
        let is_sa_prompt = evidence.window(probe.key.ends.sgid, now).is_prompt(timeout, now);
        if is_sa_prompt { usual.min(timer.overdue_beside_prompt_sa(probe.left_at)) } else { usual }
    }

    fn fate_of_query(&mut self, evidence: &Evidence, query: &Transaction, polled_at: Moment, now: Moment) -> Fate {
        let (window, timeout) = (evidence.window(query.key.ends.sgid, now), self.hurried(query.timeout, now));
        // The service does not answer in order.
        let may_be_held_up = !self.listener_delay.is_zero() || evidence.is_service_busy(query.key.ends.sgid, now);
        let path = self.pending.get(&id_of(&query.key));
        let (is_wanted, losses) = (path.is_some(), path.as_ref().map_or(0, |path| path.losses));

        let margin = REORDERING.saturating_mul(2u32.saturating_pow(losses)).min(timeout.resend_interval(window.tick));
        let lost_at =
            window.lost_at(query.left_at, margin, now).filter(|_| query.stage == Stage::Sent && !may_be_held_up);
        let ends_at = lost_at.unwrap_or(query.left_at + LONGEST_REPLY);
        if polled_at >= ends_at {
            self.times.losses = [now, self.times.losses[0]];
            // One that had all the time there is counts for half of the tries.
            if let Some(path) = path {
                path.losses += if lost_at.is_some() { 1 } else { Timeout::TRIES.div_ceil(2) };
            }
            return Fate::Cancelled;
        }
        // Another's hurry is no reason to cancel this query.
        let is_silent = window
            .silent_since(now)
            .is_some_and(|since| window.is_overdue(since.max(query.left_at), query.timeout, polled_at));
        let most = if is_wanted { MOST_IN_SILENCE } else { MOST_WITH_UNWANTED };
        if is_silent && query.lease.is_some() && window.traffic.queries().in_flight() > most {
            window.close(now);
            Fate::Cancelled
        } else {
            Fate::Stays(ends_at)
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::{MS, SECOND, gid};
    use crate::routes::Caller;
    use crate::routes::rig::{Rig, peers, times};
    use crate::timeout::Timeout;

    /// Two queries leave, and only the second is answered.
    fn overtaken(mut rig: Rig) -> Rig {
        rig.ask(8);
        rig.run_to(1);
        rig.ask(9);
        rig.run_to(21);
        rig.reply(1);
        rig.run_to(100);
        rig
    }

    #[test]
    fn an_overtaken_query_is_cancelled_and_sent_again_soon_after_it_was_due() {
        let rig = overtaken(Rig::new().warmed(8, 20));
        assert_eq!((times(&rig.queries), peers(&rig.queries)), (vec![0, 1, 30], vec![8, 9, 8]));
        assert_eq!(rig.cancelled, [(30, rig.queries[0].id)]);
    }

    #[test]
    fn but_not_while_ibacm_or_a_busy_service_may_be_holding_it() {
        let mut behind_ibacm = Rig::new().warmed(8, 20);
        behind_ibacm.engine.set_listener_delay(SECOND);
        let [idle, asking, probing] = [(); 3].map(|()| Rig::with_service().warmed(8, 20));
        asking.host.system().traffic(gid(1), asking.now).queries().claim(1, 1, asking.now);
        probing.host.system().traffic(gid(1), probing.now).probes().claim(1, 1, probing.now);
        idle.host.system().traffic(gid(1), idle.now);
        assert_eq!([behind_ibacm, asking, probing, idle].map(|rig| overtaken(rig).cancelled.len()), [0, 0, 0, 1]);
    }

    #[test]
    fn a_path_that_is_never_answered_fails_even_if_none_of_its_queries_is_overtaken() {
        let mut rig = Rig::new().warmed(8, 20);
        rig.engine.set_listener_delay(SECOND);
        rig.ask(9);
        for ms in (100..23_000).step_by(100) {
            rig.run_to(ms);
            rig.window().on_reply(rig.now, true, rig.now);
        }
        assert!(matches!(rig.answers[..], [(22_000.., 1, Err(_))]), "{:?}", rig.answers);
    }

    #[test]
    fn in_silence_the_newest_queries_give_up_their_places_in_the_kernel() {
        let mut rig = Rig::new().warmed(40, 20);
        rig.ask_all(10..50);
        rig.run_to(203);
        assert_eq!(rig.window().traffic.queries().in_flight(), 40);
        rig.run_to(2000);
        assert_eq!((rig.window().traffic.queries().in_flight(), rig.queries.len()), (12, 49));
        assert!(rig.cancelled.iter().all(|&(_, id)| id > rig.queries[10].id));
    }

    #[test]
    fn four_that_nobody_waits_for_are_kept_until_no_reply_can_come() {
        let mut rig = Rig::new();
        rig.timeout = Timeout(100 * MS);
        rig.ask(9);
        rig.run_to(10_999);
        assert_eq!(rig.window().traffic.queries().in_flight(), 4);
        rig.run_to(11_100);
        assert!(rig.engine.is_idle() && rig.cancelled.len() == rig.queries.len());
    }

    #[test]
    fn after_an_overdue_probe_the_sa_is_asked_and_a_late_answer_still_serves() {
        let mut rig = Rig::new().knowing([9]);
        rig.ask(9);
        rig.run_to(100);
        assert_eq!((times(&rig.queries), rig.window().traffic.probes().in_flight()), (vec![50], 0));
        rig.confirm(0);
        assert_eq!(rig.answers, [(100, 1, Ok(9))]);
    }

    #[test]
    fn the_second_overtaken_probe_is_overdue_sooner_if_the_sa_is_prompt() {
        let asked_at = |reply_ms| {
            let mut rig = Rig::new().warmed(8, reply_ms).knowing(10..14);
            for (nth, began) in [(0, 0), (2, 100)] {
                rig.ask_as(Caller::Kernel, 10 + nth, true);
                rig.run_to(began + 1);
                rig.ask(11 + nth);
                rig.run_to(began + 3);
                rig.confirm(usize::from(nth) + 1);
                rig.run_to(began + 50 + reply_ms);
                rig.reply(usize::from(nth) / 2);
                rig.run_to(began + 100);
            }
            times(&rig.queries)
        };
        assert_eq!([1, 20].map(asked_at), [[50, 104], [50, 150]]);
    }

    #[test]
    fn sixteen_overdue_probes_are_listened_for_and_for_a_second() {
        let mut rig = Rig::new().knowing(10..30);
        rig.ask_all(10..30);
        rig.run_to(1000);
        let cancelled_at = |ms| {
            let is_probe = |id| rig.probes.iter().any(|probe| probe.id == id);
            rig.cancelled.iter().filter(|&&(at, id)| at == ms && is_probe(id)).count()
        };
        assert_eq!([50, 1000].map(cancelled_at), [4, 16]);
    }

    #[test]
    fn after_two_losses_no_id_asks_for_itself_for_a_second() {
        let asks_itself = |lost: u16, at_ms| {
            let mut rig = Rig::new().warmed(8, 1);
            let ask = |rig: &mut Rig, peer| rig.ask_as(Caller::Kernel, peer, true);
            for peer in 10..10 + lost {
                ask(&mut rig, peer);
            }
            rig.run_to(1);
            ask(&mut rig, 9);
            rig.run_to(2);
            rig.reply(lost.into());
            rig.run_to(12);
            (usize::from(lost) + 1..rig.queries.len()).for_each(|nth| rig.reply(nth));
            rig.run_to(at_ms);
            matches!(rig.warmed(8, 1).ask(8), crate::Admission::OwnQuery(_))
        };
        assert_eq!([asks_itself(1, 20), asks_itself(2, 1000), asks_itself(2, 1020)], [true, false, true]);
    }
}
