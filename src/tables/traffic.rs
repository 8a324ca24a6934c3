//! One local port's traffic, as all who share a table see it: what is in flight, and how the SA has
//! been answering.
//!
//! All of it is advice. A lost update or garbage costs a query or a moment, never a wrong answer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use wire::{Gid, Moment};

const BOARDS: usize = 16;
const SEATS: usize = 32;
/// The port's GUID, its pace, and two benches of seats, each with its line.
const PACE_WORDS: usize = 7;
const BENCH_WORDS: usize = 1 + SEATS;
const BOARD_WORDS: usize = 1 + PACE_WORDS + 2 * BENCH_WORDS;
pub const WORDS: usize = BOARDS * BOARD_WORDS;
/// After this long without a query, a board may go to another port.
const ABANDONED: Duration = Duration::from_secs(60);

/// What is known of the SA. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pace {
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
}

#[derive(Clone, Copy)]
pub struct Board<'a>(&'a [AtomicU64]);

impl<'a> Board<'a> {
    pub const MOST_IN_FLIGHT: usize = SEATS;

    pub(crate) fn all(words: &'a [AtomicU64]) -> impl Iterator<Item = Self> {
        words[..WORDS].chunks(BOARD_WORDS).map(Self)
    }

    pub(crate) fn find(words: &'a [AtomicU64], port: Gid) -> Option<Self> {
        Self::all(words).find(|board| board.guid() == port.guid())
    }

    /// With more busy ports than boards, some share one.
    pub(crate) fn find_or_take(words: &'a [AtomicU64], port: Gid, now: Moment) -> Self {
        let take = |board: &Self| {
            let owner = board.guid();
            let is_free = owner == 0 || board.pace(now).sent_at + ABANDONED < now;
            let is_ours = is_free && board.0[0].compare_exchange(owner, port.guid(), Relaxed, Relaxed).is_ok();
            if is_ours {
                board.set_pace(Pace { sent_at: now, ..Pace::default() });
            }
            is_ours || board.guid() == port.guid()
        };
        let shared = || Self(&words[port.guid() as usize % BOARDS * BOARD_WORDS..][..BOARD_WORDS]);
        Self::find(words, port).or_else(|| Self::all(words).find(take)).unwrap_or_else(shared)
    }

    /// Zero if no port has this board.
    pub fn guid(self) -> u64 {
        self.0[0].load(Relaxed)
    }

    pub fn pace(self, now: Moment) -> Pace {
        let [window, quickest, recent, sent_at, heard_at, silent_since, backlog] =
            std::array::from_fn(|n| self.0[1 + n].load(Relaxed));
        // Another process may have read the clock after we did, but not by long.
        let moment = |word| if Moment(word) <= now + ABANDONED { Moment(word).min(now) } else { Moment::PAST };
        Pace {
            window: (window as usize).clamp(1, SEATS),
            quickest: Duration::from_nanos(quickest).min(ABANDONED),
            recent: Duration::from_nanos(recent).min(ABANDONED),
            sent_at: moment(sent_at),
            heard_at: moment(heard_at),
            silent_since: Some(moment(silent_since)).filter(|&since| since != Moment::PAST),
            backlog,
        }
    }

    fn set_pace(self, pace: Pace) {
        self.0[1..].iter().zip(pace.words()).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Stores only what `change` alters, so as not to undo another process's news.
    pub fn change_pace(self, now: Moment, change: impl FnOnce(&mut Pace)) {
        let mut pace = self.pace(now);
        let before = pace.words();
        change(&mut pace);
        for ((word, old), new) in self.0[1..].iter().zip(before).zip(pace.words()) {
            if new != old {
                word.store(new, Relaxed);
            }
        }
    }

    pub fn queries(self) -> Bench<'a> {
        Bench(&self.0[1 + PACE_WORDS..][..BENCH_WORDS])
    }

    pub fn probes(self) -> Bench<'a> {
        Bench(&self.0[1 + PACE_WORDS + BENCH_WORDS..])
    }
}

impl Pace {
    fn words(&self) -> [u64; PACE_WORDS] {
        let [quickest, recent] = [self.quickest, self.recent].map(|span| span.as_nanos() as u64);
        let silent_since = self.silent_since.unwrap_or(Moment::PAST);
        [self.window as u64, quickest, recent, self.sent_at.0, self.heard_at.0, silent_since.0, self.backlog]
    }
}

/// Seats for what is in flight. A seat is both a claim to its question and a part of the window.
/// Its holder shows that it is alive by renewing it.
#[derive(Clone, Copy)]
pub struct Bench<'a>(&'a [AtomicU64]);

/// A tag, above the millisecond at which its holder last showed life.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp(u64);

impl Stamp {
    const TIME_BITS: u32 = 36;

    fn new(tag: u64, now: Moment) -> Self {
        Self((tag | 1) << Self::TIME_BITS | (now.0 / 1_000_000 % (1 << Self::TIME_BITS)))
    }

    fn is_for(self, tag: u64) -> bool {
        (self.0 ^ (tag | 1) << Self::TIME_BITS) >> Self::TIME_BITS == 0
    }

    /// Its holder may have read the clock after we did, so the lease reaches both ways.
    fn is_live(self, now: Moment, lease: Duration) -> bool {
        let since_lease_end = Self::new(0, now + lease).0.wrapping_sub(self.0) % (1 << Self::TIME_BITS);
        self.0 != 0 && u128::from(since_lease_end) <= 2 * lease.as_millis()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Seat {
    position: usize,
    stamp: u64,
}

pub enum Turn {
    Granted {
        seat: Seat,
        /// With this one.
        in_flight: usize,
    },
    /// Someone is asking this very question.
    Taken,
    Full,
}

impl Bench<'_> {
    /// Frees the seats of holders that were killed or stopped. True if there were any.
    pub fn clear_lapsed(self, now: Moment, lease: Duration) -> bool {
        let lapsed = self.seats().filter(|&(_, stamp)| stamp.0 != 0 && !stamp.is_live(now, lease));
        lapsed.filter(|&(at, stamp)| self.0[at].compare_exchange(stamp.0, 0, Relaxed, Relaxed).is_ok()).count() != 0
    }

    pub fn take(self, question: u64, window: usize, now: Moment) -> Turn {
        let stamp = Stamp::new(question, now).0;
        for _ in 0..SEATS {
            let (mut free, mut in_flight) = (None, 1);
            for (position, held) in self.seats() {
                match held {
                    Stamp(0) => free = free.or(Some(position)),
                    _ if held.is_for(question) => return Turn::Taken,
                    _ => in_flight += 1,
                }
            }
            let Some(position) = free.filter(|_| in_flight <= window) else { break };
            if self.0[position].compare_exchange(0, stamp, Acquire, Acquire).is_ok() {
                return Turn::Granted { seat: Seat { position, stamp }, in_flight };
            }
        }
        Turn::Full
    }

    pub fn in_flight(self) -> usize {
        self.seats().filter(|(_, stamp)| stamp.0 != 0).count()
    }

    /// Whether a live process holds any seat.
    pub fn is_attended(self, now: Moment) -> bool {
        self.seats().any(|(_, stamp)| stamp.is_live(now, Duration::from_secs(1)))
    }

    /// `None` if the seat had lapsed and was cleared.
    pub fn renew(self, seat: Seat, now: Moment) -> Option<Seat> {
        let stamp = Stamp::new(seat.stamp >> Stamp::TIME_BITS, now).0;
        self.0[seat.position].compare_exchange(seat.stamp, stamp, Relaxed, Relaxed).ok().map(|_| Seat { stamp, ..seat })
    }

    /// Call after storing the answer, so that whoever takes the question next finds it.
    pub fn release(self, seat: Seat) {
        let _ = self.0[seat.position].compare_exchange(seat.stamp, 0, Release, Relaxed);
    }

    /// Whether a process other than `me` is waiting for the next free seat.
    pub fn is_promised_away(self, me: u64, now: Moment, lease: Duration) -> bool {
        let first = Stamp(self.0[0].load(Relaxed));
        first.is_live(now, lease) && !first.is_for(me)
    }

    pub fn wait_in_line(self, me: u64, now: Moment) {
        self.0[0].store(Stamp::new(me, now).0, Relaxed);
    }

    pub fn leave_line(self, me: u64) {
        let _ = self.0[0].fetch_update(Relaxed, Relaxed, |first| Stamp(first).is_for(me).then_some(0));
    }

    fn seats(self) -> impl Iterator<Item = (usize, Stamp)> {
        (1..=SEATS).map(move |position| (position, Stamp(self.0[position].load(Acquire))))
    }
}
