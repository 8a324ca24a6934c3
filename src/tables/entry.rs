//! What the SA said to one query, and how that fits a slot of 64 bytes.
//!
//! A slot's key is the peer's GUID, the service, and a 64-bit digest of the rest of the query, which
//! a host's paths mostly share. A reply's GIDs are stored only if they are not the query's.

use wire::{CheckedPath, Gid, Moment, PathKey};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::table::hash;

/// How long the SA is taken to stand behind a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// For `ttl`.
    Ttl,
    /// For `service_ttl`.
    ServiceTtl,
    /// For `service_ttl` from the last sample that agreed with the table.
    WhileSamplesAgree,
}

/// Where an entry came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The SA gave it, and so had the peer at that LID when it was asked.
    Sa,
    /// Its time is not that of a query, so it says nothing of where the peer is.
    Secondhand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// `None` if the SA has no path.
    pub record: Option<CheckedPath>,
    /// When the query left. A change from then on may be missing from the reply.
    pub asked_at: Moment,
    pub lifetime: Lifetime,
    pub origin: Origin,
}

pub type SlotKey = [u64; 3];
pub type SlotValue = [u64; 4];

#[inline(always)]
pub fn slot_key(key: &PathKey) -> SlotKey {
    let (shared, guid, service) = key.split();
    [guid, service, hash(&shared.words())]
}

/// The key of the second slot, which has a reply's own GIDs.
pub fn gids_key([guid, service, shared]: SlotKey) -> SlotKey {
    [guid, service, !shared]
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packed {
    /// A record from its DLID to its preference.
    middle: [u8; 18],
    lifetime: u8,
    flags: u8,
    /// Tells an entry from garbage, which a sequence lock alone cannot.
    checksum: u32,
    asked_at: Moment,
}

/// A record, as the parts that are stored in different ways.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RecordParts {
    service: [u8; 8],
    gids: [Gid; 2],
    middle: [u8; 18],
    reserved: [u8; 6],
}

impl Packed {
    const REFUSED: u8 = 1;
    const OWN_GIDS: u8 = 2;
    const ECHOES_SERVICE: u8 = 4;
    const SECONDHAND: u8 = 8;

    #[inline(always)]
    fn digest(self, [guid, service, shared]: SlotKey, gids: [Gid; 2]) -> u32 {
        let ([a, b, c, d], [e, f, g, h]): (SlotValue, SlotValue) =
            (transmute!(Self { checksum: 0, ..self }), transmute!(gids));
        hash(&[a, b, c, d, e, f, g, h, guid, service, shared]) as u32
    }
}

impl Entry {
    /// The SA's reply to a query that left at `asked_at`.
    pub fn from_sa(record: Option<CheckedPath>, asked_at: Moment, lifetime: Lifetime) -> Self {
        Self { record, asked_at, lifetime, origin: Origin::Sa }
    }

    /// The slot's value, and that of the second slot if it needs one.
    pub(crate) fn pack(&self, key: &PathKey) -> (SlotValue, Option<SlotValue>) {
        let asked = key.query().template();
        let record = self.record.map_or(asked, |path| *path);
        let RecordParts { gids, middle, .. } = transmute!(record);
        let own_gids = gids != [asked.dgid, asked.sgid];
        let flags = (u8::from(self.record.is_none()) * Packed::REFUSED)
            | (u8::from(own_gids) * Packed::OWN_GIDS)
            | (u8::from(record.service == asked.service) * Packed::ECHOES_SERVICE)
            | (u8::from(self.origin == Origin::Secondhand) * Packed::SECONDHAND);
        let packed = Packed { middle, lifetime: self.lifetime as u8, flags, checksum: 0, asked_at: self.asked_at };
        let packed = Packed { checksum: packed.digest(slot_key(key), gids), ..packed };
        (transmute!(packed), own_gids.then(|| transmute!(gids)))
    }

    #[inline(always)]
    pub(crate) fn unpack(key: &PathKey, slot: SlotKey, read: impl Fn(&SlotKey) -> Option<SlotValue>) -> Option<Self> {
        let packed: Packed = transmute!(read(&slot)?);
        let has = |flag| packed.flags & flag != 0;
        let gids =
            if has(Packed::OWN_GIDS) { transmute!(read(&gids_key(slot))?) } else { [key.ends.dgid, key.ends.sgid] };
        let service = if has(Packed::ECHOES_SERVICE) { slot[1].to_ne_bytes() } else { [0; 8] };
        let record = transmute!(RecordParts { service, gids, middle: packed.middle, reserved: [0; 6] });
        let lifetime = match packed.lifetime {
            0 => Lifetime::Ttl,
            1 => Lifetime::ServiceTtl,
            2 => Lifetime::WhileSamplesAgree,
            _ => return None,
        };
        let record = if has(Packed::REFUSED) { None } else { Some(CheckedPath::new(record, key).ok()?) };
        let origin = if has(Packed::SECONDHAND) { Origin::Secondhand } else { Origin::Sa };
        let entry = Self { record, asked_at: packed.asked_at, lifetime, origin };
        (packed.checksum == packed.digest(slot, gids)).then_some(entry)
    }
}
