//! What the engine does as time passes, and when it next needs to run.
//!
//! Another process's answer arrives in shared memory, which raises no event. So while any path is pending,
//! the engine polls.

use std::ops::RangeInclusive;
use std::time::Duration;

use wire::Moment;

use super::review::counts_silence_from;
use super::state::RouteEngine;
use super::transactions::Purpose;
use crate::judge::Evidence;
use crate::timeout::Timeout;

/// The range of intervals for a few pending paths, and the longest for many.
const BRISK_POLL: Duration = Duration::from_millis(1);
pub const SLOW_POLL: Duration = Duration::from_millis(10);
const BATCH_POLL: Duration = Duration::from_millis(50);
/// With more transactions than this, they are looked over when that is due, and not after every reply.
const BATCH: usize = 16;
/// How often every pending path is looked at, in case an announcement was lost.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// With very many requests the interval grows, so that reviews stay a small share of the time.
const REVIEW_INTERVAL_PER_REQUEST: Duration = Duration::from_micros(25);

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// Every reply that had come by `polled_at` has been reported. A loaded host may have stalled since then.
    pub fn step(&mut self, evidence: &Evidence, polled_at: Moment, now: Moment) {
        if now < self.times.next_step && self.transactions.len() > BATCH {
            self.review_announced(evidence, now);
            self.times.last_step = polled_at;
            return self.dispatch(evidence, now);
        }
        self.excuse_lateness(evidence, now);
        let next_expiry = self.expire_transactions(evidence, polled_at, now);
        self.free_lapsed_slots(evidence, now);
        self.pending.forget_asked();
        self.review_announced(evidence, now);
        self.dispatch(evidence, now);
        let next_test = self.test_silent_sas(evidence, now);

        self.times.last_step = polled_at;
        let next_poll = if !self.pending.is_empty() {
            (now + self.poll_interval(now)).min(self.times.next_review)
        } else if self.transactions.iter().any(|transaction| transaction.lease.is_some()) {
            now + SLOW_POLL
        } else {
            now + REVIEW_INTERVAL
        };
        self.times.next_step = next_poll.min(next_expiry).min(next_test).max(now + BRISK_POLL / 2);
    }

    /// For the service: a caller has this timeout, so resends and probes must keep to it.
    pub fn hurry(&mut self, timeout: Timeout, now: Moment) {
        let timeout = timeout.max(Timeout::SHORTEST_AT_SERVICE);
        if self.hurried(timeout, now) == timeout {
            self.times.hurry = (timeout, now + timeout.hurry_lifetime());
            self.step_by(now);
        }
    }

    /// Says how long something between the kernel and the SA may sit on a query. That is added to every timeout.
    pub fn set_listener_delay(&mut self, delay: Duration) {
        self.listener_delay = delay;
    }

    /// Call after storing many paths at once.
    pub fn table_changed(&mut self, now: Moment) {
        self.times.next_review = now;
        self.step_by(now);
    }

    /// Call before adding work: an idle engine's time for the next step is out of date.
    pub(super) fn step_by(&mut self, latest: Moment) {
        self.times.next_step = self.due_at().min(latest);
    }

    /// A caller that waits for one path at a time needs each soon. One that waits for many gains more
    /// from leaving the CPU to those who are asking, and from taking its answers in batches.
    pub(super) fn poll_interval(&self, now: Moment) -> Duration {
        let paths = self.pending.len() as u32;
        let batch = (BRISK_POLL * paths / 4).min(self.shortest_timeout(now).negligible()).clamp(SLOW_POLL, BATCH_POLL);
        let longest = match self.transactions.back() {
            // Their replies raise no event of ours, and the window stands idle until we look. Few come back soon.
            Some(last) if last.purpose == Purpose::OwnQuery => {
                (BRISK_POLL * self.transactions.len() as u32 / 8).clamp(BRISK_POLL, SLOW_POLL)
            }
            _ if self.has_reservation => SLOW_POLL,
            _ => batch,
        };
        // With nothing of our own in flight, looking is the only way to hear of an answer.
        let shortest = if self.transactions.is_empty() { BRISK_POLL / 2 } else { BRISK_POLL };
        (now.since(self.times.last_request) / 16).max(BRISK_POLL * paths / 2).clamp(shortest, longest)
    }

    pub(super) fn next_full_review(&self, now: Moment) -> Moment {
        now + REVIEW_INTERVAL.max(REVIEW_INTERVAL_PER_REQUEST * self.held.len() as u32)
    }

    /// Time in which this process did not run is not the SA's silence: stock's query would have gone on.
    fn excuse_lateness(&mut self, evidence: &Evidence, now: Moment) {
        let late = now.since(self.due_at());
        if late < SLOW_POLL {
            return;
        }
        let tick = evidence.rules.tick;
        for path in self.pending.iter_mut().filter(|path| late > path.timeout.resend_interval(tick)) {
            let sa_silent_from = counts_silence_from(evidence, &path.key, now);
            for waiter in path.waiters.values_mut().filter(|waiter| late > waiter.request.timeout.resend_interval(tick))
            {
                waiter.counts_silence_from =
                    waiter.counts_silence_from.map(|from| now.min(from.max(sa_silent_from) + late));
            }
        }
    }

    /// Takes over the questions of processes that were killed or stopped.
    fn free_lapsed_slots(&self, evidence: &Evidence, now: Moment) {
        for (port, ..) in self.pending.queues() {
            let (traffic, lease) = (evidence.own.traffic(port, now), self.shortest_timeout(now).lease());
            traffic.queries().free_lapsed(now, lease);
            traffic.probes().free_lapsed(now, lease);
        }
    }

    /// Reviews the paths to peers that other processes have announced, and now and then all paths.
    fn review_announced(&mut self, evidence: &Evidence, now: Moment) {
        let mut reviews_all = now >= self.times.next_review;
        for (index, table) in [Some(evidence.own), evidence.system].into_iter().flatten().enumerate() {
            table.catch_up();
            match table.news(&mut self.announcements_read[index]) {
                None => reviews_all = true,
                Some(_) if reviews_all => {}
                Some(guids) => guids.for_each(|guid| self.review_peers(evidence, guid..=guid, now)),
            }
        }
        if reviews_all {
            self.times.next_review = self.next_full_review(now);
            self.review_peers(evidence, 0..=u64::MAX, now);
            let waiters = self.pending.iter_mut().flat_map(|path| path.waiters.values());
            self.shortest_held = waiters.map(|waiter| waiter.request.timeout).min().unwrap_or(Timeout::USUAL);
        }
    }

    fn review_peers(&mut self, evidence: &Evidence, guids: RangeInclusive<u64>, now: Moment) {
        let mut last = None;
        while let Some(id) = self.pending.next_for_peers(&guids, last) {
            self.review(evidence, &id, None, now);
            last = Some(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{MS, START};
    use crate::routes::RouteError;
    use crate::routes::rig::{Rig, times};

    #[test]
    fn polling_slows_with_the_wait_and_with_the_number_of_paths() {
        let interval = |paths: u16, waited_ms: u32, timeout_ms: u32| {
            let mut rig = Rig::new().warmed(112, 20);
            rig.timeout = Timeout(timeout_ms * MS);
            rig.ask_all(10..10 + paths);
            rig.engine.poll_interval(START + waited_ms * MS).as_millis()
        };
        assert_eq!([0, 40, 1000].map(|waited| interval(1, waited, 2000)), [1, 2, 10]);
        assert_eq!([8, 100, 1000].map(|paths| interval(paths, 0, 2000)), [4, 25, 50]);
        assert_eq!([100, 800].map(|timeout| interval(1000, 0, timeout)), [10, 20]);
    }

    #[test]
    fn a_query_that_nobody_waits_for_is_still_renewed_and_then_the_engine_sleeps() {
        let mut rig = Rig::new();
        rig.ask(9);
        rig.engine.withdraw(1);
        rig.run_to(1);
        assert_eq!(rig.engine.due_at(), START + 11 * MS);
        rig.reply(0);
        assert!(rig.engine.due_at() == Moment::NEVER && rig.answers.is_empty());
    }

    #[test]
    fn time_in_which_the_process_did_not_run_is_not_silence() {
        let mut rig = Rig::new();
        rig.timeout = Timeout(100 * MS);
        rig.ask(9);
        rig.run_to(50);
        rig.stall_to(1050);
        rig.run_to(2000);
        assert!(matches!(rig.answers[..], [(1170..=1176, 1, Err(RouteError::Silent))]), "{:?}", rig.answers);
    }

    #[test]
    fn a_dead_processs_probe_is_taken_over_when_its_lease_lapses() {
        let mut dead = Rig::new().knowing([9]);
        let mut rig = dead.sibling();
        dead.ask(9);
        rig.ask(9);
        rig.run_to(520);
        assert!(matches!(times(&rig.probes)[..], [501..=511]), "{:?}", rig.probes);
    }

    #[test]
    fn a_path_stored_without_notice_is_found_by_the_next_full_review_or_when_we_are_told() {
        for (is_told, found_at) in [(false, 250), (true, 100)] {
            let mut rig = Rig::new().warmed(1, 500);
            rig.ask(9);
            rig.run_to(100);
            rig.host.learn(9, rig.now);
            if is_told {
                rig.engine.table_changed(rig.now);
            }
            rig.run_to(1000);
            assert_eq!(rig.answers, [(found_at, 1, Ok(9))]);
        }
    }

    #[test]
    fn no_hurry_is_quicker_than_a_timeout_of_100_ms() {
        let mut rig = Rig::new();
        rig.ask(9);
        rig.engine.hurry(Timeout(Duration::ZERO), START);
        rig.run_to(200);
        assert_eq!(times(&rig.queries), [0, 16, 32, 48, 64, 80, 96]);
    }

    #[test]
    fn a_hurry_quickens_resends_for_a_second_and_fails_nobody_sooner() {
        let mut rig = Rig::new();
        rig.ask(9);
        [1000, 1500].into_iter().for_each(|ms| rig.engine.hurry(Timeout(ms * MS), START));
        rig.run_to(1400);
        assert_eq!(times(&rig.queries)[7..], [728, 832, 936, 1140, 1344]);
        assert!(rig.answers.is_empty());
    }
}
