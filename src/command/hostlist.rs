//! Host lists as Slurm writes them: `rack[1-2]n[001-032,040],login1`.

use anyhow::{Context, Result, ensure};
use drivers::text_file::quoted;

/// Refuses a list of more than `limit` hosts before it is built.
pub fn expand(list: &str, limit: usize) -> Result<Vec<String>> {
    let malformed = || format!("{} is not a host list, such as node[001-512]", quoted(list));
    let mut inside = false;
    let items = list.split(|c| {
        inside = c == '[' || inside && c != ']';
        c == ',' && !inside
    });
    let mut hosts = Vec::new();
    for mut rest in items.map(str::trim).filter(|item| !item.is_empty()) {
        if bracketed_address(rest).is_some() {
            hosts.push(rest.to_owned());
            continue;
        }
        let mut names = vec![String::new()];
        while let Some((text, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']').with_context(malformed)?;
            let ranges: Vec<_> = ranges.split(',').map(range).collect::<Option<_>>().with_context(malformed)?;
            let numbers =
                || ranges.iter().flat_map(|(range, width)| range.clone().map(move |n| format!("{n:0width$}")));
            let count = numbers().take(limit + 1).count();
            ensure!(hosts.len() + names.len() * count <= limit, "{} has more than {limit} hosts", quoted(list));
            names =
                names.iter().flat_map(|name| numbers().map(move |number| format!("{name}{text}{number}"))).collect();
            rest = after;
        }
        ensure!(!(names[0].clone() + rest).contains([']', ' ', '\t']), malformed());
        hosts.extend(names.into_iter().map(|name| name + rest));
    }
    Ok(hosts)
}

/// The IPv6 text in `[fd00::1]` or `[fd00::1]:7471`.
pub fn bracketed_address(item: &str) -> Option<&str> {
    Some(item.strip_prefix('[')?.split_once(']')?.0).filter(|inside| inside.contains(':'))
}

/// The lower bound's digits set the padding.
fn range(text: &str) -> Option<(std::ops::RangeInclusive<u32>, usize)> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let range = low.trim().parse().ok()?..=high.trim().parse().ok()?;
    (!range.is_empty() && low.len() < 64).then(|| (range, low.trim().len()))
}

#[cfg(test)]
mod tests {
    use super::expand;

    #[test]
    fn ranges_multiply_and_keep_their_padding() {
        assert_eq!(expand("n[008-010],login_1, x[7,9]", 6).unwrap(), ["n008", "n009", "n010", "login_1", "x7", "x9"]);
        assert_eq!(expand("r[1-2]n[9-10].ib", 4).unwrap(), ["r1n9.ib", "r1n10.ib", "r2n9.ib", "r2n10.ib"]);
        assert_eq!(expand("[fd00::2]:7471,[1-2]n", 3).unwrap(), ["[fd00::2]:7471", "1n", "2n"]);
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in ["n[1-4000000000]", "a[1-99]b[1-99]c[1-99]", "n[5-1]", "n[1-", "n]", "n[]", "n[a]", "a b"] {
            assert!(expand(list, 1000).is_err(), "{list}");
        }
    }
}
