//! Host lists as Slurm, pdsh and ClusterShell write them: `rack[1-2]n[001-032/2,040],login1!rack1n003`.

use std::collections::BTreeMap;

use drivers::text_file::quoted;
use indexmap::IndexSet;

/// What a user's table holds.
const MOST_HOSTS: usize = 65_536;
/// DNS's limit, and room for a port.
const LONGEST_NAME: usize = 253 + 8;
/// Ranges that repeat themselves add no host, but take time.
const MOST_STEPS: usize = 1 << 19;

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error("{} is not a host list, such as node[001-512]", quoted(.0))]
    Malformed(String),
    #[error("{0}")]
    Meaningless(String),
    #[error("there are more than {MOST_HOSTS} hosts")]
    TooManyHosts,
    #[error("a host's name is longer than 253 bytes")]
    TooLong,
    #[error("the ranges and exclusions cover more than {MOST_STEPS} names")]
    TooMuchWork,
}

impl ListError {
    /// If so, nothing that follows is read.
    pub fn is_past_a_limit(&self) -> bool {
        !matches!(self, Self::Malformed(_) | Self::Meaningless(_))
    }
}

/// Each host once, in order.
#[derive(Default)]
pub struct HostSet {
    pub hosts: IndexSet<String>,
    steps: usize,
}

impl HostSet {
    pub fn add(&mut self, list: &str) -> Result<(), ListError> {
        let listed = self.evaluate(list)?;
        self.hosts.extend(listed);
        if self.hosts.len() > MOST_HOSTS { Err(ListError::TooManyHosts) } else { Ok(()) }
    }

    pub fn exclude(&mut self, list: &str) -> Result<(), ListError> {
        let listed = self.evaluate(list)?;
        self.spend(self.hosts.len())?;
        self.hosts.retain(|host| !listed.contains(host));
        Ok(())
    }

    /// Operators apply from left to right.
    fn evaluate(&mut self, list: &str) -> Result<IndexSet<String>, ListError> {
        let (mut hosts, mut operator) = (IndexSet::new(), ',');
        for piece in list.split_inclusive(outside_brackets(",!&^")) {
            let lifetime = piece.trim_end_matches([',', '!', '&', '^']);
            let names = self.expand(lifetime.trim())?;
            if operator != ',' {
                self.spend(hosts.len())?;
            }
            match operator {
                '!' => hosts = &hosts - &names,
                '&' => hosts = &hosts & &names,
                '^' => hosts = &hosts ^ &names,
                _ => hosts.extend(names),
            }
            if hosts.len() > MOST_HOSTS {
                return Err(ListError::TooManyHosts);
            }
            operator = piece.chars().next_back().unwrap_or(',');
        }
        Ok(hosts)
    }

    fn expand(&mut self, lifetime: &str) -> Result<IndexSet<String>, ListError> {
        let malformed = || ListError::Malformed(lifetime.to_owned());
        if lifetime.starts_with('@') {
            let cause = format!("{} is a ClusterShell group; expand it with `nodeset -f`", quoted(lifetime));
            return Err(ListError::Meaningless(cause));
        }
        let (mut parts, mut rest, mut count, mut length) = (Vec::new(), lifetime, 1usize, 0);
        while let Some((text, after)) = rest.split_once('[').filter(|_| bracketed_address(lifetime).is_none()) {
            let (ranges, after) = after.split_once(']').ok_or_else(malformed)?;
            let ranges: Vec<_> =
                ranges.split(',').map(NumberRange::parse).collect::<Option<_>>().ok_or_else(malformed)?;
            count = count.saturating_mul(ranges.iter().map(NumberRange::count).sum());
            length += text.len() + ranges.iter().map(NumberRange::longest).max().unwrap_or(0);
            if length > LONGEST_NAME {
                return Err(ListError::TooLong);
            }
            parts.push((text, ranges));
            rest = after;
        }
        if length + rest.len() > LONGEST_NAME {
            return Err(ListError::TooLong);
        } else if count > MOST_HOSTS {
            return Err(ListError::TooManyHosts);
        }
        let mut texts = parts.iter().map(|(text, _)| *text).chain([rest]);
        if bracketed_address(lifetime).is_none() && texts.any(|text| text.contains([']', ' ', '\t'])) {
            return Err(malformed());
        }
        let mut names = vec![String::new()];
        for (text, ranges) in &parts {
            let numbers: Vec<_> = ranges.iter().flat_map(NumberRange::numbers).collect();
            self.spend(names.len() * numbers.len())?;
            names = names
                .iter()
                .flat_map(|name| numbers.iter().map(move |number| [name, *text, number].concat()))
                .collect();
        }
        Ok(names.into_iter().map(|name| name + rest).filter(|name| !name.is_empty()).collect())
    }

    fn spend(&mut self, steps: usize) -> Result<(), ListError> {
        self.steps += steps;
        if self.steps > MOST_STEPS { Err(ListError::TooMuchWork) } else { Ok(()) }
    }
}

/// A pattern for `split` and `find`, which call it once for each character in turn.
pub fn outside_brackets(wanted: &str) -> impl FnMut(char) -> bool {
    let mut is_inside = false;
    move |c| {
        is_inside = c == '[' || is_inside && c != ']';
        !is_inside && wanted.contains(c)
    }
}

/// The IPv6 text in `[fd00::1]` or `[fd00::1]:7471`.
pub fn bracketed_address(item: &str) -> Option<&str> {
    Some(item.strip_prefix('[')?.split_once(']')?.0).filter(|inside| inside.contains(':'))
}

struct NumberRange {
    low: u32,
    high: u32,
    step: usize,
    /// The lower bound's digits set the padding.
    width: usize,
}

impl NumberRange {
    fn parse(text: &str) -> Option<Self> {
        let (bounds, step) = text.split_once('/').unwrap_or((text, "1"));
        let (low, high) = bounds.split_once('-').unwrap_or((bounds, bounds));
        let (width, step) = (low.trim().len(), step.trim().parse().ok()?);
        let range = Self { low: low.trim().parse().ok()?, high: high.trim().parse().ok()?, step, width };
        (range.low <= range.high && step != 0).then_some(range)
    }

    fn count(&self) -> usize {
        (self.high - self.low) as usize / self.step + 1
    }

    fn longest(&self) -> usize {
        self.width.max(self.high.to_string().len())
    }

    fn numbers(&self) -> impl Iterator<Item = String> {
        (self.low..=self.high).step_by(self.step).map(|number| format!("{number:0width$}", width = self.width))
    }
}

/// Writes hosts as a list, folding each name's last number.
pub fn fold<'a>(hosts: impl Iterator<Item = &'a str>) -> String {
    let mut families = BTreeMap::<_, Vec<(usize, &str)>>::new();
    for host in hosts {
        let end = host.trim_end_matches(|c: char| !c.is_ascii_digit()).len();
        let start = host[..end].trim_end_matches(|c: char| c.is_ascii_digit()).len();
        let (start, end) = if host.contains(':') { (0, 0) } else { (start, end) };
        families.entry((&host[..start], &host[end..])).or_default().push((end - start, &host[start..end]));
    }
    let follows = |&(width, a): &(usize, &str), &(_, b): &(usize, &str)| {
        a.parse::<u32>().is_ok_and(|a| format!("{:0width$}", u64::from(a) + 1) == b)
    };
    let family = |((before, after), mut numbers): (_, Vec<(usize, &str)>)| {
        numbers.sort_unstable();
        let runs = numbers.chunk_by(follows).map(|run| match run {
            [(_, first), .., (_, last)] => format!("{first}-{last}"),
            _ => run[0].1.to_owned(),
        });
        let runs = runs.collect::<Vec<_>>().join(",");
        if numbers.len() == 1 { format!("{before}{runs}{after}") } else { format!("{before}[{runs}]{after}") }
    };
    families.into_iter().map(family).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(list: &str) -> Result<String, ListError> {
        let mut set = HostSet::default();
        set.add(list).map(|()| Vec::from_iter(set.hosts).join(" "))
    }

    #[test]
    fn ranges_multiply_and_keep_their_padding() {
        assert_eq!(expand("n[008-010],login_1, x[7,9],").unwrap(), "n008 n009 n010 login_1 x7 x9");
        assert_eq!(expand("r[1-2]n[9-10].ib").unwrap(), "r1n9.ib r1n10.ib r2n9.ib r2n10.ib");
        assert_eq!(expand("[fd00::2]:7471,[1-2]n").unwrap(), "[fd00::2]:7471 1n 2n");
    }

    #[test]
    fn steps_and_operators_are_clustershells() {
        assert_eq!(expand("n[4-9/2]").unwrap(), "n4 n6 n8");
        assert_eq!(expand("n[1-5]!n[2-3],n9&n[4-9]").unwrap(), "n4 n5 n9");
        assert_eq!(expand("n[1-3]^n[3-4]").unwrap(), "n1 n2 n4");
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in ["n[5-1]", "n[1-", "n]", "n[]", "n[a]", "a b", "n[1-4/0]", "@gpu"] {
            assert!(!expand(list).unwrap_err().is_past_a_limit(), "{list}");
        }
        let long = ["x".repeat(20_000) + "[1-65536]", "n[1-65536],".repeat(100), "[1]".repeat(300)];
        for list in ["n[1-4000000000]", "a[1-99]b[1-99]c[1-99]", &long[0], &long[1], &long[2]] {
            assert!(expand(list).unwrap_err().is_past_a_limit(), "{list}");
        }
    }

    #[test]
    fn a_folded_list_expands_to_the_same_hosts() {
        let hosts = "a login n8-ib n9-ib n10-ib n12-ib r1n007 r1n008 r1n9 r2n007";
        let folded = fold(hosts.split(' '));
        assert_eq!(folded, "a,login,n[8-10,12]-ib,r1n[9,007-008],r2n007");
        assert_eq!(fold(expand(&folded).unwrap().split(' ')), folded);
    }
}
