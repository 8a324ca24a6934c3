//! When each peer was last looked for at a LID, and whether it was there. One word each.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wire::{Endpoints, Moment, PathRecord};
use zerocopy::transmute;

use crate::table::hash;

pub const WORDS: usize = 8192;
const WAYS: usize = 4;
/// A word is a digest, then the time in ticks of about a millisecond, then whether the peer answered.
const TICK_BITS: u32 = 20;
const TIME_BITS: u32 = 35;
/// Readers of the coarse clock are a little behind writers.
const SLACK_TICKS: u64 = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sighting {
    pub at: Moment,
    pub is_there: bool,
}

#[derive(Clone, Copy)]
pub struct Sightings<'a>(pub &'a [AtomicU64]);

impl<'a> Sightings<'a> {
    #[inline(always)]
    pub fn get(self, ends: &Endpoints, path: &PathRecord, now: Moment) -> Option<Sighting> {
        let (set, digest) = self.set(ends, path);
        let word = set.iter().map(|word| word.load(Relaxed)).find(|word| word >> (TIME_BITS + 1) == digest)?;
        let at = Moment((latest_tick(now).checked_sub(age(word, now))?) << TICK_BITS);
        Some(Sighting { at, is_there: word & 1 != 0 })
    }

    /// Keeps the later of two sightings. The oldest in the set makes way.
    pub fn put(self, ends: &Endpoints, path: &PathRecord, sighting: Sighting, now: Moment) {
        let (set, digest) = self.set(ends, path);
        let tick = (sighting.at.0 >> TICK_BITS) % (1 << TIME_BITS);
        let new = (digest << TIME_BITS | tick) << 1 | u64::from(sighting.is_there);
        let words = set.iter().map(|word| (word, word.load(Relaxed)));
        let is_same = |old: u64| old >> (TIME_BITS + 1) == digest;
        if let Some((word, old)) = words.max_by_key(|&(_, old)| (is_same(old), old == 0, age(old, now)))
            && !(is_same(old) && age(old, now) < age(new, now))
        {
            word.store(new, Relaxed);
        }
    }

    /// Every service and class of a peer shares a sighting.
    #[inline(always)]
    fn set(self, ends: &Endpoints, path: &PathRecord) -> (&'a [AtomicU64], u64) {
        let [a, b, c, d]: [u64; 4] = transmute!([ends.sgid, ends.dgid]);
        let [dlid, slid, pkey] = [path.dlid.get(), path.slid.get(), ends.pkey.as_full().0.get()].map(u64::from);
        let hash = hash(&[a, b, c, d, dlid << 32 | slid << 16 | pkey]);
        (&self.0[hash as usize % (WORDS / WAYS) * WAYS..][..WAYS], hash >> (TIME_BITS + 1) | 1)
    }
}

#[inline(always)]
fn latest_tick(now: Moment) -> u64 {
    (now.0 >> TICK_BITS) + SLACK_TICKS
}

/// A time in the future comes out as very long ago.
#[inline(always)]
fn age(word: u64, now: Moment) -> u64 {
    latest_tick(now).wrapping_sub(word >> 1) % (1 << TIME_BITS)
}
