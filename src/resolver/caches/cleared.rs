//! The addresses that have been found to need no turn at ARP. A fabric's are mostly consecutive, so one entry has a bit
//! for each of 64.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use drivers::table_memory::private_table;
use tables::{Table, hash};
use wire::{Moment, ip_words};

/// How much of an address is cleared.
#[derive(Clone, Copy)]
pub enum Span {
    Host,
    /// All that share its first 24 bits, or 64 in IPv6.
    Network,
}

/// An entry's key, and an address's bit in it.
#[derive(Clone, Copy)]
pub struct Place(u64, u64);

impl Place {
    /// `origin` stands for all that chooses the link, other than the address.
    #[inline(always)]
    pub fn of(origin: u64, ip: IpAddr, span: Span) -> Self {
        let [high, low] = ip_words(ip);
        let low = match (span, ip) {
            (Span::Host, _) => low,
            (Span::Network, IpAddr::V4(_)) => low >> 8,
            (Span::Network, IpAddr::V6(_)) => 0,
        };
        Self(hash(&[origin, high, low / 64, span as u64]), 1 << (low % 64))
    }
}

/// Each entry has when the first of its addresses was cleared, and their bits.
pub struct ClearedAddresses(Table<'static, 1, 2>);

impl ClearedAddresses {
    pub fn new() -> io::Result<Self> {
        private_table(&[1 << 7, 1 << 11, 1 << 14]).map(Self)
    }

    #[inline(always)]
    pub fn has(&self, Place(key, bit): Place, is_fresh: impl Fn(Moment) -> bool) -> bool {
        self.0.get(&[key]).is_some_and(|[at, bits]| bits & bit != 0 && is_fresh(Moment(at)))
    }

    /// Of two threads that add to one entry, one's addresses may be lost. The kernel is then asked again.
    pub fn add(&self, places: impl IntoIterator<Item = Place>, is_fresh: impl Fn(Moment) -> bool, now: Moment) {
        let mut entries = BTreeMap::<u64, u64>::new();
        for Place(key, bit) in places {
            *entries.entry(key).or_default() |= bit;
        }
        for (key, new) in entries {
            let [at, old] = self.0.get(&[key]).filter(|&[at, _]| is_fresh(Moment(at))).unwrap_or([now.0, 0]);
            self.0.put(&[key], &[at.min(now.0), old | new]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(ip: &str, span: Span) -> Place {
        Place::of(1, ip.parse().unwrap(), span)
    }

    #[test]
    fn an_address_or_a_network_is_cleared_and_not_the_next() {
        let cleared = ClearedAddresses::new().unwrap();
        cleared.add([place("192.0.2.9", Span::Host), place("198.51.100.9", Span::Network)], |_| true, Moment(1));
        let has = |ip, span| cleared.has(place(ip, span), |_| true);
        assert_eq!(["192.0.2.9", "192.0.2.8", "192.0.2.73"].map(|ip| has(ip, Span::Host)), [true, false, false]);
        assert_eq!(
            ["198.51.100.200", "198.51.101.9", "192.0.2.9"].map(|ip| has(ip, Span::Network)),
            [true, false, false]
        );
    }

    #[test]
    fn clearing_an_address_never_renews_the_others_in_its_entry() {
        let (cleared, places) =
            (ClearedAddresses::new().unwrap(), ["::1", "::2", "::3"].map(|ip| place(ip, Span::Host)));
        let since = |oldest| move |at| at >= Moment(oldest);
        cleared.add([places[0]], since(1), Moment(1));
        cleared.add([places[1]], since(1), Moment(2));
        assert_eq!(places.map(|place| cleared.has(place, since(1))), [true, true, false]);
        cleared.add([places[2]], since(2), Moment(3));
        assert_eq!(places.map(|place| cleared.has(place, since(2))), [false, false, true]);
    }
}
