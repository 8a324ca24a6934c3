//! What the kernel would say of a whole range of addresses, so that it need not be asked about each of a cold job's.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::interface::{Link, Neighbour};
use crate::addresses::{NetworkChange, Prefix};

/// Consecutive addresses that no route or rule tells apart, so that all are on one link.
pub struct AddressRange {
    addresses: RangeInclusive<IpAddr>,
    link: Link,
    known: BTreeSet<IpAddr>,
}

/// What a range says of an address that it has. It does not know whether the kernel is already asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InRange {
    Known,
    Unknown(Neighbour),
}

impl AddressRange {
    /// The widest around this neighbour. `prefixes` are the destinations of all routes and rules.
    pub fn around(neighbour: Neighbour, prefixes: &[Prefix], mut known: BTreeSet<IpAddr>) -> Self {
        let Neighbour { ip, link } = neighbour;
        let (mut first, mut last) = Prefix { start: ip, length: 0 }.addresses().into_inner();
        for (start, end) in prefixes.iter().map(|prefix| prefix.addresses().into_inner()) {
            if end < ip {
                first = first.max(plus(end, 1));
            } else if ip < start {
                last = last.min(plus(start, -1));
            } else {
                (first, last) = (first.max(start), last.min(end));
            }
        }
        known.retain(|ip| (first..=last).contains(ip));
        Self { addresses: first..=last, link, known }
    }

    /// `None` if the address is outside it.
    pub fn find(&self, ip: IpAddr) -> Option<InRange> {
        let unknown = InRange::Unknown(Neighbour { ip, link: self.link });
        self.addresses.contains(&ip).then(|| if self.known.contains(&ip) { InRange::Known } else { unknown })
    }

    /// Follows a change. False if the range no longer holds.
    pub fn survives(&mut self, change: &NetworkChange) -> bool {
        match *change {
            NetworkChange::Neighbour(ip, Some(_)) if self.addresses.contains(&ip) => drop(self.known.insert(ip)),
            NetworkChange::Neighbour(ip, _) => drop(self.known.remove(&ip)),
            NetworkChange::Prefix(_) | NetworkChange::Anything => return false,
        }
        true
    }
}

/// It stops at the ends of the address's family.
fn plus(ip: IpAddr, step: i32) -> IpAddr {
    match ip {
        IpAddr::V4(ip) => IpAddr::V4(ip.to_bits().saturating_add_signed(step).into()),
        IpAddr::V6(ip) => IpAddr::V6(ip.to_bits().saturating_add_signed(step.into()).into()),
    }
}

#[cfg(test)]
mod tests {
    use wire::{Gid, PKey};

    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn around(address: &str, prefixes: &[(&str, u8)], known: &[&str]) -> AddressRange {
        let link = Link { index: 2, port: Gid::ZERO, pkey: PKey::new(0xffff) };
        let prefixes: Vec<_> = prefixes.iter().map(|&(start, length)| Prefix { start: ip(start), length }).collect();
        AddressRange::around(Neighbour { ip: ip(address), link }, &prefixes, known.iter().copied().map(ip).collect())
    }

    #[test]
    fn a_range_ends_where_any_prefix_begins_or_ends() {
        let routes = [("0.0.0.0", 0), ("10.1.0.0", 16), ("10.1.0.7", 32), ("10.1.2.32", 28), ("10.2.0.0", 16)];
        for (address, first, last) in [
            ("10.1.0.6", "10.1.0.0", "10.1.0.6"),
            ("10.1.0.8", "10.1.0.8", "10.1.2.31"),
            ("10.1.2.40", "10.1.2.32", "10.1.2.47"),
            ("10.1.9.9", "10.1.2.48", "10.1.255.255"),
        ] {
            assert_eq!(around(address, &routes, &[]).addresses, ip(first)..=ip(last));
        }
        let range = around("fd00::9", &[("fd00::", 64), ("fd00::1", 128)], &[]);
        assert_eq!(range.addresses, ip("fd00::2")..=ip("fd00::ffff:ffff:ffff:ffff"));
    }

    #[test]
    fn it_follows_neighbours_and_does_not_outlast_a_change_of_routes() {
        let mut range = around("10.1.0.9", &[("10.1.0.0", 16)], &["10.1.0.5"]);
        let are_unknown = |range: &AddressRange| {
            ["10.1.0.5", "10.1.0.6"].map(|text| matches!(range.find(ip(text)), Some(InRange::Unknown(_))))
        };
        assert_eq!((are_unknown(&range), range.find(ip("10.2.0.1"))), ([false, true], None));
        assert!(range.survives(&NetworkChange::Neighbour(ip("10.1.0.5"), None)));
        assert!(range.survives(&NetworkChange::Neighbour(ip("10.1.0.6"), Some(Gid::ZERO))));
        assert_eq!(are_unknown(&range), [true, false]);
        assert!(!range.survives(&NetworkChange::Prefix(Prefix { start: ip("10.1.0.0"), length: 24 })));
        assert!(!range.survives(&NetworkChange::Anything));
    }
}
