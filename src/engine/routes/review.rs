//! When a held request is answered or fails, and which queue its path waits in meanwhile.

use std::collections::VecDeque;
use std::ops::Bound::{Included, Unbounded};

use tables::Kind;
use tables::counters::Counter;
use wire::{Moment, PathKey};

use super::interface::{Action, RouteError, RouteRequest};
use super::pending::{PathId, Queues, Waiter};
use super::state::RouteEngine;
use crate::judge::{Evidence, Need, Usable, Verdict};
use crate::probe_timer;
use crate::timeout::Timeout;
use crate::window::LONGEST_REPLY;

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// Answers those of a path's waiters that can be answered, and queues the path for the rest. With `only`,
    /// the others are left as they are.
    pub(super) fn review(&mut self, evidence: &Evidence, id: &PathId, only: Option<W>, now: Moment) {
        let Some(path) = self.pending.get(id) else { return };
        let key = path.key;
        let silent_since = evidence.window(key.ends.sgid, now).silent_since(now);
        let sa_silent_from = counts_silence_from(evidence, &key, now);
        let has_service = evidence.live_service(now).is_some();
        // The service needs this long for as many tries as the kernel would make.
        let shortest = if has_service { Timeout::SHORTEST_AT_SERVICE } else { Timeout::default() };
        let are_probes_ignored = self.probe_timer.are_probes_ignored(now);
        let mut queues = if only.is_some() { path.queues } else { Queues::default() };
        let range = only.map_or((Unbounded, Unbounded), |who| (Included(who), Included(who)));
        let answered = path.waiters.extract_if(range, |&who, waiter| {
            let RouteRequest { caller, since, timeout } = waiter.request;
            let kept_waiting_since = silent_since.map_or(since, |silent| silent.min(since));
            let grace_at = kept_waiting_since + timeout.wait_before_grace();
            let need = if caller.need() == Need::Connection && now >= grace_at { Need::Overdue } else { caller.need() };
            let is_coming = || self.is_last_connection_lone && evidence.is_recheck_coming(&key, now);
            // The age is read first. Otherwise the verdict could have the old path, and the age be that of a new one.
            let awaits_recheck = waiter.would_await_recheck(is_coming, now) && evidence.is_old(&key, now);
            let answer = match evidence.judge(&key, need, since, now) {
                Verdict::Use(_) if awaits_recheck => {
                    queues.awaits_recheck = true;
                    self.times.last_connection = now;
                    self.times.next_review = self.times.next_review.min(waiter.next_recheck_review(now));
                    return false;
                }
                Verdict::Use(usable) => {
                    if since >= usable.expires && need == Need::Overdue {
                        path.refresh_until = Some(now + LONGEST_REPLY);
                        self.actions.push_back(Action::Count(Counter::GraceRoutes));
                    }
                    Ok(usable)
                }
                Verdict::Refused => Err(RouteError::NoPath),
                verdict @ (Verdict::Probe(_) | Verdict::Ask) => {
                    if let Verdict::Probe(record) = verdict {
                        queues.probe = Some(record);
                        if !are_probes_ignored {
                            return false;
                        }
                    }
                    // A path whose own queries keep being lost fails though the SA answers others.
                    let needs_sa_since = *waiter.counts_silence_from.get_or_insert(now);
                    let silent_from =
                        if path.losses >= Timeout::TRIES { needs_sa_since } else { needs_sa_since.max(sa_silent_from) };
                    // A peer that has ignored our probe keeps the service waiting too, before that asks the SA.
                    let timeout_at_sa = timeout.max(shortest);
                    let is_probed_again = has_service && !waiter.is_miss;
                    let delay =
                        self.listener_delay + probe_timer::usual_wait(timeout_at_sa) * u32::from(is_probed_again);
                    let fails_at = silent_from + delay + timeout_at_sa.longest_silence(evidence.rules.tick);
                    // Requests that began moments apart are dealt with together.
                    let soon = now + timeout.negligible() / 2;
                    if soon < fails_at {
                        queues.urgent |= need != Need::Hint;
                        queues.background |= need == Need::Hint;
                        let next = if now < grace_at { grace_at.max(soon) } else { fails_at };
                        self.times.next_review = self.times.next_review.min(next);
                        return false;
                    }
                    Err(RouteError::Silent)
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

/// While our query waits its turn at the service, the replies that the service gets count too.
pub(super) fn counts_silence_from(evidence: &Evidence, key: &PathKey, now: Moment) -> Moment {
    let served = evidence.services_window(key.ends.sgid).map_or(Moment::PAST, |window| window.counts_silence_from(now));
    evidence.window(key.ends.sgid, now).counts_silence_from(now).max(served)
}

#[cfg(test)]
mod tests {
    use Counter::{Coalesced, GraceRoutes, RouteHits, RouteMisses};

    use super::*;
    use crate::fixtures::{MS, SECOND, START, gid};
    use crate::routes::Outcome;
    use crate::routes::rig::{Rig, peers};

    fn ends_at(mut rig: Rig, timeout_ms: u32) -> (u32, Result<u16, RouteError>) {
        rig.timeout = Timeout(timeout_ms * MS);
        rig.ask(9);
        rig.run_to(30_000);
        let [(at, 1, answer)] = rig.answers[..] else { panic!("{:?}", rig.answers) };
        (at, answer)
    }

    #[test]
    fn a_silent_sa_fails_a_request_when_the_kernel_would() {
        for (timeout, kernels) in [(10, 88), (100, 176), (2000, 2244)] {
            let (at, answer) = ends_at(Rig::new(), timeout);
            assert!(
                answer == Err(RouteError::Silent) && (kernels - timeout / 80 - 1..=kernels + 1).contains(&at),
                "{at}"
            );
        }
    }

    #[test]
    fn the_delay_of_a_listener_is_added() {
        let mut rig = Rig::new();
        rig.engine.set_listener_delay(SECOND);
        assert_eq!(ends_at(rig, 100).0, 1176);
    }

    #[test]
    fn a_reply_to_anyone_starts_the_timeout_again_even_one_to_the_service() {
        for is_to_service in [false, true] {
            let mut rig = Rig::with_service();
            rig.timeout = Timeout(100 * MS);
            rig.ask(9);
            rig.run_to(150);
            let table = if is_to_service { rig.host.system() } else { &rig.host.own };
            table.traffic(gid(1), rig.now).change_timing(rig.now, |timing| timing.heard_at = rig.now);
            rig.run_to(1000);
            assert_eq!(rig.answers, [(326, 1, Err(RouteError::Silent))]);
        }
    }

    #[test]
    fn a_path_whose_own_queries_are_all_lost_fails_though_others_are_answered() {
        let mut rig = Rig::new().warmed(8, 20);
        rig.timeout = Timeout(100 * MS);
        rig.ask(9);
        for ms in (10..1000).step_by(10) {
            rig.run_to(ms);
            rig.window().on_reply(rig.now, true, rig.now);
        }
        assert!(matches!(rig.answers[..], [(300..600, 1, Err(RouteError::Silent))]), "{:?}", rig.answers);
    }

    #[test]
    fn an_expired_path_is_probed_and_used_once_the_sa_has_kept_a_connection_waiting() {
        let mut rig = Rig::new();
        rig.host.learn(9, START - 60 * SECOND);
        rig.ask(9);
        rig.run_to(499);
        assert!(rig.probes.is_empty());
        rig.run_to(510);
        rig.confirm(0);
        assert_eq!((&rig.answers[..], rig.counted([GraceRoutes])), (&[(510, 1, Ok(9))][..], [1]));
    }

    #[test]
    fn a_confirmed_path_is_a_hit_and_a_shared_query_is_coalesced() {
        let mut rig = Rig::new().knowing([8]);
        rig.ask_all([8, 9, 9, 9]);
        rig.run_to(20);
        rig.confirm(0);
        rig.reply(0);
        assert_eq!(rig.counted([RouteHits, RouteMisses, Coalesced, GraceRoutes]), [1, 3, 2, 0]);
    }

    #[test]
    fn a_path_that_the_sa_had_to_give_again_is_a_miss() {
        let mut rig = Rig::new().knowing([9]);
        rig.ask(9);
        rig.run_to(60);
        rig.report(rig.queries[0].id, Outcome::NoPath);
        assert_eq!(rig.counted([RouteHits, RouteMisses]), [0, 1]);
    }

    #[test]
    fn once_probes_are_seen_to_be_ignored_the_sa_is_asked_at_once() {
        let mut rig = Rig::new().warmed(100, 20).knowing(10..110);
        rig.ask_all(10..110);
        rig.run_to(55);
        assert_eq!(peers(&rig.queries).len(), 100);
    }

    #[test]
    fn an_unexpired_path_is_no_grace_route_however_long_it_took() {
        let mut rig = Rig::new().knowing([9]);
        rig.ask(9);
        rig.run_to(600);
        rig.confirm(0);
        assert_eq!((rig.answers.len(), rig.counted([GraceRoutes])), (1, [0]));
    }
}
