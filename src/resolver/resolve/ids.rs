//! What we know of the application's ids, one atomic word each.
//!
//! An id that is not here, because we did not see it made or had no room, may have any ToS. It is
//! left to librdmacm.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use drivers::sys::region::Region;

const WORDS: usize = 1 << 18;
const PROBES: usize = 8;
const RECORD_BITS: u32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub tos: u8,
    pub synchronous: bool,
    /// It is in `Waiting`, or was until its event was queued.
    pub waiting: bool,
}

impl Record {
    fn pack(self, id: usize) -> u64 {
        tag(id) | u64::from(self.waiting) << 9 | u64::from(self.synchronous) << 8 | u64::from(self.tos)
    }

    fn unpack(word: u64) -> Self {
        Self { tos: word as u8, synchronous: word >> 8 & 1 != 0, waiting: word >> 9 & 1 != 0 }
    }
}

/// Ids are hundreds of bytes long and addresses have at most 56 bits, so this tells them apart.
fn tag(id: usize) -> u64 {
    (id as u64) >> 4 << RECORD_BITS
}

fn is_about(word: u64, id: usize) -> bool {
    (word ^ tag(id)) >> RECORD_BITS == 0
}

pub struct Ids(Region);

impl Ids {
    pub fn new() -> io::Result<Self> {
        Region::private(WORDS + PROBES).map(Self)
    }

    /// Neighbours on the heap get neighbouring words, which keeps the pages touched few.
    #[inline(always)]
    fn window(&self, id: usize) -> &[AtomicU64] {
        &self.0[(id / 512 + (id >> 26) * 4099) % WORDS..][..PROBES]
    }

    #[inline(always)]
    fn word(&self, id: usize) -> Option<&AtomicU64> {
        self.window(id).iter().find(|word| is_about(word.load(Acquire), id))
    }

    pub fn insert(&self, id: usize, record: Record) {
        self.remove(id);
        let _ = self.window(id).iter().find(|word| word.compare_exchange(0, record.pack(id), AcqRel, Acquire).is_ok());
    }

    #[inline(always)]
    pub fn get(&self, id: usize) -> Option<Record> {
        self.word(id).map(|word| Record::unpack(word.load(Acquire)))
    }

    pub fn update(&self, id: usize, change: impl Fn(Record) -> Record) {
        let changed = |word| is_about(word, id).then(|| change(Record::unpack(word)).pack(id));
        let _ = self.word(id).map(|word| word.fetch_update(AcqRel, Acquire, changed));
    }

    pub fn set_waiting(&self, id: usize, waiting: bool) {
        self.update(id, |record| Record { waiting, ..record });
    }

    pub fn remove(&self, id: usize) {
        if let Some(word) = self.word(id) {
            word.store(0, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_with_no_room_is_unknown_and_disturbs_no_other() {
        let (ids, base) = (Ids::new().unwrap(), 0x7f12_3456_0000);
        let record = |n: usize| Record { tos: n as u8, synchronous: n < 4, waiting: false };
        (0..=PROBES).for_each(|n| ids.insert(base + 16 * n, record(n)));
        ids.set_waiting(base + 16 * PROBES, true);
        assert_eq!(ids.get(base + 16 * PROBES), None);
        assert!((0..PROBES).all(|n| ids.get(base + 16 * n) == Some(record(n))));

        ids.remove(base);
        ids.set_waiting(base + 16, true);
        assert_eq!((ids.get(base), ids.get(base + 16)), (None, Some(Record { waiting: true, ..record(1) })));
    }
}
