//! This host's IPoIB interfaces, and what can be wrong with them.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use drivers::network_state::NetworkState;
use drivers::port::Port;
use ipnet::IpNet;
use wire::{Gid, PKey};

use crate::fault::Fault;

const LINKS: &str = "/sys/class/net";

pub struct Interface {
    pub name: String,
    pub networks: Vec<IpNet>,
}

pub fn attribute(link: &str, file: &str) -> Option<String> {
    Some(fs::read_to_string(Path::new(LINKS).join(link).join(file)).ok()?.trim_end().to_owned())
}

pub fn link_names() -> impl Iterator<Item = String> {
    fs::read_dir(LINKS).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

pub fn interfaces() -> Vec<Interface> {
    let addresses = if_addrs::get_if_addrs().unwrap_or_default();
    let networks_of = |name: &str| {
        // An alias is listed as `ib0:1`.
        let own = addresses.iter().filter(|address| address.name.split(':').next() == Some(name));
        let length = |address: &if_addrs::IfAddr| match address {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        };
        own.filter_map(|address| IpNet::new(address.ip(), length(&address.addr)).ok()).collect()
    };
    let is_ipoib = |name: &String| attribute(name, "type") == Some(libc::ARPHRD_INFINIBAND.to_string());
    let mut all: Vec<_> =
        link_names().filter(is_ipoib).map(|name| Interface { networks: networks_of(&name), name }).collect();
    all.sort_by(|a, b| a.name.cmp(&b.name));
    all
}

impl Interface {
    pub fn reaches(&self, ip: IpAddr) -> bool {
        self.networks.iter().any(|network| network.contains(&ip))
    }

    pub fn is_up(&self) -> bool {
        let flags = attribute(&self.name, "flags").and_then(|flags| u32::from_str_radix(flags.get(2..)?, 16).ok());
        flags.is_some_and(|flags| flags & libc::IFF_UP as u32 != 0)
    }

    /// Why it carries no traffic.
    pub fn fault(&self) -> Option<Fault> {
        let name = &self.name;
        if !self.is_up() {
            return Some(Fault::new(format!("{name} is down"), format!("Run `ip link set {name} up`.")));
        }
        let (port, pkey) = (Port::owning(self.gid_in("address")?)?, self.pkey()?);
        if port.subnet().is_none() {
            let cause = format!("the port of {name}, {port}, is {}", port.state());
            Some(Fault::new(cause, "Check its cable, and that a subnet manager runs."))
        } else if port.membership(pkey).is_none() {
            let remedy = format!("Add the port to that partition in the subnet manager, or delete {name}.");
            Some(Fault::new(format!("{name} has pkey {pkey}, which port {port} lacks"), remedy))
        } else if attribute(name, "carrier")? == "0" {
            let remedy = format!("Mark partition {pkey} `ipoib` in the subnet manager, with an MTU and rate that fit.");
            Some(Fault::new(format!("{name} has not joined its broadcast group"), remedy))
        } else {
            None
        }
    }

    /// By default Linux answers ARP for any of its addresses on every interface.
    pub fn rail_fault(&self, all: &[Self]) -> Option<Fault> {
        let is_beside = |other: &&Self| {
            let shares = other.networks.iter().any(|network| network.addr().is_ipv4() && self.reaches(network.addr()));
            other.name != self.name && other.is_up() && shares
        };
        let other = all.iter().find(is_beside).filter(|_| self.is_up())?;
        let is_careful = |rail: &Self| {
            rail.setting("arp_ignore") >= 1 && rail.setting("arp_announce") >= 2
                || rail.setting("arp_filter") >= 1 && rail.has_source_routes()
        };
        (!is_careful(self) || !is_careful(other)).then(|| {
            Fault::new(
                format!(
                    "{} and {} share a subnet, and peers may learn one's GID for the other's address",
                    self.name, other.name
                ),
                "Run `sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2`.",
            )
        })
    }

    /// Linux drops a packet whose source is one of the host's own addresses, and so one rail's ARP to another.
    pub fn local_fault(&self, other: &Self) -> Option<Fault> {
        [self, other].iter().any(|rail| rail.setting("accept_local") == 0).then(|| {
            Fault::new(
                format!("the address is this host's own, on {}, which drops what {} sends it", other.name, self.name),
                "Run `sysctl net.ipv4.conf.all.accept_local=1`.",
            )
        })
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        self.networks.iter().any(|network| network.addr() == ip)
    }

    /// With `arp_filter`, an interface answers for an address only if traffic from that address would leave by it.
    fn has_source_routes(&self) -> bool {
        let (Ok(mut state), Some(index)) = (NetworkState::open(), attribute(&self.name, "ifindex")) else {
            return false;
        };
        self.networks.iter().filter(|network| network.addr().is_ipv4()).all(|network| {
            let peer = network.hosts().find(|&ip| state.owner_of(ip).is_err());
            peer.is_none_or(|peer| state.link_between(network.addr(), peer).is_ok_and(|link| link.to_string() == index))
        })
    }

    fn setting(&self, setting: &str) -> u32 {
        let of = |link: &str| {
            fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{link}/{setting}")).ok()?.trim().parse().ok()
        };
        of("all").max(of(&self.name)).unwrap_or(0)
    }

    /// A hardware address ends in a GID.
    fn gid_in(&self, file: &str) -> Option<Gid> {
        let digits = attribute(&self.name, file)?.replace(':', "");
        Some(Gid(u128::from_str_radix(digits.get(8..)?, 16).ok()?.to_be_bytes()))
    }

    /// An interface that `ip link add` made has no `pkey` file, but its broadcast group's name has the key.
    fn pkey(&self) -> Option<PKey> {
        Some(PKey::new((self.gid_in("broadcast")?.prefix() >> 16) as u16))
    }
}
