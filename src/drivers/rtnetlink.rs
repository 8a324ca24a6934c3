//! Changes that can move an IP address to another GID.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, RawFd};

use engine::addresses::{NetworkChange, Prefix};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkBuffer, Parseable};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::network_state::prefix_in;
use crate::sys::descriptor::{Descriptor, attach_filter};
use crate::{netlink_filter, nldev};
use wire::{Gid, SockAddr};
use zerocopy::IntoBytes;

/// Hears only of what may concern the addresses that it has been told to watch.
pub struct Monitor {
    socket: Descriptor,
    stems: BTreeSet<u32>,
}

impl Monitor {
    /// The kernel compiles each new filter, so it saves time to name the first address here.
    pub fn open(first: IpAddr) -> io::Result<Self> {
        const IPV6_RULE: i32 = 1 << 18;
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_NEIGH
            | libc::RTMGRP_IPV4_IFADDR
            | libc::RTMGRP_IPV4_ROUTE
            | libc::RTMGRP_IPV4_RULE
            | libc::RTMGRP_IPV6_IFADDR
            | libc::RTMGRP_IPV6_ROUTE
            | IPV6_RULE;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        let stems = BTreeSet::from([netlink_filter::stem(first)]);
        attach_filter(socket.as_fd(), &netlink_filter::program(&stems))?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self { socket: Descriptor::new(socket)?, stems })
    }

    pub fn watch(&mut self, ip: IpAddr) -> io::Result<()> {
        let stem = netlink_filter::stem(ip);
        if self.stems.len() > netlink_filter::MOST_STEMS || !self.stems.insert(stem) {
            return Ok(());
        }
        let attached =
            self.socket.get().and_then(|socket| attach_filter(socket, &netlink_filter::program(&self.stems)));
        attached.inspect_err(|_| self.stems.retain(|&other| other != stem))
    }

    /// The addresses that are heard of once this one is watched.
    pub fn heard_with(ip: IpAddr) -> Prefix {
        Prefix { start: ip, length: if ip.is_ipv4() { netlink_filter::IPV4_STEM } else { netlink_filter::IPV6_STEM } }
    }

    pub fn fd(&self) -> RawFd {
        self.socket.number()
    }

    /// Reports what is queued, without waiting. An error means that no more will come.
    pub fn drain(&self, mut report: impl FnMut(NetworkChange)) -> io::Result<()> {
        // One that does not fit counts as a change of anything.
        let (socket, mut message) = (self.socket.get()?, [0; 1024]);
        loop {
            match net::recv(socket, &mut message, RecvFlags::empty()) {
                Ok((length, _)) => parse(&message[..length]).into_iter().for_each(&mut report),
                Err(Errno::NOBUFS) => report(NetworkChange::Anything),
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

pub fn parse(message: &[u8]) -> Option<NetworkChange> {
    let Ok(buffer) = NetlinkBuffer::new_checked(message) else { return Some(NetworkChange::Anything) };
    let (kind, payload) = (buffer.message_type(), buffer.payload());
    let change_of = |prefix: Option<Prefix>| Some(prefix.map_or(NetworkChange::Anything, NetworkChange::Prefix));
    match kind {
        libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => NeighbourMessage::parse(payload)
            .map_or(Some(NetworkChange::Anything), |message| of_neighbour(kind, message)),
        libc::RTM_NEWADDR | libc::RTM_DELADDR => change_of(prefix_in(payload, 8)),
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => change_of(prefix_in(payload, 12)),
        _ => Some(NetworkChange::Anything),
    }
}

fn of_neighbour(kind: u16, neighbour: NeighbourMessage) -> Option<NetworkChange> {
    let (mut ip, mut gid) = (None, None);
    for attribute in neighbour.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => ip = Some(v4.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => ip = Some(v6.into()),
            // An IPoIB address is four bytes of flags and queue pair, which may change, then the GID.
            NeighbourAttribute::LinkLayerAddress(bytes) => gid = bytes.get(4..).and_then(|gid| gid.try_into().ok()),
            _ => {}
        }
    }
    Some(NetworkChange::Neighbour(ip?, gid.filter(|_| kind == libc::RTM_NEWNEIGH).map(Gid)))
}

/// The source address that the routing table picks for `destination`. No packet is sent.
pub fn source_for(destination: &SockAddr) -> io::Result<SockAddr> {
    let address = destination.to_std().ok_or(Errno::AFNOSUPPORT)?;
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    net::connect(&socket, &address)?;
    let source: std::net::SocketAddr = net::getsockname(&socket)?.try_into()?;
    Ok(SockAddr::from(source).without_port())
}

/// Has rdma_cm look again at every address that it is resolving, as it does when any neighbour becomes
/// valid. One is made on the loopback interface, where it means nothing, and removed again.
pub fn stir_neighbours() -> io::Result<()> {
    const LOOPBACK: u32 = 1;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let fixed = [&[libc::AF_INET as u8, 0, 0, 0], LOOPBACK.as_bytes(), [libc::NUD_PERMANENT, 0].as_bytes()].concat();
    for (kind, flags) in [(libc::RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE), (libc::RTM_DELNEIGH, 0)] {
        let attributes: [(u16, &[u8]); 2] = [(libc::NDA_DST, &[0; 4]), (libc::NDA_LLADDR, &[2, 0, 0, 0, 0, 1])];
        let message = nldev::message(kind, NLM_F_REQUEST | flags, 0, &fixed, &attributes);
        net::sendto(&socket, &message, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_takes_the_filter_for_any_number_of_addresses() {
        let mut monitor = Monitor::open([0; 4].into()).unwrap();
        (0..300u32).for_each(|stem| monitor.watch(std::net::Ipv4Addr::from_bits(stem << 16).into()).unwrap());
    }
}
