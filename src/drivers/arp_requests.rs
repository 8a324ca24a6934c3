//! Sending ARP requests in the kernel's place. With `app_solicit`, it tells user space before it broadcasts.
#![allow(unsafe_code)]

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use engine::map::MapAddress;
use netlink_packet_core::{NetlinkBuffer, parse_ip};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};
use zerocopy::IntoBytes;

use crate::network_state::{HardwareAddress, IpoibLink, NEIGHBOUR, attribute, field};

/// Room for a job's neighbours all at once, in each socket.
const BUFFER: usize = 8 << 20;

/// Each is for the link with this index.
#[derive(Debug, PartialEq, Eq)]
pub enum NeighbourNews {
    Wanted(u32, Ipv4Addr),
    Found(u32, MapAddress),
}

/// `struct sockaddr_ll`, with room for IPoIB's longer address.
#[repr(C)]
struct LinkAddress {
    family: u16,
    protocol: u16,
    index: u32,
    kinds: [u8; 3],
    length: u8,
    address: HardwareAddress,
}

pub struct ArpRequests {
    kernel: OwnedFd,
    packets: OwnedFd,
}

impl ArpRequests {
    /// It needs `CAP_NET_RAW` and `CAP_NET_ADMIN`.
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        // With no protocol, it receives nothing.
        let packets = net::socket_with(AddressFamily::PACKET, SocketType::DGRAM, flags, None)?;
        let kernel = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        sockopt::set_socket_send_buffer_size_force(&packets, BUFFER)?;
        sockopt::set_socket_recv_buffer_size_force(&kernel, BUFFER)?;
        net::bind(&kernel, &SocketAddrNetlink::new(0, libc::RTMGRP_NEIGH as u32))?;
        Ok(Self { kernel, packets })
    }

    pub fn fd(&self) -> RawFd {
        self.kernel.as_raw_fd()
    }

    /// For a request that did not fit, the kernel broadcasts a second later.
    pub fn receive(&self) -> Vec<NeighbourNews> {
        const MOST_PER_ROUND: usize = 4096;
        let (mut news, mut message) = (Vec::new(), [0; 512]);
        for _ in 0..MOST_PER_ROUND {
            match net::recvfrom(&self.kernel, &mut message, RecvFlags::empty()) {
                Ok((length, _, Some(sender)))
                    if SocketAddrNetlink::try_from(sender.clone()).is_ok_and(|sender| sender.pid() == 0) =>
                {
                    news.extend(parse(&message[..length]));
                }
                Ok(_) | Err(Errno::NOBUFS) => {}
                Err(_) => break,
            }
        }
        news
    }

    /// Asks who has `wanted`, from the link's address `source`.
    pub fn send(&self, link: &IpoibLink, source: Ipv4Addr, wanted: Ipv4Addr, to: HardwareAddress) -> io::Result<()> {
        let [kind, protocol, request] =
            [libc::ARPHRD_INFINIBAND, libc::ETH_P_IP as u16, libc::ARPOP_REQUEST].map(u16::to_be_bytes);
        let lengths = [size_of::<HardwareAddress>() as u8, 4];
        let nobody = HardwareAddress::default();
        let packet = [
            &kind,
            &protocol,
            &lengths,
            &request,
            link.address.as_bytes(),
            &source.octets(),
            nobody.as_bytes(),
            &wanted.octets(),
        ]
        .concat();
        let address = LinkAddress {
            family: libc::AF_PACKET as u16,
            protocol: (libc::ETH_P_ARP as u16).to_be(),
            index: link.link.index,
            kinds: [0; 3],
            length: lengths[0],
            address: to,
        };
        let (socket, size) = (self.packets.as_raw_fd(), size_of::<LinkAddress>() as u32);
        // SAFETY: the kernel only reads the packet and the address, whose lengths are as stated.
        match unsafe {
            libc::sendto(socket, packet.as_ptr().cast(), packet.len(), 0, (&raw const address).cast(), size)
        } {
            0.. => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn parse(message: &[u8]) -> Option<NeighbourNews> {
    let buffer = NetlinkBuffer::new_checked(message).ok()?;
    let (link, value) = (field(buffer.payload(), 4)?, |kind| attribute(buffer.payload(), NEIGHBOUR, kind));
    match (buffer.message_type(), parse_ip(value(libc::NDA_DST)?).ok()?) {
        (libc::RTM_GETNEIGH, IpAddr::V4(ip)) => Some(NeighbourNews::Wanted(link, ip)),
        (libc::RTM_NEWNEIGH, ip) => {
            Some(NeighbourNews::Found(link, field::<HardwareAddress>(value(libc::NDA_LLADDR)?, 0)?.having(ip)))
        }
        _ => None,
    }
}
