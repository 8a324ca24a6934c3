//! A table of paths that several processes can map. This is the one definition of its format.
//!
//! ```text
//! state | QoS ports | counters | news | change times | sightings | told | traffic | ARP's traffic | shared parts of keys | samples | table
//! ```

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, SystemTime};

use wire::{Endpoints, Gid, Moment, PathKey, PathRecord, QosPorts};
use zerocopy::transmute;

use crate::counters::{self, Counters};
use crate::entry::{Entry, gids_key, slot_key};
use crate::sightings::{self, Sighting, Sightings};
use crate::table::{Shape, Space, Table, hash};
use crate::told::{self, Told};
use crate::traffic::{self, PortTraffic};

/// Part of each file's name and header. Raise it for any change of layout or meaning.
pub const VERSION: u8 = 6;
const MAGIC: u64 = u64::from_le_bytes([b'r', b'd', b'm', b'a', b'r', b'e', b's', VERSION]);

const MAGIC_AT: usize = 0;
const ALL_CHANGED_AT: usize = 1;
const CHECKED_AT: usize = 2;
const VALID_UNTIL_AT: usize = 3;
const TTL_AT: usize = 4;
const SERVICE_TTL_AT: usize = 5;
const FLAGS_AT: usize = 6;
const PEERS_EXPECTED_AT: usize = 7;
const MAP_MADE_AT: usize = 8;
const HAS_QOS_PORTS_AT: usize = 9;
const QOS_PORTS_AT: usize = 16;
const COUNTERS_AT: usize = QOS_PORTS_AT + QosPorts::WORDS;
const NEWS_COUNT_AT: usize = COUNTERS_AT + counters::WORDS;
const NEWS_AT: usize = NEWS_COUNT_AT + 8;
const NEWS: usize = 256;
const PEERS_AT: usize = NEWS_AT + NEWS;
const PEERS: usize = 4096;
const PORTS_AT: usize = PEERS_AT + PEERS;
const PORTS: usize = 256;
const SIGHTINGS_AT: usize = PORTS_AT + 2 * PORTS;
const TOLD_AT: usize = SIGHTINGS_AT + sightings::WORDS;
const TRAFFIC_AT: usize = TOLD_AT + told::WORDS;
const ARP_TRAFFIC_AT: usize = TRAFFIC_AT + traffic::WORDS;
const SHARED_PARTS_AT: usize = (ARP_TRAFFIC_AT + traffic::WORDS).next_multiple_of(8);
const SAMPLES_AT: usize = SHARED_PARTS_AT + 8 + 128 * 11;
const HEADER: usize = SAMPLES_AT + 8 + 128 * 6;
const SMALL: Shape = Shape { header: 0, capacities: &[128] };

type Entries = Table<'static, 3, 4>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Written by all processes of one user.
    User,
    /// Written by the service and read by everyone.
    System,
}

impl Kind {
    fn shape(self) -> Shape {
        let capacities: &[_] = &[1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 17];
        Shape { header: HEADER, capacities: if self == Self::User { &capacities[..4] } else { capacities } }
    }

    /// The size of each level, in words.
    pub fn levels(self) -> impl Iterator<Item = usize> {
        (0..self.shape().capacities.len()).map(move |level| Entries::words(self.shape(), level))
    }

    /// Marks a new table's first level as this version's. False if it is another's.
    pub fn check_version(first_level: &[AtomicU64], may_write: bool) -> bool {
        if may_write {
            let _ = first_level[MAGIC_AT].compare_exchange(0, MAGIC, Relaxed, Relaxed);
        }
        first_level[MAGIC_AT].load(Relaxed) == MAGIC
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::User => "user table",
            Self::System => "system table",
        }
    }
}

/// What the service says of its table, four times a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Heartbeat {
    /// It has acted on every event up to this moment.
    pub checked_at: Moment,
    /// Its entries may be used until then.
    pub until: Moment,
    pub ttl: Duration,
    pub service_ttl: Duration,
    /// Whether the SA of any port has said that QoS is on.
    pub has_seen_qos: bool,
    /// Whether its program has been replaced since it started.
    pub is_outdated: bool,
    /// Whether it has found `qos_ports` to be wrong.
    pub is_promise_broken: bool,
    /// Whether it has queries of the kernel's that it has yet to answer.
    pub is_holding: bool,
    /// Whether the paths of the site's map have passed a survey.
    pub uses_map: bool,
}

impl Heartbeat {
    /// Whether the service is running and keeping up.
    pub fn is_live(&self, now: Moment) -> bool {
        /// Four missed beats.
        const LONGEST_GAP: Duration = Duration::from_secs(1);
        now < self.until.min(self.checked_at + LONGEST_GAP)
    }
}

pub struct PathTable {
    slots: Entries,
    header: &'static [AtomicU64; HEADER],
    /// What each digest stands for. Only listing needs it.
    shared_parts: Table<'static, 1, 7>,
    /// When a sample last agreed with the paths of each shared part, and a check of that.
    samples: Table<'static, 1, 2>,
    pub kind: Kind,
}

impl PathTable {
    /// The byte at which a file has the word that [`PathTable::note_change`] sets.
    pub const CHANGE_OFFSET: u64 = 8 * ALL_CHANGED_AT as u64;

    pub fn new(space: &'static dyn Space, kind: Kind) -> Option<Self> {
        let slots = Entries::new(space, kind.shape())?;
        let header = slots.header().first_chunk()?;
        let shared_parts = Table::over(&header[SHARED_PARTS_AT..SAMPLES_AT], SMALL);
        Some(Self { slots, header, shared_parts, samples: Table::over(&header[SAMPLES_AT..], SMALL), kind })
    }

    /// See [`Table::catch_up`].
    pub fn catch_up(&self) {
        self.slots.catch_up();
    }

    /// See [`Table::start_over`].
    pub fn start_over(&self) {
        self.slots.start_over();
    }

    #[inline(always)]
    pub fn get(&self, key: &PathKey) -> Option<Entry> {
        Entry::unpack(
            key,
            slot_key(key),
            #[inline(always)]
            |slot| self.slots.get(slot),
        )
    }

    pub fn put(&self, key: &PathKey, entry: Entry) {
        let (slot, (value, gids)) = (slot_key(key), entry.pack(key));
        let shared = key.split().0.words();
        if self.shared_parts.get(&slot[2..]) != Some(shared) {
            self.shared_parts.put(&slot[2..], &shared);
        }
        gids.inspect(|gids| self.slots.put(&gids_key(slot), gids));
        self.slots.put(&slot, &value);
    }

    pub fn entries(&self) -> impl Iterator<Item = (PathKey, Entry)> {
        self.entries_from(0)
    }

    /// The same from any starting point, for drawing at random.
    pub fn entries_from(&self, start: usize) -> impl Iterator<Item = (PathKey, Entry)> {
        self.slots.entries(start).filter_map(|([guid, service, shared], _)| {
            let key = PathKey::join(transmute!(self.shared_parts.get(&[shared])?), guid, service);
            Some((key, self.get(&key)?))
        })
    }

    #[inline(always)]
    pub fn sighting(&self, ends: &Endpoints, path: &PathRecord, now: Moment) -> Option<Sighting> {
        Sightings(&self.header[SIGHTINGS_AT..TOLD_AT]).get(ends, path, now)
    }

    pub fn note_sighting(&self, ends: &Endpoints, path: &PathRecord, sighting: Sighting, now: Moment) {
        Sightings(&self.header[SIGHTINGS_AT..TOLD_AT]).put(ends, path, sighting, now);
    }

    /// Tells waiting processes which peer to look at again, so that none has to look at all of its own.
    pub fn announce(&self, peer: Gid) {
        let count = &self.header[NEWS_COUNT_AT];
        // Of two writers at once, one's news may be lost. Readers also look at everything now and then.
        self.header[NEWS_AT + count.load(Relaxed) as usize % NEWS].store(peer.guid(), Relaxed);
        count.fetch_add(1, Release);
    }

    /// The GUIDs announced since the last call with this bookmark. `None` if some were missed.
    pub fn news(&self, bookmark: &mut u64) -> Option<impl Iterator<Item = u64> + use<>> {
        let (header, end) = (self.header, self.header[NEWS_COUNT_AT].load(Relaxed));
        fence(Acquire);
        let start = std::mem::replace(bookmark, end);
        let guids = (start..end).map(|n| header[NEWS_AT + n as usize % NEWS].load(Relaxed));
        (end.wrapping_sub(start) < NEWS as u64).then_some(guids)
    }

    /// Peers and ports share these words by hash, so a change may also cost a few bystanders a query.
    #[inline(always)]
    fn words_about(&self, ends: &Endpoints) -> [&AtomicU64; 4] {
        let pick =
            |gid: Gid, count: usize| (gid.guid().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - count.ilog2())) as usize;
        let port = PORTS_AT + 2 * pick(ends.sgid, PORTS);
        [ALL_CHANGED_AT, port, port + 1, PEERS_AT + pick(ends.dgid, PEERS)].map(|at| &self.header[at])
    }

    /// Paths from this port that were asked for up to the result are void.
    #[inline(always)]
    pub fn port_changed_at(&self, ends: &Endpoints) -> Moment {
        let [all, port, ..] = self.words_about(ends);
        Moment::load(all).max(Moment::load(port))
    }

    /// The same, but paths of `Lifetime::WhileSamplesAgree` return once a sample agrees with them.
    #[inline(always)]
    pub fn port_doubted_at(&self, ends: &Endpoints) -> Moment {
        Moment::load(self.words_about(ends)[2])
    }

    #[inline(always)]
    pub fn peer_changed_at(&self, ends: &Endpoints) -> Moment {
        Moment::load(self.words_about(ends)[3])
    }

    /// The latest of the three.
    #[inline(always)]
    pub fn changed_at(&self, ends: &Endpoints) -> Moment {
        self.port_changed_at(ends).max(self.port_doubted_at(ends)).max(self.peer_changed_at(ends))
    }

    pub fn note_change(&self, now: Moment) {
        now.raise(&self.header[ALL_CHANGED_AT]);
    }

    pub fn note_port_change(&self, sgid: Gid, now: Moment) {
        now.raise(self.words_about(&Endpoints { sgid, ..Endpoints::default() })[1]);
    }

    pub fn doubt_port(&self, sgid: Gid, now: Moment) {
        now.raise(self.words_about(&Endpoints { sgid, ..Endpoints::default() })[2]);
    }

    pub fn doubt_all_ports(&self, now: Moment) {
        (0..PORTS).for_each(|port| now.raise(&self.header[PORTS_AT + 2 * port + 1]));
    }

    pub fn note_peer_change(&self, dgid: Gid, now: Moment) {
        now.raise(self.words_about(&Endpoints { dgid, ..Endpoints::default() })[3]);
    }

    /// A change dated far in the future is garbage, and would block these ends for good.
    pub fn mend_change_times(&self, ends: &Endpoints, now: Moment) {
        for word in self.words_about(ends) {
            let _ =
                word.fetch_update(Relaxed, Relaxed, |at| (Moment(at) > now + Duration::from_secs(60)).then_some(now.0));
        }
    }

    /// When a sample last agreed with the paths that differ from this key only in their peer.
    pub fn sampled_at(&self, key: &PathKey) -> Moment {
        let shared = slot_key(key)[2];
        self.samples
            .get(&[shared])
            .filter(|&[at, check]| check == hash(&[shared, at]))
            .map_or(Moment::PAST, |[at, _]| Moment(at))
    }

    pub fn note_sample(&self, key: &PathKey, asked_at: Moment) {
        let shared = slot_key(key)[2];
        self.samples.put(&[shared], &[asked_at.0, hash(&[shared, asked_at.0])]);
    }

    /// How many paths the service would have if its table were full, as far as it knows.
    pub fn expected_paths(&self) -> u64 {
        self.header[PEERS_EXPECTED_AT].load(Relaxed)
    }

    pub fn set_expected_paths(&self, count: u64) {
        self.header[PEERS_EXPECTED_AT].store(count, Relaxed);
    }

    pub fn set_heartbeat(&self, heartbeat: Heartbeat) {
        let [ttl, service_ttl] =
            [heartbeat.ttl, heartbeat.service_ttl].map(|span| span.as_secs() * 1000 + u64::from(span.subsec_millis()));
        let Heartbeat { has_seen_qos, is_outdated, is_promise_broken, is_holding, uses_map, .. } = heartbeat;
        let flags = [has_seen_qos, is_outdated, is_promise_broken, is_holding, uses_map];
        let flags = flags.into_iter().rev().fold(0, |word, flag| word << 1 | u64::from(flag));
        for (at, value) in [(TTL_AT, ttl), (SERVICE_TTL_AT, service_ttl), (FLAGS_AT, flags)] {
            self.header[at].store(value, Relaxed);
        }
        fence(Release);
        heartbeat.checked_at.store(&self.header[CHECKED_AT]);
        heartbeat.until.store(&self.header[VALID_UNTIL_AT]);
    }

    /// Read it before the entries and change times that it is to cover.
    #[inline(always)]
    pub fn heartbeat(&self) -> Heartbeat {
        let [checked_at, until] = [CHECKED_AT, VALID_UNTIL_AT].map(|at| Moment::load(&self.header[at]));
        fence(Acquire);
        let [ttl, service_ttl] =
            [TTL_AT, SERVICE_TTL_AT].map(|at| Duration::from_millis(self.header[at].load(Relaxed)));
        let flags = self.header[FLAGS_AT].load(Relaxed);
        let [has_seen_qos, is_outdated, is_promise_broken, is_holding, uses_map] =
            std::array::from_fn(|bit| flags >> bit & 1 != 0);
        Heartbeat {
            checked_at,
            until,
            ttl,
            service_ttl,
            has_seen_qos,
            is_outdated,
            is_promise_broken,
            is_holding,
            uses_map,
        }
    }

    /// The promise by which the service shares paths while QoS is on, if it does.
    pub fn qos_ports(&self) -> Option<QosPorts> {
        let words = || std::array::from_fn(|n| self.header[QOS_PORTS_AT + n].load(Relaxed));
        (self.header[HAS_QOS_PORTS_AT].load(Acquire) != 0).then(|| QosPorts::from_words(words()))
    }

    pub fn set_qos_ports(&self, ports: Option<QosPorts>) {
        if ports != self.qos_ports() {
            self.header[HAS_QOS_PORTS_AT].store(0, Relaxed);
            self.header[QOS_PORTS_AT..]
                .iter()
                .zip(ports.unwrap_or_default().to_words())
                .for_each(|(word, value)| word.store(value, Release));
            self.header[HAS_QOS_PORTS_AT].store(ports.is_some().into(), Release);
        }
    }

    /// When the site's map was made, if the service has loaded one.
    pub fn map_made_at(&self) -> Option<SystemTime> {
        let seconds = Some(self.header[MAP_MADE_AT].load(Relaxed)).filter(|&seconds| seconds != 0)?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
    }

    pub fn set_map_made_at(&self, made_at: Option<SystemTime>) {
        let since_epoch = made_at.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        self.header[MAP_MADE_AT].store(since_epoch.map_or(0, |span| span.as_secs()), Relaxed);
    }

    /// When the service was last told of the topic with this hash.
    pub fn told_at(&self, topic: u64, now: Moment) -> Moment {
        Told(&self.header[TOLD_AT..]).get(topic, now)
    }

    pub fn note_told(&self, topic: u64, now: Moment) {
        Told(&self.header[TOLD_AT..]).put(topic, now);
    }

    /// The port's record of traffic, which is set up if it has none. The table must be writable.
    pub fn traffic(&self, port: Gid, now: Moment) -> PortTraffic<'static> {
        PortTraffic::find_or_take(&self.header[TRAFFIC_AT..], port, now)
    }

    /// The same for its ARP requests, each of which makes a peer query the SA.
    pub fn arp_traffic(&self, port: Gid, now: Moment) -> PortTraffic<'static> {
        PortTraffic::find_or_take(&self.header[ARP_TRAFFIC_AT..], port, now)
    }

    pub fn existing_traffic(&self, port: Gid) -> Option<PortTraffic<'static>> {
        PortTraffic::find(&self.header[TRAFFIC_AT..], port)
    }

    #[inline]
    pub fn counters(&self) -> Counters<'static> {
        Counters::new(&self.header[COUNTERS_AT..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Heap, Lifetime, Origin};
    use wire::{CheckedPath, Class, Lid, PathQuery, PortSpace, ServiceId};

    const NOW: Moment = Moment(1 << 40);

    fn key(peer: u64) -> PathKey {
        let ends = Endpoints { dgid: "fe80::".parse::<Gid>().unwrap().with_guid(peer), ..Endpoints::default() };
        let query = PathQuery { ends, service: Some(ServiceId::of_port(PortSpace::TCP, 9)), class: Class::Qos(3) };
        PathKey::new(query, Default::default())
    }

    fn entry(peer: u64) -> Entry {
        let (slid, dlid) = (Lid(1.into()), Lid((1 + peer as u16 % 0xbfff).into()));
        let record = PathRecord { slid, dlid, mtu: 5, preference: 2, ..key(peer).query().template() };
        Entry {
            record: Some(CheckedPath::new(record, &key(peer)).unwrap()),
            asked_at: NOW,
            lifetime: Lifetime::Ttl,
            origin: Origin::Sa,
        }
    }

    #[test]
    fn a_users_table_grows_from_a_quarter_megabyte_to_65536_paths_in_less_than_six() {
        let heap = Heap::leaked();
        let table = PathTable::new(heap, Kind::User).unwrap();
        assert!(8 * heap.words().count() < 1 << 18);
        // The second round shows that links left by evicted keys are reused.
        for peers in [0..65536, 65536..131072] {
            peers.clone().for_each(|peer| table.put(&key(peer), entry(peer)));
            assert_eq!(peers.filter(|&peer| table.get(&key(peer)) == Some(entry(peer))).count(), 65536);
        }
        assert!(8 * heap.words().count() < 5_800_000);
    }

    #[test]
    fn another_process_sees_new_levels_once_it_has_caught_up() {
        let heap = Heap::leaked();
        let [writer, reader] = [(); 2].map(|()| PathTable::new(heap, Kind::User).unwrap());
        (0..5000).for_each(|peer| writer.put(&key(peer), entry(peer)));
        assert_eq!((reader.get(&key(7)), reader.get(&key(4999))), (Some(entry(7)), None));
        reader.catch_up();
        assert_eq!((reader.get(&key(4999)), reader.entries().count()), (Some(entry(4999)), 5000));
    }

    #[test]
    fn refusals_and_replies_with_other_gids_come_back_as_they_were() {
        let heap = Heap::leaked();
        let table = PathTable::new(heap, Kind::User).unwrap();
        let reply =
            PathRecord { dgid: Gid([7; 16]).with_guid(1), service: ServiceId::default(), ..*entry(1).record.unwrap() };
        let record = Some(CheckedPath::new(reply, &key(1)).unwrap());
        for stored in [
            Entry { record, ..entry(1) },
            Entry { record: None, lifetime: Lifetime::WhileSamplesAgree, origin: Origin::Secondhand, ..entry(1) },
        ] {
            table.put(&key(1), stored);
            assert_eq!(table.entries().collect::<Vec<_>>(), [(key(1), stored)]);
        }
    }

    #[test]
    fn a_stored_path_that_does_not_answer_its_key_is_a_miss() {
        let table = PathTable::new(Heap::leaked(), Kind::User).unwrap();
        table.put(&key(1), entry(2));
        assert_eq!(table.get(&key(1)), None);
    }

    /// Releases share a table of the same version, so whatever changes this digest must raise `VERSION`.
    #[test]
    #[cfg(target_endian = "little")]
    fn the_format_is_that_of_its_version() {
        let heap = Heap::leaked();
        let table = PathTable::new(heap, Kind::User).unwrap();
        (1..2000).for_each(|peer| table.put(&key(peer), entry(peer)));
        table.traffic(key(1).ends.dgid, NOW).queries().claim(2, 1, NOW);
        table.note_sighting(&key(1).ends, &PathRecord::default(), Sighting { at: NOW, is_there: true }, NOW);
        table.note_sample(&key(1), NOW);
        table.note_peer_change(key(1).ends.dgid, NOW);
        let digest = heap.words().fold(0u64, |sum, word| sum.wrapping_mul(31).wrapping_add(word.load(Relaxed)));
        assert_eq!((VERSION, digest), (6, 15_349_334_243_730_265_463));
    }

    #[test]
    fn garbage_gives_misses_and_the_table_recovers() {
        let heap = Heap::leaked();
        let table = PathTable::new(heap, Kind::User).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        heap.words().for_each(|word| word.store(random.u64(..), Relaxed));
        assert_eq!(table.entries().count(), 0);
        for peer in 0..1000 {
            let ends = key(peer).ends;
            assert_eq!((table.get(&key(peer)), table.sampled_at(&key(peer))), (None, Moment::PAST));
            assert_eq!(table.sighting(&ends, &entry(peer).record.unwrap(), NOW), None);
            table.mend_change_times(&ends, NOW);
            table.put(&key(peer), entry(peer));
            assert_eq!((table.get(&key(peer)), table.changed_at(&ends)), (Some(entry(peer)), NOW));
        }
    }

    #[test]
    fn no_flipped_bit_yields_another_path() {
        let heap = Heap::leaked();
        let table = PathTable::new(heap, Kind::User).unwrap();
        table.put(&key(1), entry(1));
        for word in heap.words().filter(|word| word.load(Relaxed) != 0) {
            for bit in 0..64 {
                word.fetch_xor(1 << bit, Relaxed);
                assert!(table.get(&key(1)).is_none_or(|found| found == entry(1)));
                word.fetch_xor(1 << bit, Relaxed);
            }
        }
    }
}
