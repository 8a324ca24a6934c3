//! A fixed-size hash table of sequence-locked slots, laid over plain atomic words.
//!
//! All zeros is an empty table, and any other contents are safe to use. A reader writes nothing and
//! waits for nobody. A writer that dies holds one slot and blocks no one.
//!
//! ```text
//! cursor | index: 2 links per slot | slots: sequence, link position, value, key
//! ```
//!
//! The index is probed linearly. Slots are handed out in a ring, so the oldest key makes way, and
//! a table with few entries touches few pages.

use super::ATTEMPTS;
use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicU64, fence};

/// The cursor has a cache line to itself.
const CURSOR_WORDS: usize = 8;
const MAX_PROBES: usize = 64;

/// Keys have up to `KEY` words. None may be a prefix of another.
#[derive(Clone, Copy)]
pub struct Table<'a, const KEY: usize, const VALUE: usize> {
    cursor: &'a AtomicU64,
    index: &'a [AtomicU64],
    slots: &'a [AtomicU64],
}

/// An index word: the top half of a key's hash, and a slot number. Zero has never been used.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Link(u64);

impl Link {
    const UNUSED: Self = Self(0);

    #[inline(always)]
    fn new(hash: u64, slot: usize) -> Self {
        Self((hash >> 32 | 1) << 32 | slot as u64)
    }

    #[inline(always)]
    fn matches(self, hash: u64) -> bool {
        self.0 >> 32 == hash >> 32 | 1
    }
}

impl<'a, const KEY: usize, const VALUE: usize> Table<'a, KEY, VALUE> {
    const SLOT_WORDS: usize = 2 + VALUE + KEY;

    pub const fn words(slots: usize) -> usize {
        CURSOR_WORDS + slots * (2 + Self::SLOT_WORDS)
    }

    #[inline(always)]
    pub fn new(words: &'a [AtomicU64], slots: usize) -> Self {
        assert!(slots.is_power_of_two());
        let (index, rest) = words[CURSOR_WORDS..Self::words(slots)].split_at(2 * slots);
        Self { cursor: &words[0], index, slots: rest }
    }

    #[inline(always)]
    pub fn get(self, key: &[u64]) -> Option<[u64; VALUE]> {
        self.get_with(key, |value| value.words(0))
    }

    /// Copies part of a value. `copy` may see torn words, but then its result is thrown away.
    #[inline(always)]
    pub fn get_with<T>(self, key: &[u64], mut copy: impl FnMut(Value) -> T) -> Option<T> {
        let hash = hash(key);
        for (_, link) in self.probe(hash).take_while(|&(_, link)| link != Link::UNUSED) {
            let copy = |slot: Slot<VALUE>| (slot.holds(key), copy(Value(slot.value_words())));
            if link.matches(hash)
                && let Some((true, value)) = self.slot(link.0).read(copy)
            {
                return Some(value);
            }
        }
        None
    }

    /// Stores an entry. Under heavy contention it may give up, which a cache can afford.
    pub fn put(self, key: &[u64], value: &[u64; VALUE]) {
        assert!(key.len() <= KEY);
        let hash = hash(key);
        for _ in 0..ATTEMPTS {
            let Some((position, old)) = self.update_or_find_room(hash, key, value) else { return };
            let number = self.cursor.fetch_add(1, Relaxed) as usize % self.capacity();
            let slot = self.slot(number as u64);
            let written = slot.write(|| {
                slot.position().store(position as u64, Relaxed);
                store(slot.key_words(), key);
                store(slot.value_words(), value);
            });
            let link = Link::new(hash, number).0;
            if written.is_some() && self.index[position].compare_exchange(old.0, link, Release, Relaxed).is_ok() {
                return;
            }
        }
    }

    /// Every entry, in no order. Words past a short key's end are arbitrary.
    pub fn entries(self) -> impl Iterator<Item = ([u64; KEY], [u64; VALUE])> {
        let used = (self.cursor.load(Relaxed) as usize).min(self.capacity());
        (0..used as u64).filter_map(move |number| {
            self.slot(number).read(|slot| {
                let link = Link(self.index.get(slot.position().load(Relaxed) as usize)?.load(Relaxed));
                (link != Link::UNUSED && link.0 as u32 == number as u32).then(|| (load(slot.key_words()), slot.value()))
            })?
        })
    }

    /// Rewrites the key's entry in place if it has one. Otherwise names the link to replace.
    fn update_or_find_room(self, hash: u64, key: &[u64], value: &[u64; VALUE]) -> Option<(usize, Link)> {
        let mut room = None;
        for (position, link) in self.probe(hash) {
            if link == Link::UNUSED {
                return room.or(Some((position, link)));
            }
            let slot = self.slot(link.0);
            let is_linked = || slot.position().load(Relaxed) == position as u64;
            if link.matches(hash) {
                match slot.write(|| (is_linked() && slot.holds(key)).then(|| store(slot.value_words(), value))) {
                    Some(Some(())) => return None,
                    // Its writer may be dead, so the key moves to a new slot.
                    None => return Some((position, link)),
                    Some(None) => {}
                }
            }
            if room.is_none() && !is_linked() {
                room = Some((position, link));
            }
        }
        room.or_else(|| self.probe(hash).next())
    }

    #[inline(always)]
    fn probe(self, hash: u64) -> impl Iterator<Item = (usize, Link)> {
        (0..MAX_PROBES.min(self.index.len())).map(move |step| {
            let position = (hash as usize).wrapping_add(step) & (self.index.len() - 1);
            (position, Link(self.index[position].load(Relaxed)))
        })
    }

    #[inline(always)]
    fn capacity(self) -> usize {
        self.index.len() / 2
    }

    #[inline(always)]
    fn slot(self, number: u64) -> Slot<'a, VALUE> {
        Slot(&self.slots[(number as usize & (self.capacity() - 1)) * Self::SLOT_WORDS..][..Self::SLOT_WORDS])
    }
}

/// A value that is being read.
#[derive(Clone, Copy)]
pub struct Value<'a>(&'a [AtomicU64]);

impl Value<'_> {
    #[inline(always)]
    pub fn words<const N: usize>(self, first: usize) -> [u64; N] {
        load(&self.0[first..])
    }

    /// Spares a large value a second copy.
    #[inline(always)]
    pub fn copy_to(self, room: &mut [u64]) {
        room.iter_mut().zip(self.0).for_each(|(copy, word)| *copy = word.load(Relaxed));
    }
}

#[derive(Clone, Copy)]
struct Slot<'a, const VALUE: usize>(&'a [AtomicU64]);

impl<'a, const VALUE: usize> Slot<'a, VALUE> {
    /// Zero until first written, and odd while a writer is inside.
    #[inline(always)]
    fn sequence(self) -> &'a AtomicU64 {
        &self.0[0]
    }

    /// Which index word links here. Any other link to this slot is left from an earlier key.
    fn position(self) -> &'a AtomicU64 {
        &self.0[1]
    }

    #[inline(always)]
    fn value_words(self) -> &'a [AtomicU64] {
        &self.0[2..2 + VALUE]
    }

    #[inline(always)]
    fn key_words(self) -> &'a [AtomicU64] {
        &self.0[2 + VALUE..]
    }

    #[inline(always)]
    fn holds(self, key: &[u64]) -> bool {
        self.key_words().iter().zip(key).all(|(word, &wanted)| word.load(Relaxed) == wanted)
    }

    #[inline(always)]
    fn value(self) -> [u64; VALUE] {
        load(self.value_words())
    }

    /// Copies, then validates. Loads are relaxed and fenced because the mapping may be read-only.
    #[inline(always)]
    fn read<T>(self, mut copy: impl FnMut(Self) -> T) -> Option<T> {
        for _ in 0..ATTEMPTS {
            let before = self.sequence().load(Relaxed);
            fence(Acquire);
            let copied = copy(self);
            fence(Acquire);
            if before & 1 == 0 && self.sequence().load(Relaxed) == before {
                return (before != 0).then_some(copied);
            }
        }
        None
    }

    /// `None` if another writer is inside.
    fn write<T>(self, change: impl FnOnce() -> T) -> Option<T> {
        let before = self.sequence().load(Relaxed) & !1;
        self.sequence().compare_exchange(before, before | 1, Acquire, Relaxed).ok()?;
        fence(Release);
        let result = change();
        self.sequence().store(before.wrapping_add(2), Release);
        Some(result)
    }
}

#[inline(always)]
fn load<const N: usize>(words: &[AtomicU64]) -> [u64; N] {
    let words = &words[..N];
    std::array::from_fn(|n| words[n].load(Relaxed))
}

fn store(words: &[AtomicU64], values: &[u64]) {
    for (word, &value) in words.iter().zip(values) {
        word.store(value, Relaxed);
    }
}

/// One wide multiplication for each two words, none waiting for another. A general hash of the
/// bytes took a tenth of a hit. It is part of a shared table's format.
#[inline(always)]
pub fn hash(key: &[u64]) -> u64 {
    const SALT: u64 = 0x9e37_79b9_7f4a_7c15;
    let fold = |a: u64, b: u64| {
        let product = u128::from(a) * u128::from(b);
        (product >> 64) as u64 ^ product as u64
    };
    // The rotation also keeps this from being vectorised, which would stall on a key just written.
    let mix = |hash: u64, [a, b]: [u64; 2]| hash.rotate_left(7) ^ fold(a ^ SALT, b ^ !SALT.rotate_left(29));
    let (pairs, odd) = key.as_chunks();
    fold(pairs.iter().copied().fold(0, mix) ^ odd.first().copied().unwrap_or(0), SALT)
}
