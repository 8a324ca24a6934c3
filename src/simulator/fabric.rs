//! The truth: where each node is, and what the path to it is.

use std::net::{IpAddr, Ipv4Addr};
use std::time::SystemTime;

use engine::arp::{Link, Neighbour};
use engine::map::{FabricMap, MapAddress, MapPartition};
use engine::upkeep::GivenMap;
use wire::{
    Attachment, Class, Endpoints, Gid, Lid, PKey, PathKey, PathQuery, PathRecord, PortSpace, ServiceId, Subnet,
    Technology,
};

#[derive(Clone, Copy)]
pub struct Node {
    pub lid: u16,
    pub is_up: bool,
    pub ignores_probes: bool,
    /// What sets its path apart from the others'.
    pub sl: u8,
    pub rate: u8,
}

pub struct Fabric {
    pub nodes: Vec<Node>,
    /// Counts reroutings. Each path carries it as its flow label.
    pub generation: u32,
    pub qos_is_on: bool,
    pub(crate) top_lid: u16,
}

const LINK_LOCAL: Gid = Gid((0xfe80u128 << 112).to_be_bytes());

impl Fabric {
    pub(crate) fn new(nodes: usize) -> Self {
        let node = |lid| Node { lid, is_up: true, ignores_probes: false, sl: 0, rate: 16 };
        Self { nodes: (1..=nodes as u16).map(node).collect(), generation: 0, qos_is_on: false, top_lid: nodes as u16 }
    }

    pub(crate) fn gid(node: usize) -> Gid {
        LINK_LOCAL.with_guid(node as u64 + 1)
    }

    pub(crate) fn node_of(gid: Gid) -> usize {
        gid.guid() as usize - 1
    }

    /// A peer's address is its number.
    pub(crate) fn neighbour(host: usize, peer: usize) -> Neighbour {
        let link = Link { index: 1, port: Self::gid(host), pkey: PKey::DEFAULT };
        Neighbour { ip: Ipv4Addr::from_bits(peer as u32).into(), link }
    }

    pub(crate) fn peer_at(ip: IpAddr) -> usize {
        match ip {
            IpAddr::V4(ip) => ip.to_bits() as usize,
            IpAddr::V6(ip) => ip.to_bits() as usize,
        }
    }

    pub(crate) fn address(peer: usize) -> MapAddress {
        MapAddress { ip: Self::neighbour(0, peer).ip, gid: Self::gid(peer), queue_pair: 2 }
    }

    /// As the last node would make it now.
    pub fn map(&self) -> GivenMap {
        let nodes = self.nodes.len();
        let paths = || (0..nodes).filter_map(|peer| self.path(Self::key(nodes - 1, peer).query().template()));
        let partitions = vec![MapPartition::of_paths(PKey::DEFAULT, paths, (0..nodes).map(Self::address).collect())];
        GivenMap { map: FabricMap { made_at: SystemTime::UNIX_EPOCH, partitions }.into(), is_sites: true }
    }

    pub(crate) fn subnet(host: usize) -> Subnet {
        Subnet { lid: host as u32 + 1, lmc: 0, sm_lid: 1 }
    }

    pub(crate) fn attachment(host: usize) -> Attachment {
        Attachment::new(Technology::InfiniBand, Self::subnet(host), PKey::DEFAULT)
    }

    /// What a program on this host asks. All of a job's ranks use one port number.
    pub(crate) fn key(host: usize, peer: usize) -> PathKey {
        let ends = Endpoints { sgid: Self::gid(host), dgid: Self::gid(peer), pkey: PKey::DEFAULT };
        let service = Some(ServiceId::of_port(PortSpace::TCP, 7000));
        PathKey::new(PathQuery { ends, service, class: Class::Qos(0) }, Self::attachment(host))
    }

    /// `None` if the peer is down.
    pub(crate) fn path(&self, asked: PathRecord) -> Option<PathRecord> {
        let [own, peer] = [asked.sgid, asked.dgid].map(|gid| self.nodes[Self::node_of(gid)]);
        peer.is_up.then_some(PathRecord {
            slid: Lid(own.lid.into()),
            dlid: Lid(peer.lid.into()),
            flow_label_hop_limit: (self.generation << 8).into(),
            pkey: PKey::DEFAULT,
            qos_class_sl: u16::from(peer.sl).into(),
            mtu: PathRecord::EXACTLY | 5,
            rate: PathRecord::EXACTLY | peer.rate,
            reversible_paths: PathRecord::REVERSIBLE,
            ..asked
        })
    }

    /// Whether a probe by this path is answered.
    pub(crate) fn reaches(&self, path: &PathRecord) -> bool {
        let peer = self.nodes[Self::node_of(path.dgid)];
        peer.is_up && !peer.ignores_probes && peer.lid == path.dlid.get()
    }
}
