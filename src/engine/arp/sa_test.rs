//! When the SA is asked something, to tell a dead peer from a slow SA.
//!
//! The SA answers in order. So once it has answered a query that we sent after a turn began, a peer that is still silent
//! is not waiting in its queue. The query is for the path from our port to itself.

use std::time::Duration;

use tables::{Claim, PortTraffic, SaTiming, hash};
use wire::{Endpoints, Moment};

use super::answers::{IPOIB_TIMEOUT, take_sample};
use super::interface::{ArpAction, Link};
use super::pause::{IPOIB_RESEND, Sample, is_put_up_with};
use super::state::{ArpEngine, SaTest};
use crate::judge::Evidence;
use crate::routes::{Outcome, RESERVATION, TransactionId};
use crate::timeout::Timeout;
use crate::window::{PROMPT_REPLY, Window};

impl<W: Ord + Copy, H: Copy> ArpEngine<W, H> {
    /// Takes what became of a test. One that is lost or cannot be sent keeps its slot, and the next follows in time.
    pub fn report(&mut self, evidence: &Evidence, id: TransactionId, outcome: Outcome, now: Moment) {
        if matches!(outcome, Outcome::Path(..) | Outcome::NoPath) {
            self.time_pair(evidence, id, now);
        }
        let Some(test) = self.tests.iter_mut().find(|test| test.id == id) else { return };
        match outcome {
            Outcome::Left => test.left_at = now,
            Outcome::Path(..) | Outcome::NoPath => {
                let SaTest { link, began, left_at, window: size, .. } = *test;
                let port = link.port;
                let (window, took) = (evidence.arp_window(port, now), self.time_since(left_at, now));
                let in_flight = window.traffic.queries().in_flight();
                self.in_doubt.retain(|link| link.port != port);
                self.cancel_tests(evidence, |test| test.link.port == port, now);
                take_sample(evidence, window, Sample { took, in_flight: size, is_test: true }, now);
                // While the SA takes longer than IPoIB waits, no peer can answer. If that lasts, it is as bad as silence.
                let (timing, longest) = (window.traffic.timing(now), IPOIB_TIMEOUT.longest_silence(window.tick));
                let may_recover = !timing.least.is_zero() && timing.least < longest && !is_put_up_with(&timing);
                if took < longest || may_recover {
                    window.on_reply(if took < longest { began } else { Moment::PAST }, in_flight != 0, now);
                }
            }
            Outcome::Confirmed | Outcome::Lost | Outcome::Abandoned | Outcome::NotSent(_) => {}
        }
    }

    /// Tests the SA of each port that has an overdue turn, or is in doubt. Returns when to look again.
    pub(super) fn test_sas(&mut self, evidence: &Evidence, polled_at: Moment, now: Moment) -> Moment {
        let (mut next, mut links) = (Moment::NEVER, std::mem::take(&mut self.in_doubt));
        links.retain(|link| self.is_test_of_use(evidence, link, now));
        let has_map = evidence.live_service(now).is_some_and(|system| system.map_made_at().is_some());
        for turn in self.turns.values() {
            let window = evidence.arp_window(turn.neighbour.link.port, now);
            let (timing, link) = (window.traffic.timing(now), turn.neighbour.link);
            // In a crowd, tests at the first sign of a queue would be what makes it grow. And where the service has a
            // map, they would hold up the survey that makes them needless.
            let patience = if timing.pause.is_zero() && !has_map { PROMPT_REPLY } else { 2 * IPOIB_RESEND };
            let overdue_at = turn.began + (2 * timing.recent).max(patience.min(self.shortest.0 / 10));
            if polled_at < overdue_at {
                next = next.min(overdue_at);
            } else if timing.last_answered <= turn.began
                && !links.contains(&link)
                && self.is_test_of_use(evidence, &link, now)
            {
                links.push(link);
            }
        }
        // A test that nothing calls for any more is kept for a while, since its reply says how busy the SA is.
        let is_stale = |test: &SaTest| {
            let longest = evidence.arp_window(test.link.port, now).traffic.timing(now).recent * 4 + IPOIB_TIMEOUT.0 / 4;
            links.iter().all(|link| link.port != test.link.port) && now.since(test.began) > longest
        };
        self.cancel_tests(evidence, is_stale, now);
        links.into_iter().fold(next, |next, link| next.min(self.test_sa(evidence, link, now)))
    }

    /// Only if someone waits for a turn or has a fallback, or others' answers keep a silent peer's timeout from running.
    /// A service would answer it from its table. So if that is busy, or has lately found the SA silent, the peer's is
    /// taken to be in the same state.
    fn is_test_of_use(&self, evidence: &Evidence, link: &Link, now: Moment) -> bool {
        let slots = evidence.arp_window(link.port, now).traffic.queries();
        let is_awaited =
            self.queues.contains_key(&link.port) || slots.is_reserved_for_another(self.process, now, RESERVATION);
        let has_fallback =
            || self.wanted.values().flat_map(|wanted| wanted.waiters.values()).any(|request| request.has_fallback);
        let has_met_silence = evidence.services_window(link.port).is_some_and(|served| {
            let timing = served.traffic.timing(now);
            timing.silent_since.is_some() && now.since(timing.sent_at) < self.shortest.0
        });
        (is_awaited || self.has_passed_over(evidence, link, now) || has_fallback())
            && !evidence.is_service_busy(link.port, now)
            && !has_met_silence
    }

    /// Whether a neighbour that is waited for has been silent for long while others answered. Beside a service, a slow
    /// SA is no such sign, since the service does not answer in order.
    fn has_passed_over(&self, evidence: &Evidence, link: &Link, now: Moment) -> bool {
        let SaTiming { heard_at, recent, .. } = evidence.arp_window(link.port, now).traffic.timing(now);
        let before = heard_at.min(now - (self.shortest.0 / 5).min(2 * IPOIB_RESEND) - 4 * recent);
        (recent < 2 * PROMPT_REPLY || evidence.live_service(now).is_none())
            && self.turns.iter().any(|(id, turn)| turn.began < before && self.wanted.contains_key(id))
    }

    /// Sends a test if it is time for one. Returns when the next would be due.
    fn test_sa(&mut self, evidence: &Evidence, link: Link, now: Moment) -> Moment {
        let window = evidence.arp_window(link.port, now);
        let (slots, ours) = (window.traffic.probes(), self.tests.iter().filter(|test| test.link.port == link.port));
        let (tries, last) = (ours.clone().count(), ours.clone().map(|test| test.began).max());
        let due_at = last.map_or(now, |last| last + self.test_interval(window, tries, now));
        // Another process's test will do for us too.
        if now < due_at || tries == 0 && slots.in_flight() != 0 {
            return if tries == 0 { Moment::NEVER } else { due_at };
        }
        // If the SA is merely slow, the oldest will be answered first.
        if tries >= Timeout::TRIES as usize {
            self.cancel_tests(evidence, |test| test.link.port == link.port && Some(test.began) == last, now);
        }
        self.count += 1;
        let question = hash(&[self.process, self.count]);
        if let Claim::Granted { lease, .. } = slots.claim(question, PortTraffic::PROBE_SLOTS, now) {
            let (id, port) = (TransactionId(self.count), link.port);
            window.on_send(now);
            self.tests.push(SaTest {
                id,
                link,
                began: now,
                left_at: now,
                lease: Some(lease),
                window: window.size(now),
            });
            let ends = Endpoints { sgid: port, dgid: port, pkey: link.pkey };
            self.actions.push_back(ArpAction::TestSa(id, ends));
            if tries == 0 {
                self.pair_if_of_use(evidence, id, ends, now);
            }
        }
        now + self.test_interval(window, tries + 1, now)
    }

    /// As often as the kernel would resend, or sooner at first where the SA is known to be quick.
    fn test_interval(&self, window: Window, tries: usize, now: Moment) -> Duration {
        let SaTiming { recent, pause, .. } = window.traffic.timing(now);
        // Unlike a route's timeout, an address's is not lengthened by the rounding of each try.
        let kernels = (self.shortest.min(Timeout::USUAL).0 / 10).max(window.tick);
        match (recent.is_zero(), pause.is_zero()) {
            (true, _) => kernels,
            (false, true) => kernels.min(PROMPT_REPLY * (1 << tries.saturating_sub(1))).max(2 * recent),
            (false, false) => (2 * kernels).max(2 * recent),
        }
    }

    pub(super) fn cancel_tests(&mut self, evidence: &Evidence, is_unwanted: impl Fn(&SaTest) -> bool, now: Moment) {
        for test in self.tests.extract_if(.., |test| is_unwanted(test)) {
            if let Some(lease) = test.lease {
                evidence.arp_window(test.link.port, now).traffic.probes().release(lease);
            }
            self.actions.push_back(ArpAction::Cancel(test.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use crate::arp::rig::Rig;
    use crate::fixtures::{START, gid};

    #[test]
    fn a_silent_sa_is_tested_at_the_kernels_pace_and_a_quick_one_sooner() {
        let times = |mut rig: Rig| {
            rig.ask_all(10..20);
            rig.run_to(600);
            rig.test_times()
        };
        assert_eq!(times(Rig::new()), [10, 210, 410]);
        assert_eq!(times(Rig::new().warmed(1, 1)), [10, 20, 40, 80, 160, 320, 520]);
    }

    #[test]
    fn a_lone_request_costs_no_test_unless_it_has_a_fallback() {
        for (has_fallback, tests) in [(false, 0), (true, 1)] {
            let mut rig = Rig { has_fallback, ..Rig::new() };
            rig.ask(10);
            rig.run_to(100);
            assert_eq!(rig.tests.len(), tests);
        }
    }

    #[test]
    fn a_dead_peer_fails_when_stock_would_though_others_go_on_answering() {
        let mut rig = Rig::new().warmed(8, 1);
        rig.ask_all([10, 11]);
        rig.run_to(1);
        rig.answer(11);
        rig.run_to(215);
        assert_eq!(rig.tests.len(), 1);
        rig.answer_test(0);
        assert_eq!(rig.released, [(1, 11, 2000), (215, 10, 1785)]);
    }

    #[test]
    fn the_first_window_waits_for_the_tests_result() {
        let mut rig = Rig::new();
        rig.ask_all(10..20);
        rig.run_to(50);
        rig.answer(10);
        assert_eq!(rig.solicited.len(), 1);
        rig.run_to(60);
        rig.answer_test(0);
        assert_eq!((rig.solicited.len(), rig.cancelled), (4, 1));
    }

    #[test]
    fn a_service_with_a_map_is_given_time_for_its_survey() {
        let mut rig = Rig::with_service();
        rig.host.system().set_map_made_at(Some(SystemTime::UNIX_EPOCH + Duration::from_secs(1)));
        rig.ask_all(10..20);
        rig.run_to(300);
        assert_eq!(rig.test_times(), [200]);
    }

    #[test]
    fn a_busy_service_is_not_asked() {
        let mut rig = Rig::with_service();
        rig.host.system().traffic(gid(1), START).queries().claim(1, 1, START);
        rig.ask_all(10..20);
        rig.run_to(500);
        assert_eq!(rig.tests, []);
    }
}
