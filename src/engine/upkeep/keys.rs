//! Under which key the service keeps the answer to a query.

use wire::{Endpoints, Gid, PKey, PathKey, PathQuery};

use super::state::{Qos, Upkeep};

impl Upkeep {
    /// `None` if the query is not ours to answer.
    pub fn key(&self, query: PathQuery) -> Option<PathKey> {
        let (_, attachment) = self.port.partitions.iter().find(|(pkey, _)| pkey.same_partition(query.ends.pkey))?;
        let key = PathKey::new(query, *attachment).without_sm();
        let key = match &self.port.qos_ports {
            _ if !self.is_general() => key,
            Some(ports) if self.qos != Qos::Off => ports.served_key(&key),
            _ => key.without_qos(),
        };
        // Libraries take an entry without a service ID or a class to mean that QoS is off.
        let may_keep = self.is_general() || key.query() != PathQuery::general(query.ends);
        (may_keep && !query.ends.is_routed()).then_some(key)
    }

    /// The key of the one path between these ports that serves most or all connections.
    pub(super) fn general_key(&self, sgid: Gid, dgid: Gid, pkey: PKey) -> Option<PathKey> {
        self.key(PathQuery::general(Endpoints { sgid, dgid, pkey: pkey.as_full() }))
    }

    /// Whether one path serves every service and class, or all that `qos_ports` does not name.
    pub(super) fn is_general(&self) -> bool {
        let by_service =
            self.port.partitions.iter().any(|(_, attachment)| attachment.technology().paths_depend_on_service());
        (self.qos == Qos::Off || self.qos != Qos::NotAsked && self.port.qos_ports.is_some()) && !by_service
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{key, served_key};
    use crate::upkeep::rig::{Rig, Sa};

    #[test]
    fn queries_share_a_key_only_once_qos_is_known_to_be_off() {
        let rigs = [Rig::new(Sa::new()), Rig::settled(Sa { qos_is_on: true, ..Sa::new() }), Rig::settled(Sa::new())];
        let own = Some(key(9).without_sm());
        assert_eq!(rigs.each_ref().map(|rig| rig.upkeep.key(key(9).query())), [own, own, Some(served_key(9))]);
        assert_eq!(rigs.map(|rig| rig.upkeep.key(served_key(9).query())), [None, None, Some(served_key(9))]);
    }

    #[test]
    fn another_partition_or_subnet_is_not_ours_to_answer() {
        let (rig, ends) = (Rig::settled(Sa::new()), key(9).ends);
        let routed = Endpoints { sgid: Gid([0xfd; 16]), dgid: Gid([0xfe; 16]), ..ends };
        for ends in [Endpoints { pkey: PKey::new(0x8005), ..ends }, routed] {
            assert_eq!(rig.upkeep.key(PathQuery::general(ends)), None);
        }
    }
}
