//! The events that end entries early: a local port's, and rtnetlink's.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use super::Resolver;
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
    network: Option<Monitor>,
    neighbours: Neighbours,
    settles_at: Option<Moment>,
}

impl Watch {
    pub fn add_device(&mut self, name: &str) -> bool {
        self.devices.iter().any(|events| events.device() == name)
            || PortEvents::open(name)
                .map(|events| self.devices.push(events))
                .inspect_err(|error| log::warn!("{name}: cannot listen for port events, so it is not cached: {error}"))
                .is_ok()
    }

    /// Call before asking the kernel about an address.
    pub fn expect(&mut self, ip: IpAddr) -> io::Result<()> {
        if self.network.is_none() {
            self.network = Some(Monitor::open()?);
        }
        self.neighbours.0.entry(ip).or_insert(Neighbour::Awaited);
        Ok(())
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.devices.iter().map(PortEvents::fd).chain(self.network.iter().map(Monitor::fd))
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

impl Resolver {
    /// Acts on every queued event, and vouches for the tables a while longer.
    pub(super) fn check_events(&self, watch: &mut Watch) {
        let now = clock::now();
        let mut ports_changed = false;
        watch.devices.retain(|events| {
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
            watch.settles_at = Some(now + SETTLE);
        }
        if ports_changed || watch.settles_at.take_if(|at| now >= *at).is_some() {
            self.note_port_change();
        }

        let mut addresses_changed = watch.neighbours.0.len() > MOST_NEIGHBOURS;
        let drained = watch.network.as_ref().map_or(Ok(()), |monitor| {
            monitor.drain(|change| match change {
                Change::Neighbour(ip, gid) => addresses_changed |= watch.neighbours.hear(ip, gid),
                Change::Anything => addresses_changed = true,
            })
        });
        if drained.is_err() {
            self.stop_watching_network(watch);
        } else if addresses_changed {
            self.forget_addresses(watch);
        }
        self.freshness.set_watched_until(now + TRUST);
    }

    /// Notes what the neighbour table said when a location was made.
    pub(super) fn rely_on_neighbour(&self, watch: &mut Watch, ip: IpAddr, gid: Option<Gid>) {
        if watch.neighbours.rely(ip, gid) {
            self.forget_addresses(watch);
        }
    }

    pub(super) fn stop_watching_network(&self, watch: &mut Watch) {
        if watch.network.take().is_some() {
            self.forget_addresses(watch);
        }
    }

    fn forget_addresses(&self, watch: &mut Watch) {
        log::debug!("the network changed: dropping names and addresses");
        watch.neighbours.0.clear();
        self.addresses_changed();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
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
