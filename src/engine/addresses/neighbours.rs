//! Which changes to the network void cached locations.

use std::collections::BTreeMap;
use std::net::IpAddr;

use wire::Gid;

use super::prefix::Prefix;

/// With more than this, all are forgotten and we start again.
const MOST_NEIGHBOURS: usize = 1 << 15;

#[derive(Debug, PartialEq, Eq)]
pub enum NetworkChange {
    /// What the neighbour table now says of an address: an IPoIB port's GID, or nothing usable.
    Neighbour(IpAddr, Option<Gid>),
    /// A route or a local address changed, which concerns these addresses.
    Prefix(Prefix),
    /// An IPoIB link, a rule or a default route changed, or messages were lost.
    Anything,
}

/// The addresses that locations rest on. Most neighbour messages only report a change of state,
/// and these tell them from the few that matter.
#[derive(Default)]
pub struct Neighbours(BTreeMap<IpAddr, Neighbour>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Neighbour {
    /// A lookup has begun.
    Awaited,
    /// The latest message since a lookup began.
    Heard(Option<Gid>),
    /// A location rests on this.
    Relied(Option<Gid>),
    /// The address has different GIDs on different links.
    Several,
}

impl Neighbours {
    /// Call before asking the kernel about an address.
    pub fn expect(&mut self, ip: IpAddr) {
        self.0.entry(ip).or_insert(Neighbour::Awaited);
    }

    /// Call when all locations have been voided.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// True if a location may now be wrong.
    pub fn is_voided_by(&mut self, change: NetworkChange) -> bool {
        match change {
            NetworkChange::Neighbour(ip, gid) => self.hear(ip, gid),
            NetworkChange::Prefix(prefix) => self.0.range(prefix.addresses()).next().is_some(),
            NetworkChange::Anything => true,
        }
    }

    pub fn is_full(&self) -> bool {
        self.0.len() > MOST_NEIGHBOURS
    }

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

    /// Notes what the neighbour table said when a location was made. True if that is out of date already.
    pub fn rely(&mut self, ip: IpAddr, gid: Option<Gid>) -> bool {
        let known = self.0.entry(ip).or_insert(Neighbour::Awaited);
        *known = match *known {
            Neighbour::Heard(heard) if heard != gid => return true,
            Neighbour::Relied(other) if other != gid => Neighbour::Several,
            Neighbour::Several => Neighbour::Several,
            _ => Neighbour::Relied(gid),
        };
        false
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
    const OLD: Option<Gid> = Some(Gid([1; 16]));
    const NEW: Option<Gid> = Some(Gid([2; 16]));

    fn awaiting() -> Neighbours {
        let mut neighbours = Neighbours::default();
        neighbours.expect(IP);
        neighbours
    }

    #[test]
    fn only_a_different_gid_or_a_deletion_counts() {
        let mut neighbours = awaiting();
        assert!(!neighbours.hear(IP, OLD) && !neighbours.rely(IP, OLD) && !neighbours.hear(IP, OLD));
        assert!(neighbours.hear(IP, NEW) && neighbours.hear(IP, None));
    }

    #[test]
    fn a_route_counts_only_if_it_covers_an_address_in_use() {
        let covers = |start: &str, length| {
            awaiting().is_voided_by(NetworkChange::Prefix(Prefix { start: start.parse().unwrap(), length }))
        };
        assert!(covers("192.0.2.200", 24) && covers("192.0.2.1", 32) && covers("0.0.0.0", 0));
        assert!(!covers("192.0.2.2", 32) && !covers("192.0.3.0", 24) && !covers("::", 0));
    }

    #[test]
    fn an_ipv6_prefix_covers_its_own_addresses() {
        let mut neighbours = Neighbours::default();
        neighbours.expect("fd00::1:5".parse().unwrap());
        let mut covers = |start: &str, length| {
            neighbours.is_voided_by(NetworkChange::Prefix(Prefix { start: start.parse().unwrap(), length }))
        };
        assert!(covers("fd00::1:ffff", 112) && covers("fd00::1:0", 112));
        assert!(!covers("fd00::2:0", 112) && !covers("fd00::", 112));
    }

    #[test]
    fn a_cleared_address_no_longer_counts_and_too_many_are_noticed() {
        let mut neighbours = awaiting();
        neighbours.rely(IP, OLD);
        assert!(neighbours.is_voided_by(NetworkChange::Neighbour(IP, NEW)));
        neighbours.clear();
        assert!(
            !neighbours.is_voided_by(NetworkChange::Neighbour(IP, NEW))
                && neighbours.is_voided_by(NetworkChange::Anything)
        );
        for bits in 0..=1 << 15 {
            assert!(!neighbours.is_full());
            neighbours.expect(Ipv4Addr::from_bits(bits).into());
        }
        assert!(neighbours.is_full());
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
