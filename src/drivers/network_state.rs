//! What the kernel's routes, links and neighbours say just now. Asking needs no privilege, and sends no packet.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use engine::arp::{Link, Neighbour};
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NlasIterator, parse_ip};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use wire::{Gid, PKey, SockAddr};
use zerocopy::{FromBytes, IntoBytes};

use crate::nldev;

/// The sizes of the fixed parts of messages.
const ROUTE: usize = 12;
const LINK: usize = 16;
const NEIGHBOUR: usize = 12;
/// The kernel fills a dump's datagrams up to this size.
const LONGEST_REPLY: usize = 8192;

pub struct IpRoute {
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// False for an address of this host's, and for a broadcast or multicast one.
    pub is_to_peer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NeighbourState {
    /// rdma_cm would use it at once.
    Known,
    /// The kernel is asking for it.
    Solicited,
    Unknown,
}

impl NeighbourState {
    fn of(message: &[u8]) -> Self {
        const VALID: u16 = libc::NUD_PERMANENT
            | libc::NUD_NOARP
            | libc::NUD_REACHABLE
            | libc::NUD_PROBE
            | libc::NUD_STALE
            | libc::NUD_DELAY;
        match field::<u16>(message, 8).unwrap_or(0) {
            state if state & VALID != 0 => Self::Known,
            libc::NUD_INCOMPLETE => Self::Solicited,
            _ => Self::Unknown,
        }
    }
}

/// It is for the calling thread's namespace, and is not kept.
pub struct NetworkState {
    socket: OwnedFd,
    reply: Vec<u8>,
}

impl NetworkState {
    pub fn open() -> io::Result<Self> {
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        Ok(Self { socket, reply: Vec::with_capacity(LONGEST_REPLY) })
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
        let (kind, link, gateway) = self.look_up_route(ip, from, link, 0)?;
        Ok(IpRoute { link, gateway, is_to_peer: kind == libc::RTN_UNICAST })
    }

    /// `None` unless it is IPoIB.
    pub fn link(&mut self, index: u32) -> io::Result<Option<Link>> {
        let reply = self.ask(libc::RTM_GETLINK, [0, index, 0, 0].as_bytes(), &[])?;
        // A hardware address is four bytes of flags and queue pair, then a GID. The broadcast one has the pkey in it.
        let gid = |kind| Some(Gid(attribute(reply, LINK, kind)?.get(4..)?.try_into().ok()?));
        let link = gid(libc::IFLA_ADDRESS).zip(gid(libc::IFLA_BROADCAST)).map(|(port, Gid(group))| Link {
            index,
            port,
            pkey: PKey::new(u16::from_be_bytes([group[4], group[5]])),
        });
        Ok(link.filter(|_| field(reply, 2) == Some(libc::ARPHRD_INFINIBAND)))
    }

    /// Kernels before 5.0 cannot say.
    pub fn neighbour(&mut self, neighbour: &Neighbour) -> io::Result<NeighbourState> {
        let (family, address) = family_and_bytes(neighbour.ip);
        let fixed = [&[family, 0, 0, 0], neighbour.link.index.as_bytes(), &[0; 4]].concat();
        match self.ask(libc::RTM_GETNEIGH, &fixed, &[(libc::NDA_DST, &address)]) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(NeighbourState::Unknown),
            reply => reply.map(NeighbourState::of),
        }
    }

    /// Reports the known neighbours on the link and in the family of this one, until it has seen `most` of any state.
    pub fn known_beside(
        mut self,
        neighbour: &Neighbour,
        most: usize,
        mut report: impl FnMut(IpAddr),
    ) -> io::Result<()> {
        let (index, mut fixed, mut seen) = (neighbour.link.index, [0; NEIGHBOUR], 0);
        fixed[0] = family_and_bytes(neighbour.ip).0;
        self.send(libc::RTM_GETNEIGH, NLM_F_DUMP, &fixed, &[(libc::NDA_IFINDEX, index.as_bytes())])?;
        while seen < most {
            let mut datagram = self.receive()?;
            while let Ok(buffer) = NetlinkBuffer::new_checked(datagram) {
                if buffer.message_type() != libc::RTM_NEWNEIGH {
                    return Ok(());
                }
                let message = buffer.payload();
                if field(message, 4) == Some(index)
                    && NeighbourState::of(message) == NeighbourState::Known
                    && let Some(Ok(ip)) = attribute(message, NEIGHBOUR, libc::NDA_DST).map(parse_ip)
                {
                    report(ip);
                }
                seen += 1;
                datagram = datagram.get((buffer.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
        Ok(())
    }

    fn owner_of(&mut self, ip: IpAddr) -> io::Result<u32> {
        // Without this flag, the link of every local address is the loopback.
        match self.look_up_route(ip, None, 0, libc::RTM_F_FIB_MATCH)? {
            (libc::RTN_LOCAL, link, _) => Ok(link),
            _ => Err(Errno::ADDRNOTAVAIL.into()),
        }
    }

    /// Returns the route's type, link and gateway. A `link` of zero allows any.
    fn look_up_route(
        &mut self,
        ip: IpAddr,
        from: Option<IpAddr>,
        link: u32,
        flags: u32,
    ) -> io::Result<(u8, u32, Option<IpAddr>)> {
        let ((family, address), source) = (family_and_bytes(ip), from.map(|from| family_and_bytes(from).1));
        let bits = 8 * address.len() as u8;
        let fixed =
            [&[family, bits, if source.is_some() { bits } else { 0 }, 0, 0, 0, 0, 0], flags.as_bytes()].concat();
        let mut attributes = vec![(libc::RTA_DST, &address[..]), (libc::RTA_OIF, link.as_bytes())];
        attributes.extend(source.as_deref().map(|source| (libc::RTA_SRC, source)));
        let reply = self.ask(libc::RTM_GETROUTE, &fixed, &attributes)?;
        let link = attribute(reply, ROUTE, libc::RTA_OIF).and_then(|value| field(value, 0)).ok_or(Errno::NETUNREACH)?;
        let gateway = attribute(reply, ROUTE, libc::RTA_GATEWAY).and_then(|value| parse_ip(value).ok());
        Ok((field(reply, 7).unwrap_or(0), link, gateway))
    }

    /// Returns the reply's payload.
    fn ask(&mut self, kind: u16, fixed: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<&[u8]> {
        self.send(kind, 0, fixed, attributes)?;
        let reply = NetlinkBuffer::new_checked(self.receive()?).map_err(|_| Errno::BADMSG)?;
        match reply.message_type() {
            NLMSG_ERROR => {
                Err(io::Error::from_raw_os_error(field::<i32>(reply.payload(), 0).unwrap_or(0).saturating_neg()))
            }
            _ => Ok(reply.payload()),
        }
    }

    fn send(&self, kind: u16, flags: u16, fixed: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
        let request = nldev::message(kind, NLM_F_REQUEST | flags, 0, fixed, attributes);
        net::sendto(&self.socket, &request, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
        Ok(())
    }

    /// The kernel has each datagram ready by the time that we ask.
    fn receive(&mut self) -> io::Result<&[u8]> {
        self.reply.clear();
        net::recv(&self.socket, rustix::buffer::spare_capacity(&mut self.reply), RecvFlags::DONTWAIT)?;
        Ok(&self.reply)
    }
}

fn family_and_bytes(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (libc::AF_INET as u8, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets().to_vec()),
    }
}

fn field<T: FromBytes>(message: &[u8], offset: usize) -> Option<T> {
    T::read_from_prefix(message.get(offset..)?).ok().map(|(value, _)| value)
}

fn attribute(message: &[u8], fixed: usize, kind: u16) -> Option<&[u8]> {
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
