//! Which addresses need no turn at ARP: the kernel knows their neighbour, or they are not on IPoIB.
//!
//! Asking the kernel costs a good part of what resolving a known address does, so its answers are kept. They are
//! only advice. An address that is wrongly let through is resolved as stock would resolve it.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use drivers::clock;
use drivers::network_state::{NeighbourState, NetworkState};
use drivers::port::Port;
use drivers::table_memory::private_table;
use engine::arp::{InRange, Link, Neighbour, bulk_read_due};
use tables::{Table, hash};
use wire::{Gid, Moment, PKey, SockAddr, ip_words};
use zerocopy::transmute;

use super::cleared::{ClearedAddresses, Place, Span};
use super::freshness::Freshness;
use super::namespace::Namespace;
use super::ranges::Ranges;

/// After so many neighbours in a row have been found known, the kernel's table is read in bulk.
const BEFORE_BULK: usize = 8;

pub struct Neighbours {
    cleared: ClearedAddresses,
    /// By namespace and index: the port, the pkey if it is IPoIB, and when that was read.
    links: Table<'static, 2, 4>,
    found_known: AtomicUsize,
    ports_read_at: AtomicU64,
    has_no_sa: AtomicBool,
    ttl: Duration,
    pub ranges: Ranges,
}

impl Neighbours {
    pub fn new(ttl: Duration) -> io::Result<Self> {
        let (cleared, links) = (ClearedAddresses::new()?, private_table(&[32])?);
        let (found_known, ports_read_at, has_no_sa, ranges) = Default::default();
        Ok(Self { cleared, links, found_known, ports_read_at, has_no_sa, ttl, ranges })
    }

    /// Makes no system call.
    #[inline(always)]
    pub fn is_cleared(&self, freshness: &Freshness, source: &SockAddr, destination: &SockAddr) -> bool {
        let Some(ip) = destination.ip() else { return true };
        let (now, origin) = (clock::coarse(), origin(source, destination));
        let is_fresh = |at| self.is_fresh(freshness, at, now);
        self.cleared.has(Place::of(origin, ip, Span::Host), is_fresh)
            || self.cleared.has(Place::of(origin, ip, Span::Network), is_fresh)
            || self.has_no_sa.load(Relaxed) && is_fresh(Moment::load(&self.ports_read_at))
    }

    /// The neighbour that the kernel would have to ask for, if it is on IPoIB. `None` also where the kernel would
    /// refuse the address, or will not say.
    pub fn unknown(&self, freshness: &Freshness, source: &SockAddr, destination: &SockAddr) -> Option<Neighbour> {
        let ip = destination
            .ip()
            .filter(|_| destination.is_one_port() && !self.is_cleared(freshness, source, destination))?;
        if source.is_set() && source.family() != destination.family() {
            return None;
        }
        match self.ranges.find(origin(source, destination), ip) {
            Some(InRange::Known) => None,
            Some(InRange::Unknown(neighbour)) => Some(neighbour),
            None => self.ask_kernel(freshness, (source, destination), ip),
        }
    }

    fn ask_kernel(
        &self,
        freshness: &Freshness,
        (source, destination): (&SockAddr, &SockAddr),
        ip: IpAddr,
    ) -> Option<Neighbour> {
        let (now, origin) = (clock::now(), origin(source, destination));
        let is_fresh = |at| self.is_fresh(freshness, at, now);
        let clear =
            |ips: &[IpAddr], span| self.cleared.add(ips.iter().map(|&ip| Place::of(origin, ip, span)), is_fresh, now);
        let network = &mut NetworkState::open().ok()?;
        let route = network.route(source, destination).ok()?;
        if !route.is_to_peer {
            clear(&[ip], Span::Host);
            return None;
        }
        let Some(link) = self.link(freshness, network, route.link, now).filter(|_| route.gateway.is_none()) else {
            clear(&[ip], Span::Network);
            self.read_ports(freshness, now);
            return None;
        };
        let neighbour = Neighbour { ip, link };
        match network.neighbour(&neighbour) {
            Ok(NeighbourState::Solicited | NeighbourState::Unknown) => {
                self.found_known.store(0, Relaxed);
                return Some(neighbour);
            }
            Ok(NeighbourState::Known | NeighbourState::Permanent) => clear(&[ip], Span::Host),
            Err(_) => clear(&[ip], Span::Network),
        }
        let in_a_row = self.found_known.fetch_add(1, Relaxed) + 1;
        if let Some(most) = bulk_read_due(in_a_row, BEFORE_BULK) {
            let _ = network.known_beside(&neighbour, most, |ips| clear(ips, Span::Host));
        }
        None
    }

    fn link(&self, freshness: &Freshness, network: &mut NetworkState, index: u32, now: Moment) -> Option<Link> {
        let key = [Namespace::current().0, index.into()];
        if let Some([prefix, guid, pkey, _]) =
            self.links.get(&key).filter(|&[.., at]| self.is_fresh(freshness, Moment(at), now))
        {
            return (pkey != 0).then(|| Link { index, port: transmute!([prefix, guid]), pkey: PKey::new(pkey as u16) });
        }
        let link = network.link(index).ok()?.map(|found| found.link);
        let [prefix, guid] = transmute!(link.map_or(Gid::ZERO, |link| link.port));
        self.links.put(&key, &[prefix, guid, link.map_or(0, |link| link.pkey.0.get().into()), now.0]);
        // All that was found on it has expired too.
        self.found_known.store(0, Relaxed);
        link
    }

    /// On RoCE each peer may have a network of its own, so a host with no SA asks about none.
    fn read_ports(&self, freshness: &Freshness, now: Moment) {
        if !self.is_fresh(freshness, Moment::load(&self.ports_read_at), now) {
            self.has_no_sa.store(Port::with_sa().next().is_none(), Relaxed);
            now.store(&self.ports_read_at);
        }
    }

    #[inline(always)]
    fn is_fresh(&self, freshness: &Freshness, read_at: Moment, now: Moment) -> bool {
        freshness.holds(read_at) && now < read_at + self.ttl
    }
}

/// All that chooses the link, other than the address.
#[inline(always)]
pub fn origin(source: &SockAddr, destination: &SockAddr) -> u64 {
    let [high, low] = source.ip().map_or([0; 2], ip_words);
    hash(&[Namespace::current().0, high, low, destination.link_scope().unwrap_or(0).into()])
}
