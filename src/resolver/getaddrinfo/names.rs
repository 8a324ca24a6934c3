//! Names that ibacm's hosts file, or ibacm itself, knows.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use drivers::hosts_file::Hosts;
use drivers::sys::nss;
use drivers::{clock, ibacm};
use wire::{AF_IB, Gid, Moment, SockAddr};

use super::request::{Name, Request, flag};
use crate::caches::HostsFile;

/// Even a caller that waits for no route needs its name.
const LEAST_IBACM_WAIT: Duration = Duration::from_millis(100);

pub fn from_file(file: &HostsFile, request: &Request) -> Option<Name> {
    let (node, asked_at) = (host_name(request)?, clock::now());
    let hosts = file.current()?;
    name_for(request, hosts.gid_of_name(node)?, Some(&hosts), asked_at)
}

/// For a name that getaddrinfo(3) does not know.
pub fn from_ibacm(file: &HostsFile, request: &Request, wait: Duration) -> Option<Name> {
    let (node, asked_at) = (host_name(request).filter(|_| ibacm::is_offered())?, clock::now());
    let deadline = asked_at + wait.max(LEAST_IBACM_WAIT);
    let gid = ibacm::gid_of_name(node, deadline).inspect_err(|error| log::debug!("ibacm: {error}")).ok()??;
    name_for(request, gid, file.current().as_deref(), asked_at)
}

fn host_name<'a>(request: &Request<'a>) -> Option<&'a str> {
    request.node.filter(|_| !request.has(flag::NUMERIC_HOST))?.to_str().ok()
}

/// Prefers the GID's IP address, which every caller can use, to the GID itself.
fn name_for(request: &Request, gid: Gid, hosts: Option<&Hosts>, asked_at: Moment) -> Option<Name> {
    let family = request.hints.family;
    let takes_any = matches!(family, libc::AF_UNSPEC | AF_IB);
    let ip = hosts.and_then(|hosts| {
        hosts.addresses_of(gid).find(|ip| match ip {
            IpAddr::V4(_) => takes_any || family == libc::AF_INET,
            // The file has no place for a scope.
            IpAddr::V6(ip) => (takes_any || family == libc::AF_INET6) && !ip.is_unicast_link_local(),
        })
    });
    if ip.is_none() && !takes_any {
        return None;
    }
    let service = service_of(request)?;
    let address = SocketAddr::new(ip.unwrap_or(Ipv6Addr::from(gid.0).into()), service.address.port()).into();
    let name = request.name_from(nss::NssAddress { address, ..service }, asked_at);
    Some(if ip.is_some() { name } else { Name { address: SockAddr::to_ib(address, name.port_space), ..name } })
}

/// What getaddrinfo(3) makes of the service and hints. The plain cases need no call.
fn service_of(request: &Request) -> Option<nss::NssAddress> {
    let (service, hints) = (request.service.unwrap_or(c"0"), request.nss_hints().unwrap_or_default());
    let kind = match (hints.socket_type, hints.protocol) {
        (0 | libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Some((libc::SOCK_STREAM, libc::IPPROTO_TCP)),
        (0 | libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => Some((libc::SOCK_DGRAM, libc::IPPROTO_UDP)),
        _ => None,
    };
    match (kind, service.to_str().ok()?.parse()) {
        (Some((socket_type, protocol)), Ok(port)) => {
            Some(nss::NssAddress { address: SocketAddr::from(([0; 4], port)).into(), socket_type, protocol })
        }
        _ => nss::look_up(None, Some(service), Some(hints)).ok(),
    }
}
