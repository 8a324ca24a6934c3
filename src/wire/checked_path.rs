//! A path that has been checked against the question that it answers.
//!
//! We read paths through the kernel's private interfaces, on kernels that we have never seen. So a
//! record is believed only if it makes sense, and only a [`CheckedPath`] can be stored or set.

use std::ops::{Deref, RangeInclusive};

use crate::{Endpoints, Gid, Lid, PathKey, PathRecord, Technology};

const UNICAST_LIDS: RangeInclusive<u16> = 1..=0xbfff;
const LARGEST_INFINIBAND_MTU: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckedPath(PathRecord);

/// Why a record cannot be the answer to its query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PathFault {
    #[error("its source GID is not the one asked for")]
    SourceGid,
    #[error("its destination GID is not the one asked for")]
    DestinationGid,
    #[error("its partition is not the one asked for")]
    Partition,
    #[error("its source LID is not a unicast LID")]
    SourceLid,
    #[error("its destination LID is not a unicast LID")]
    DestinationLid,
    #[error("its MTU does not exist on this kind of fabric")]
    Mtu,
}

impl CheckedPath {
    #[inline(always)]
    pub fn new(record: PathRecord, key: &PathKey) -> Result<Self, PathFault> {
        Self::between(record, &key.ends, key.attachment.technology())
    }

    #[inline(always)]
    pub fn between(record: PathRecord, asked: &Endpoints, technology: Technology) -> Result<Self, PathFault> {
        let is_omni_path = technology == Technology::OmniPath;
        let extended_lid = |gid: Gid| gid.omni_path_lid().filter(|_| is_omni_path);
        // If either LID is extended, both travel in the GIDs and the LID fields mean nothing.
        let has_extended_lids = extended_lid(record.sgid).is_some() || extended_lid(record.dgid).is_some();

        let is_asked_for = |given: Gid, asked: Gid| given.answers_for(asked) || extended_lid(given).is_some();
        let is_possible = |gid: Gid, lid: Lid| match extended_lid(gid) {
            Some(extended) => extended != 0,
            None => has_extended_lids || UNICAST_LIDS.contains(&lid.get()),
        };
        let has_possible_mtu = record.mtu_bytes().is_some_and(|bytes| is_omni_path || bytes <= LARGEST_INFINIBAND_MTU);

        if !is_asked_for(record.sgid, asked.sgid) {
            Err(PathFault::SourceGid)
        } else if !is_asked_for(record.dgid, asked.dgid) {
            Err(PathFault::DestinationGid)
        } else if !record.pkey.same_partition(asked.pkey) {
            Err(PathFault::Partition)
        } else if !is_possible(record.sgid, record.slid) {
            Err(PathFault::SourceLid)
        } else if !is_possible(record.dgid, record.dlid) {
            Err(PathFault::DestinationLid)
        } else if !has_possible_mtu {
            Err(PathFault::Mtu)
        } else {
            Ok(Self(record))
        }
    }

    /// The same path with a hop limit, which adds a GRH. A port takes such a packet only if the GID is its own.
    pub fn with_grh(self) -> Self {
        Self(PathRecord { flow_label_hop_limit: (self.0.flow_label_hop_limit.get() | 1).into(), ..self.0 })
    }
}

impl Deref for CheckedPath {
    type Target = PathRecord;

    #[inline(always)]
    fn deref(&self) -> &PathRecord {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{PKey, PathQuery};
    use Technology::{InfiniBand, OmniPath};

    fn gid(text: &str) -> Gid {
        text.parse().unwrap()
    }

    fn asked() -> Endpoints {
        Endpoints { sgid: gid("fe80::1"), dgid: gid("fe80::2"), pkey: PKey::new(0x8123) }
    }

    fn sound() -> PathRecord {
        PathRecord { slid: Lid(1.into()), dlid: Lid(2.into()), mtu: 0x85, ..PathQuery::general(asked()).template() }
    }

    fn fault(record: PathRecord, technology: Technology) -> Option<PathFault> {
        CheckedPath::between(record, &asked(), technology).err()
    }

    #[test]
    fn a_sound_record_passes_unchanged() {
        assert_eq!(*CheckedPath::between(sound(), &asked(), InfiniBand).unwrap(), sound());
    }

    #[test]
    fn a_record_of_zeros_is_refused() {
        assert_eq!(fault(PathRecord::default(), InfiniBand), Some(PathFault::SourceGid));
        assert_eq!(fault(PathRecord::default(), OmniPath), Some(PathFault::SourceGid));
    }

    #[test]
    fn an_echo_of_the_query_is_refused() {
        assert_eq!(fault(PathQuery::general(asked()).template(), InfiniBand), Some(PathFault::SourceLid));
    }

    #[test]
    fn each_gid_must_be_the_one_asked_for() {
        assert_eq!(fault(PathRecord { sgid: gid("fe80::3"), ..sound() }, InfiniBand), Some(PathFault::SourceGid));
        assert_eq!(fault(PathRecord { dgid: gid("fe80::3"), ..sound() }, InfiniBand), Some(PathFault::DestinationGid));
    }

    #[test]
    fn the_sa_may_replace_only_the_link_local_prefix() {
        let with_prefix = PathRecord { dgid: gid("fec0::2"), ..sound() };
        assert_eq!(fault(with_prefix, InfiniBand), None);
        let elsewhere = Endpoints { dgid: gid("fec1::2"), ..asked() };
        assert_eq!(CheckedPath::between(with_prefix, &elsewhere, InfiniBand), Err(PathFault::DestinationGid));
    }

    #[test]
    fn the_partition_must_match_whatever_the_membership() {
        assert_eq!(fault(PathRecord { pkey: PKey::new(0x0123), ..sound() }, InfiniBand), None);
        assert_eq!(fault(PathRecord { pkey: PKey::DEFAULT, ..sound() }, InfiniBand), Some(PathFault::Partition));
    }

    #[test]
    fn each_lid_must_be_unicast() {
        for (lid, is_possible) in [(0, false), (1, true), (0xbfff, true), (0xc000, false), (0xffff, false)] {
            let lid = Lid(lid.into());
            let found = [PathRecord { slid: lid, ..sound() }, PathRecord { dlid: lid, ..sound() }];
            let expected = [PathFault::SourceLid, PathFault::DestinationLid];
            assert_eq!(found.map(|record| fault(record, InfiniBand)), expected.map(|it| (!is_possible).then_some(it)));
        }
    }

    #[test]
    fn only_omni_path_has_the_two_largest_mtus() {
        let possible = |technology| -> Vec<u8> {
            (0..64).filter(|code| fault(PathRecord { mtu: 0x80 | code, ..sound() }, technology).is_none()).collect()
        };
        assert_eq!(possible(InfiniBand), [1, 2, 3, 4, 5]);
        assert_eq!(possible(OmniPath), [1, 2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn only_omni_path_has_extended_lids_in_its_gids() {
        let (sgid, dgid, zero) = (gid("fe80::6:6a00:0:9"), gid("fe80::6:6a00:1:c000"), Lid(0.into()));
        let extended = PathRecord { sgid, dgid, slid: zero, dlid: zero, ..sound() };
        assert_eq!(fault(extended, OmniPath), None);
        assert_eq!(fault(extended, InfiniBand), Some(PathFault::SourceGid));
        let without_lid = PathRecord { dgid: gid("fe80::6:6a00:0:0"), ..extended };
        assert_eq!(fault(without_lid, OmniPath), Some(PathFault::DestinationLid));
        assert_eq!(fault(PathRecord { dlid: zero, ..sound() }, OmniPath), Some(PathFault::DestinationLid));
    }
}
