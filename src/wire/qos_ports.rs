//! A site's promise of which port numbers its QoS policy names.

use std::fmt;
use std::str::FromStr;

use crate::port_range::{BadPortRange, PortRange};
use crate::{Class, PathKey, PathQuery, ServiceId};

/// A set of port numbers. The default is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QosPorts([PortRange; Self::MOST_RANGES]);

#[derive(Debug, thiserror::Error)]
pub enum BadQosPorts {
    #[error(transparent)]
    Range(#[from] BadPortRange),
    #[error("there are more than {} ports and ranges; join some into wider ranges", QosPorts::MOST_RANGES)]
    TooMany,
}

impl QosPorts {
    pub const MOST_RANGES: usize = 32;
    pub const WORDS: usize = Self::MOST_RANGES / 2;
    const UNUSED: PortRange = PortRange { first: 1, last: 0 };

    /// The least set that has all of these. If they are too many, the closest are joined.
    pub fn covering(mut ranges: Vec<PortRange>) -> Self {
        ranges.sort_by_key(|range| range.first);
        let gap = |pair: &[PortRange]| i32::from(pair[1].first) - i32::from(pair[0].last);
        while let Some((index, pair)) = ranges.windows(2).enumerate().min_by_key(|(_, pair)| gap(pair))
            && (gap(pair) <= 1 || ranges.len() > Self::MOST_RANGES)
        {
            let later = ranges.remove(index + 1);
            ranges[index].last = ranges[index].last.max(later.last);
        }
        Self(std::array::from_fn(|index| ranges.get(index).copied().unwrap_or(Self::UNUSED)))
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().flat_map(|range| range.numbers()).all(|port| self.has(port))
    }

    fn has(&self, port: u16) -> bool {
        self.0.iter().any(|range| range.numbers().contains(&port))
    }

    /// Whether the policy may treat this service apart. One that is no port number always may be.
    pub fn names(&self, service: ServiceId) -> bool {
        service.port().is_none_or(|port| self.has(port))
    }

    /// The key that this one shares with all other port numbers that are not named, in the same class.
    pub fn shared_key(&self, key: &PathKey) -> PathKey {
        let query = key.query();
        let is_apart = key.attachment.technology().paths_depend_on_service()
            || query.service.is_some_and(|service| self.names(service));
        if is_apart { *key } else { PathKey::new(PathQuery { service: None, ..query }, key.attachment) }
    }

    /// The same for the service's table, where all ways to state no class are one too. A whole table can be fetched under
    /// that key. It differs from the one for a fabric without QoS, which libraries use for any port number.
    pub fn served_key(&self, key: &PathKey) -> PathKey {
        let shared = self.shared_key(key);
        match shared.query() {
            query @ PathQuery { service: None, class: Class::Unstated | Class::Qos(0), .. } => {
                PathKey::new(PathQuery { class: Class::Traffic(0), ..query }, key.attachment)
            }
            _ => shared,
        }
    }

    pub fn to_words(self) -> [u64; Self::WORDS] {
        zerocopy::transmute!(self.0.map(|range| [range.first, range.last]))
    }

    pub fn from_words(words: [u64; Self::WORDS]) -> Self {
        let pairs: [[u16; 2]; Self::MOST_RANGES] = zerocopy::transmute!(words);
        Self(pairs.map(|[first, last]| PortRange { first, last }))
    }
}

impl Default for QosPorts {
    fn default() -> Self {
        Self([Self::UNUSED; Self::MOST_RANGES])
    }
}

impl FromStr for QosPorts {
    type Err = BadQosPorts;

    fn from_str(text: &str) -> Result<Self, BadQosPorts> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self::default());
        }
        let ranges = PortRange::items(text).iter().map(|item| item.parse()).collect::<Result<Vec<_>, _>>()?;
        if ranges.len() > Self::MOST_RANGES { Err(BadQosPorts::TooMany) } else { Ok(Self::covering(ranges)) }
    }
}

impl fmt::Display for QosPorts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let text =
            |&PortRange { first, last }| if first == last { first.to_string() } else { format!("{first}-{last}") };
        let ranges: Vec<_> = self.0.iter().filter(|&&range| range != Self::UNUSED).map(text).collect();
        out.write_str(&if ranges.is_empty() { "none".to_owned() } else { ranges.join(",") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Endpoints, PortSpace};

    fn key(service: ServiceId, class: Class) -> PathKey {
        PathKey::new(PathQuery { ends: Endpoints::default(), service: Some(service), class }, Default::default())
    }

    #[test]
    fn it_reads_as_people_type_it() {
        let read = |text: &str| text.parse::<QosPorts>().map(|ports| ports.to_string()).ok();
        assert_eq!(read("20049, 7000 - 7007 4420,7008,").unwrap(), "4420,7000-7008,20049");
        assert_eq!([read("None").unwrap().as_str()], ["none"]);
        assert_eq!(["", ",", "nfs", "70000", &"1,".repeat(33)].map(read), [const { None }; 5]);
    }

    #[test]
    fn too_many_ranges_are_joined_where_they_are_closest() {
        let ports =
            (0..33).map(|n| if n == 32 { 3102 } else { 100 * n }).map(|port| PortRange { first: port, last: port });
        let covering = QosPorts::covering(ports.collect());
        assert!(covering.to_string().ends_with(",3000,3100-3102"));
        assert_eq!(QosPorts::from_words(covering.to_words()), covering);
    }

    #[test]
    fn only_port_numbers_that_are_not_named_share_a_key_and_only_within_a_class() {
        let ports: QosPorts = "4420".parse().unwrap();
        let tcp = |port, class| key(ServiceId::of_port(PortSpace::TCP, port), class);
        let shared =
            [tcp(1, Class::Qos(0)), tcp(2, Class::Qos(0)), tcp(2, Class::Qos(32))].map(|key| ports.shared_key(&key));
        assert!(shared[0] == shared[1] && shared[1] != shared[2]);
        for apart in [tcp(4420, Class::Qos(0)), key(ServiceId((1 << 48).into()), Class::Qos(0))] {
            assert_eq!((ports.shared_key(&apart), ports.served_key(&apart)), (apart, apart));
        }
        let served = [tcp(1, Class::Qos(0)), tcp(2, Class::Traffic(0)), tcp(2, Class::Qos(0)).without_qos()]
            .map(|key| ports.served_key(&key));
        assert!(served == [served[0]; 3] && served[0] != served[0].without_qos());
    }
}
