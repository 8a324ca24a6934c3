//! Whether a request is a hit, the id's own query, or held.

use std::time::Duration;

use tables::counters::Counter;
use tables::{Claim, Slots};
use wire::{Moment, PathKey};

use super::interface::{Action, Admission, Caller, RouteError, RouteRequest, TransactionId};
use super::pending::{Waiter, id_of};
use super::state::RouteEngine;
use super::transactions::Purpose;
use crate::judge::{Evidence, Need, Verdict};
use crate::timeout::Timeout;
use crate::window::{LONGEST_REPLY, Window};

const REFRESH_TIMEOUT: Timeout = Timeout(Duration::from_secs(4));
/// The kernel resends an id's own query and we cannot stop that, so few may be in flight.
const MOST_OWN_QUERIES: usize = 2;

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// `key` is a [shared](Evidence::shared_key) one. `can_finish` says whether the driver could give an id its
    /// event later. Finding that out takes system calls, so it is called only if it matters.
    pub fn request(
        &mut self,
        evidence: &Evidence,
        (who, how): (W, H),
        key: PathKey,
        request: RouteRequest,
        can_finish: impl FnOnce() -> bool,
        now: Moment,
    ) -> Admission {
        let RouteRequest { caller, timeout, since } = request;
        let is_miss = match evidence.judge(&key, caller.need(), since, now) {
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
        self.hold(evidence, (who, how), key, Waiter { request, is_miss, counts_silence_from: since }, now);
        Admission::Held
    }

    /// Has the SA asked once more, when nothing more urgent waits.
    pub fn refresh(&mut self, evidence: &Evidence, key: PathKey, how: H, now: Moment) {
        self.step_by(now);
        self.pending.get_or_add(key, how, REFRESH_TIMEOUT).refresh_until = Some(now + LONGEST_REPLY);
        self.review(evidence, &id_of(&key), None, now);
    }

    fn may_hold(&self, caller: Caller, can_finish: impl FnOnce() -> bool, now: Moment) -> bool {
        match caller {
            Caller::Kernel | Caller::Lookup(_) => true,
            Caller::RealTimeId => false,
            Caller::Id | Caller::PromisedId => now >= self.times.stands_aside_until && can_finish(),
        }
    }

    /// An id's own query is the quickest way, where the SA is prompt and nobody is waiting for a turn.
    fn offer_own_query(
        &mut self,
        evidence: &Evidence,
        key: PathKey,
        timeout: Timeout,
        now: Moment,
    ) -> Option<TransactionId> {
        let traffic = evidence.own.traffic(key.ends.sgid, now);
        let window = Window(traffic);
        if !window.is_prompt(timeout, now) || !self.pending.is_empty() || evidence.live_service(now).is_some() {
            return None;
        }
        let claim =
            traffic.queries().claim(Purpose::OwnQuery.question(&key), window.size(now).min(MOST_OWN_QUERIES), now);
        let Claim::Granted { lease, in_flight } = claim else { return None };
        // Another process may have stored the answer and freed its slot since we looked.
        if !matches!(evidence.judge(&key, Need::Connection, now, now), Verdict::Ask) {
            traffic.queries().release(lease);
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
        self.shortest_timeout = if self.holds_any() { self.shortest_timeout.min(timeout) } else { timeout };
        self.pending.get_or_add(key, how, timeout).waiters.insert(who, waiter);
        self.held.insert(who, id);
        self.times.last_request = now;
        Window(evidence.own.traffic(key.ends.sgid, now)).forget_if_idle(now);
        self.review(evidence, &id, Some(who), now);
        // Behind more paths than there are slots, its turn cannot have come.
        if self.pending.len() <= Slots::COUNT {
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
