//! A call of `rdma_getaddrinfo`, and librdmacm's rules for turning it into one of getaddrinfo(3).

use std::ffi::{CStr, c_int};
use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use drivers::clock;
use drivers::sys::nss;
use wire::{AF_IB, Gid, Moment, PKey, PathRecord, PortSpace, SockAddr, Target};

/// `RAI_*`.
pub mod flag {
    pub const PASSIVE: i32 = 1;
    pub const NUMERIC_HOST: i32 = 2;
    pub const NO_ROUTE: i32 = 4;
    pub const FAMILY: i32 = 8;
    pub const SA: i32 = 0x10;
    /// librdmacm's own, set when `rdma_resolve_route` calls `rdma_getaddrinfo`.
    pub const ROUTE_ONLY: i32 = 0x0100_0000;
}

/// `enum ibv_qp_type`.
pub mod qp_type {
    pub const RC: i32 = 2;
    pub const UC: i32 = 3;
    pub const UD: i32 = 4;
    pub const XRC_SEND: i32 = 9;
    pub const XRC_RECV: i32 = 10;
}

#[derive(Clone, Copy, Default)]
pub struct Hints<'a> {
    /// NULL hints and zeroed hints mean different things to getaddrinfo(3).
    pub given: bool,
    pub flags: c_int,
    pub family: c_int,
    pub qp_type: c_int,
    pub port_space: PortSpace,
    pub source: &'a [u8],
    pub destination: &'a [u8],
    /// A path record, or empty.
    pub route: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub node: Option<&'a CStr>,
    pub service: Option<&'a CStr>,
    pub hints: Hints<'a>,
}

/// What a request's node and service stand for. A request with neither has no address here.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Name {
    pub address: SockAddr,
    pub qp_type: c_int,
    pub port_space: PortSpace,
    pub asked_at: Moment,
}

impl Request<'_> {
    #[inline]
    pub fn has(&self, flags: c_int) -> bool {
        self.hints.flags & flags != 0
    }

    #[inline]
    pub fn is_hints_only(&self) -> bool {
        self.node.is_none() && self.service.is_none()
    }

    /// False for a hint that is no address of rdma_cm's, which librdmacm would hand back as it is.
    pub fn has_sound_hints(&self) -> bool {
        let is_sound =
            |bytes: &[u8]| bytes.is_empty() || bytes.len() <= u16::MAX.into() && SockAddr::read(bytes).is_some();
        is_sound(self.hints.source) && is_sound(self.hints.destination)
    }

    pub fn nss_hints(&self) -> Option<nss::NssHints> {
        let Hints { given, family, qp_type, port_space, .. } = self.hints;
        let socket_type = match qp_type {
            qp_type::RC | qp_type::UC | qp_type::XRC_SEND | qp_type::XRC_RECV => libc::SOCK_STREAM,
            qp_type::UD => libc::SOCK_DGRAM,
            _ => 0,
        };
        let protocol = match (port_space, socket_type) {
            (PortSpace::TCP, _) | (PortSpace::IB, libc::SOCK_STREAM) => libc::IPPROTO_TCP,
            (PortSpace::UDP | PortSpace::IPOIB, _) | (PortSpace::IB, libc::SOCK_DGRAM) => libc::IPPROTO_UDP,
            _ => 0,
        };
        let passive = if self.has(flag::PASSIVE) { libc::AI_PASSIVE } else { 0 };
        let numeric = if self.has(flag::NUMERIC_HOST) { libc::AI_NUMERICHOST } else { 0 };
        let family = if family == AF_IB { libc::AF_UNSPEC } else { family };
        given.then_some(nss::NssHints { flags: passive | numeric, family, socket_type, protocol })
    }

    pub fn name_from_hints(&self) -> Name {
        let Hints { qp_type, port_space, .. } = self.hints;
        Name { qp_type, port_space, asked_at: clock::now(), ..Name::default() }
    }

    pub fn name_from(&self, found: nss::NssAddress, asked_at: Moment) -> Name {
        let qp_type = match (self.hints.qp_type, found.socket_type) {
            (0, libc::SOCK_STREAM) => qp_type::RC,
            (0, libc::SOCK_DGRAM) => qp_type::UD,
            (hinted, _) => hinted,
        };
        let port_space = match (self.hints.port_space, found.protocol) {
            (PortSpace::UNSET, libc::IPPROTO_TCP) => PortSpace::TCP,
            (PortSpace::UNSET, libc::IPPROTO_UDP) => PortSpace::UDP,
            (hinted, _) => hinted,
        };
        let node_is_gid = self.hints.family == AF_IB && self.has(flag::FAMILY) && self.has(flag::NUMERIC_HOST);
        let address = if node_is_gid { found.address.to_ib(port_space) } else { found.address };
        Name { address, qp_type, port_space, asked_at }
    }

    /// The connection that this request is about, if there is one to find a route for.
    pub fn target(&self, name: &Name) -> Option<Target> {
        if self.has(flag::PASSIVE) {
            return None;
        }
        let optional = |bytes: &[u8]| if bytes.is_empty() { Some(SockAddr::default()) } else { SockAddr::read(bytes) };
        let (source, destination) = match PathRecord::read_from_bytes(self.hints.route) {
            _ if name.address.is_set() => (optional(self.hints.source)?, name.address),
            Ok(route) if self.hints.destination.is_empty() => ends_of(&route),
            _ => (optional(self.hints.source)?, SockAddr::read(self.hints.destination)?),
        };
        let space = match name.port_space {
            PortSpace::UNSET if name.qp_type == qp_type::UD => PortSpace::UDP,
            PortSpace::UNSET => PortSpace::TCP,
            space => space,
        };
        let possible = !source.is_set() || source.family() == destination.family();
        (possible && space.is_valid() && destination.is_one_port()).then(|| Target::new(source, destination, space, 0))
    }
}

/// Reads a route hint as a pair of `AF_IB` addresses.
fn ends_of(route: &PathRecord) -> (SockAddr, SockAddr) {
    let pkey = if route.pkey.is_unused() { PKey::DEFAULT } else { route.pkey };
    let source = SockAddr::ib(route.sgid, pkey).with_flow(u32::from(route.traffic_class) << 20);
    let source = if route.sgid == Gid::ZERO { SockAddr::default() } else { source };
    (source, SockAddr::ib(route.dgid, pkey).with_service(route.service))
}

impl fmt::Display for Request<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.is_hints_only() {
            return write!(out, "{}", SockAddr::read(self.hints.destination).unwrap_or_default());
        }
        write!(out, "{:?} {:?}", self.node.unwrap_or_default(), self.service.unwrap_or_default())
    }
}
