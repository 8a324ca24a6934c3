//! Socket addresses of the three families that rdma_cm takes.

use std::ffi::c_int;
use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Gid, PKey, PortSpace, ServiceId};

pub const AF_IB: c_int = 27;

/// A `sockaddr_in`, `sockaddr_in6` or `sockaddr_ib`, padded with zeros. The default is "no address".
///
/// The fields are `sockaddr_ib`'s. The IP forms overlay them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SockAddr {
    family: u16,
    /// The IP port, or the pkey.
    port: U16,
    /// The IPv4 address, or the flow information.
    flow: U32,
    /// The IPv6 address, or the GID.
    host: Gid,
    /// `sin6_scope_id` in its first half, or the service ID.
    service: ServiceId,
    service_mask: U64,
    scope: u64,
}

impl SockAddr {
    /// Copies an address that C code gave us. `None` for other families and short buffers.
    #[inline(always)]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (mut address, significant) = (Self::default(), Self::significant(bytes));
        match <[u8; 8]>::try_from(significant) {
            // Of a fixed size, the common copy needs no call.
            Ok(ipv4) => address.as_mut_bytes()[..8].copy_from_slice(&ipv4),
            Err(_) => address.as_mut_bytes()[..significant.len()].copy_from_slice(significant),
        }
        address.is_set().then_some(address)
    }

    /// The bytes that `read` looks at. `sin_zero` is not among them: it is often uninitialised.
    #[inline(always)]
    pub fn significant(bytes: &[u8]) -> &[u8] {
        let family = u16::read_from_prefix(bytes).map_or(0, |(family, _)| family);
        let whole = bytes.get(..Self { family, ..Self::default() }.len()).unwrap_or_default();
        if whole.len() == size_of::<libc::sockaddr_in>() { &whole[..8] } else { whole }
    }

    pub fn ib(gid: Gid, pkey: PKey) -> Self {
        Self { family: AF_IB as u16, port: pkey.0, host: gid, ..Self::default() }
    }

    /// Sets an `AF_IB` address's service from a port, as librdmacm does.
    pub fn with_port_in(self, space: PortSpace, port: u16) -> Self {
        let mask = if space == PortSpace::UNSET { 0 } else { !0xffff } | if port == 0 { 0 } else { 0xffff };
        Self { service: ServiceId::of_port(space, port), service_mask: mask.into(), ..self }
    }

    /// The same host, with this port.
    pub fn with_port(self, space: PortSpace, port: u16) -> Self {
        if self.family() == AF_IB { self.with_port_in(space, port) } else { Self { port: port.into(), ..self } }
    }

    /// The address that stands for any in this one's family, with port 0.
    pub fn wildcard(self) -> Self {
        let mut any = Self::default();
        any.as_mut_bytes()[..2].copy_from_slice(&self.as_bytes()[..2]);
        any
    }

    pub fn with_service(self, service: ServiceId) -> Self {
        Self { service, service_mask: U64::MAX_VALUE, ..self }
    }

    pub fn with_flow(self, flow: u32) -> Self {
        Self { flow: flow.into(), ..self }
    }

    /// Reads an IP address as a GID. IPv4 becomes the mapped form, and its wildcard the wildcard.
    pub fn to_ib(self, space: PortSpace) -> Self {
        let address = match self.ip() {
            Some(IpAddr::V4(ip)) if ip.is_unspecified() => Self::ib(Gid::ZERO, PKey::DEFAULT),
            Some(IpAddr::V4(ip)) => Self::ib(Gid(ip.to_ipv6_mapped().octets()), PKey::DEFAULT),
            _ => Self { flow: self.flow, scope: self.ip_scope().into(), ..Self::ib(self.host, PKey::DEFAULT) },
        };
        address.with_port_in(space, self.port())
    }

    #[inline]
    pub fn family(&self) -> c_int {
        self.family.into()
    }

    #[inline]
    fn len(&self) -> usize {
        Self::length_in(self.family())
    }

    /// Zero for a family that rdma_cm does not take.
    #[inline]
    pub fn length_in(family: c_int) -> usize {
        match family {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
            AF_IB => size_of::<Self>(),
            _ => 0,
        }
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.len() != 0
    }

    /// The address as C sees it. Empty for "no address".
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.as_bytes()[..self.len()]
    }

    #[inline]
    pub fn ip(&self) -> Option<IpAddr> {
        match self.family() {
            libc::AF_INET => Some(self.flow.to_bytes().into()),
            libc::AF_INET6 => Some(self.host.0.into()),
            _ => None,
        }
    }

    pub fn gid(&self) -> Option<Gid> {
        (self.family() == AF_IB).then_some(self.host)
    }

    pub fn port(&self) -> u16 {
        if self.family() == AF_IB { self.service.0.get() as u16 } else { self.port.get() }
    }

    fn ip_scope(&self) -> u32 {
        let [scope, _]: [u32; 2] = zerocopy::transmute!(self.service);
        scope
    }

    /// The index of the interface that a link-local IPv6 address is on.
    #[inline]
    pub fn link_scope(&self) -> Option<u32> {
        matches!(self.ip(), Some(IpAddr::V6(ip)) if ip.is_unicast_link_local()).then(|| self.ip_scope())
    }

    pub fn to_std(self) -> Option<SocketAddr> {
        Some(match self.ip()? {
            IpAddr::V4(ip) => (ip, self.port()).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, self.port(), 0, self.ip_scope()).into(),
        })
    }

    /// The service that a connection to this address asks for.
    pub fn service(&self, space: PortSpace) -> ServiceId {
        if self.family() == AF_IB { self.service } else { ServiceId::of_port(space, self.port()) }
    }

    pub fn traffic_class(&self) -> u8 {
        if self.family() == libc::AF_INET { 0 } else { (self.flow.get() >> 20) as u8 }
    }

    /// The same host, with no port or service.
    pub fn without_port(self) -> Self {
        match self.family() {
            AF_IB => Self { service: ServiceId::default(), service_mask: U64::ZERO, ..self },
            _ => Self { port: U16::ZERO, ..self },
        }
    }

    /// Whether this names one port somewhere, unlike a wildcard, loopback or multicast address.
    pub fn is_one_port(&self) -> bool {
        let ip = self.ip().unwrap_or(self.host.0.into());
        !(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast())
    }
}

impl From<SocketAddr> for SockAddr {
    fn from(address: SocketAddr) -> Self {
        let port = address.port().into();
        match address {
            SocketAddr::V4(v4) => {
                Self { family: libc::AF_INET as u16, port, flow: v4.ip().to_bits().into(), ..Self::default() }
            }
            SocketAddr::V6(v6) => Self {
                family: libc::AF_INET6 as u16,
                port,
                host: Gid(v6.ip().octets()),
                service: zerocopy::transmute!([v6.scope_id(), 0]),
                ..Self::default()
            },
        }
    }
}

impl fmt::Display for SockAddr {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.to_std(), self.gid()) {
            (Some(address), _) => address.fmt(out),
            (_, Some(gid)) => write!(out, "[{gid}]:{}", self.port()),
            _ => out.write_str("no address"),
        }
    }
}

/// An address in the form that keys and hashes take.
#[inline(always)]
pub fn ip_words(ip: IpAddr) -> [u64; 2] {
    match ip {
        IpAddr::V4(ip) => [0, ip.to_bits().into()],
        IpAddr::V6(ip) => [(ip.to_bits() >> 64) as u64, ip.to_bits() as u64],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> SockAddr {
        text.parse::<SocketAddr>().unwrap().into()
    }

    #[test]
    fn ip_addresses_keep_their_port_and_scope() {
        for text in ["192.0.2.1:7471", "[fe80::1%3]:80"] {
            assert_eq!(SockAddr::read(address(text).bytes()).unwrap().to_string(), text);
        }
    }

    #[test]
    fn short_and_foreign_addresses_are_refused() {
        assert_eq!(SockAddr::read(&address("[::1]:1").bytes()[..27]), None);
        assert_eq!(SockAddr::read(&[1; 110]), None);
        assert_eq!(SockAddr::read(&[]), None);
    }

    #[test]
    fn ipv4_has_a_defined_gid() {
        assert_eq!(address("0.0.0.0:9").to_ib(PortSpace::IB).gid(), Some(Gid::ZERO));
        assert_eq!(address("192.0.2.1:9").to_ib(PortSpace::IB).to_string(), "[::ffff:192.0.2.1]:9");
    }
}
