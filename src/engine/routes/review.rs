//! When a held request is answered or fails, and which queue its path waits in meanwhile.

use std::collections::VecDeque;
use std::ops::Bound::{Included, Unbounded};

use tables::Kind;
use tables::counters::Counter;
use wire::{Moment, PathKey};

use super::interface::{Action, RouteError, RouteRequest};
use super::pending::{PathId, Queues, Waiter};
use super::state::RouteEngine;
use super::transactions::Purpose;
use crate::judge::{Evidence, Need, Usable, Verdict};
use crate::window::{LONGEST_REPLY, Window};

/// As often as the kernel would send it.
const MOST_TRIES: u32 = 11;

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// Answers those of a path's waiters that can be answered, and queues the path for the rest. With `only`,
    /// the others are left as they are.
    pub(super) fn review(&mut self, evidence: &Evidence, id: &PathId, only: Option<W>, now: Moment) {
        let Some(path) = self.pending.get(id) else { return };
        let (key, how, timeout) = (path.key, path.how, path.timeout);
        let window = Window(evidence.own.traffic(key.ends.sgid, now));
        let silent_since = silent_since(evidence, &key, now);
        let mut queues = if only.is_some() { path.queues } else { Queues::default() };
        let mut is_last_call = false;
        let range = only.map_or((Unbounded, Unbounded), |who| (Included(who), Included(who)));
        let answered = path.waiters.extract_if(range, |&who, waiter| {
            let RouteRequest { caller, since, timeout } = waiter.request;
            let kept_waiting_since = window.silent_since(now).map_or(since, |silent| silent.min(since));
            let grace_at = kept_waiting_since + timeout.wait_before_grace();
            let need = if caller.need() == Need::Connection && now >= grace_at { Need::Overdue } else { caller.need() };
            let unheard_since = waiter.counts_silence_from.max(silent_since.unwrap_or(now));
            let last_call_at = unheard_since + timeout.0;
            let fails_at = unheard_since + timeout.longest_silence() + self.listener_delay;
            let answer = match evidence.judge(&key, need, since, now) {
                Verdict::Use(usable) => {
                    if since >= usable.expires && need == Need::Overdue {
                        path.refresh_until = Some(now + LONGEST_REPLY);
                        self.actions.push_back(Action::Count(Counter::GraceRoutes));
                    }
                    Ok(usable)
                }
                Verdict::Refused => Err(RouteError::NoPath),
                Verdict::Probe(record) => {
                    queues.probe = Some(record);
                    return false;
                }
                Verdict::Ask if now >= fails_at || path.losses >= MOST_TRIES => Err(RouteError::Silent),
                Verdict::Ask => {
                    queues.urgent |= need != Need::Hint;
                    queues.background |= need == Need::Hint;
                    is_last_call |= now >= last_call_at && window.may_make_last_call(last_call_at, timeout, now);
                    // Requests that began moments apart are dealt with together.
                    let next = [grace_at, last_call_at, fails_at].into_iter().filter(|&at| at > now).min();
                    let next = next.unwrap_or(now).max(now + timeout.0 / 50);
                    self.times.next_review = self.times.next_review.min(next);
                    return false;
                }
            };
            push_answer(&mut self.actions, evidence.own.kind, who, waiter, answer);
            true
        });
        for (who, _) in answered {
            self.held.remove(&who);
        }
        queues.background |= path.refresh_until.is_some_and(|until| now < until);
        self.times.next_review = self.times.next_review.min(self.next_full_review(now));
        self.pending.set_queues(id, queues);
        if is_last_call {
            let transaction = self.begin(evidence, key, Purpose::Query, None, timeout, now);
            self.actions.push_back(Action::Ask(transaction, key, how));
        }
    }

    /// Answers each of a path's waiters for which `answer` has one.
    pub(super) fn answer_all(
        &mut self,
        evidence: &Evidence,
        id: &PathId,
        mut answer: impl FnMut(&RouteRequest) -> Option<Result<Usable, RouteError>>,
    ) {
        let Some(path) = self.pending.get(id) else { return };
        path.waiters.retain(|&who, waiter| {
            let Some(answer) = answer(&waiter.request) else { return true };
            self.held.remove(&who);
            push_answer(&mut self.actions, evidence.own.kind, who, waiter, answer);
            false
        });
    }
}

/// A request that waited only for a probe is a hit if the cached path was confirmed, and otherwise a miss.
fn push_answer<W, H>(
    actions: &mut VecDeque<Action<W, H>>,
    own: Kind,
    who: W,
    waiter: &Waiter,
    answer: Result<Usable, RouteError>,
) {
    if waiter.request.caller.is_counted() {
        match (waiter.is_miss, answer.ok().filter(|usable| usable.table.is_some())) {
            (true, Some(_)) => actions.push_back(Action::Count(Counter::Coalesced)),
            (true, None) => {}
            (false, Some(usable)) => actions.extend(usable.hit_counters(own).map(Action::Count)),
            (false, None) => actions.push_back(Action::Count(Counter::RouteMisses)),
        }
    }
    actions.push_back(Action::Answer(who, answer));
}

/// Since when the SA has owed this port a reply and given none. While our query waits its turn at the
/// service, the replies that the service gets count too.
pub(super) fn silent_since(evidence: &Evidence, key: &PathKey, now: Moment) -> Option<Moment> {
    let own = Window(evidence.own.traffic(key.ends.sgid, now)).silent_since(now)?;
    let served = evidence.system.and_then(|system| system.existing_traffic(key.ends.sgid));
    Some(served.map_or(own, |traffic| own.max(traffic.timing(now).heard_at)))
}
