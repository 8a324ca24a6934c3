//! One local port's traffic, as all who share a table see it: what is in flight, and how the SA has
//! been answering.
//!
//! All of it is advice. A lost update or garbage costs a query or a moment, never a wrong answer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use wire::{Gid, Moment};

use crate::slots::Slots;

const PORTS: usize = 16;
const TIMING_WORDS: usize = 15;
/// The port's GUID, the SA's timing, and the slots for queries and for probes.
const PORT_WORDS: usize = 1 + TIMING_WORDS + QUERY_WORDS + 1 + PortTraffic::PROBE_SLOTS;
const QUERY_WORDS: usize = 1 + PortTraffic::QUERY_SLOTS;
const SENT_AT: usize = 4;
pub const WORDS: usize = PORTS * PORT_WORDS;
/// After this long without a query, a record may go to another port.
const ABANDONED: Duration = Duration::from_secs(60);

/// What is known of the SA. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SaTiming {
    /// How many queries may be in flight.
    pub window: usize,
    /// The quickest reply, and a recent one. Zero if there has been none.
    pub quickest: Duration,
    pub recent: Duration,
    pub sent_at: Moment,
    pub heard_at: Moment,
    /// Since when a reply has been owed and none has come.
    pub silent_since: Option<Moment>,
    /// Keys that the last process to look was waiting to ask for.
    pub backlog: u64,
    /// When the latest query to be answered was sent.
    pub last_answered: Moment,
    /// Silence up to then has a known cause.
    pub excused_at: Moment,
    /// For ARP only: the wait between turns, the least delay that it aims at, and for how many rounds it has not helped.
    pub pause: Duration,
    pub least: Duration,
    pub slow_in_a_row: u64,
    /// For ARP only: when many other hosts were last heard asking for neighbours.
    pub crowd_heard_at: Moment,
    /// For ARP only: how many turns the SA's rate has room for. Zero if that is not known.
    pub capacity: usize,
    /// For the service only: whether its share allows a query for an old path now, and the SA is prompt.
    pub may_ask_first: bool,
}

#[derive(Clone, Copy)]
pub struct PortTraffic<'a>(&'a [AtomicU64]);

impl<'a> PortTraffic<'a> {
    pub const QUERY_SLOTS: usize = 128;
    pub const PROBE_SLOTS: usize = 32;

    pub(crate) fn all(words: &'a [AtomicU64]) -> impl Iterator<Item = Self> {
        words[..WORDS].chunks(PORT_WORDS).map(Self)
    }

    pub(crate) fn find(words: &'a [AtomicU64], port: Gid) -> Option<Self> {
        Self::all(words).find(|traffic| traffic.guid() == port.guid())
    }

    /// With more busy ports than records, some share one.
    pub(crate) fn find_or_take(words: &'a [AtomicU64], port: Gid, now: Moment) -> Self {
        let take = |traffic: &Self| {
            let owner = traffic.guid();
            let is_free = owner == 0 || traffic.timing(now).sent_at + ABANDONED < now;
            let is_ours = is_free && traffic.0[0].compare_exchange(owner, port.guid(), Relaxed, Relaxed).is_ok();
            if is_ours {
                traffic.set_timing(SaTiming { sent_at: now, ..SaTiming::default() });
            }
            is_ours || traffic.guid() == port.guid()
        };
        let shared = || Self(&words[port.guid() as usize % PORTS * PORT_WORDS..][..PORT_WORDS]);
        Self::find(words, port).or_else(|| Self::all(words).find(take)).unwrap_or_else(shared)
    }

    /// Zero if no port has this record.
    pub fn guid(self) -> u64 {
        self.0[0].load(Relaxed)
    }

    pub fn timing(self, now: Moment) -> SaTiming {
        let words: [u64; TIMING_WORDS] = std::array::from_fn(|n| self.0[1 + n].load(Relaxed));
        let [window, quickest, recent, sent_at, heard_at, silent_since, backlog, last_answered, excused_at, ..] = words;
        let [.., pause, least, slow_in_a_row, crowd_heard_at, capacity, may_ask_first] = words;
        // Another process may have read the clock after we did, but not by long.
        let moment = |word| if Moment(word) <= now + ABANDONED { Moment(word).min(now) } else { Moment::PAST };
        SaTiming {
            window: (window as usize).clamp(1, Self::QUERY_SLOTS),
            quickest: Duration::from_nanos(quickest).min(ABANDONED),
            recent: Duration::from_nanos(recent).min(ABANDONED),
            sent_at: moment(sent_at),
            heard_at: moment(heard_at),
            silent_since: Some(moment(silent_since)).filter(|&since| since != Moment::PAST),
            backlog,
            last_answered: moment(last_answered),
            excused_at: moment(excused_at),
            pause: Duration::from_nanos(pause).min(SaTiming::LONGEST_PAUSE),
            least: Duration::from_nanos(least).min(ABANDONED),
            slow_in_a_row: slow_in_a_row.min(u32::MAX.into()),
            crowd_heard_at: moment(crowd_heard_at),
            capacity: (capacity as usize).min(Self::QUERY_SLOTS),
            may_ask_first: may_ask_first != 0,
        }
    }

    fn set_timing(self, timing: SaTiming) {
        self.0[1..].iter().zip(timing.words()).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Stores only what `change` alters, so as not to undo another process's news.
    pub fn change_timing(self, now: Moment, change: impl FnOnce(&mut SaTiming)) {
        let mut timing = self.timing(now);
        let before = timing.words();
        change(&mut timing);
        for ((word, old), new) in self.0[1..].iter().zip(before).zip(timing.words()) {
            if new != old {
                word.store(new, Relaxed);
            }
        }
    }

    /// True for the one process, of those that saw the last query sent at `seen`, that is to send the next.
    pub fn claim_next_send(self, seen: Moment, now: Moment) -> bool {
        let before = Moment(self.0[SENT_AT].swap(now.0, Relaxed));
        before <= seen || before > now + ABANDONED
    }

    pub fn queries(self) -> Slots<'a> {
        Slots(&self.0[1 + TIMING_WORDS..][..QUERY_WORDS])
    }

    pub fn probes(self) -> Slots<'a> {
        Slots(&self.0[1 + TIMING_WORDS + QUERY_WORDS..])
    }
}

impl SaTiming {
    /// Long enough for a crowd's queue to drain.
    pub const LONGEST_PAUSE: Duration = Duration::from_secs(2);

    /// For how long a reply has been owed and none has come.
    pub fn silence(&self, now: Moment) -> Duration {
        self.silent_since.map_or(Duration::ZERO, |since| now.since(since))
    }

    /// How long a reply takes just now, as far as is known.
    pub fn delay(&self, now: Moment) -> Duration {
        self.recent.max(self.silence(now))
    }

    /// `recent` rises at once and falls slowly. It is never zero after this.
    pub fn note_delay(&mut self, took: Duration) {
        self.recent = took.max((3 * self.recent + took) / 4).max(Duration::from_micros(1));
    }

    fn words(&self) -> [u64; TIMING_WORDS] {
        let [quickest, recent, pause, least] =
            [self.quickest, self.recent, self.pause, self.least].map(|span| span.as_nanos() as u64);
        let silent_since = self.silent_since.unwrap_or(Moment::PAST);
        [
            self.window as u64,
            quickest,
            recent,
            self.sent_at.0,
            self.heard_at.0,
            silent_since.0,
            self.backlog,
            self.last_answered.0,
            self.excused_at.0,
            pause,
            least,
            self.slow_in_a_row,
            self.crowd_heard_at.0,
            self.capacity as u64,
            self.may_ask_first.into(),
        ]
    }
}
