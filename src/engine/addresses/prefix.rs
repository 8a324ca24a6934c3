//! The addresses that a route, a rule or a local address concerns.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// Any address in it will do.
    pub start: IpAddr,
    pub length: u8,
}

impl Prefix {
    pub fn addresses(self) -> RangeInclusive<IpAddr> {
        match self.start {
            IpAddr::V4(ip) => {
                let rest = Ipv4Addr::from_bits(u32::MAX.unbounded_shr(self.length.into()));
                (ip & !rest).into()..=(ip | rest).into()
            }
            IpAddr::V6(ip) => {
                let rest = Ipv6Addr::from_bits(u128::MAX.unbounded_shr(self.length.into()));
                (ip & !rest).into()..=(ip | rest).into()
            }
        }
    }
}
