//! A host and its peers, for the engine's unit tests. Peer n has the GUID and the LID n, and the host is 1.

use std::time::{Duration, SystemTime};

use tables::{Entry, Heap, Heartbeat, Kind, Lifetime, PathTable, Sighting};
use wire::{
    Attachment, CheckedPath, Class, Endpoints, Gid, Lid, Moment, PKey, PathKey, PathQuery, PathRecord, PortSpace,
    ServiceId, Subnet, Technology,
};

use crate::judge::{Evidence, Rules};
use crate::map::{FabricMap, MapPartition};

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const START: Moment = Moment(1000 * 1_000_000_000);
pub const SUBNET: Subnet = Subnet { lid: 1, lmc: 0, sm_lid: 2 };
pub const SERVICE_TTL: Duration = Duration::from_secs(300);

pub fn gid(node: u16) -> Gid {
    Gid((u128::from(Gid::LINK_LOCAL) << 64 | u128::from(node)).to_be_bytes())
}

pub fn attachment() -> Attachment {
    Attachment::new(Technology::InfiniBand, SUBNET, PKey::DEFAULT)
}

/// What a program asks.
pub fn key(peer: u16) -> PathKey {
    let ends = Endpoints { sgid: gid(1), dgid: gid(peer), pkey: PKey::DEFAULT };
    let service = Some(ServiceId::of_port(PortSpace::TCP, 7000));
    PathKey::new(PathQuery { ends, service, class: Class::Qos(0) }, attachment())
}

/// Where the service keeps the answer while QoS is off.
pub fn served_key(peer: u16) -> PathKey {
    key(peer).without_sm().without_qos()
}

pub fn record(peer: u16) -> PathRecord {
    let template = PathQuery::general(key(peer).ends).template();
    PathRecord { slid: Lid(1.into()), dlid: Lid(peer.into()), mtu: 0x85, rate: 0x90, ..template }
}

pub fn path(peer: u16) -> CheckedPath {
    changed_path(peer, |_| ())
}

pub fn changed_path(peer: u16, change: impl FnOnce(&mut PathRecord)) -> CheckedPath {
    let mut record = record(peer);
    change(&mut record);
    CheckedPath::new(record, &key(peer)).unwrap()
}

pub fn map_of(paths: &[PathRecord]) -> FabricMap {
    let partitions = vec![MapPartition::of_paths(PKey::DEFAULT, || paths.iter().copied(), Vec::new())];
    FabricMap { made_at: SystemTime::UNIX_EPOCH, partitions }
}

pub struct Host {
    pub own: PathTable,
    pub system: Option<PathTable>,
    pub rules: Rules,
    pub ports_changed: Moment,
}

fn table(kind: Kind) -> PathTable {
    PathTable::new(Heap::leaked(), kind).unwrap()
}

impl Host {
    pub fn library() -> Self {
        let rules = Rules { ttl: 10 * SECOND, grace: 600 * SECOND, qos_off: false, qos_ports: None, tick: 4 * MS };
        Self { own: table(Kind::User), system: None, rules, ports_changed: Moment::PAST }
    }

    pub fn library_with_service() -> Self {
        Self { system: Some(table(Kind::System)), ..Self::library() }
    }

    pub fn service() -> Self {
        let host = Self { own: table(Kind::System), ..Self::library() };
        host.beat(START);
        host
    }

    pub fn system(&self) -> &PathTable {
        self.system.as_ref().unwrap_or(&self.own)
    }

    pub fn evidence(&self) -> Evidence<'_> {
        Evidence { own: &self.own, system: self.system.as_ref(), rules: &self.rules, ports_changed: self.ports_changed }
    }

    /// The service's heartbeat.
    pub fn beat(&self, now: Moment) {
        let (ttl, service_ttl) = (self.rules.ttl, SERVICE_TTL);
        self.system().set_heartbeat(Heartbeat {
            checked_at: now,
            until: now + ttl,
            ttl,
            service_ttl,
            ..Heartbeat::default()
        });
    }

    pub fn learn(&self, peer: u16, asked_at: Moment) {
        self.own.put(&key(peer), Entry::from_sa(Some(path(peer)), asked_at, Lifetime::Ttl));
    }

    pub fn sight(&self, peer: u16, is_there: bool, at: Moment) {
        self.own.note_sighting(&key(peer).ends, &path(peer), Sighting { at, is_there }, at);
    }
}
