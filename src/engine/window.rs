//! How many requests may be in flight to the SA, and what its silence means. It knows nothing of what they ask.
//!
//! The SA drops nothing until its queue is ten seconds long, by when every caller has failed. So the window
//! follows delay, as TCP Vegas's does, and not loss. It doubles with each round of replies until they get slower.

use std::time::Duration;

use tables::{PortTraffic, SaTiming};
use wire::{Gid, Moment};

use crate::judge::Evidence;
use crate::timeout::Timeout;

/// OpenSM drops a request that has waited for ten seconds, so no reply comes later than this.
pub const LONGEST_REPLY: Duration = Duration::from_secs(11);
/// The port's other slots are for the requests that test a silent SA.
pub const LARGEST: usize = PortTraffic::QUERY_SLOTS - 16;
/// What we are willing to add to the SA's queue: a negligible share of the timeout, within these bounds.
const LEAST_QUEUEING: Duration = Duration::from_millis(10);
const MOST_QUEUEING: Duration = Duration::from_millis(50);
/// A lone request's time is none of our making, so it becomes the new measure of an empty queue. But it may
/// be of other hosts' making, and a crowd that all reasoned so would lengthen the queue without end.
const LONGEST_NEW_BASE: Duration = Duration::from_millis(500);
/// A reply may take a quarter longer than the quickest, up to this. Each host that starts late takes its crowd's queue for
/// the SA's own time, and would lengthen it by that quarter until the next newcomer timed out.
const LONGEST_VARYING: Duration = Duration::from_millis(800);
/// After this long without traffic, what we knew of the SA is forgotten.
const MEMORY: Duration = Duration::from_secs(1);
/// An SA is prompt only if it can answer this quickly.
pub const PROMPT_REPLY: Duration = Duration::from_millis(10);

/// One port's window, which all who share a table share.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub traffic: PortTraffic<'a>,
    /// One tick of the kernel's clock.
    pub tick: Duration,
}

impl Evidence<'_> {
    pub(crate) fn window(&self, port: Gid, now: Moment) -> Window<'static> {
        Window { traffic: self.own.traffic(port, now), tick: self.rules.tick }
    }

    /// The window that all of the host's queries pass, if a service has one for this port. It is only to be read.
    pub(crate) fn services_window(&self, port: Gid) -> Option<Window<'static>> {
        Some(Window { traffic: self.system?.existing_traffic(port)?, tick: self.rules.tick })
    }

    pub(crate) fn busy_services_window(&self, port: Gid, now: Moment) -> Option<Window<'static>> {
        self.services_window(port).filter(|_| self.is_service_busy(port, now))
    }

    /// Whether a service is running, and is holding queries or has one in flight on this port.
    pub(crate) fn is_service_busy(&self, port: Gid, now: Moment) -> bool {
        let has_in_flight = |traffic: PortTraffic| traffic.queries().in_flight() + traffic.probes().in_flight() != 0;
        self.live_service(now).is_some_and(|system| {
            system.heartbeat().is_holding || system.existing_traffic(port).is_some_and(has_in_flight)
        })
    }
}

impl Window<'_> {
    pub fn size(self, now: Moment) -> usize {
        self.traffic.timing(now).window.min(LARGEST)
    }

    /// Since when the SA has owed a reply and given none.
    pub fn silent_since(self, now: Moment) -> Option<Moment> {
        self.traffic.timing(now).silent_since
    }

    /// A job that starts on every node at once finds the SA idle, so each node begins with one request.
    pub fn forget_if_idle(self, now: Moment) {
        self.traffic.change_timing(now, |timing| {
            if now.since(timing.sent_at.max(timing.heard_at)) > MEMORY + 3 * timing.recent + timing.pause {
                let silent_since = timing.silent_since.filter(|_| self.traffic.queries().in_flight() != 0);
                let (quickest, recent, least, pause, slow_in_a_row, capacity) = Default::default();
                *timing = SaTiming {
                    window: 1,
                    quickest,
                    recent,
                    least,
                    pause,
                    slow_in_a_row,
                    capacity,
                    silent_since,
                    ..*timing
                };
            }
        });
    }

    pub fn on_send(self, now: Moment) {
        self.traffic.change_timing(now, |timing| {
            timing.sent_at = now;
            timing.silent_since.get_or_insert(now);
        });
    }

    /// A request that was sent no sooner than `sent_at` has been answered.
    pub fn on_reply(self, sent_at: Moment, others_in_flight: bool, now: Moment) {
        self.traffic.change_timing(now, |timing| {
            (timing.heard_at, timing.silent_since) = (now, others_in_flight.then_some(now));
            timing.last_answered = timing.last_answered.max(sent_at);
        });
    }

    /// A request, one of `in_flight` when it was sent, was answered after `took`.
    pub fn on_sample(self, took: Duration, in_flight: usize, timeout: Timeout, now: Moment) {
        let took = took.max(Duration::from_micros(1));
        self.traffic.change_timing(now, |timing| {
            let was_alone = in_flight == 1 && timing.window == 1;
            timing.quickest = match timing.quickest {
                Duration::ZERO => took,
                quickest if was_alone => took.min(quickest.max(LONGEST_NEW_BASE)),
                quickest => took.min(quickest),
            };
            timing.note_delay(took);
            let variation = (timing.quickest / 4).min(LONGEST_VARYING.saturating_sub(timing.quickest));
            let acceptable = timing.quickest + variation + timeout.negligible().clamp(LEAST_QUEUEING, MOST_QUEUEING);
            // A queue in which a newcomer would time out is too long, whoever made it.
            let acceptable = acceptable.min(timeout.longest_silence(self.tick));
            let fitting = (in_flight as u128 * acceptable.as_nanos() / took.as_nanos()) as usize;
            let window = if took <= acceptable { timing.window + 1 } else { fitting.min(timing.window) };
            timing.window = window.clamp(1, LARGEST);
        });
    }

    /// The last request in flight will never be heard of, so the SA owes us nothing for it.
    pub fn on_abandoned(self, began: Moment, now: Moment) {
        self.traffic
            .change_timing(now, |timing| timing.silent_since = timing.silent_since.filter(|&since| since < began));
    }

    /// The SA is at work on something long of ours, so its silence up to now is no sign that it has gone.
    pub fn excuse_silence(self, now: Moment) {
        self.traffic.change_timing(now, |timing| timing.excused_at = now);
    }

    /// When a request that left at `left_at` counts as lost, if it does at all. The SA answers in order, so it
    /// is lost once a later one has been answered, and its own reply is somewhat more than due.
    pub fn lost_at(self, left_at: Moment, margin: Duration, now: Moment) -> Option<Moment> {
        let timing = self.traffic.timing(now);
        (timing.last_answered > left_at).then(|| left_at + timing.recent + margin)
    }

    /// Whether a request that left at `left_at` should have been answered by now.
    pub fn is_overdue(self, left_at: Moment, timeout: Timeout, now: Moment) -> bool {
        now >= left_at + expected_within(&self.traffic.timing(now)).max(timeout.resend_interval(self.tick))
    }

    /// When one more request may go beyond the window, if nothing is heard or sent before. One loss must not look
    /// like a dead SA, so once a reply is overdue, the port tries as often as the kernel would for one id.
    pub fn next_test_at(self, timeout: Timeout, now: Moment) -> Moment {
        let timing = self.traffic.timing(now);
        let (since, interval) = (timing.silent_since.unwrap_or(timing.heard_at), timeout.resend_interval(self.tick));
        (since + expected_within(&timing).max(interval)).max(timing.sent_at + interval)
    }

    /// False if that time has not come, or another process has taken the turn.
    pub fn take_test_turn(self, timeout: Timeout, now: Moment) -> bool {
        let sent_at = self.traffic.timing(now).sent_at;
        let is_ours = now >= self.next_test_at(timeout, now) && self.traffic.claim_next_send(sent_at, now);
        if is_ours {
            self.close(now);
        }
        is_ours
    }

    pub fn open_to(self, size: usize, now: Moment) {
        self.traffic.change_timing(now, |timing| timing.window = timing.window.max(size));
    }

    /// In silence, only tests are sent.
    pub fn close(self, now: Moment) {
        self.traffic.change_timing(now, |timing| timing.window = 1);
    }

    /// From when silence counts against callers' timeouts. An SA that is known to be slow gets the time for one
    /// reply to become overdue, and for the reply to a test.
    pub fn counts_silence_from(self, now: Moment) -> Moment {
        let timing = self.traffic.timing(now);
        (timing.heard_at + expected_within(&timing) + timing.recent).max(timing.excused_at)
    }

    /// Whether the SA has just been answering well before the kernel would resend.
    pub fn is_prompt(self, timeout: Timeout, now: Moment) -> bool {
        let timing = self.traffic.timing(now);
        let is_quick = !timing.quickest.is_zero() && timing.quickest < PROMPT_REPLY;
        is_quick
            && now.since(timing.heard_at) < MEMORY
            && timing.delay(now) < 2 * timeout.negligible().min(MOST_QUEUEING)
    }
}

/// How long a reply may take before it is overdue. Zero if the SA's speed is unknown.
fn expected_within(timing: &SaTiming) -> Duration {
    timing.recent + timing.recent / 2
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Host, MS, SECOND, START, gid};

    const USUAL: Timeout = Timeout::USUAL;

    fn window(size: usize, reply_ms: u32) -> Window<'static> {
        let window = Host::library().evidence().window(gid(1), START);
        window.traffic.change_timing(START, |timing| {
            (timing.window, timing.quickest, timing.recent, timing.heard_at) =
                (size, reply_ms * MS, reply_ms * MS, START);
        });
        window
    }

    /// The size after a full window of 20, on an SA whose quickest reply is known, gets one this slow.
    fn size_after(quickest_ms: u32, took_ms: u32, timeout_ms: u32) -> usize {
        let window = window(20, quickest_ms);
        window.on_sample(took_ms * MS, 20, Timeout(timeout_ms * MS), START);
        window.size(START)
    }

    #[test]
    fn each_timely_reply_adds_one_up_to_the_largest() {
        let window = window(1, 0);
        let sizes: Vec<_> = (0..200)
            .map(|_| {
                window.on_sample(MS, window.size(START), USUAL, START);
                window.size(START)
            })
            .collect();
        assert_eq!((&sizes[..3], sizes[199]), (&[2, 3, 4][..], 112));
    }

    #[test]
    fn timely_is_the_quickest_and_a_quarter_and_a_negligible_share_of_the_timeout() {
        for (quickest, timeout, acceptable) in [(100, 2000, 175), (100, 20_000, 175), (100, 800, 145), (4, 100, 15)] {
            assert_eq!(size_after(quickest, acceptable, timeout), 21);
            assert!(size_after(quickest, acceptable + 1, timeout) < 20);
        }
    }

    #[test]
    fn the_quarter_is_not_added_to_a_time_that_is_long_already() {
        for (quickest, acceptable) in [(640, 850), (700, 850), (1500, 1550)] {
            assert_eq!(size_after(quickest, acceptable, 2000), 21);
            assert!(size_after(quickest, acceptable + 1, 2000) < 20);
        }
    }

    #[test]
    fn a_slow_reply_shrinks_it_to_what_would_have_been_timely() {
        assert_eq!([350, 700, 10_000].map(|took| size_after(100, took, 2000)), [10, 5, 1]);
    }

    #[test]
    fn a_queue_in_which_a_newcomer_would_time_out_is_never_timely() {
        assert_eq!(size_after(352, 352, 100), 10);
    }

    #[test]
    fn only_a_lone_request_raises_the_measure_of_an_empty_queue_and_only_so_far() {
        let quickest = |size, in_flight, took_ms| {
            let window = window(size, 10);
            window.on_sample(took_ms * MS, in_flight, USUAL, START);
            window.traffic.timing(START).quickest.as_millis()
        };
        assert_eq!(
            [quickest(1, 1, 300), quickest(1, 1, 900), quickest(2, 1, 300), quickest(1, 2, 300)],
            [300, 500, 10, 10]
        );
        assert_eq!(quickest(2, 2, 5), 5);
    }

    #[test]
    fn the_recent_time_rises_at_once_and_falls_by_quarters() {
        let recent = |took_ms| {
            let window = window(4, 100);
            window.on_sample(took_ms * MS, 1, USUAL, START);
            window.traffic.timing(START).recent.as_millis()
        };
        assert_eq!([recent(300), recent(20)], [300, 80]);
    }

    #[test]
    fn a_pause_of_a_second_and_three_replies_forgets_the_sa() {
        let after = |pause_ms| {
            let (window, now) = (window(20, 100), START + pause_ms * MS);
            window.on_send(START);
            window.forget_if_idle(now);
            let timing = window.traffic.timing(now);
            (timing.window, timing.quickest.as_millis(), timing.recent.as_millis(), timing.silent_since)
        };
        assert_eq!([after(1300), after(1301)], [(20, 100, 100, Some(START)), (1, 0, 0, None)]);
    }

    #[test]
    fn silence_runs_from_the_first_send_or_the_last_reply_while_any_is_owed() {
        let (window, now) = (window(4, 1), START + SECOND);
        [1, 2].into_iter().for_each(|ms| window.on_send(START + ms * MS));
        assert_eq!(window.silent_since(now), Some(START + MS));
        window.on_reply(START, true, START + 3 * MS);
        assert_eq!(window.silent_since(now), Some(START + 3 * MS));
        window.on_abandoned(START + 4 * MS, now);
        assert_eq!(window.silent_since(now), Some(START + 3 * MS));
        window.on_abandoned(START + 3 * MS, now);
        assert_eq!(window.silent_since(now), None);
    }

    #[test]
    fn a_request_is_lost_only_once_a_later_one_has_been_answered() {
        let (window, now) = (window(4, 100), START + SECOND);
        window.on_reply(START + MS, true, now);
        assert_eq!([START, START + MS].map(|left| window.lost_at(left, 10 * MS, now)), [Some(START + 110 * MS), None]);
    }

    #[test]
    fn a_reply_is_overdue_at_the_kernels_interval_or_half_again_the_recent_time() {
        for (reply_ms, due) in [(1, 204), (600, 900)] {
            let is_overdue = |ms| window(1, reply_ms).is_overdue(START, USUAL, START + ms * MS);
            assert!(!is_overdue(due - 1) && is_overdue(due));
        }
    }

    #[test]
    fn tests_follow_at_the_kernels_interval_and_close_the_window() {
        let window = window(20, 600);
        window.on_send(START);
        let turns = [899, 900, 900, 1103, 1104].map(|ms| window.take_test_turn(USUAL, START + ms * MS));
        assert_eq!((turns, window.size(START)), ([false, true, false, false, true], 1));
    }

    #[test]
    fn a_slow_sa_gets_time_for_a_test_before_its_silence_counts() {
        let (window, now) = (window(1, 100), START + SECOND);
        assert_eq!(window.counts_silence_from(now), START + 250 * MS);
        window.excuse_silence(now);
        assert_eq!(window.counts_silence_from(now), now);
    }

    #[test]
    fn an_sa_is_prompt_while_it_is_known_to_be_quick_and_owes_nothing_old() {
        assert_eq!([0, 9, 10].map(|ms| window(1, ms).is_prompt(USUAL, START)), [false, true, false]);
        assert_eq!([999, 1000].map(|ms| window(1, 1).is_prompt(USUAL, START + ms * MS)), [true, false]);
        let window = window(1, 1);
        window.on_send(START);
        assert_eq!([99, 100].map(|ms| window.is_prompt(USUAL, START + ms * MS)), [true, false]);
        assert_eq!([4, 5].map(|ms| window.is_prompt(Timeout(100 * MS), START + ms * MS)), [true, false]);
    }
}
