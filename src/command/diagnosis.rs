//! From a lookup that failed to the cause, as far as this user can find it out.

use std::collections::BTreeMap;
use std::net::{IpAddr, ToSocketAddrs};

use drivers::network_state::{IpRoute, NetworkState};
use drivers::port::Port;
use resolver::Failure;
use wire::{Endpoints, PKey, Target};

use crate::fault::Fault;
use crate::ipoib::{self, Interface};
use crate::neighbours::NeighbourTable;
use crate::{devices, truth};

pub const NOT_ONE_PORT: &str = "Give the address of one host.";
const DOCTOR: &str = "`rdmaresolve doctor` checks this host.";

/// This host's state, read once for any number of peers.
pub struct Diagnosis {
    interfaces: Vec<(Interface, Option<Fault>)>,
    link_names: BTreeMap<u32, String>,
    closed_device: Option<Fault>,
    full_table: Option<Fault>,
}

impl Diagnosis {
    pub fn new() -> Self {
        let with_fault = |interface: Interface| {
            let fault = interface.fault();
            (interface, fault)
        };
        let with_index = |name: String| Some((ipoib::attribute(&name, "ifindex")?.parse().ok()?, name));
        Self {
            interfaces: ipoib::interfaces().into_iter().map(with_fault).collect(),
            link_names: ipoib::link_names().filter_map(with_index).collect(),
            closed_device: Port::with_sa().find_map(|port| devices::uverbs_fault(&port.device)),
            full_table: NeighbourTable::read().and_then(|table| table.fault()),
        }
    }

    /// `suggest` may name a better way to write the peer.
    pub fn explain(&self, target: &Target, failure: &Failure, suggest: impl FnOnce() -> Option<String>) -> Fault {
        let of_address = || self.of_address(target, suggest);
        let (found, remedy) = match failure {
            Failure::NoNeighbour => (
                of_address().or_else(|| self.full_table.clone()),
                "Check that the peer is up, and has this address on an IPoIB interface in the same partition.",
            ),
            Failure::ForeignSource if target.source.is_set() && !self.has(target.source.ip()) => {
                (None, "Give --source one of this host's addresses.")
            }
            Failure::ForeignSource | Failure::Unreachable(_) | Failure::NoSa => (
                devices::rdma_cm_fault()
                    .or_else(of_address)
                    .or_else(|| self.closed_device.clone())
                    .or_else(|| self.full_table.clone()),
                DOCTOR,
            ),
            Failure::Broadcast => (None, NOT_ONE_PORT),
            Failure::Routed => (None, "Nothing is wrong, but its route is not cached."),
            Failure::NoPath => (None, "`rdmaresolve query` on one of them says why."),
            Failure::SaSilent => (None, "Check that the subnet manager is running and not overloaded."),
            Failure::Unreadable(_) => (None, DOCTOR),
            Failure::NotSent(_) | Failure::Unavailable(_) => (devices::rdma_cm_fault(), DOCTOR),
        };
        found.unwrap_or_else(|| Fault::new(failure, remedy))
    }

    fn has(&self, ip: Option<IpAddr>) -> bool {
        self.owner_of(ip).is_some()
    }

    fn owner_of(&self, ip: Option<IpAddr>) -> Option<&Interface> {
        self.interfaces.iter().map(|(interface, _)| interface).find(|interface| ip.is_some_and(|ip| interface.has(ip)))
    }

    fn of_address(&self, target: &Target, suggest: impl FnOnce() -> Option<String>) -> Option<Fault> {
        let ip = target.destination.ip()?;
        // An interface that is down has lost its routes, so the routing table would mislead.
        let mut direct = self.interfaces.iter().filter(|(interface, _)| interface.reaches(ip)).peekable();
        if let Some((_, Some(fault))) = direct.peek().copied()
            && direct.all(|(_, fault)| fault.is_some())
        {
            return Some(fault.clone());
        }
        if let (Some(from), Some(to)) = (self.owner_of(target.source.ip()), self.owner_of(Some(ip)))
            && from.name != to.name
            && ip.is_ipv4()
        {
            return from.local_fault(to);
        }
        let use_ipoib = || match suggest() {
            Some(name) => format!("Use {name}, which resolves onto IPoIB."),
            None => "Use the name or address of the peer's IPoIB interface, such as NAME-ib.".to_owned(),
        };
        let route = NetworkState::open().and_then(|mut network| network.route(&target.source, &target.destination));
        let Ok(IpRoute { link, gateway, .. }) = route else {
            return Some(Fault::new("this host has no route to the address", use_ipoib()));
        };
        let name = self.link_names.get(&link).filter(|_| !self.has(Some(ip)))?;
        match (self.interfaces.iter().find(|(interface, _)| interface.name == *name), gateway) {
            (None, _) => {
                Some(Fault::new(format!("the address is reached through {name}, which is not IPoIB"), use_ipoib()))
            }
            (Some(_), Some(gateway)) => Some(Fault::new(
                format!("the peer is behind the IP gateway {gateway}, which RDMA cannot cross"),
                format!("Use an address in a subnet of {name}, or give {name} a direct route to this one."),
            )),
            (Some((_, fault)), None) => fault.clone(),
        }
    }

    /// A name that sites commonly give the IPoIB interface of this host.
    pub fn ipoib_name_of(&self, host: &str) -> Option<String> {
        let is_on_ipoib = |name: &String| {
            let mut addresses = (name.as_str(), 0).to_socket_addrs().into_iter().flatten();
            addresses.any(|address| self.interfaces.iter().any(|(interface, _)| interface.reaches(address.ip())))
        };
        ["-ib", "-ib0", "ib", ".ib"].into_iter().map(|suffix| crate::peer::with_suffix(host, suffix)).find(is_on_ipoib)
    }
}

/// The SA refuses alike for a peer that is down, one outside the partition, and two limited members.
/// Asking in the port's other partitions can tell them apart.
pub fn why_no_path(ends: Endpoints) -> Option<Fault> {
    const MOST_TRIED: usize = 8;
    const PARTITIONS: &str = "Change the partition's members in the subnet manager.";
    let (port, pkey) = (Port::owning(ends.sgid)?, ends.pkey);
    let is_full_member = |pkey| port.membership(pkey).is_some_and(PKey::is_full);
    let mut others = port.pkeys().filter(|other| !other.is_unused() && !other.same_partition(pkey)).take(MOST_TRIED);
    let shared = others.find(|other| truth::by_gid(Endpoints { pkey: other.as_full(), ..ends }).path.is_ok());
    let cause = |why: String| format!("{}: {why}", Failure::NoPath);
    Some(match (shared.map(PKey::as_full), is_full_member(pkey)) {
        (Some(shared), true) => {
            Fault::new(cause(format!("it is up, and in partition {shared}, but outside partition {pkey}")), PARTITIONS)
        }
        (Some(shared), false) => Fault::new(
            cause(format!(
                "it is up, and in partition {shared}. In {pkey} this port is a limited member, and the peer is one too or none"
            )),
            format!("Two limited members cannot talk. {PARTITIONS}"),
        ),
        // Every port is in the default partition, so a full member of it reaches all that are up.
        (None, _) if is_full_member(PKey::DEFAULT) => {
            Fault::new(cause("it is down, or no port has this GID".to_owned()), "Check its power, its cable and `ibstat` there.")
        }
        (None, _) => Fault::new(
            cause("this port is a limited member of the default partition, so the peer is down or shares no partition in which either is a full member".to_owned()),
            "Two limited members cannot talk. `rdmaresolve query` on a full member tells whether the peer is up.",
        ),
    })
}
