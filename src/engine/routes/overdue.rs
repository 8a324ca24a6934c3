//! What follows when a query or probe has had no reply in good time.

use wire::Moment;

use super::interface::Action;
use super::pending::id_of;
use super::state::RouteEngine;
use super::transactions::{Purpose, Stage, Transaction};
use crate::judge::Evidence;
use crate::window::{LONGEST_REPLY, Window};

/// Each overdue query that we still listen for keeps one of the kernel's places, of which there may be only 16.
const MOST_OVERDUE: usize = 4;

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// Renews the leases of transactions that are still in good time, and frees the others' slots.
    pub(super) fn expire_transactions(&mut self, evidence: &Evidence, now: Moment) {
        let mut transactions = std::mem::take(&mut self.transactions);
        let mut overdue = 0;
        transactions.retain_mut(|transaction| {
            let traffic = evidence.own.traffic(transaction.key.ends.sgid, now);
            let may_be_answered = now < transaction.left_at + LONGEST_REPLY;
            match (transaction.stage, transaction.purpose) {
                (Stage::AwaitedUntil(end), purpose) if now < end && may_be_answered => {
                    transaction.lease = transaction.lease.and_then(|lease| purpose.slots(traffic).renew(lease, now));
                    return true;
                }
                (_, Purpose::Probe(path)) => self.take_probe(evidence, transaction, &path, false, now),
                (Stage::AwaitedUntil(_), _) => self.take_silence(evidence, transaction, now),
                (Stage::Overdue, _) => {}
            }
            transaction.release_slot(traffic);
            let stays = transaction.purpose.is_query() && may_be_answered && overdue < MOST_OVERDUE;
            if stays {
                overdue += 1;
            } else {
                self.actions.push_back(Action::Cancel(transaction.id));
            }
            stays
        });
        self.transactions = transactions;
    }

    fn take_silence(&mut self, evidence: &Evidence, query: &Transaction, now: Moment) {
        let is_silent = Window(evidence.own.traffic(query.key.ends.sgid, now)).on_overdue(query.left_at, now);
        let is_lost = !is_silent && evidence.live_service(now).is_none() && now >= self.times.paused_until;
        if is_lost && let Some(path) = self.pending.get(&id_of(&query.key)) {
            path.losses += 1;
        }
    }
}
