//! How many requests may be in flight to the SA, and how long to wait for each. It knows nothing of what they ask.
//!
//! The SA drops nothing until its queue is ten seconds long, by when every caller has failed. So the
//! window follows delay, as TCP Vegas's does, and not loss.

use std::time::Duration;

use tables::{PortTraffic, SaTiming, Slots};
use wire::Moment;

use crate::timeout::Timeout;

const MS: Duration = Duration::from_millis(1);
/// What we are willing to add to the SA's queue.
const QUEUEING: Duration = Duration::from_millis(50);
/// After this long without a request, what we knew of the SA is forgotten.
const MEMORY: Duration = Duration::from_secs(10);
/// OpenSM drops a request that has waited for ten seconds, so no reply comes later than this.
pub const LONGEST_REPLY: Duration = Duration::from_secs(11);

/// One port's window, which all who share a table share.
#[derive(Clone, Copy)]
pub struct Window<'a>(pub PortTraffic<'a>);

impl Window<'_> {
    pub fn size(self, now: Moment) -> usize {
        self.0.timing(now).window
    }

    /// Since when the SA has owed a reply and given none.
    pub fn silent_since(self, now: Moment) -> Option<Moment> {
        self.0.timing(now).silent_since
    }

    /// A job that starts on every node at once finds the SA idle, so each node begins with one request.
    pub fn forget_if_idle(self, now: Moment) {
        self.0.change_timing(now, |timing| {
            if now.since(timing.sent_at.max(timing.heard_at)) > MEMORY {
                *timing =
                    SaTiming { window: 1, sent_at: timing.sent_at, heard_at: timing.heard_at, ..SaTiming::default() };
            }
        });
    }

    pub fn on_send(self, now: Moment) {
        self.0.change_timing(now, |timing| {
            timing.sent_at = now;
            timing.silent_since.get_or_insert(now);
        });
    }

    pub fn on_reply(self, others_in_flight: bool, now: Moment) {
        self.0.change_timing(now, |timing| {
            (timing.heard_at, timing.silent_since) = (now, others_in_flight.then_some(now))
        });
    }

    /// A request, one of `in_flight`, was answered after `took`.
    pub fn on_sample(self, took: Duration, in_flight: usize, timeout: Timeout, now: Moment) {
        let took = took.max(Duration::from_micros(1));
        self.0.change_timing(now, |timing| {
            timing.quickest = if timing.quickest.is_zero() { took } else { timing.quickest.min(took) };
            timing.recent = took.max((3 * timing.recent + took) / 4);
            // The quickest reply may itself have queued behind other hosts', so the timeout has the last word.
            let acceptable = (2 * timing.quickest + QUEUEING).min(timeout.0 / 2);
            let fitting = in_flight as u128 * acceptable.as_nanos() / took.as_nanos();
            timing.window = (fitting.min(timing.window as u128 + 1) as usize).clamp(1, Slots::COUNT);
        });
    }

    /// A request that left at `sent_at` has had no reply in good time. True if no other has had one either.
    pub fn on_overdue(self, sent_at: Moment, now: Moment) -> bool {
        let is_silent = self.0.timing(now).heard_at <= sent_at;
        if is_silent {
            self.0.change_timing(now, |timing| timing.window = 1);
        }
        is_silent
    }

    /// Requests from `began` on were never sent, or nobody listens for their replies.
    pub fn on_abandoned(self, began: Moment, now: Moment) {
        self.0.change_timing(now, |timing| timing.silent_since = timing.silent_since.filter(|&since| since < began));
    }

    /// How long a request keeps its slot. While the SA is silent, this doubles from one request to the next.
    pub fn reply_wait(self, timeout: Timeout, is_served: bool, now: Moment) -> Duration {
        let unknown = (timeout.0 / 2).min(2000 * MS);
        let usual = match self.0.timing(now).recent {
            Duration::ZERO => unknown,
            // The service has a queue of its own, and does its own resending.
            recent => (3 * recent).max(if is_served { unknown } else { (timeout.0 / 4).min(200 * MS) }),
        };
        usual.max(self.silence(now).min(4000 * MS)).clamp(10 * MS, LONGEST_REPLY)
    }

    /// Whether the SA has just been answering far sooner than the kernel would resend.
    pub fn is_prompt(self, timeout: Timeout, now: Moment) -> bool {
        let timing = self.0.timing(now);
        let is_current = now.since(timing.heard_at) < 1000 * MS && self.silence(now) < timeout.negligible();
        is_current && !timing.recent.is_zero() && timing.recent < timeout.negligible().min(QUEUEING / 5)
    }

    /// One last request, due `at` then, serves every caller that is about to fail. There is none if its reply
    /// would be too late.
    pub fn may_make_last_call(self, at: Moment, timeout: Timeout, now: Moment) -> bool {
        let timing = self.0.timing(now);
        let could_help = timing.recent < timeout.resend_interval() || self.silence(now) > 3 * timing.recent;
        could_help && timing.sent_at + (timeout.resend_interval() / 2).max(40 * MS) < at
    }

    fn silence(self, now: Moment) -> Duration {
        self.silent_since(now).map_or(Duration::ZERO, |since| now.since(since))
    }
}
