//! Result lists. Each node and each member is a `malloc` block of its own, because librdmacm and
//! applications free ours, and we free theirs, whole or node by node.

use std::net::IpAddr;
use std::ptr;

use zerocopy::{FromBytes, IntoBytes};

use super::abi::{AddrInfo, bytes};
use resolver::{Answer, PlainAnswer, Request, flag};
use wire::{AF_IB, PathData, PathRecord, PortSpace, SockAddr};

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
struct Draft<'a> {
    head: AddrInfo,
    source: &'a [u8],
    destination: &'a [u8],
    /// With its mark.
    route: Option<(&'a PathRecord, u32)>,
    connect: Option<[u8; 36]>,
}

/// `None` if memory ran out.
#[inline(always)]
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
    let source_added = source.is_empty() && answer.source.is_set();
    let route = answer.route().map(|record| (record, MARK | u32::from(source_added)));
    let source = if source_added { answer.source.bytes() } else { source };
    let head = AddrInfo { flags, family, ..head };
    let list = Draft { head, source, destination, route, connect: None }.allocate()?;
    // SAFETY: the list has just been made.
    Some(if af_ib_first { unsafe { with_af_ib_first(list) }.unwrap_or(list) } else { list })
}

/// [`build`], for a plain request and without `af_ib_first`.
#[inline(always)]
pub fn build_plain(request: &Request, answer: PlainAnswer) -> Option<*mut AddrInfo> {
    let PlainAnswer { qp_type, port_space, .. } = answer;
    let (source, address) = (answer.source.padded(), answer.address.padded());
    let (flags, family, destination) = if request.is_hints_only() {
        (request.hints.flags, request.hints.family, request.hints.destination)
    } else {
        (0, libc::AF_INET, address.as_bytes())
    };
    let head = AddrInfo { flags, family, qp_type, port_space, ..AddrInfo::EMPTY };
    let entry = Draft { head, source: &[], destination, route: None, connect: None };
    if answer.source.is_set() {
        Draft { source: source.as_bytes(), route: Some((&answer.route, MARK | SOURCE_ADDED)), ..entry }.allocate()
    } else {
        entry.allocate()
    }
}

/// A new block, or null. The value is made in place.
#[inline(always)]
fn boxed<T>(value: impl FnOnce() -> T) -> *mut u8 {
    // SAFETY: the block, if there is one, is large and aligned enough for any of our types.
    unsafe {
        let block = libc::malloc(size_of::<T>()).cast::<T>();
        if !block.is_null() {
            block.write(value());
        }
        block.cast()
    }
}

#[inline(always)]
fn boxed_address(bytes: &[u8]) -> *mut u8 {
    if let Ok(ipv4) = <&[u8; size_of::<libc::sockaddr_in>()]>::try_from(bytes) {
        return boxed(|| *ipv4);
    }
    // SAFETY: the block, if there is one, is as long as `bytes`.
    unsafe {
        let block = if bytes.is_empty() { ptr::null_mut() } else { libc::malloc(bytes.len()).cast::<u8>() };
        if !block.is_null() {
            block.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        block
    }
}

impl Draft<'_> {
    #[inline(always)]
    fn allocate(self) -> Option<*mut AddrInfo> {
        let (connect, connect_length) = self.connect.map_or((ptr::null_mut(), 0), |data| (boxed(|| data), data.len()));
        let (source, source_length) = (boxed_address(self.source), self.source.len() as u32);
        let (destination, destination_length) = (boxed_address(self.destination), self.destination.len() as u32);
        let boxed_route =
            |(record, reserved): (&PathRecord, u32)| boxed(|| PathData { reserved, ..PathData::new(*record) });
        let (route, route_length) =
            self.route.map_or((ptr::null_mut(), 0), |route| (boxed_route(route), size_of::<PathData>()));
        let failed = route.is_null() && route_length != 0
            || connect.is_null() && connect_length != 0
            || source.is_null() && source_length != 0
            || destination.is_null() && destination_length != 0;
        let info = AddrInfo {
            source_length,
            destination_length,
            source,
            destination,
            route_length,
            route,
            connect_length,
            connect,
            ..self.head
        };
        let node = if failed { ptr::null_mut() } else { boxed(|| info) };
        if node.is_null() {
            // SAFETY: each is null or a block that was made above.
            [route, connect, source, destination].into_iter().for_each(|block| unsafe { free_block(block) });
            return None;
        }
        Some(node.cast())
    }
}

/// Adds the entry that librdmacm puts first when ibacm has answered: the same connection by GIDs.
///
/// # Safety
/// `next` must be an entry that `build` made.
#[cold]
unsafe fn with_af_ib_first(next: *mut AddrInfo) -> Option<*mut AddrInfo> {
    // SAFETY: the caller's promise.
    let (ip, source, destination, route) = unsafe {
        let ip = *next;
        let address = |start: *mut u8, length: u32| SockAddr::read(bytes(start, length as usize)?);
        let route = PathData::read_from_bytes(bytes(ip.route, ip.route_length)?).ok()?;
        (ip, address(ip.source, ip.source_length)?, address(ip.destination, ip.destination_length)?, route)
    };
    let connect = Some(connect_header(source.ip()?, destination.ip()?));
    let PathRecord { sgid, dgid, pkey, .. } = route.record;
    let space = if ip.port_space == PortSpace::UNSET { PortSpace::TCP } else { ip.port_space };
    let end = |gid, port| SockAddr::ib(gid, pkey).with_flow(route.record.flow_label()).with_port_in(space, port);
    let (source, destination) = (end(sgid, source.port()), end(dgid, destination.port()));
    let (head, route) = (AddrInfo { family: AF_IB, next, ..ip }, Some((&route.record, MARK)));
    Draft { head, source: source.bytes(), destination: destination.bytes(), route, connect }.allocate()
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
