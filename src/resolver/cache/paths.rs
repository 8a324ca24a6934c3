//! A table of paths that several processes can map. This is the one definition of its format.
//!
//! ```text
//! header | counters | per-peer change times | claims | table
//! ```

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::claims::{Claim, Claims};
use super::counters::{self, Counters};
use super::table::{Table, hash};
use drivers::clock;
use drivers::sys::region::Region;
use wire::Moment;
use wire::{Gid, PathKey, PathRecord};

/// Part of each file's name and header. Raise it for any change of layout or meaning.
pub const VERSION: u8 = 1;
pub(super) const MAGIC: u64 = u64::from_le_bytes([b'r', b'd', b'm', b'a', b'r', b'e', b's', VERSION]);

pub(super) const MAGIC_AT: usize = 0;
const ALL_CHANGED_AT: usize = 1;
const CHECKED_AT: usize = 2;
const VOUCHED_UNTIL_AT: usize = 3;
const COUNTERS_AT: usize = 16;
const PEERS_AT: usize = COUNTERS_AT + counters::WORDS;
const PEERS: usize = 4096;
const CLAIMS_AT: usize = PEERS_AT + PEERS;
const TABLE_AT: usize = CLAIMS_AT + 8192;

type Slots<'a> = Table<'a, 7, 11>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Written by all processes of one user.
    User,
    /// Written by the service and read by everyone.
    System,
}

impl Kind {
    pub const fn capacity(self) -> usize {
        match self {
            Self::User => 1 << 16,
            Self::System => 1 << 17,
        }
    }

    pub const fn words(self) -> usize {
        TABLE_AT + Slots::words(self.capacity())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::User => "user table",
            Self::System => "system table",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    pub record: PathRecord,
    /// When the query left. A change from then on may be missing from the reply.
    pub asked_at: Moment,
    pub expires: Moment,
}

/// The checksum tells an entry from garbage, which a sequence lock alone cannot.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Sealed {
    entry: Entry,
    checksum: u64,
}

impl Sealed {
    #[inline(always)]
    fn new(key: &PathKey, entry: Entry) -> Self {
        let words: [u64; 10] = transmute!(entry);
        Self { entry, checksum: hash(&key.words()) ^ hash(&words) }
    }

    #[inline(always)]
    fn open(key: &PathKey, words: [u64; 11]) -> Option<Entry> {
        let sealed: Self = transmute!(words);
        (sealed.checksum == Self::new(key, sealed.entry).checksum).then_some(sealed.entry)
    }
}

pub struct PathTable {
    pub(super) region: Region,
    pub(super) kind: Kind,
}

impl PathTable {
    /// An empty table that only this process sees.
    pub fn private(kind: Kind) -> io::Result<Self> {
        Ok(Self { region: Region::private(kind.words())?, kind })
    }

    /// Shows `other`'s contents from now on, without disturbing readers.
    pub fn replace(&self, other: Self) -> io::Result<()> {
        self.region.replace(other.region)
    }

    #[inline(always)]
    fn slots(&self) -> Slots<'_> {
        Table::new(&self.region[TABLE_AT..], self.kind.capacity())
    }

    #[inline(always)]
    pub fn get(&self, key: &PathKey) -> Option<Entry> {
        Sealed::open(key, self.slots().get(&key.words())?)
    }

    /// Stores a reply, unless it raced a change that this table knows of.
    pub fn put(&self, key: &PathKey, entry: Entry) {
        for word in [&self.region[ALL_CHANGED_AT], self.peer(key.ends.dgid)] {
            // A change dated in the future is garbage, and would block this peer for good.
            let (changed, now) = (Moment::load(word), clock::now());
            if changed > now {
                let _ = word.compare_exchange(changed.0, now.0, Relaxed, Relaxed);
            }
        }
        if entry.asked_at > self.changed_at(key.ends.dgid) {
            self.slots().put(&key.words(), &transmute!(Sealed::new(key, entry)));
        }
    }

    pub fn remove(&self, key: &PathKey) {
        self.slots().put(&key.words(), &transmute!(Sealed::new(key, Entry::default())));
    }

    /// The entries that have not expired.
    pub fn entries(&self, now: Moment) -> impl Iterator<Item = (PathKey, Entry)> {
        self.slots().entries().filter_map(move |(key, words)| {
            let key = transmute!(key);
            Some((key, Sealed::open(&key, words).filter(|entry| now < entry.expires)?))
        })
    }

    /// Peers share these words by hash, so a change may also cost a few bystanders a query.
    #[inline(always)]
    fn peer(&self, gid: Gid) -> &AtomicU64 {
        &self.region[PEERS_AT + (gid.guid().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - PEERS.ilog2())) as usize]
    }

    /// Paths to this peer that were asked for up to the result are suspect.
    #[inline(always)]
    pub fn changed_at(&self, peer: Gid) -> Moment {
        self.peer_changed_at(peer).max(Moment::load(&self.region[ALL_CHANGED_AT]))
    }

    #[inline(always)]
    pub fn peer_changed_at(&self, peer: Gid) -> Moment {
        Moment::load(self.peer(peer))
    }

    pub fn note_peer_change(&self, peer: Gid) {
        clock::now().raise(self.peer(peer));
    }

    pub fn note_change(&self) {
        clock::now().raise(&self.region[ALL_CHANGED_AT]);
    }

    /// The service says that it has acted on every event up to `checked_at`.
    pub fn vouch(&self, checked_at: Moment, until: Moment) {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        checked_at.store(&self.region[CHECKED_AT]);
        until.store(&self.region[VOUCHED_UNTIL_AT]);
    }

    pub fn checked_at(&self) -> Moment {
        let checked_at = Moment::load(&self.region[CHECKED_AT]);
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        checked_at
    }

    pub fn vouched_until(&self) -> Moment {
        Moment::load(&self.region[VOUCHED_UNTIL_AT])
    }

    fn claims(&self) -> Claims<'_> {
        Claims(&self.region[CLAIMS_AT..TABLE_AT])
    }

    /// `None` while someone else is asking for this key.
    pub fn claim(&self, key: &PathKey, now: Moment) -> Option<Claim> {
        self.claims().take(hash(&key.words()), now)
    }

    pub fn is_claimed(&self, key: &PathKey, now: Moment) -> bool {
        self.claims().is_taken(hash(&key.words()), now)
    }

    pub fn renew(&self, claim: &mut Claim, now: Moment) {
        self.claims().renew(claim, now);
    }

    pub fn release(&self, claim: Claim) {
        self.claims().release(claim);
    }

    #[inline]
    pub fn counters(&self) -> Counters<'_> {
        Counters::new(&self.region[COUNTERS_AT..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use wire::{Endpoints, PathQuery};

    fn key(peer: u64) -> PathKey {
        let ends = Endpoints { dgid: Gid::ZERO.with_guid(peer), ..Endpoints::default() };
        PathKey::new(PathQuery::general(ends), Default::default())
    }

    fn entry(peer: u64) -> Entry {
        Entry { record: key(peer).query().template(), asked_at: clock::now(), expires: Moment::NEVER }
    }

    #[test]
    fn a_users_table_holds_65536_paths() {
        let table = PathTable::private(Kind::User).unwrap();
        // The second round shows that links left by evicted keys are reused.
        for peers in [0..65536, 65536..131072] {
            peers.clone().for_each(|peer| table.put(&key(peer), entry(peer)));
            let held = peers.filter(|&peer| table.get(&key(peer)).is_some_and(|e| e.record == entry(peer).record));
            assert_eq!(held.count(), 65536);
        }
    }

    /// Releases share a table of the same version, so whatever changes this digest must raise `VERSION`.
    #[test]
    #[cfg(target_endian = "little")]
    fn the_format_is_that_of_its_version() {
        let table = PathTable::private(Kind::User).unwrap();
        table.put(&key(1), Entry { asked_at: Moment(1), ..entry(1) });
        table.claim(&key(2), Moment(1));
        let digest = table.region.iter().fold(0u64, |sum, word| sum.wrapping_mul(31).wrapping_add(word.load(Relaxed)));
        assert_eq!((VERSION, digest), (1, 1816405112078703350));
    }

    #[test]
    fn a_reply_that_raced_a_change_is_dropped() {
        let table = PathTable::private(Kind::User).unwrap();
        let (first, second, third) = (entry(1), entry(2), entry(3));
        table.note_peer_change(key(1).ends.dgid);
        table.put(&key(1), first);
        table.put(&key(2), second);
        table.note_change();
        table.put(&key(3), third);
        assert_eq!([1, 2, 3].map(|peer| table.get(&key(peer))), [None, Some(second), None]);
    }

    #[test]
    fn garbage_gives_misses_and_the_table_recovers() {
        let table = PathTable::private(Kind::User).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        table.region.iter().for_each(|word| word.store(random.u64(..), Relaxed));
        assert_eq!(table.entries(Moment::PAST).count(), 0);
        for peer in 0..1000 {
            assert_eq!(table.get(&key(peer)), None);
            assert!(table.claim(&key(peer), clock::now()).is_some());
            table.put(&key(peer), entry(peer));
            let fresh = entry(peer);
            table.put(&key(peer), fresh);
            assert_eq!(table.get(&key(peer)), Some(fresh));
        }
    }

    #[test]
    fn no_flipped_bit_yields_another_path() {
        let table = PathTable::private(Kind::User).unwrap();
        let stored = entry(1);
        table.put(&key(1), stored);
        for word in table.region.iter().filter(|word| word.load(Relaxed) != 0) {
            for bit in 0..64 {
                word.fetch_xor(1 << bit, Relaxed);
                assert!(table.get(&key(1)).is_none_or(|found| found == stored));
                word.fetch_xor(1 << bit, Relaxed);
            }
        }
    }
}
