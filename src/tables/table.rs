//! A hash table of sequence-locked slots, laid over plain atomic words. It grows by levels.
//!
//! All zeros is an empty table, and any other contents are safe to use. A reader writes nothing and
//! waits for nobody. A writer that dies holds one slot and blocks no one.
//!
//! ```text
//! level 0: header | cursor, levels | slots | index
//! level n:                      more slots | an index of all slots so far
//! slot:    hash and sequence | value | key
//! ```
//!
//! Only the newest index is used, and it is probed linearly. Slots never move. They are handed out
//! in order, and once no level can be added the oldest key makes way.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;

use super::ATTEMPTS;
use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicU64, fence};

pub const MOST_LEVELS: usize = 8;
/// The cursor and the count of levels have a cache line to themselves.
const STATE_WORDS: usize = 8;
const MOST_PROBES: usize = 64;

/// Where a table's words come from.
pub trait Space: Sync {
    /// The same words for the same level, zero when first given. `None` if there is no room.
    fn level(&self, number: usize, words: usize) -> Option<&[AtomicU64]>;
}

#[derive(Clone, Copy)]
pub struct Shape {
    /// Words before the table, for its owner.
    pub header: usize,
    /// How many keys it holds with each level. All are powers of two.
    pub capacities: &'static [usize],
}

impl Shape {
    fn slots_in(self, level: usize) -> usize {
        self.capacities[level] - level.checked_sub(1).map_or(0, |earlier| self.capacities[earlier])
    }
}

#[derive(Clone, Copy)]
struct Level<'a> {
    slots: &'a [AtomicU64],
    index: &'a [AtomicU64],
}

/// Keys have up to `KEY` words. None may be a prefix of another.
pub struct Table<'a, const KEY: usize, const VALUE: usize> {
    levels: [OnceLock<Level<'a>>; MOST_LEVELS],
    /// The last level that this process uses. Others that share the table may be ahead.
    newest: AtomicUsize,
    header: &'a [AtomicU64],
    cursor: &'a AtomicU64,
    published: &'a AtomicU64,
    shape: Shape,
    space: Option<&'a dyn Space>,
}

/// An index word: a key's tag, then the level and number of its slot. Zero has never been used.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Link(u64);

impl Link {
    const UNUSED: Self = Self(0);
    const NUMBER_BITS: u32 = 24;

    fn new(tag: Tag, level: usize, number: usize) -> Self {
        Self(u64::from(tag.0) << 32 | (level << Self::NUMBER_BITS | number) as u64)
    }
}

/// The part of a key's hash that links and slots keep in their top half. It is never zero.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Tag(u32);

impl Tag {
    #[inline(always)]
    fn of_hash(hash: u64) -> Self {
        Self(hash as u32 | 1 << 31)
    }

    #[inline(always)]
    fn in_word(word: u64) -> Self {
        Self((word >> 32) as u32)
    }
}

impl<'a, const KEY: usize, const VALUE: usize> Table<'a, KEY, VALUE> {
    const SLOT_WORDS: usize = 1 + VALUE + KEY;

    /// The size of one level.
    pub fn words(shape: Shape, level: usize) -> usize {
        let before = if level == 0 { shape.header + STATE_WORDS } else { 0 };
        before + shape.slots_in(level) * Self::SLOT_WORDS + 2 * shape.capacities[level]
    }

    pub fn new(space: &'a dyn Space, shape: Shape) -> Option<Self> {
        Some(Self { space: Some(space), ..Self::over(space.level(0, Self::words(shape, 0))?, shape) })
    }

    /// A table that stays at its first level.
    pub fn over(words: &'a [AtomicU64], shape: Shape) -> Self {
        let (header, rest) = words[..Self::words(shape, 0)].split_at(shape.header);
        let (levels, newest) = Default::default();
        let table = Self { levels, newest, header, cursor: &rest[0], published: &rest[1], shape, space: None };
        table.install(0, &rest[STATE_WORDS..]);
        table
    }

    #[inline(always)]
    pub fn header(&self) -> &'a [AtomicU64] {
        self.header
    }

    #[inline(always)]
    pub fn get(&self, key: &[u64]) -> Option<[u64; VALUE]> {
        // A plain loop, since the compiler would put an iterator's out of line in the hit.
        for _ in 0..ATTEMPTS {
            let reading = self.read(key, &[])?;
            let value = reading.words(0);
            if reading.is_intact() {
                return Some(value);
            }
        }
        None
    }

    /// Finds a value to copy from. The key is in two parts, so that the first can have a fixed size,
    /// which must be even if there is a second.
    #[inline(always)]
    pub fn read(&self, key: &[u64], rest: &[u64]) -> Option<Reading<'a>> {
        let tag = Tag::of_hash(hash_in_parts(key, rest));
        for (_, link) in probe(self.index()?, tag).take_while(|&(_, link)| link != Link::UNUSED) {
            if Tag::in_word(link.0) == tag {
                let slot = self.slot(link)?;
                let reading = slot.begin_reading();
                if slot.holds(0, key) && slot.holds(key.len(), rest) {
                    return Some(reading);
                }
            }
        }
        None
    }

    /// Stores an entry. Under heavy contention it may give up, which a cache can afford.
    pub fn put(&self, key: &[u64], value: &[u64; VALUE]) {
        assert!(key.len() <= KEY);
        self.catch_up();
        let tag = Tag::of_hash(hash(key));
        for _ in 0..ATTEMPTS {
            let Some((word, old)) = self.update_or_find_room(tag, key, value) else { return };
            if self.cursor.load(Relaxed) >= self.capacity() as u64 && self.grow() {
                continue;
            }
            let link = self.link_to(tag, self.cursor.fetch_add(1, Relaxed) as usize % self.capacity());
            let written = self.slot(link).and_then(|slot| {
                slot.write(|| {
                    store(slot.key_words(), key);
                    store(slot.value_words(), value);
                    Some(tag)
                })
            });
            if written.is_some() && word.compare_exchange(old.0, link.0, Release, Relaxed).is_ok() {
                return;
            }
        }
    }

    /// Every entry, in an order that `start` rotates. Words past a short key's end are arbitrary.
    pub fn entries(&self, start: usize) -> impl Iterator<Item = ([u64; KEY], [u64; VALUE])> {
        self.catch_up();
        let index = self.index().unwrap_or_default();
        let (before, after) = index.split_at(start.checked_rem(index.len()).unwrap_or(0));
        let links = after.iter().chain(before).map(|word| Link(word.load(Relaxed)));
        links.filter(|&link| self.is_current(link)).filter_map(|link| self.slot(link)).filter_map(|slot| {
            let mut readings = (0..ATTEMPTS).map(|_| slot.begin_reading());
            readings
                .find_map(|reading| Some((load(slot.key_words()), reading.words(0))).filter(|_| reading.is_intact()))
        })
    }

    /// Takes up the levels that other processes have added. Until then, their new keys are misses.
    pub fn catch_up(&self) {
        while (self.newest.load(Acquire) as u64) < self.published.load(Relaxed) {
            let Some(next) = self.map_next() else { return };
            self.newest.fetch_max(next, Release);
        }
    }

    /// Call when the space has put another table in this one's place.
    pub fn start_over(&self) {
        self.newest.store(0, Release);
    }

    fn capacity(&self) -> usize {
        self.shape.capacities[self.newest.load(Acquire)]
    }

    fn map_next(&self) -> Option<usize> {
        let next = Some(self.newest.load(Acquire) + 1).filter(|&next| next < self.shape.capacities.len())?;
        self.install(next, self.space?.level(next, Self::words(self.shape, next))?);
        Some(next)
    }

    fn install(&self, level: usize, words: &'a [AtomicU64]) {
        let (slots, index) = words.split_at(self.shape.slots_in(level) * Self::SLOT_WORDS);
        let _ = self.levels[level].set(Level { slots, index });
    }

    /// Several writers may do this at once. A key that is added to the old index meanwhile is lost.
    fn grow(&self) -> bool {
        let (Some(old), Some(next)) = (self.index(), self.map_next()) else { return false };
        let index = self.levels[next].get().map_or(&[][..], |level| level.index);
        for link in old.iter().map(|word| Link(word.load(Relaxed))).filter(|&link| self.is_current(link)) {
            let mut places = probe(index, Tag::in_word(link.0));
            places.any(|(word, _)| {
                word.compare_exchange(0, link.0, Release, Relaxed).err().is_none_or(|other| other == link.0)
            });
        }
        self.published.fetch_max(next as u64, Release);
        self.newest.fetch_max(next, Release);
        true
    }

    /// Rewrites the key's entry in place if it has one. Otherwise names the link to replace.
    fn update_or_find_room(&self, tag: Tag, key: &[u64], value: &[u64; VALUE]) -> Option<(&'a AtomicU64, Link)> {
        let (index, mut room) = (self.index()?, None);
        for (word, link) in probe(index, tag) {
            if link == Link::UNUSED {
                return room.or(Some((word, link)));
            }
            if !self.is_current(link) {
                room = room.or(Some((word, link)));
            } else if let Some(slot) = self.slot(link).filter(|_| Tag::in_word(link.0) == tag) {
                let mut is_updated = false;
                let entered = slot.write(|| {
                    is_updated = slot.holds(0, key);
                    is_updated.then(|| store(slot.value_words(), value)).map(|()| tag)
                });
                match entered {
                    Some(()) if is_updated => return None,
                    Some(()) => {}
                    // Its writer may be dead, so the key moves to a new slot.
                    None => return Some((word, link)),
                }
            }
        }
        room.or_else(|| probe(index, tag).next())
    }

    /// False for a link whose slot has gone to another key.
    fn is_current(&self, link: Link) -> bool {
        let slot = self.slot(link).filter(|_| link != Link::UNUSED);
        slot.is_some_and(|slot| Tag::in_word(slot.head().load(Relaxed)) == Tag::in_word(link.0))
    }

    fn link_to(&self, tag: Tag, slot: usize) -> Link {
        let level = self.shape.capacities.partition_point(|&capacity| capacity <= slot);
        Link::new(tag, level, slot - (self.shape.capacities[level] - self.shape.slots_in(level)))
    }

    #[inline(always)]
    fn index(&self) -> Option<&'a [AtomicU64]> {
        Some(self.levels[self.newest.load(Acquire) % MOST_LEVELS].get()?.index)
    }

    #[inline(always)]
    fn slot(&self, link: Link) -> Option<Slot<'a, VALUE>> {
        let level = self.levels[(link.0 >> Link::NUMBER_BITS) as usize % MOST_LEVELS].get()?;
        let first = link.0 as usize % (1 << Link::NUMBER_BITS) * Self::SLOT_WORDS;
        level.slots.get(first..first + Self::SLOT_WORDS).map(Slot)
    }
}

#[inline(always)]
fn probe(index: &[AtomicU64], tag: Tag) -> impl Iterator<Item = (&AtomicU64, Link)> {
    (0..MOST_PROBES).map_while(move |step| {
        let word = index.get((tag.0 as usize + step) & index.len().wrapping_sub(1))?;
        Some((word, Link(word.load(Relaxed))))
    })
}

/// A value that is being read. What is copied from it may be torn, and counts only if it is intact afterwards.
/// Loads are relaxed and fenced because the mapping may be read-only.
#[derive(Clone, Copy)]
pub struct Reading<'a> {
    head: &'a AtomicU64,
    before: u64,
    value: &'a [AtomicU64],
}

impl Reading<'_> {
    #[inline(always)]
    pub fn words<const N: usize>(self, first: usize) -> [u64; N] {
        load(&self.value[first..])
    }

    #[inline(always)]
    pub fn is_intact(self) -> bool {
        fence(Acquire);
        self.before & 1 == 0 && self.before != 0 && self.head.load(Relaxed) == self.before
    }
}

#[derive(Clone, Copy)]
struct Slot<'a, const VALUE: usize>(&'a [AtomicU64]);

impl<'a, const VALUE: usize> Slot<'a, VALUE> {
    /// The key's tag above a sequence number, which is odd while a writer is inside. Zero until first written.
    #[inline(always)]
    fn head(self) -> &'a AtomicU64 {
        &self.0[0]
    }

    #[inline(always)]
    fn value_words(self) -> &'a [AtomicU64] {
        &self.0[1..1 + VALUE]
    }

    #[inline(always)]
    fn key_words(self) -> &'a [AtomicU64] {
        &self.0[1 + VALUE..]
    }

    #[inline(always)]
    fn holds(self, at: usize, key: &[u64]) -> bool {
        self.key_words()[at..].iter().zip(key).all(|(word, &wanted)| word.load(Relaxed) == wanted)
    }

    #[inline(always)]
    fn begin_reading(self) -> Reading<'a> {
        let before = self.head().load(Relaxed);
        fence(Acquire);
        Reading { head: self.head(), before, value: self.value_words() }
    }

    /// `change` returns the slot's tag if it wrote. `None` if another writer is inside.
    fn write(self, change: impl FnOnce() -> Option<Tag>) -> Option<()> {
        let before = self.head().load(Relaxed) & !1;
        self.head().compare_exchange(before, before | 1, Acquire, Relaxed).ok()?;
        fence(Release);
        let tag = change().unwrap_or(Tag::in_word(before));
        self.head().store(u64::from(tag.0) << 32 | u64::from((before as u32).wrapping_add(2)), Release);
        Some(())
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
    hash_in_parts(key, &[])
}

#[inline(always)]
fn hash_in_parts(key: &[u64], rest: &[u64]) -> u64 {
    const SALT: u64 = 0x9e37_79b9_7f4a_7c15;
    let fold = |a: u64, b: u64| {
        let product = u128::from(a) * u128::from(b);
        (product >> 64) as u64 ^ product as u64
    };
    // The rotation also keeps this from being vectorised, which would stall on a key just written.
    let mix = |hash: u64, [a, b]: [u64; 2]| hash.rotate_left(7) ^ fold(a ^ SALT, b ^ !SALT.rotate_left(29));
    let take = |hash, words: &[u64]| {
        let (pairs, odd) = words.as_chunks();
        pairs.iter().copied().fold(hash, mix) ^ odd.first().copied().unwrap_or(0)
    };
    fold(take(take(0, key), rest), SALT)
}
