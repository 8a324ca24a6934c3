//! Result lists. Each node and each member is a `malloc` block of its own, because librdmacm and
//! applications free ours, and we free theirs, whole or node by node.

use std::mem::ManuallyDrop;
use std::net::IpAddr;
use std::ptr::{self, NonNull};

use zerocopy::FromBytes;

use super::abi::{AddrInfo, bytes};
use resolver::{AnswerFields, AnswerHead, RouteMark};
use wire::{AF_IB, PathData, PathRecord, PortSpace, SockAddr};

/// A list that is freed unless it is given away.
pub struct List(NonNull<AddrInfo>);

impl List {
    /// The entry must have no members yet.
    #[inline(always)]
    fn new(entry: impl FnOnce() -> AddrInfo) -> Option<Self> {
        NonNull::new(boxed(entry)?.cast()).map(Self)
    }

    #[inline(always)]
    fn entry(&mut self) -> &mut AddrInfo {
        // SAFETY: it is initialised, and nobody else has it.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    pub fn give_away(self) -> *mut AddrInfo {
        ManuallyDrop::new(self).0.as_ptr()
    }
}

impl Drop for List {
    #[cold]
    fn drop(&mut self) {
        // SAFETY: this module made it of `malloc` blocks, and nobody else has it.
        unsafe { free(self.0.as_ptr()) }
    }
}

/// A new block, with the value made in place. `None` if memory ran out.
#[inline(always)]
fn boxed<T>(value: impl FnOnce() -> T) -> Option<*mut u8> {
    // SAFETY: the block, if there is one, is large and aligned enough for any of our types.
    unsafe {
        let block = NonNull::new(libc::malloc(size_of::<T>()))?.cast::<T>();
        block.write(value());
        Some(block.as_ptr().cast())
    }
}

/// Each family's size is fixed, so that its copy needs no call.
#[inline(always)]
fn boxed_address(answer: impl AnswerFields, is_source: bool, length: u32) -> Option<*mut u8> {
    const IPV6: usize = size_of::<libc::sockaddr_in6>();
    const IB: usize = size_of::<SockAddr>();
    if length as usize == size_of::<libc::sockaddr_in>() {
        return boxed(|| answer.address::<2>(is_source));
    }
    match length as usize {
        0 => Some(ptr::null_mut()),
        IPV6 => boxed(|| answer.address::<4>(is_source)),
        IB => boxed(|| answer.address::<6>(is_source)),
        length => padded(answer.address(is_source), length),
    }
}

/// A hint may be longer than its address, as a `sockaddr_storage` is.
#[cold]
fn padded(address: [u64; 6], length: usize) -> Option<*mut u8> {
    // SAFETY: the block, if there is one, has room for the address.
    unsafe {
        let block = NonNull::new(libc::calloc(length.max(size_of_val(&address)), 1))?;
        block.cast().write(address);
        Some(block.as_ptr().cast())
    }
}

/// `None` if memory ran out.
#[inline(always)]
pub fn build(answer: impl AnswerFields) -> Option<List> {
    let mut list = List::new(|| {
        let AnswerHead { flags, family, qp_type, port_space, source_length, destination_length } = answer.head();
        AddrInfo { flags, family, qp_type, port_space, source_length, destination_length, ..AddrInfo::EMPTY }
    })?;
    let entry = list.entry();
    entry.source = boxed_address(answer, true, entry.source_length)?;
    entry.destination = boxed_address(answer, false, entry.destination_length)?;
    if answer.has_route() {
        (entry.route, entry.route_length) = (boxed(|| answer.route())?, size_of::<PathData>());
    }
    Some(list)
}

/// Adds the entry that librdmacm puts first when ibacm has answered: the same connection by GIDs.
#[cold]
pub fn with_af_ib_first(list: List) -> *mut AddrInfo {
    let next = list.give_away();
    // SAFETY: `build` has just made it.
    let first = || unsafe {
        let route = PathData::read_from_bytes(bytes((*next).route, (*next).route_length)?).ok()?;
        let mut first = af_ib_entry(&*next, SockAddr::default(), route)?;
        first.entry().next = next;
        Some(first)
    };
    first().map_or(next, List::give_away)
}

/// The same connection as the entry's, by the GIDs of this route. `chosen` is the source if the entry has none.
///
/// # Safety
/// The entry is valid.
pub unsafe fn af_ib_entry(ip: &AddrInfo, chosen: SockAddr, route: PathData) -> Option<List> {
    // SAFETY: the caller's promise.
    let address = |start: *mut u8, length: u32| SockAddr::read(unsafe { bytes(start, length as usize) }?);
    let source = address(ip.source, ip.source_length).filter(SockAddr::is_one_port).unwrap_or(chosen);
    let destination = address(ip.destination, ip.destination_length)?;
    let connect = connect_header(source.ip()?, destination.ip()?);
    let PathRecord { sgid, dgid, pkey, .. } = route.record;
    let space = if ip.port_space == PortSpace::UNSET { PortSpace::TCP } else { ip.port_space };
    let end =
        |gid, port| boxed(|| SockAddr::ib(gid, pkey).with_flow(route.record.flow_label()).with_port_in(space, port));
    let (AddrInfo { flags, qp_type, port_space, .. }, length) = (*ip, size_of::<SockAddr>() as u32);
    let mut list = List::new(|| AddrInfo { flags, family: AF_IB, qp_type, port_space, ..AddrInfo::EMPTY })?;
    let entry = list.entry();
    (entry.source, entry.source_length) = (end(sgid, source.port())?, length);
    (entry.destination, entry.destination_length) = (end(dgid, destination.port())?, length);
    (entry.route, entry.route_length) =
        (boxed(|| RouteMark { source_added: false }.apply(route))?, size_of::<PathData>());
    (entry.connect, entry.connect_length) = (boxed(|| connect)?, connect.len());
    Some(list)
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
#[inline(always)]
pub unsafe fn free(mut list: *mut AddrInfo) {
    while !list.is_null() {
        // SAFETY: the caller's promise.
        unsafe {
            let info = &*list;
            free_block(info.connect);
            free_block(info.route);
            free_block(info.source_name.cast());
            free_block(info.destination_name.cast());
            free_block(info.source);
            free_block(info.destination);
            let next = info.next;
            libc::free(list.cast());
            list = next;
        }
    }
}

#[inline(always)]
unsafe fn free_block(block: *mut u8) {
    if !block.is_null() {
        // SAFETY: the caller passes only a `malloc` block that is no longer used.
        unsafe { libc::free(block.cast()) };
    }
}
