//! When the service was last told of each topic. Topics share words by hash, and one that is displaced is told again.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wire::Moment;

pub const WORDS: usize = 1024;
/// A word is a digest of the topic, above the time in ticks of about a millisecond.
const TICK_BITS: u32 = 20;
const TIME_BITS: u32 = 64 - TICK_BITS;

#[derive(Clone, Copy)]
pub struct Told<'a>(pub &'a [AtomicU64]);

impl Told<'_> {
    /// `PAST` if it never was. Readers of the coarse clock are a little behind writers, but no more.
    pub fn get(self, topic: u64, now: Moment) -> Moment {
        let word = self.0[topic as usize % WORDS].load(Relaxed);
        let at = Moment(word << TICK_BITS);
        if word >> TIME_BITS == topic >> TIME_BITS && at.since(now).as_secs() == 0 { at } else { Moment::PAST }
    }

    pub fn put(self, topic: u64, now: Moment) {
        self.0[topic as usize % WORDS].store(topic >> TIME_BITS << TIME_BITS | now.0 >> TICK_BITS, Relaxed);
    }
}
