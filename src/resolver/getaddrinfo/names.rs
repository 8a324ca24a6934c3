//! Names that ibacm's hosts file, or ibacm itself, knows.

use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crate::{Name, Request, flag};
use drivers::clock;
use drivers::hosts_file::Hosts;
use drivers::ibacm;
use drivers::settings::Settings;
use drivers::sys::nss;
use wire::Moment;
use wire::{AF_IB, Gid, SockAddr};

/// Even a caller that waits for no route needs its name.
const LEAST_IBACM_WAIT: Duration = Duration::from_millis(100);

/// The file's inode, size and change time, if it exists.
type Version = Option<[i64; 4]>;

pub struct HostsFile {
    /// `None` if the site uses none.
    path: Option<PathBuf>,
    loaded: Mutex<Option<(Version, Arc<Hosts>)>>,
}

impl HostsFile {
    pub fn new(settings: &Settings) -> Self {
        Self { path: settings.addr_preload.then(|| settings.addr_data_file.clone()), loaded: Mutex::default() }
    }

    pub fn current(&self) -> Option<Arc<Hosts>> {
        let path = self.path.as_ref()?;
        let version = fs::metadata(path).ok().map(|m| [m.ino() as i64, m.len() as i64, m.ctime(), m.ctime_nsec()]);
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if loaded.as_ref().is_none_or(|(known, _)| *known != version) {
            let (hosts, problems) = Hosts::load(path);
            problems.iter().for_each(|problem| log::warn!("{problem}"));
            *loaded = Some((version, Arc::new(hosts)));
        }
        loaded.as_ref().map(|(_, hosts)| hosts.clone())
    }

    pub fn name_from_file(&self, request: &Request) -> Option<Name> {
        let (node, asked_at) = (host_name(request)?, clock::now());
        let hosts = self.current()?;
        name_for(request, hosts.gid_of_name(node)?, Some(&hosts), asked_at)
    }

    /// For a name that getaddrinfo(3) does not know.
    pub fn name_from_ibacm(&self, request: &Request, wait: Duration) -> Option<Name> {
        let (node, asked_at) = (host_name(request).filter(|_| ibacm::is_offered())?, clock::now());
        let deadline = asked_at + wait.max(LEAST_IBACM_WAIT);
        let gid = ibacm::gid_of_name(node, deadline).inspect_err(|error| log::debug!("ibacm: {error}")).ok()??;
        name_for(request, gid, self.current().as_deref(), asked_at)
    }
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
