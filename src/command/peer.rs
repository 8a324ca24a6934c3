//! Peers as they are written on the command line, and the options that say how to reach them.

use std::cell::OnceCell;
use std::ffi::CString;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, Result, anyhow, ensure};
use drivers::port::Port;
use resolver::{Hints, Request, Resolver, Source, flag, qp_type};
use wire::{AF_IB, PKey, PortRange, PortSpace, SockAddr, Target};

use crate::diagnosis::NOT_ONE_PORT;
use crate::fault::Fault;

#[derive(clap::Args, Clone, Default)]
pub struct Options {
    /// Start from this local address, name or GID [default: the kernel's choice]
    #[arg(short, long, value_name = "ADDRESS")]
    source: Option<String>,
    /// The port number, for hosts written without one. It can matter under QoS. `warm` takes several, such as 4420,7000-7007
    #[arg(short, long, default_value = "0", value_parser = Ports::parse)]
    port: Ports,
    /// The type of service that the program sets, from 0 to 255. It applies to IPv4 only
    #[arg(long, default_value_t = 0, value_parser = number::<u8>)]
    tos: u8,
    /// Read IPv6 text as a GID. fe80:: text with no %interface always is
    #[arg(long)]
    gid: bool,
    /// The partition, for a GID [default: 0xffff]
    #[arg(long, value_parser = number::<u16>)]
    pkey: Option<u16>,
    /// Resolve for datagrams (RDMA_PS_UDP) instead of connections
    #[arg(long)]
    datagram: bool,
    /// Whether a port is in the partition. Finding out reads many files, and `warm` has many hosts.
    #[arg(skip)]
    is_member: OnceCell<bool>,
}

fn number<T: TryFrom<u64>>(text: &str) -> Result<T> {
    let text = text.to_ascii_lowercase();
    let value = text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
    let value = value.ok().context("expected a number, with 0x before it if it is in hex")?;
    T::try_from(value).map_err(|_| anyhow!("{value} is too large"))
}

/// getaddrinfo would wrap a large number around.
fn port_or_service(text: &str) -> Result<String> {
    let is_valid = text.contains(char::is_alphabetic) || text.parse::<u16>().is_ok();
    ensure!(is_valid, "{text:?} is not a port from 0 to 65535");
    Ok(text.to_owned())
}

/// Numbers and service names, each once. There is at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Ports(Vec<String>);

impl Default for Ports {
    fn default() -> Self {
        Self(vec!["0".to_owned()])
    }
}

impl Ports {
    const MOST: usize = 1024;

    fn parse(text: &str) -> Result<Self> {
        let mut ports = Vec::new();
        for item in PortRange::items(text) {
            let named: Vec<String> = match item.contains(char::is_alphabetic) {
                true => vec![item],
                false => {
                    item.parse::<PortRange>()?.numbers().take(Self::MOST + 1).map(|port| port.to_string()).collect()
                }
            };
            for port in named {
                if !ports.contains(&port) {
                    ports.push(port);
                }
            }
            ensure!(ports.len() <= Self::MOST, "there are more than {} ports", Self::MOST);
        }
        Ok(Self(ports))
    }
}

/// Splits `host:port` or `[host]:port`. Bare IPv6 text has no port.
pub fn split(text: &str) -> (&str, Option<&str>) {
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    match (bracketed, text.split_once(':')) {
        (Some((host, "")), _) => (host, None),
        (Some((host, rest)), _) if rest.starts_with(':') => (host, Some(&rest[1..])),
        (_, Some((host, port))) if !port.contains(':') => (host, Some(port)),
        _ => (text, None),
    }
}

/// The suffix follows the host's own name. One that begins with a dot takes its domain's place.
pub fn with_suffix(peer: &str, suffix: &str) -> String {
    let (host, _) = split(peer);
    if host.contains(':') || host.parse::<IpAddr>().is_ok() || !peer.starts_with(host) {
        return peer.to_owned();
    }
    let (name, domain) = host.split_at(host.find('.').unwrap_or(host.len()));
    let suffix = if name.ends_with(suffix) { "" } else { suffix };
    [name, suffix, if suffix.contains('.') { "" } else { domain }, &peer[host.len()..]].concat()
}

impl Options {
    pub fn source(&self, resolver: &'static Resolver) -> Result<SockAddr> {
        let Some(text) = &self.source else { return Ok(SockAddr::default()) };
        Ok(self.address(resolver, text, "0").with_context(|| format!("source {text:?}"))?.0)
    }

    /// The connection that a program would make to this peer, and who knew its name.
    pub fn target(&self, resolver: &'static Resolver, source: SockAddr, peer: &str) -> Result<(Target, Source)> {
        let (host, port) = split(peer);
        let (destination, named_by) = self.address(resolver, host, port.unwrap_or(&self.port.0[0]))?;
        ensure!(
            destination.is_one_port(),
            Fault::new("it is a wildcard, loopback or multicast address, which has no path", NOT_ONE_PORT)
        );
        ensure!(
            !source.is_set() || source.family() == destination.family(),
            "the host and --source must both be IPv4, both IPv6 or both GIDs"
        );
        ensure!(self.tos == 0 || destination.family() == libc::AF_INET, "the kernel uses a ToS only with IPv4");
        ensure!(
            self.pkey.is_none() || destination.gid().is_some(),
            "--pkey needs a GID; an IP address has its interface's"
        );
        if let Some(pkey) = self.pkey.map(PKey::new) {
            let look = || Port::with_sa().any(|port| port.pkeys().any(|own| own.same_partition(pkey)));
            ensure!(*self.is_member.get_or_init(look), "no port of this host is in partition {pkey}");
        }
        Ok((Target::new(source, destination, self.space(), self.tos), named_by))
    }

    pub fn port_count(&self) -> usize {
        self.port.0.len()
    }

    /// The same for each of the ports, unless the peer is written with its own.
    pub fn targets(&self, resolver: &'static Resolver, source: SockAddr, peer: &str) -> Result<Vec<Target>> {
        let ((first, _), (host, own_port)) = (self.target(resolver, source, peer)?, split(peer));
        let others = self.port.0[1..].iter().filter(|_| own_port.is_none()).map(|port| {
            let destination = match port.parse() {
                Ok(number) => first.destination.with_port(first.space, number),
                Err(_) => self.address(resolver, host, port)?.0,
            };
            Ok(Target::new(source, destination, first.space, first.tos))
        });
        [Ok(first)].into_iter().chain(others).collect()
    }

    fn space(&self) -> PortSpace {
        if self.datagram { PortSpace::UDP } else { PortSpace::TCP }
    }

    fn address(&self, resolver: &'static Resolver, host: &str, port: &str) -> Result<(SockAddr, Source)> {
        let port = port_or_service(port)?;
        let is_gid = self.gid || host.parse().is_ok_and(|ip: Ipv6Addr| ip.is_unicast_link_local());
        ensure!(!is_gid || host.parse::<Ipv6Addr>().is_ok(), "{host:?} is not a GID, such as fe80::2:c903:0:1");
        let (flags, family) = if is_gid { (flag::FAMILY | flag::NUMERIC_HOST, AF_IB) } else { (0, libc::AF_UNSPEC) };
        let qp_type = if self.datagram { qp_type::UD } else { qp_type::RC };
        let hints = Hints { given: true, flags, family, qp_type, port_space: self.space(), ..Hints::default() };
        let (node, service) = (CString::new(host)?, CString::new(port)?);
        let request = Request { node: Some(&node), service: Some(&service), hints };
        let (name, named_by) = resolver.getaddrinfo().name(&request).map_err(|error| anyhow!("{error}"))?;
        let address = match name.address.gid().zip(self.pkey) {
            Some((gid, pkey)) => SockAddr::ib(gid, PKey::new(pkey)).with_port_in(self.space(), name.address.port()),
            None => name.address,
        };
        Ok((address, named_by))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suffix_goes_on_names_only_and_once() {
        let hosts = ["n1", "n1.example:7471", "n1-ib", "192.0.2.1", "fe80::1"];
        assert_eq!(
            hosts.map(|host| with_suffix(host, "-ib")),
            ["n1-ib", "n1-ib.example:7471", "n1-ib", "192.0.2.1", "fe80::1"]
        );
        assert_eq!(with_suffix("n1.example", ".ib.example"), "n1.ib.example");
    }

    #[test]
    fn ports_come_in_lists_and_ranges() {
        let parse = |text| Ports::parse(text).map(|ports| ports.0.join(" ")).map_err(|error| error.to_string());
        assert_eq!(parse("7000-7002, ftp-data,7001,").unwrap(), "7000 7001 7002 ftp-data");
        assert_eq!(parse("1-65535").unwrap_err(), "there are more than 1024 ports");
        for bad in ["", "70000", "9-7", "1-", "-1"] {
            assert!(parse(bad).unwrap_err().contains("is not a port"), "{bad}");
        }
    }

    #[test]
    fn ports_are_told_from_ipv6_text() {
        assert_eq!(split("node1:7471"), ("node1", Some("7471")));
        assert_eq!(split("fe80::2:c903:0:2"), ("fe80::2:c903:0:2", None));
        assert_eq!(split("[fe80::1%ib0]:80"), ("fe80::1%ib0", Some("80")));
        assert_eq!(split("[fd00::1]"), ("fd00::1", None));
    }
}
