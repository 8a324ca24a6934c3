//! A map of the fabric: guesses at each port's addresses and path, which one host has made for all.

use std::net::IpAddr;
use std::time::SystemTime;

use wire::{Endpoints, Gid, Lid, PKey, PathQuery, PathRecord};

use crate::upkeep::UsualPath;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FabricMap {
    pub made_at: SystemTime,
    pub partitions: Vec<MapPartition>,
}

/// One partition of one fabric.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MapPartition {
    pub pkey: PKey,
    /// `None` where paths differ by pair, so that none can be guessed.
    pub usual: Option<PathValues>,
    /// Sorted, by GID and by IP address.
    ports: Vec<MapPort>,
    addresses: Vec<MapAddress>,
}

/// What a path has beside its ends, in the SA's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathValues {
    pub sl: u8,
    pub mtu: u8,
    pub rate: u8,
    pub lifetime: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapPort {
    pub gid: Gid,
    pub lid: u16,
    pub is_usual: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapAddress {
    pub ip: IpAddr,
    pub gid: Gid,
    pub queue_pair: u32,
}

impl PathValues {
    pub fn of(path: &PathRecord) -> Self {
        let PathRecord { mtu, rate, lifetime, .. } = path.essentials();
        Self { sl: path.sl(), mtu, rate, lifetime }
    }

    /// The SA's answer for these ends, if it has these values.
    pub fn path(self, ends: Endpoints, slid: u16, dlid: u16) -> PathRecord {
        let [mtu, rate, lifetime] = [self.mtu, self.rate, self.lifetime].map(|code| PathRecord::EXACTLY | code);
        PathRecord {
            slid: Lid(slid.into()),
            dlid: Lid(dlid.into()),
            reversible_paths: PathRecord::REVERSIBLE,
            qos_class_sl: u16::from(self.sl).into(),
            mtu,
            rate,
            lifetime,
            ..PathQuery::general(ends).template()
        }
    }
}

impl FabricMap {
    /// Fabrics often share their prefix and their pkeys, so a port knows its own by being listed in it.
    pub fn partition(&self, port: Gid, pkey: PKey) -> Option<&MapPartition> {
        self.partitions.iter().find(|partition| partition.pkey.same_partition(pkey) && partition.port(port).is_some())
    }

    pub fn lists(&self, port: Gid) -> bool {
        self.partitions.iter().any(|partition| partition.port(port).is_some())
    }

    pub fn port_count(&self) -> usize {
        self.partitions.iter().map(|partition| partition.ports.len()).sum()
    }
}

impl MapPartition {
    /// Of two entries for one port or address, the later counts.
    pub fn new(pkey: PKey, usual: Option<PathValues>, ports: Vec<MapPort>, addresses: Vec<MapAddress>) -> Self {
        let (ports, addresses) = (sorted_by(ports, |port| port.gid), sorted_by(addresses, |address| address.ip));
        Self { pkey: pkey.as_full(), usual, ports, addresses }
    }

    /// From the paths of one port. With LMC a peer may have several, and a query for one gets the first.
    pub fn of_paths<I: Iterator<Item = PathRecord>>(
        pkey: PKey,
        paths: impl Fn() -> I,
        addresses: Vec<MapAddress>,
    ) -> Self {
        let to_peers = || paths().filter(|path| path.dgid != path.sgid);
        let best = to_peers().fold(None, |best: Option<UsualPath>, path| {
            Some(best.map_or(UsualPath::of(&path), |best| best.with(&path)))
        });
        let usual =
            to_peers().find(|path| best.is_some_and(|best| best.admits(path))).map(|path| PathValues::of(&path));
        // A port's path to itself has no lifetime.
        let is_usual = |path: &PathRecord| match usual {
            Some(usual) if path.dgid == path.sgid => {
                usual == PathValues { lifetime: usual.lifetime, ..PathValues::of(path) }
            }
            usual => usual == Some(PathValues::of(path)),
        };
        let mut ports: Vec<_> =
            paths().map(|path| MapPort { gid: path.dgid, lid: path.dlid.get(), is_usual: is_usual(&path) }).collect();
        ports.reverse();
        Self::new(pkey, usual, ports, addresses)
    }

    /// Takes the SA's path between two usual ports, neither of which made the map. If that is not the usual path, one
    /// port's paths do not speak for another's. Returns whether it is.
    pub fn cross_check(&mut self, path: &PathRecord) -> bool {
        if self.usual != Some(PathValues::of(path)) {
            self.usual = None;
            self.ports.iter_mut().for_each(|port| port.is_usual = false);
        }
        self.usual.is_some()
    }

    pub fn ports(&self) -> &[MapPort] {
        &self.ports
    }

    pub fn addresses(&self) -> &[MapAddress] {
        &self.addresses
    }

    pub fn port(&self, gid: Gid) -> Option<&MapPort> {
        self.ports.binary_search_by_key(&gid, |port| port.gid).ok().map(|index| &self.ports[index])
    }

    pub fn address(&self, ip: IpAddr) -> Option<&MapAddress> {
        self.addresses.binary_search_by_key(&ip, |address| address.ip).ok().map(|index| &self.addresses[index])
    }
}

/// Keeps the last of equals.
fn sorted_by<T, K: Ord>(mut items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    items.reverse();
    items.sort_by_key(&key);
    items.dedup_by_key(|item| key(item));
    items.shrink_to_fit();
    items
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{changed_path, gid, key, record};

    fn partition(paths: &[PathRecord]) -> MapPartition {
        MapPartition::of_paths(PKey::DEFAULT, || paths.iter().copied(), Vec::new())
    }

    fn usual_ports(partition: &MapPartition) -> Vec<u16> {
        partition.ports().iter().filter(|port| port.is_usual).map(|port| port.lid).collect()
    }

    #[test]
    fn the_usual_path_is_the_best_and_gives_the_sas_answer_back() {
        let found = partition(&[*changed_path(4, |path| path.mtu = 0x84), record(3), record(1), record(2)]);
        assert_eq!(usual_ports(&found), [1, 2, 3]);
        assert_eq!(found.usual.unwrap().path(key(3).ends, 1, 3).essentials(), record(3).essentials());
    }

    #[test]
    fn nothing_is_usual_where_the_sl_varies_from_one_port_or_between_others() {
        let other_sl = *changed_path(3, |path| path.qos_class_sl = 1.into());
        assert_eq!(usual_ports(&partition(&[record(2), other_sl])), []);
        let mut uniform = partition(&[record(2), record(3)]);
        assert!(uniform.cross_check(&record(3)) && !uniform.cross_check(&other_sl));
        assert_eq!(usual_ports(&uniform), []);
    }

    #[test]
    fn a_peer_with_several_lids_has_its_first() {
        assert_eq!(usual_ports(&partition(&[record(2), *changed_path(2, |path| path.dlid = Lid(3.into()))])), [2]);
    }

    #[test]
    fn a_port_finds_the_partition_that_lists_it() {
        let partitions = vec![partition(&[record(5), record(6)]), partition(&[record(1), record(2)])];
        let map = FabricMap { made_at: SystemTime::UNIX_EPOCH, partitions };
        assert_eq!(map.partition(gid(1), PKey::new(0x7fff)), Some(&map.partitions[1]));
        assert_eq!((map.partition(gid(1), PKey::new(0x8001)), map.lists(gid(9)), map.port_count()), (None, false, 4));
    }
}
