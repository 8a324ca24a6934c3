//! What only RDMA netlink says of a device: sysfs shows Omni-Path and SMI devices as InfiniBand.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NlasIterator};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use wire::Technology;
use zerocopy::IntoBytes;

const GET_DEVICE: u16 = 5 * 1024 + 1;
const NAME: u16 = 2;
const PROTOCOL: u16 = 67;
const SUB_DEVICE_TYPE: u16 = 99;
const SMI: u8 = 1;

/// The devices that are not what their link layer says.
pub type Exceptions = BTreeMap<String, Technology>;

pub fn exceptions() -> io::Result<Exceptions> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(netlink::RDMA))?;
    let request = message(GET_DEVICE, NLM_F_REQUEST | NLM_F_DUMP, 0, &[], &[]);
    net::sendto(&socket, &request, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
    // The kernel has each part ready by the time that the last has been read.
    let (mut found, mut datagram) = (Exceptions::new(), vec![0; 8192]);
    while let Ok((length, _)) = net::recv(&socket, &mut datagram[..], RecvFlags::empty()) {
        found.extend(parse(&datagram[..length]));
    }
    Ok(found)
}

pub fn parse(datagram: &[u8]) -> Exceptions {
    let mut found = Exceptions::new();
    for buffer in messages(datagram) {
        let (mut name, mut technology) = (None, None);
        for item in
            NlasIterator::new(buffer.payload()).map_while(Result::ok).filter(|_| buffer.message_type() == GET_DEVICE)
        {
            match (item.kind(), item.value()) {
                (NAME, text) => {
                    name = CStr::from_bytes_until_nul(text).ok().map(|name| name.to_string_lossy().into_owned())
                }
                (PROTOCOL, b"opa\0") => technology = technology.or(Some(Technology::OmniPath)),
                // XDR adapters have one for managing their planes. It has no SA and no rdma_cm.
                (SUB_DEVICE_TYPE, [SMI]) => technology = Some(Technology::Other),
                _ => {}
            }
        }
        found.extend(name.zip(technology));
    }
    found
}

pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let buffer = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((buffer.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(buffer)
    })
}

pub fn attributes(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (kind, value) in attributes {
        bytes.extend([[4 + value.len() as u16, *kind].as_bytes(), value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

/// A netlink message of a fixed part and attributes.
pub fn message(kind: u16, flags: u16, sequence: u32, fixed: &[u8], values: &[(u16, &[u8])]) -> Vec<u8> {
    let body = [fixed, &attributes(values)].concat();
    [(16 + body.len() as u32).as_bytes(), [kind, flags].as_bytes(), [sequence, 0].as_bytes(), &body].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn omni_path_and_smi_devices_are_told_by_their_attributes() {
        let device = |attributes: &[(u16, &[u8])]| message(GET_DEVICE, 0, 0, &[], attributes);
        let dump = [
            device(&[(NAME, b"mlx5_0\0"), (PROTOCOL, b"ib\0")]),
            device(&[(NAME, b"smi0\0"), (PROTOCOL, b"ib\0"), (SUB_DEVICE_TYPE, &[SMI])]),
            device(&[(NAME, b"hfi2_0\0"), (PROTOCOL, b"opa\0")]),
        ];
        assert_eq!(
            parse(&dump.concat()),
            [("hfi2_0".into(), Technology::OmniPath), ("smi0".into(), Technology::Other)].into()
        );
    }
}
