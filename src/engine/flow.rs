//! How fast to ask the SA, and how long to wait for it.
//!
//! The SA drops nothing until its queue is ten seconds long, by when every caller has failed. So the
//! window follows delay, as TCP Vegas's does, and not loss. `timeout` is always the caller's.

use std::time::Duration;

use tables::{Board, Pace};
use wire::Moment;

const MS: Duration = Duration::from_millis(1);
/// What we are willing to add to the SA's queue.
const QUEUEING: Duration = Duration::from_millis(50);
/// After this long without a query, what we knew of the SA is forgotten.
const MEMORY: Duration = Duration::from_secs(10);
/// OpenSM drops a query that has waited for ten seconds, so no reply comes later than this.
pub const LONGEST_REPLY: Duration = Duration::from_secs(11);
/// As often as the kernel would send it.
pub const MOST_TRIES: u32 = 11;

/// A job that starts on every node at once finds the SA idle, so each begins with one query.
pub fn forget_if_idle(pace: &mut Pace, now: Moment) {
    if now.since(pace.sent_at.max(pace.heard_at)) > MEMORY {
        *pace = Pace { window: 1, sent_at: pace.sent_at, heard_at: pace.heard_at, ..Pace::default() };
    }
}

pub fn on_send(pace: &mut Pace, now: Moment) {
    pace.sent_at = now;
    pace.silent_since.get_or_insert(now);
}

pub fn on_reply(pace: &mut Pace, others_in_flight: bool, now: Moment) {
    (pace.heard_at, pace.silent_since) = (now, others_in_flight.then_some(now));
}

/// A query, one of `in_flight`, was answered after `took`.
pub fn on_sample(pace: &mut Pace, took: Duration, in_flight: usize, timeout: Duration) {
    let took = took.max(Duration::from_micros(1));
    pace.quickest = if pace.quickest.is_zero() { took } else { pace.quickest.min(took) };
    pace.recent = took.max((3 * pace.recent + took) / 4);
    // The quickest reply may itself have queued behind other hosts', so the timeout has the last word.
    let acceptable = (2 * pace.quickest + QUEUEING).min(timeout / 2);
    let fitting = in_flight as u128 * acceptable.as_nanos() / took.as_nanos();
    pace.window = (fitting.min(pace.window as u128 + 1) as usize).clamp(1, Board::MOST_IN_FLIGHT);
}

/// A query that left at `sent_at` has had no reply in good time. True if no other has had one either.
pub fn on_overdue(pace: &mut Pace, sent_at: Moment) -> bool {
    let is_silent = pace.heard_at <= sent_at;
    if is_silent {
        pace.window = 1;
    }
    is_silent
}

/// How long a query keeps its seat. While the SA is silent, this doubles from one query to the next.
pub fn reply_wait(pace: &Pace, timeout: Duration, is_served: bool, now: Moment) -> Duration {
    let unknown = (timeout / 2).min(2000 * MS);
    let usual = match pace.recent {
        Duration::ZERO => unknown,
        // The service has a queue of its own, and does its own resending.
        recent => (3 * recent).max(if is_served { unknown } else { (timeout / 4).min(200 * MS) }),
    };
    usual.max(silence(pace, now).min(4000 * MS)).clamp(10 * MS, LONGEST_REPLY)
}

fn silence(pace: &Pace, now: Moment) -> Duration {
    pace.silent_since.map_or(Duration::ZERO, |since| now.since(since))
}

/// An id's own query is the quickest. But the kernel resends it every tenth of its timeout and we
/// cannot stop that, so it is for an SA that has just been far quicker still.
pub fn is_prompt(pace: &Pace, timeout: Duration, now: Moment) -> bool {
    let is_current = now.since(pace.heard_at) < 1000 * MS && silence(pace, now) < timeout / 40;
    is_current && !pace.recent.is_zero() && pace.recent < (timeout / 40).min(QUEUEING / 5)
}

/// How long a seat's holder may show no life before this caller takes over.
pub fn lease(timeout: Duration) -> Duration {
    (timeout / 4).clamp(50 * MS, 750 * MS)
}

/// How long a peer has to answer a probe before the SA is asked.
pub fn probe_wait(timeout: Duration) -> Duration {
    (timeout / 10).clamp(10 * MS, 200 * MS)
}

/// From when a connection that has waited `since` then may take a path that is past its term.
pub fn overdue_at(pace: &Pace, since: Moment, timeout: Duration) -> Moment {
    pace.silent_since.map_or(since, |silent| silent.min(since)) + (timeout / 4).min(500 * MS)
}

/// When an id whose SA has been silent `since` then has its last query sent, as the kernel would.
pub fn last_call_at(since: Moment, timeout: Duration) -> Moment {
    since + timeout
}

pub fn fails_at(since: Moment, timeout: Duration) -> Moment {
    since + timeout + timeout / 10
}

/// One last query serves every id that is about to fail. There is none if its reply would be too late.
pub fn may_make_last_call(pace: &Pace, at: Moment, timeout: Duration, now: Moment) -> bool {
    let could_help = pace.recent < timeout / 10 || silence(pace, now) > 3 * pace.recent;
    could_help && pace.sent_at + (timeout / 20).max(40 * MS) < at
}
