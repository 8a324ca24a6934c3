//! Result lists. Each node and each member is a `malloc` block of its own, because librdmacm and
//! applications free ours, and we free theirs, whole or node by node.

use std::net::IpAddr;
use std::ptr;

use zerocopy::{FromBytes, IntoBytes};

use super::abi::AddrInfo;
use crate::fabric::{AF_IB, PathData, PathRecord, PortSpace, SockAddr};
use crate::resolve::{Answer, Request, flag};

/// Marks a route as ours, in a word that the kernel ignores and that survives copying. A program may
/// come back with it long after it went stale.
const MARK: u32 = u32::from_le_bytes(*b"\0rsv");
/// Set in the mark if we also filled in the source address.
const SOURCE_ADDED: u32 = 1;

pub struct OurRoute {
    pub source_added: bool,
}

impl OurRoute {
    pub fn recognise(route: &[u8]) -> Option<Self> {
        let mark = PathData::read_from_bytes(route).ok()?.reserved;
        (mark & !SOURCE_ADDED == MARK).then_some(Self { source_added: mark & SOURCE_ADDED != 0 })
    }
}

/// One entry, before it is copied to the heap.
#[derive(Clone, Copy)]
struct Entry<'a> {
    head: AddrInfo,
    source: &'a [u8],
    destination: &'a [u8],
    route: &'a [u8],
    connect: &'a [u8],
}

/// `None` if memory ran out.
#[inline]
pub fn build(request: &Request, answer: &Answer, af_ib_first: bool) -> Option<*mut AddrInfo> {
    let (hints, name) = (&request.hints, &answer.name);
    let head = AddrInfo { qp_type: name.qp_type, port_space: name.port_space, ..AddrInfo::EMPTY };
    let (flags, family, source, destination) = if request.is_hints_only() {
        (hints.flags, hints.family, hints.source, hints.destination)
    } else if request.has(flag::PASSIVE) {
        (flag::PASSIVE, name.address.family(), name.address.bytes(), &[][..])
    } else {
        (0, name.address.family(), hints.source, name.address.bytes())
    };
    let entry = Entry { head: AddrInfo { flags, family, ..head }, source, destination, route: &[], connect: &[] };
    let Some(record) = answer.route() else { return entry.allocate() };

    let source_added = source.is_empty() && answer.source.is_set();
    let route = PathData { reserved: MARK | u32::from(source_added), ..PathData::new(*record) };
    let entry =
        Entry { source: if source_added { answer.source.bytes() } else { source }, route: route.as_bytes(), ..entry };
    let list = entry.allocate()?;
    Some(if af_ib_first { entry.with_af_ib_before(list, record, &answer.source).unwrap_or(list) } else { list })
}

impl Entry<'_> {
    #[inline]
    fn allocate(&self) -> Option<*mut AddrInfo> {
        let mut complete = true;
        let mut copy = |bytes: &[u8]| {
            if bytes.is_empty() {
                return ptr::null_mut();
            }
            // SAFETY: the block, if there is one, is as long as `bytes`.
            unsafe {
                let block = libc::malloc(bytes.len()).cast::<u8>();
                if block.is_null() {
                    complete = false;
                } else {
                    block.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                }
                block
            }
        };
        let mut info = AddrInfo {
            source_length: self.source.len() as u32,
            destination_length: self.destination.len() as u32,
            source: copy(self.source),
            destination: copy(self.destination),
            route_length: self.route.len(),
            route: copy(self.route),
            connect_length: self.connect.len(),
            connect: copy(self.connect),
            ..self.head
        };
        // SAFETY: the node, if there is one, has room for `info`, whose members are null or new blocks.
        unsafe {
            let node = if complete { libc::malloc(size_of::<AddrInfo>()).cast::<AddrInfo>() } else { ptr::null_mut() };
            if node.is_null() {
                free_members(&mut info);
                return None;
            }
            node.write(info);
            Some(node)
        }
    }

    /// The entry that librdmacm puts first when ibacm has answered: the same connection by GIDs.
    #[cold]
    fn with_af_ib_before(&self, next: *mut AddrInfo, record: &PathRecord, chosen: &SockAddr) -> Option<*mut AddrInfo> {
        let destination = SockAddr::read(self.destination)?;
        let connect = connect_header(chosen.ip()?, destination.ip()?);
        let end = |gid, port| {
            let space = if self.head.port_space == PortSpace::UNSET { PortSpace::TCP } else { self.head.port_space };
            SockAddr::ib(gid, record.pkey).with_flow(record.flow_label()).with_port_in(space, port)
        };
        let source = end(record.sgid, SockAddr::read(self.source)?.port());
        let destination = end(record.dgid, destination.port());
        let route = PathData { reserved: MARK, ..PathData::new(*record) };
        let head = AddrInfo { family: AF_IB, next, ..self.head };
        Entry {
            head,
            source: source.bytes(),
            destination: destination.bytes(),
            route: route.as_bytes(),
            connect: &connect,
        }
        .allocate()
    }
}

/// The private data that lets a connection by GID reach a listener on an IP address.
fn connect_header(source: IpAddr, destination: IpAddr) -> [u8; 36] {
    let padded = |ip| match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let mut header = [0; 36];
    header[1] = if destination.is_ipv4() { 0x40 } else { 0x60 };
    header[4..20].copy_from_slice(&padded(source));
    header[20..].copy_from_slice(&padded(destination));
    header
}

/// # Safety
/// `list` must be null, or a chain of `malloc` blocks whose members are null or `malloc` blocks.
#[inline]
pub unsafe fn free(mut list: *mut AddrInfo) {
    while !list.is_null() {
        // SAFETY: the caller's promise.
        unsafe {
            let next = (*list).next;
            free_members(&mut *list);
            libc::free(list.cast());
            list = next;
        }
    }
}

#[inline]
unsafe fn free_members(info: &mut AddrInfo) {
    let names = [info.source_name, info.destination_name].map(<*mut _>::cast);
    for member in [info.connect, info.route, names[0], names[1], info.source, info.destination] {
        if !member.is_null() {
            // SAFETY: as for `free`.
            unsafe { libc::free(member.cast()) };
        }
    }
}
