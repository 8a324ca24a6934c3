//! The events that end entries early: a local port's, and rtnetlink's.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::RawFd;
use std::time::Duration;

use crate::caches::Caches;
use drivers::clock;
use drivers::port::Port;
use drivers::rtnetlink::{Change, Monitor};
use drivers::verbs::{PortEvents, SETTLE};
use wire::Gid;
use wire::Moment;

/// How long one check of the events vouches for the tables.
const TRUST: Duration = Duration::from_millis(900);
const MOST_NEIGHBOURS: usize = 1 << 15;

/// The descriptors outlive an idle helper, so events wait in them for the next one.
#[derive(Default)]
pub struct Watch {
    devices: Vec<PortEvents>,
    /// Ports whose devices a caller's thread is to open.
    wanted: Vec<Port>,
    /// Each device that has been opened, or when that last failed.
    tried: BTreeMap<String, Option<Moment>>,
    network: Option<Monitor>,
    neighbours: Neighbours,
    settles_at: Option<Moment>,
}

pub enum Listening {
    Yes,
    Cannot,
    /// The device is now among the wanted ones.
    NotYet,
}

impl Watch {
    /// Only a caller's thread may give librdmacm's context for the port. After a failure, it tries again in `retry`.
    pub fn listen_to(&mut self, port: &Port, context: Option<RawFd>, retry: Duration) -> Listening {
        let name = port.device.as_str();
        let state = |watch: &Self| match watch.tried.get(name) {
            _ if watch.devices.iter().any(|events| events.device() == name) => Listening::Yes,
            Some(&Some(failed_at)) if clock::now() < failed_at + retry => Listening::Cannot,
            _ => Listening::NotYet,
        };
        match (state(self), context) {
            (Listening::NotYet, Some(fd)) => {
                self.add_device(name, PortEvents::beside(name, fd).or_else(|_| PortEvents::open(name)))
            }
            (Listening::NotYet, None) if self.wanted.iter().all(|wanted| wanted.device != name) => {
                self.wanted.push(port.clone())
            }
            _ => {}
        }
        state(self)
    }

    pub fn wants_devices(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// Each with whether it is for the first time.
    pub fn wanted_devices(&self) -> Vec<(Port, bool)> {
        self.wanted.iter().map(|port| (port.clone(), !self.tried.contains_key(&port.device))).collect()
    }

    pub fn add_device(&mut self, name: &str, opened: io::Result<PortEvents>) {
        self.wanted.retain(|port| port.device != name);
        self.tried.insert(name.to_owned(), opened.is_err().then(clock::now));
        match opened {
            Ok(events) if self.devices.iter().all(|other| other.device() != name) => self.devices.push(events),
            Ok(_) => {}
            Err(error) => log::warn!("{name}: cannot listen for port events, so it is not cached: {error}"),
        }
    }

    /// Call before asking the kernel about an address.
    pub fn expect(&mut self, ip: IpAddr) -> io::Result<()> {
        let monitor = self.network.take().map_or_else(Monitor::open, Ok)?;
        self.network.insert(monitor).watch(ip)?;
        self.neighbours.0.entry(ip).or_insert(Neighbour::Awaited);
        Ok(())
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.devices.iter().map(PortEvents::fd).chain(self.network.iter().map(Monitor::fd))
    }

    /// Acts on every queued event, and vouches for the tables a while longer.
    pub fn check(&mut self, caches: &Caches) {
        let now = clock::now();
        let mut ports_changed = false;
        self.devices.retain(|events| {
            loop {
                match events.next_changed_port() {
                    Ok(None) => return true,
                    Ok(Some(n)) => {
                        ports_changed |= Port::named(events.device(), n).is_none_or(|port| port.technology.has_sa())
                    }
                    Err(_) => {
                        ports_changed = true;
                        return false;
                    }
                }
            }
        });
        if ports_changed {
            log::debug!("a local port changed: dropping all paths");
            self.settles_at = Some(now + SETTLE);
        }
        if ports_changed || self.settles_at.take_if(|at| now >= *at).is_some() {
            caches.note_port_change();
        }

        let mut addresses_changed = self.neighbours.0.len() > MOST_NEIGHBOURS;
        let neighbours = &mut self.neighbours;
        let drained = self.network.as_ref().map_or(Ok(()), |monitor| {
            monitor.drain(|change| match change {
                Change::Neighbour(ip, gid) => addresses_changed |= neighbours.hear(ip, gid),
                Change::Prefix(start, length) => addresses_changed |= neighbours.any_within(start, length),
                Change::Anything => addresses_changed = true,
            })
        });
        if drained.is_err() {
            self.stop_watching_network(caches);
        } else if addresses_changed {
            self.forget_addresses(caches);
        }
        caches.freshness.set_watched_until(now + TRUST);
    }

    /// Notes what the neighbour table said when a location was made, and the source that it has.
    pub fn rely_on(&mut self, caches: &Caches, ip: IpAddr, gid: Option<Gid>, source: Option<IpAddr>) {
        if source.is_some_and(|source| self.expect(source).is_err()) || self.neighbours.rely(ip, gid) {
            self.forget_addresses(caches);
        }
    }

    pub fn stop_watching_network(&mut self, caches: &Caches) {
        if self.network.take().is_some() {
            self.forget_addresses(caches);
        }
    }

    fn forget_addresses(&mut self, caches: &Caches) {
        log::debug!("the network changed: dropping names and addresses");
        self.neighbours.0.clear();
        caches.note_address_change();
    }
}

/// The addresses that locations rest on. Most neighbour messages only report a change of state,
/// and these tell them from the few that matter.
#[derive(Default)]
struct Neighbours(BTreeMap<IpAddr, Neighbour>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Neighbour {
    Awaited,
    /// The latest message since a lookup began.
    Heard(Option<Gid>),
    Relied(Option<Gid>),
    /// The address has different GIDs on different links.
    Several,
}

impl Neighbours {
    /// True if a location may now be wrong.
    fn hear(&mut self, ip: IpAddr, gid: Option<Gid>) -> bool {
        match self.0.get_mut(&ip) {
            None => false,
            Some(known @ (Neighbour::Awaited | Neighbour::Heard(_))) => {
                *known = Neighbour::Heard(gid);
                false
            }
            Some(known) => *known != Neighbour::Relied(gid),
        }
    }

    fn any_within(&self, start: IpAddr, length: u8) -> bool {
        let (first, last): (IpAddr, IpAddr) = match start {
            IpAddr::V4(ip) => {
                let rest = Ipv4Addr::from_bits(u32::MAX.unbounded_shr(length.into()));
                ((ip & !rest).into(), (ip | rest).into())
            }
            IpAddr::V6(ip) => {
                let rest = Ipv6Addr::from_bits(u128::MAX.unbounded_shr(length.into()));
                ((ip & !rest).into(), (ip | rest).into())
            }
        };
        self.0.range(first..=last).next().is_some()
    }

    /// True if the kernel's answer has been overtaken already.
    fn rely(&mut self, ip: IpAddr, gid: Option<Gid>) -> bool {
        let known = self.0.entry(ip).or_insert(Neighbour::Awaited);
        *known = match *known {
            Neighbour::Heard(heard) if heard != gid => return true,
            Neighbour::Relied(other) if other != gid => Neighbour::Several,
            Neighbour::Several => Neighbour::Several,
            _ => Neighbour::Relied(gid),
        };
        self.0.len() > MOST_NEIGHBOURS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
    const OLD: Option<Gid> = Some(Gid([1; 16]));
    const NEW: Option<Gid> = Some(Gid([2; 16]));

    fn awaiting() -> Neighbours {
        Neighbours([(IP, Neighbour::Awaited)].into())
    }

    #[test]
    fn only_a_different_gid_or_a_deletion_counts() {
        let mut neighbours = awaiting();
        assert!(!neighbours.hear(IP, OLD) && !neighbours.rely(IP, OLD) && !neighbours.hear(IP, OLD));
        assert!(neighbours.hear(IP, NEW) && neighbours.hear(IP, None));
    }

    #[test]
    fn a_route_counts_only_if_it_covers_an_address_in_use() {
        let covers = |start: &str, length| awaiting().any_within(start.parse().unwrap(), length);
        assert!(covers("192.0.2.200", 24) && covers("192.0.2.1", 32) && covers("0.0.0.0", 0));
        assert!(!covers("192.0.2.2", 32) && !covers("192.0.3.0", 24) && !covers("::", 0));
    }

    #[test]
    fn a_change_during_the_lookup_voids_it() {
        let mut neighbours = awaiting();
        assert!(!neighbours.hear(IP, NEW) && neighbours.rely(IP, OLD));
    }

    #[test]
    fn an_address_on_two_links_may_swap_between_their_gids() {
        let mut neighbours = awaiting();
        assert!(!neighbours.rely(IP, OLD) && !neighbours.rely(IP, NEW) && neighbours.hear(IP, NEW));
    }
}
