//! The kernel's routes, links and neighbours. Reading them needs no privilege, and sends no packet.

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;

use engine::addresses::Prefix;
use engine::arp::{Link, Neighbour, PacketCounts};
use engine::map::MapAddress;
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NlasIterator, parse_ip};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use wire::{Gid, SockAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::nldev;
use crate::sys::descriptor::Descriptor;

/// The sizes of the fixed parts of messages.
const ROUTE: usize = 12;
const LINK: usize = 16;
const NEIGHBOUR_TABLE: usize = 4;
pub(crate) const NEIGHBOUR: usize = 12;
/// The kernel fills a dump's datagrams up to this size.
const LONGEST_REPLY: usize = 8192;

pub struct IpRoute {
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// False for an address of this host's, and for a broadcast or multicast one.
    pub is_to_peer: bool,
}

/// IPoIB's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct HardwareAddress {
    /// A byte of flags, and the queue pair.
    queue_pair: zerocopy::network_endian::U32,
    gid: Gid,
}

impl HardwareAddress {
    pub fn of(address: MapAddress) -> Self {
        Self { queue_pair: address.queue_pair.into(), gid: address.gid }
    }

    pub fn having(self, ip: IpAddr) -> MapAddress {
        MapAddress { ip, gid: self.gid, queue_pair: self.queue_pair.get() & 0xff_ffff }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IpoibLink {
    pub link: Link,
    pub name: String,
    pub address: HardwareAddress,
    pub broadcast: HardwareAddress,
}

impl IpoibLink {
    pub fn app_solicit(&self) -> io::Result<u32> {
        let text = std::fs::read_to_string(format!("/proc/sys/net/ipv4/neigh/{}/app_solicit", self.name))?;
        text.trim().parse().map_err(io::Error::other)
    }

    fn parse(message: &[u8]) -> Option<Self> {
        let value =
            |kind| attribute(message, LINK, kind).filter(|_| field(message, 2) == Some(libc::ARPHRD_INFINIBAND));
        let [address, broadcast]: [HardwareAddress; 2] =
            [field(value(libc::IFLA_ADDRESS)?, 0)?, field(value(libc::IFLA_BROADCAST)?, 0)?];
        // The broadcast group's GID has the pkey in it.
        let link = Link { index: field(message, 4)?, port: address.gid, pkey: field(&broadcast.gid.0, 4)? };
        let name = CStr::from_bytes_until_nul(value(libc::IFLA_IFNAME)?).ok()?.to_string_lossy().into_owned();
        Some(Self { link, name, address, broadcast })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NeighbourState {
    /// rdma_cm would use it at once.
    Known,
    /// The same, and an administrator has set it.
    Permanent,
    /// The kernel is asking for it.
    Solicited,
    Unknown,
}

impl NeighbourState {
    pub fn is_known(self) -> bool {
        matches!(self, Self::Known | Self::Permanent)
    }

    fn of(message: &[u8]) -> Self {
        match field::<u16>(message, 8).unwrap_or(0) {
            libc::NUD_PERMANENT | libc::NUD_NOARP => Self::Permanent,
            libc::NUD_REACHABLE | libc::NUD_PROBE | libc::NUD_STALE | libc::NUD_DELAY => Self::Known,
            libc::NUD_INCOMPLETE => Self::Solicited,
            _ => Self::Unknown,
        }
    }
}

/// It is for the namespace of the thread that opened it.
pub struct NetworkState {
    socket: Descriptor,
    reply: Vec<u8>,
}

impl NetworkState {
    pub fn open() -> io::Result<Self> {
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        Ok(Self { socket: Descriptor::new(socket)?, reply: Vec::with_capacity(LONGEST_REPLY) })
    }

    /// The route that rdma_cm takes. An id that is bound to an address is bound to the link that has it.
    pub fn route(&mut self, source: &SockAddr, destination: &SockAddr) -> io::Result<IpRoute> {
        let ip = destination.ip().ok_or(Errno::AFNOSUPPORT)?;
        let from = source.ip().filter(|from| !from.is_unspecified());
        let link = match (destination.link_scope(), from) {
            (Some(scope), _) => scope,
            (None, Some(from)) => self.owner_of(from)?,
            (None, None) => 0,
        };
        let reply = self.ask_for_route(ip, from, link, 0)?;
        Ok(IpRoute {
            link: link_of_route(reply).ok_or(Errno::NETUNREACH)?,
            gateway: attribute(reply, ROUTE, libc::RTA_GATEWAY).and_then(|value| parse_ip(value).ok()),
            is_to_peer: field(reply, 7) == Some(libc::RTN_UNICAST),
        })
    }

    /// The address from which the kernel would ask for this neighbour.
    pub fn source_on(&mut self, neighbour: &Neighbour) -> io::Result<IpAddr> {
        let reply = self.ask_for_route(neighbour.ip, None, neighbour.link.index, 0)?;
        Ok(attribute(reply, ROUTE, libc::RTA_PREFSRC)
            .and_then(|value| parse_ip(value).ok())
            .ok_or(Errno::ADDRNOTAVAIL)?)
    }

    /// `None` unless it is IPoIB.
    pub fn link(&mut self, index: u32) -> io::Result<Option<IpoibLink>> {
        self.ask(libc::RTM_GETLINK, 0, [0, index, 0, 0].as_bytes(), &[]).map(IpoibLink::parse)
    }

    pub fn packet_counts(&mut self, index: u32) -> io::Result<PacketCounts> {
        const STATISTICS: u16 = 7;
        const LOOKUPS: usize = 32;
        let link = self.ask(libc::RTM_GETLINK, 0, [0, index, 0, 0].as_bytes(), &[])?;
        let received = attribute(link, LINK, libc::IFLA_STATS64).and_then(|statistics| field(statistics, 0));
        let mut arp_lookups = None;
        self.send(libc::RTM_GETNEIGHTBL, NLM_F_DUMP, &[libc::AF_INET as u8, 0, 0, 0], &[])?;
        // The table's own message comes first, and then one with each link's parameters.
        self.read_dump(libc::RTM_NEWNEIGHTBL, usize::MAX, |message| {
            arp_lookups = arp_lookups.or_else(|| field(attribute(message, NEIGHBOUR_TABLE, STATISTICS)?, LOOKUPS));
        })?;
        let (arp_lookups, received) = arp_lookups.zip(received).ok_or(Errno::BADMSG)?;
        Ok(PacketCounts { arp_lookups, received })
    }

    pub fn ipoib_links(&mut self) -> io::Result<Vec<IpoibLink>> {
        let mut links = Vec::new();
        self.send(libc::RTM_GETLINK, NLM_F_DUMP, &[0; LINK], &[])?;
        self.read_dump(libc::RTM_NEWLINK, usize::MAX, |message| links.extend(IpoibLink::parse(message)))?;
        Ok(links)
    }

    /// Sets how often the kernel asks user space for an IPv4 neighbour on this link, before it broadcasts.
    pub fn set_app_solicit(&mut self, index: u32, times: u32) -> io::Result<()> {
        const NAME: u16 = 1;
        const PARAMETERS: u16 = 6;
        const INDEX: u16 = 1;
        const APP_PROBES: u16 = 9;
        let parameters = nldev::attributes(&[(INDEX, index.as_bytes()), (APP_PROBES, times.as_bytes())]);
        let attributes: [(u16, &[u8]); 2] = [(NAME, b"arp_cache\0"), (PARAMETERS, &parameters)];
        self.ask(libc::RTM_SETNEIGHTBL, NLM_F_ACK, &[libc::AF_INET as u8, 0, 0, 0], &attributes).map(drop)
    }

    /// Kernels before 5.0 cannot say.
    pub fn neighbour(&mut self, neighbour: &Neighbour) -> io::Result<NeighbourState> {
        match self.about_neighbour(libc::RTM_GETNEIGH, 0, neighbour.link.index, neighbour.ip) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(NeighbourState::Unknown),
            reply => reply.map(NeighbourState::of),
        }
    }

    pub fn hardware_of(&mut self, neighbour: &Neighbour) -> io::Result<Option<HardwareAddress>> {
        let reply = self.about_neighbour(libc::RTM_GETNEIGH, 0, neighbour.link.index, neighbour.ip)?;
        Ok(attribute(reply, NEIGHBOUR, libc::NDA_LLADDR).and_then(|value| field(value, 0)))
    }

    /// rdma_cm uses an entry that nothing has confirmed for days. Only root can have the kernel ask again.
    pub fn forget_if_stale(&mut self, destination: &SockAddr) -> io::Result<()> {
        let (link, ip) =
            (self.route(&SockAddr::default(), destination)?.link, destination.ip().ok_or(Errno::AFNOSUPPORT)?);
        if field(self.about_neighbour(libc::RTM_GETNEIGH, 0, link, ip)?, 8) == Some(libc::NUD_STALE) {
            self.about_neighbour(libc::RTM_DELNEIGH, NLM_F_ACK, link, ip)?;
        }
        Ok(())
    }

    pub fn forget(&mut self, neighbour: &Neighbour) -> io::Result<()> {
        self.about_neighbour(libc::RTM_DELNEIGH, NLM_F_ACK, neighbour.link.index, neighbour.ip).map(drop)
    }

    /// The link that the rules and routes choose for a socket that is bound to an address but to no link.
    pub fn link_between(&mut self, from: IpAddr, to: IpAddr) -> io::Result<u32> {
        Ok(link_of_route(self.ask_for_route(to, Some(from), 0, 0)?).ok_or(Errno::NETUNREACH)?)
    }

    /// Reports the known neighbours on the link and in the family of this one, until it has seen `most` of any state.
    /// They come in batches, since a process may have little memory to spare. An error means that it has not seen all.
    pub fn known_beside(
        &mut self,
        neighbour: &Neighbour,
        most: usize,
        mut report: impl FnMut(&[IpAddr]),
    ) -> io::Result<()> {
        const BATCH: usize = 480;
        let (index, mut fixed, mut known) = (neighbour.link.index, [0; NEIGHBOUR], Vec::with_capacity(BATCH));
        fixed[0] = family_and_bytes(neighbour.ip).0;
        self.send(libc::RTM_GETNEIGH, NLM_F_DUMP, &fixed, &[(libc::NDA_IFINDEX, index.as_bytes())])?;
        let read = self.read_dump(libc::RTM_NEWNEIGH, most, |message| {
            if field(message, 4) == Some(index) && NeighbourState::of(message).is_known() {
                known.extend(attribute(message, NEIGHBOUR, libc::NDA_DST).and_then(|value| parse_ip(value).ok()));
            }
            if known.len() == BATCH {
                report(&known);
                known.clear();
            }
        });
        report(&known);
        read
    }

    /// The destinations of all routes and rules in this address's family, unless either has more than about `most`.
    pub fn prefixes_beside(&mut self, ip: IpAddr, most: usize) -> io::Result<Vec<Prefix>> {
        let (mut prefixes, mut fixed) = (Vec::new(), [0; ROUTE]);
        fixed[0] = family_and_bytes(ip).0;
        for (question, answer) in [(libc::RTM_GETROUTE, libc::RTM_NEWROUTE), (libc::RTM_GETRULE, libc::RTM_NEWRULE)] {
            self.send(question, NLM_F_DUMP, &fixed, &[])?;
            self.read_dump(answer, most, |message| prefixes.extend(prefix_in(message, ROUTE)))?;
        }
        Ok(prefixes)
    }

    /// The index of the link that has this address of the host's.
    pub fn owner_of(&mut self, ip: IpAddr) -> io::Result<u32> {
        // Without this flag, the link of every local address is the loopback.
        let reply = self.ask_for_route(ip, None, 0, libc::RTM_F_FIB_MATCH)?;
        Ok(link_of_route(reply).filter(|_| field(reply, 7) == Some(libc::RTN_LOCAL)).ok_or(Errno::ADDRNOTAVAIL)?)
    }

    /// A `link` of zero allows any.
    fn ask_for_route(&mut self, ip: IpAddr, from: Option<IpAddr>, link: u32, flags: u32) -> io::Result<&[u8]> {
        let ((family, address), source) = (family_and_bytes(ip), from.map(|from| family_and_bytes(from).1));
        let bits = 8 * address.len() as u8;
        let fixed =
            [&[family, bits, if source.is_some() { bits } else { 0 }, 0, 0, 0, 0, 0], flags.as_bytes()].concat();
        let mut attributes = vec![(libc::RTA_DST, &address[..]), (libc::RTA_OIF, link.as_bytes())];
        attributes.extend(source.as_deref().map(|source| (libc::RTA_SRC, source)));
        self.ask(libc::RTM_GETROUTE, 0, &fixed, &attributes)
    }

    fn about_neighbour(&mut self, kind: u16, flags: u16, link: u32, ip: IpAddr) -> io::Result<&[u8]> {
        let (family, address) = family_and_bytes(ip);
        self.ask(kind, flags, &[&[family, 0, 0, 0], link.as_bytes(), &[0; 4]].concat(), &[(libc::NDA_DST, &address)])
    }

    /// Returns the reply's payload.
    fn ask(&mut self, kind: u16, flags: u16, fixed: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<&[u8]> {
        self.send(kind, flags, fixed, attributes)?;
        let reply = NetlinkBuffer::new_checked(self.receive()?).map_err(|_| Errno::BADMSG)?;
        match field::<i32>(reply.payload(), 0).filter(|_| reply.message_type() == NLMSG_ERROR) {
            Some(error @ ..0) => Err(io::Error::from_raw_os_error(error.saturating_neg())),
            _ => Ok(reply.payload()),
        }
    }

    /// Gives `take` the payload of each message of this kind. After about `most` it fails, and the socket is then useless.
    fn read_dump(&mut self, kind: u16, most: usize, mut take: impl FnMut(&[u8])) -> io::Result<()> {
        let mut seen = 0;
        while seen < most {
            for message in nldev::messages(self.receive()?) {
                if message.message_type() != kind {
                    return Ok(());
                }
                take(message.payload());
                seen += 1;
            }
        }
        Err(Errno::TOOBIG.into())
    }

    fn send(&self, kind: u16, flags: u16, fixed: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
        let request = nldev::message(kind, NLM_F_REQUEST | flags, 0, fixed, attributes);
        net::sendto(self.socket.get()?, &request, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
        Ok(())
    }

    /// The kernel has each datagram ready by the time that we ask.
    fn receive(&mut self) -> io::Result<&[u8]> {
        self.reply.clear();
        net::recv(self.socket.just_checked()?, rustix::buffer::spare_capacity(&mut self.reply), RecvFlags::DONTWAIT)?;
        Ok(&self.reply)
    }
}

fn link_of_route(message: &[u8]) -> Option<u32> {
    field(attribute(message, ROUTE, libc::RTA_OIF)?, 0)
}

/// Addresses, routes and rules all have the prefix's length second in their fixed part, and its address as attribute 1.
pub(crate) fn prefix_in(message: &[u8], fixed: usize) -> Option<Prefix> {
    Some(Prefix { start: parse_ip(attribute(message, fixed, 1)?).ok()?, length: field(message, 1)? })
}

fn family_and_bytes(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (libc::AF_INET as u8, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets().to_vec()),
    }
}

pub(crate) fn field<T: FromBytes>(message: &[u8], offset: usize) -> Option<T> {
    T::read_from_prefix(message.get(offset..)?).ok().map(|(value, _)| value)
}

pub(crate) fn attribute(message: &[u8], fixed: usize, kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(message.get(fixed..)?).map_while(Result::ok).find(|item| item.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(4..length)
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, SocketAddr};

    use super::*;

    fn address(ip: [u8; 4]) -> SockAddr {
        SocketAddr::from((ip, 0)).into()
    }

    #[test]
    fn the_loopback_is_no_peer_and_no_ipoib() {
        let (mut network, own) = (NetworkState::open().unwrap(), address(Ipv4Addr::LOCALHOST.octets()));
        for source in [SockAddr::default(), own] {
            let route = network.route(&source, &own).unwrap();
            assert_eq!((route.is_to_peer, route.gateway, network.link(route.link).unwrap()), (false, None, None));
        }
        assert!(network.route(&address([203, 0, 113, 77]), &own).is_err());
    }
}
