//! All that the route engine remembers.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tables::hash;
use wire::Moment;

use super::interface::Action;
use super::pending::{PathId, PendingPaths, Queues};
use super::transactions::Transaction;
use crate::hurry::Hurry;
use crate::judge::Evidence;
use crate::probe_timer::ProbeTimer;
use crate::timeout::Timeout;

/// `W` names a waiting request, and `H` is whatever the driver needs in order to ask.
pub struct RouteEngine<W, H> {
    /// Tells this process from the others that share its table.
    pub(super) process: u64,
    pub(super) pending: PendingPaths<W, H>,
    /// The path that each held request waits for.
    pub(super) held: BTreeMap<W, PathId>,
    /// The oldest first, which is the order in which most of them end.
    pub(super) transactions: VecDeque<Transaction>,
    pub(super) last_transaction: u64,
    pub(super) actions: VecDeque<Action<W, H>>,
    pub(super) times: Times,
    /// How far we have read the announcements in our own table and in the service's.
    pub(super) announcements_read: [u64; 2],
    /// Among the held requests. One that has left counts until the next full review.
    pub(super) shortest_held: Timeout,
    pub(super) probe_timer: ProbeTimer,
    pub(super) told_service: Hurry,
    /// Whether the next transaction is for the newest path in its queue, or for the oldest.
    pub(super) takes_newest: bool,
    /// Whether the next free slot is reserved for this process.
    pub(super) has_reservation: bool,
    /// Whether the last connection to come here was not part of a burst. The next cuts its wait for a recheck short.
    pub(super) is_last_connection_lone: bool,
    /// How long ibacm, or a service that has hung, may sit on a query before the SA sees it.
    pub(super) listener_delay: Duration,
}

#[derive(Default)]
pub(super) struct Times {
    pub last_step: Moment,
    pub last_request: Moment,
    /// When a connection last came here, or was seen to be waiting for a recheck.
    pub last_connection: Moment,
    /// It means nothing while the engine is idle.
    pub next_step: Moment,
    /// When every pending path is next looked at.
    pub next_review: Moment,
    /// After an unreadable reply, ids ask for themselves until then.
    pub stands_aside_until: Moment,
    /// When queries were last found to be lost, the latest first.
    pub losses: [Moment; 2],
    /// In the service, a short timeout that it has been told of, and until when it heeds that.
    pub hurry: (Timeout, Moment),
}

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    pub fn new(process: u64) -> Self {
        Self {
            process: hash(&[process]),
            pending: PendingPaths::new(),
            held: BTreeMap::new(),
            transactions: VecDeque::new(),
            last_transaction: 0,
            actions: VecDeque::new(),
            times: Times { next_step: Moment::NEVER, next_review: Moment::NEVER, ..Times::default() },
            announcements_read: [0; 2],
            shortest_held: Timeout::USUAL,
            probe_timer: ProbeTimer::default(),
            told_service: Hurry::default(),
            takes_newest: false,
            has_reservation: false,
            is_last_connection_lone: false,
            listener_delay: Duration::ZERO,
        }
    }

    pub fn next_action(&mut self) -> Option<Action<W, H>> {
        self.actions.pop_front()
    }

    /// When to call `step`, if nothing happens before.
    pub fn due_at(&self) -> Moment {
        if self.is_idle() { Moment::NEVER } else { self.times.next_step }
    }

    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.transactions.is_empty()
    }

    /// The timeout by which to time resends and probes. It does not make anyone fail sooner.
    pub(super) fn hurried(&self, timeout: Timeout, now: Moment) -> Timeout {
        let (hurry, until) = self.times.hurry;
        if now < until { timeout.min(hurry) } else { timeout }
    }

    pub(super) fn shortest_timeout(&self, now: Moment) -> Timeout {
        self.hurried(if self.holds_any() { self.shortest_held } else { Timeout::USUAL }, now)
    }

    /// The request gets no answer. Its query goes on, for whoever asks next.
    pub fn withdraw(&mut self, who: W) {
        let Some(id) = self.held.remove(&who) else { return };
        let Some(path) = self.pending.get(&id) else { return };
        path.waiters.remove(&who);
        if path.waiters.is_empty() {
            self.pending.set_queues(&id, Queues::default());
        }
    }

    /// Gives up every slot and transaction. Returns the requests that were held.
    pub fn abandon(&mut self, evidence: &Evidence, now: Moment) -> impl Iterator<Item = W> + use<W, H> {
        for mut transaction in self.transactions.drain(..) {
            transaction.release_slot(evidence.own.traffic(transaction.key.ends.sgid, now));
            self.actions.push_back(Action::Cancel(transaction.id));
        }
        self.pending = PendingPaths::new();
        std::mem::take(&mut self.held).into_keys()
    }
}

#[cfg(test)]
mod tests {
    use crate::routes::rig::Rig;

    #[test]
    fn a_withdrawn_request_gets_no_answer_and_its_path_is_not_asked_for() {
        let mut rig = Rig::new();
        rig.ask_all([8, 8, 9]);
        [1, 3].into_iter().for_each(|who| rig.engine.withdraw(who));
        rig.run_to(20);
        rig.reply(0);
        assert_eq!((rig.answers, rig.queries.len()), (vec![(20, 2, Ok(8))], 1));
    }

    #[test]
    fn abandoning_frees_every_slot_and_names_those_who_waited() {
        let mut rig = Rig::new();
        rig.ask_all([8, 9]);
        let waited: Vec<_> = rig.engine.abandon(&rig.host.evidence(), rig.now).collect();
        rig.act();
        assert_eq!((waited, rig.cancelled.len(), rig.window().traffic.queries().in_flight()), (vec![1, 2], 1, 0));
        assert!(rig.engine.is_idle());
    }
}
