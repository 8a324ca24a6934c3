//! A port number or a range of them, as people write it.

use std::ops::RangeInclusive;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a port from 0 to 65535, or a range such as 7000-7007")]
pub struct BadPortRange(String);

impl PortRange {
    /// The items of a list such as `4420, 7000 - 7007`. There is at least one, which may be empty.
    pub fn items(list: &str) -> Vec<String> {
        let joined = list.split('-').map(str::trim).collect::<Vec<_>>().join("-");
        let items: Vec<_> = joined
            .split(|c: char| c == ',' || c.is_whitespace())
            .filter(|item| !item.is_empty())
            .map(str::to_owned)
            .collect();
        if items.is_empty() { vec![String::new()] } else { items }
    }

    pub fn numbers(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }
}

impl FromStr for PortRange {
    type Err = BadPortRange;

    fn from_str(text: &str) -> Result<Self, BadPortRange> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.parse(), last.parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(Self { first, last }),
            _ => Err(BadPortRange(text.chars().take(40).collect())),
        }
    }
}
