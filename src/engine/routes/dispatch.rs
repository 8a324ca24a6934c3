//! Which query or probe is sent next.

use std::time::Duration;

use tables::counters::Counter;
use tables::{Claim, Lease, Slots};
use wire::{Gid, Moment, PathKey};

use super::interface::{Action, TransactionId};
use super::pending::{Queue, id_of};
use super::state::RouteEngine;
use super::stepping::SLOW_POLL;
use super::transactions::{Purpose, Stage, Transaction};
use crate::judge::Evidence;
use crate::timeout::Timeout;
use crate::window::Window;

/// A process renews its reservation each time that it polls, so this allows it to miss two polls.
const RESERVATION: Duration = SLOW_POLL.saturating_mul(3);
/// Making an id can take a loaded host a while, so a probe has this many of its waits in which to leave.
const WAITS_TO_LEAVE: u32 = 5;

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// Starts as many transactions as the windows have room for.
    pub(super) fn dispatch(&mut self, evidence: &Evidence, now: Moment) {
        let mut blocked_port = None;
        self.has_reservation = false;
        for (port, queue, length) in self.pending.queues() {
            if queue == Queue::Urgent {
                evidence.own.traffic(port, now).change_timing(now, |timing| timing.backlog = length as u64);
            }
            let may_go = queue == Queue::Probe || now >= self.times.paused_until && blocked_port != Some(port);
            if may_go && !self.dispatch_queue(evidence, port, queue, now) && queue == Queue::Urgent {
                blocked_port = Some(port);
            }
        }
    }

    /// False if the window was full before the queue's end.
    fn dispatch_queue(&mut self, evidence: &Evidence, port: Gid, queue: Queue, now: Moment) -> bool {
        let (traffic, mut place) = (evidence.own.traffic(port, now), 0);
        let (slots, window) = match queue {
            Queue::Probe => (traffic.probes(), Slots::COUNT),
            Queue::Urgent | Queue::Background => (traffic.queries(), Window(traffic).size(now)),
        };
        let mut shortest_lease = Duration::MAX;
        while let Some(path) = self.pending.next_in(port, queue, &mut place) {
            let (key, lease) = (path.key, path.timeout.lease());
            let purpose = path.queues.probe.filter(|_| queue == Queue::Probe).map_or(Purpose::Query, Purpose::Probe);
            // A process that has gone may have taken the SA's reply with it.
            if lease < shortest_lease && slots.free_lapsed(now, lease) && purpose.is_query() {
                Window(traffic).on_abandoned(Moment::PAST, now);
            }
            shortest_lease = shortest_lease.min(lease);
            let is_reserved = slots.is_reserved_for_another(self.process, now, RESERVATION);
            match slots.claim(purpose.question(&key), window - usize::from(is_reserved), now) {
                Claim::AlreadyAsked => {}
                Claim::WindowFull => {
                    if !is_reserved && queue != Queue::Background {
                        slots.reserve(self.process, now);
                        self.has_reservation = true;
                    }
                    return false;
                }
                Claim::Granted { lease, in_flight } => {
                    slots.end_reservation(self.process);
                    if !self.send(evidence, key, queue, (lease, in_flight), now) {
                        slots.release(lease);
                    }
                }
            }
        }
        slots.end_reservation(self.process);
        true
    }

    /// False if it is no longer needed: the slot's last holder may have stored the answer since the path was queued.
    fn send(&mut self, evidence: &Evidence, key: PathKey, queue: Queue, slot: (Lease, usize), now: Moment) -> bool {
        let id = id_of(&key);
        self.review(evidence, &id, None, now);
        let Some(path) = self.pending.get(&id).filter(|path| path.queues.has(queue)) else { return false };
        let (how, timeout) = (path.how, path.timeout);
        if let Some(probed) = path.queues.probe.filter(|_| queue == Queue::Probe) {
            let transaction = self.begin(evidence, key, Purpose::Probe(probed), Some(slot), timeout, now);
            self.actions.push_back(Action::Probe(transaction, key, probed));
            return true;
        }
        if path.refresh_until.take().is_some() {
            self.review(evidence, &id, None, now);
        }
        let transaction = self.begin(evidence, key, Purpose::Query, Some(slot), timeout, now);
        self.actions.push_back(Action::Ask(transaction, key, how));
        true
    }

    /// `slot` comes with the number in flight. Without one, the transaction is outside the window.
    pub(super) fn begin(
        &mut self,
        evidence: &Evidence,
        key: PathKey,
        purpose: Purpose,
        slot: Option<(Lease, usize)>,
        timeout: Timeout,
        now: Moment,
    ) -> TransactionId {
        let (wait, waits, counter) = if purpose.is_query() {
            let window = Window(evidence.own.traffic(key.ends.sgid, now));
            evidence.own.mend_change_times(&key.ends, now);
            window.forget_if_idle(now);
            let wait = window.reply_wait(timeout, evidence.live_service(now).is_some(), now);
            window.on_send(now);
            (wait, 1, Counter::SaQueries)
        } else {
            (timeout.probe_wait(), WAITS_TO_LEAVE, Counter::Probes)
        };
        self.step_by(now + SLOW_POLL);
        self.last_transaction += 1;
        let (id, (lease, in_flight)) = (TransactionId(self.last_transaction), slot.unzip());
        self.transactions.push(Transaction {
            id,
            key,
            purpose,
            stage: Stage::AwaitedUntil(now + waits * wait),
            began: now,
            left_at: now,
            wait,
            lease,
            in_flight: in_flight.unwrap_or(1),
            timeout,
        });
        self.actions.push_back(Action::Count(counter));
        id
    }
}
