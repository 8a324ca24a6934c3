//! Under which key the service keeps the answer to a query.

use wire::{Endpoints, Gid, PKey, PathKey, PathQuery};

use super::state::{Qos, Upkeep};

impl Upkeep {
    /// `None` if the query is not ours to answer.
    pub fn key(&self, query: PathQuery) -> Option<PathKey> {
        let (_, attachment) = self.port.partitions.iter().find(|(pkey, _)| pkey.same_partition(query.ends.pkey))?;
        let key = PathKey::new(query, *attachment).without_sm();
        let key = if self.is_general() { key.without_qos() } else { key };
        // Libraries take an entry without a service ID to mean that QoS is off.
        let may_keep = self.is_general() || key.query() != PathQuery::general(query.ends);
        (may_keep && !query.ends.is_routed()).then_some(key)
    }

    /// The key of the one path between these ports, where QoS is off.
    pub(super) fn general_key(&self, sgid: Gid, dgid: Gid, pkey: PKey) -> Option<PathKey> {
        self.key(PathQuery::general(Endpoints { sgid, dgid, pkey: pkey.as_full() }))
    }

    /// Whether one path serves every service and class.
    pub(super) fn is_general(&self) -> bool {
        let by_service =
            self.port.partitions.iter().any(|(_, attachment)| attachment.technology().paths_depend_on_service());
        self.qos == Qos::Off && !by_service
    }
}
