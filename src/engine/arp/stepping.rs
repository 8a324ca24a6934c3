//! What the engine does as time passes, and when it next needs to run.

use std::time::Duration;

use wire::Moment;

use super::answers::IPOIB_TIMEOUT;
use super::interface::ArpAction;
use super::pause;
use super::state::ArpEngine;
use crate::judge::Evidence;
use crate::routes::SLOW_POLL;

/// Another process frees its turn in shared memory, which raises no event. One that waits for a single neighbour
/// looks this often.
const BRISK_POLL: Duration = Duration::from_millis(2);

impl<W: Ord + Copy, H: Copy> ArpEngine<W, H> {
    /// Every answer that had come by `polled_at` has been reported. Call it after reporting any.
    pub fn step(&mut self, evidence: &Evidence, polled_at: Moment, now: Moment) {
        self.keep_leases(evidence, now);
        let next_expiry = self.expire_turns(evidence, polled_at, now);
        self.give_up_in_silence(evidence, now);
        let next_test = self.test_sas(evidence, polled_at, now);
        self.expire_pair(now);
        self.listen(evidence, now);
        if !self.turns.is_empty() {
            self.hurry_service(evidence, now);
        }
        self.dispatch(evidence, now);

        let pauses = self.queues.keys().map(|&port| pause::ends_at(evidence, port, now));
        let next_turn = pauses.filter(|&end| end > now).min().unwrap_or(Moment::NEVER);
        let next = (now + self.poll_interval()).min(next_expiry).min(next_test).min(next_turn).min(self.next_review);
        self.next_step = next.max(now + BRISK_POLL / 4);
    }

    /// In a job, this host's peers wait for its service just as it waits for theirs.
    pub(super) fn hurry_service(&mut self, evidence: &Evidence, now: Moment) {
        let timeout = self.shortest.min(IPOIB_TIMEOUT);
        if self.told_service.is_due(evidence, timeout, now) {
            self.actions.push_back(ArpAction::Hurry(timeout));
        }
    }

    /// Call before adding work: an idle engine's time for the next step is out of date.
    pub(super) fn step_by(&mut self, latest: Moment) {
        self.next_step = self.due_at().min(latest);
    }

    pub(super) fn poll_interval(&self) -> Duration {
        let is_lone = self.wanted.len() == 1 && self.turns.is_empty();
        if is_lone { BRISK_POLL } else { SLOW_POLL.min(self.shortest.0 / 4).max(BRISK_POLL) }
    }

    /// Renews those of our tests, and takes over from processes that were killed or stopped.
    fn keep_leases(&mut self, evidence: &Evidence, now: Moment) {
        for test in &mut self.tests {
            let slots = evidence.arp_window(test.link.port, now).traffic.probes();
            test.lease = test.lease.and_then(|lease| slots.renew(lease, now));
        }
        let mut ports: Vec<_> =
            self.turns.values().map(|turn| turn.neighbour.link.port).chain(self.queues.keys().copied()).collect();
        ports.dedup();
        for window in ports.into_iter().map(|port| evidence.arp_window(port, now)) {
            // Time in which nobody ran to test the SA is not its silence.
            let (late, timing) = (now.since(self.due_at()), window.traffic.timing(now));
            if late.min(now.since(timing.sent_at) / 2) > self.shortest.resend_interval(window.tick)
                && let Some(since) = timing.silent_since
            {
                window.excuse_silence(now.min(since.max(timing.excused_at) + late));
            }
            window.traffic.queries().free_lapsed(now, self.shortest.lease());
            window.traffic.probes().free_lapsed(now, self.shortest.lease());
        }
    }
}
