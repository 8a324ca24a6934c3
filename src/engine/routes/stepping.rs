//! What the engine does as time passes, and when it next needs to run.
//!
//! Another process's answer arrives in shared memory, which raises no event. So while any path is pending,
//! the engine polls.

use std::ops::RangeInclusive;
use std::time::Duration;

use wire::{Gid, Moment};

use super::review::silent_since;
use super::state::RouteEngine;
use crate::judge::Evidence;
use crate::window::Window;

/// The range of intervals for a few pending paths, and the longest for many.
const BRISK_POLL: Duration = Duration::from_millis(1);
pub(super) const SLOW_POLL: Duration = Duration::from_millis(10);
const BATCH_POLL: Duration = Duration::from_millis(50);
/// How often every pending path is looked at, in case an announcement was lost.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// With very many requests the interval grows, so that reviews stay a small share of the time.
const REVIEW_INTERVAL_PER_REQUEST: Duration = Duration::from_micros(25);
/// How long one call of `await_table` holds queries back.
const TABLE_PAUSE: Duration = Duration::from_millis(500);

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    pub fn step(&mut self, evidence: &Evidence, now: Moment) {
        self.excuse_lateness(evidence, now);
        self.expire_transactions(evidence, now);
        self.review_announced(evidence, now);
        self.dispatch(evidence, now);

        self.times.last_step = now;
        self.times.next_step = if !self.pending.is_empty() {
            now + self.poll_interval(now)
        } else if self.transactions.iter().any(|transaction| transaction.lease.is_some()) {
            now + SLOW_POLL
        } else {
            now + REVIEW_INTERVAL
        };
    }

    /// Says how long something between the kernel and the SA may sit on a query. That is added to every timeout.
    pub fn set_listener_delay(&mut self, delay: Duration) {
        self.listener_delay = delay;
    }

    /// A table of all this port's paths is on its way, and the SA will answer little else meanwhile.
    pub fn await_table(&mut self, evidence: &Evidence, port: Gid, now: Moment) {
        self.times.paused_until = now + TABLE_PAUSE;
        Window(evidence.own.traffic(port, now)).on_reply(false, now);
    }

    /// Call after storing many paths at once.
    pub fn table_changed(&mut self, now: Moment) {
        (self.times.paused_until, self.times.next_review) = (Moment::PAST, now);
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
        let batch = (BRISK_POLL * paths / 4).min(self.shortest_timeout.negligible()).clamp(SLOW_POLL, BATCH_POLL);
        let longest = if self.has_reservation { SLOW_POLL } else { batch };
        (now.since(self.times.last_request) / 8).max(BRISK_POLL * paths / 2).clamp(BRISK_POLL, longest)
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
        for path in self.pending.iter_mut().filter(|path| late > path.timeout.resend_interval()) {
            let silent_since = silent_since(evidence, &path.key, now).unwrap_or(now);
            for waiter in path.waiters.values_mut().filter(|waiter| late > waiter.request.timeout.resend_interval()) {
                waiter.counts_silence_from = now.min(waiter.counts_silence_from.max(silent_since) + late);
            }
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
