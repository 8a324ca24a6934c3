//! Changes that can move an IP address to another GID.

use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;

use netlink_packet_core::{NetlinkBuffer, Parseable};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use crate::sys::descriptor::Descriptor;
use wire::{Gid, SockAddr};

#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    /// What the neighbour table now says of an address: an IPoIB port's GID, or nothing usable.
    Neighbour(IpAddr, Option<Gid>),
    /// A link, address, route or rule changed, or messages were lost.
    Anything,
}

pub struct Monitor(Descriptor);

impl Monitor {
    pub fn open() -> io::Result<Self> {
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
        net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        Descriptor::new(socket).map(Self)
    }

    pub fn fd(&self) -> RawFd {
        self.0.number()
    }

    /// Reports what is queued, without waiting. An error means that no more will come.
    pub fn drain(&self, mut report: impl FnMut(Change)) -> io::Result<()> {
        // Only neighbour messages are read past their header, and they are short.
        let mut message = [0; 1024];
        loop {
            match net::recv(self.0.get()?, &mut message, RecvFlags::empty()) {
                Ok((length, _)) => parse(&message[..length]).into_iter().for_each(&mut report),
                Err(Errno::NOBUFS) => report(Change::Anything),
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

pub fn parse(message: &[u8]) -> Option<Change> {
    let neighbour = NetlinkBuffer::new_checked(message).ok().and_then(|buffer| {
        let kind = buffer.message_type();
        matches!(kind, libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH | libc::RTM_GETNEIGH).then_some(())?;
        Some((kind, NeighbourMessage::parse(buffer.payload()).ok()?))
    });
    let Some((kind, neighbour)) = neighbour else { return Some(Change::Anything) };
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
    Some(Change::Neighbour(ip?, gid.filter(|_| kind == libc::RTM_NEWNEIGH).map(Gid)))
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
