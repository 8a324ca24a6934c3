//! Which port numbers OpenSM's QoS policy names, on the host that runs it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use drivers::text_file::{self, key_and_value, quoted};
use wire::{PortRange, QosPorts};

const CONFIGURATIONS: [&str; 2] = ["/etc/opensm/opensm.conf", "/etc/rdma/opensm.conf"];
const POLICIES: [&str; 2] = ["/etc/opensm/qos-policy.conf", "/etc/rdma/qos-policy.conf"];
const FILE_LIMIT: u64 = 16 << 20;
/// The service IDs of rdma_cm's port spaces begin here: IPoIB, TCP, UDP and IB.
const PORT_SPACES: [u64; 4] = [0x0002_0000, 0x0106_0000, 0x0111_0000, 0x013f_0000];
const RDS_PORT: u64 = 0x48ca;
const ISER_PORT: u64 = 0x0cbc;

/// The policy's file, and its ports. `None` unless OpenSM runs here.
pub fn of_this_host() -> Option<Result<(PathBuf, QosPorts)>> {
    let is_opensm = |process: &PathBuf| fs::read_to_string(process.join("comm")).is_ok_and(|name| name == "opensm\n");
    let process = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path()).find(is_opensm)?;
    let command = text_file::read(&process.join("cmdline"), FILE_LIMIT).ok()?;
    let path = process.join("cwd").join(policy_file(&command.split('\0').collect::<Vec<_>>()));
    let ports = match text_file::read(&path, FILE_LIMIT) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(QosPorts::default()),
        text => text.map_err(anyhow::Error::from).and_then(|text| ports_in(&path, &text)),
    };
    Some(ports.with_context(|| format!("cannot read {}", path.display())).map(|ports| (path, ports)))
}

fn policy_file(command: &[&str]) -> PathBuf {
    let existing =
        |paths: [&'static str; 2]| paths.into_iter().find(|path| Path::new(path).exists()).unwrap_or(paths[0]);
    let configured = || {
        let path = Path::new(option(command, "-F", "--config").unwrap_or(existing(CONFIGURATIONS)));
        let text = text_file::read(path, FILE_LIMIT).ok()?;
        let mut values =
            text.lines().map(|line| key_and_value(line.trim())).filter(|(key, _)| *key == "qos_policy_file");
        Some(PathBuf::from(values.next_back()?.1.trim_matches('"')))
    };
    option(command, "-Y", "--qos_policy_file")
        .map(PathBuf::from)
        .or_else(configured)
        .unwrap_or(existing(POLICIES).into())
}

fn option<'a>(command: &[&'a str], short: &str, long: &str) -> Option<&'a str> {
    let value = |(index, word): (usize, &&'a str)| match word.strip_prefix(long).or_else(|| word.strip_prefix(short))? {
        "" => command.get(index + 1).copied(),
        joined => Some(joined.trim_start_matches('=')),
    };
    command.iter().enumerate().rev().find_map(value)
}

/// Rules have `service-id: LIST`. The short form has `any, service-id LIST : SL`, `rds : SL` and `iser, port-num LIST : SL`.
fn ports_in(path: &Path, text: &str) -> Result<QosPorts> {
    let mut services = Vec::new();
    let problems = text_file::parse(path, text, |line| {
        let line = line.to_ascii_lowercase();
        let list_after = |keyword: &str| {
            line.split_once(keyword).map(|(_, rest)| numbers(rest.trim_start_matches([':', ' ', '\t'])))
        };
        let in_tcp =
            |(first, last): (u64, u64)| (PORT_SPACES[1].saturating_add(first), PORT_SPACES[1].saturating_add(last));
        match line.split([',', ':', ' ', '\t']).next() {
            Some("service-id" | "any") => services.extend(list_after("service-id").transpose()?.unwrap_or_default()),
            Some("rds") => services.push(in_tcp((RDS_PORT, RDS_PORT))),
            Some("iser") => services.extend(
                list_after("port-num").transpose()?.unwrap_or(vec![(ISER_PORT, ISER_PORT)]).into_iter().map(in_tcp),
            ),
            _ => {}
        }
        Ok(())
    });
    if let Some(problem) = problems.first() {
        anyhow::bail!("{problem}");
    }
    let within = |(first, last): (u64, u64), space: u64| {
        let (first, last) = (first.max(space), last.min(space + 0xffff));
        (first <= last).then_some(PortRange { first: first as u16, last: last as u16 })
    };
    Ok(QosPorts::covering(
        services.into_iter().flat_map(|range| PORT_SPACES.map(|space| within(range, space))).flatten().collect(),
    ))
}

/// Numbers and ranges, up to a colon. As in C, they may be hex or octal.
fn numbers(list: &str) -> Result<Vec<(u64, u64)>, String> {
    let number = |text: &str| match (text.strip_prefix("0x"), text.starts_with('0')) {
        (Some(hex), _) => u64::from_str_radix(hex, 16),
        (None, is_octal) => u64::from_str_radix(text, if is_octal { 8 } else { 10 }),
    };
    let range = |item: &String| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let ends = number(first).ok().zip(number(last).ok());
        ends.map(|(first, last)| (first.min(last), first.max(last)))
            .ok_or_else(|| format!("{} is not a number or a range", quoted(item)))
    };
    PortRange::items(list.split(':').next().unwrap_or_default()).iter().map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(text: &str) -> String {
        ports_in(Path::new("policy"), text).map_or_else(|error| error.to_string(), |ports| ports.to_string())
    }

    #[test]
    fn rules_name_ports_by_their_service_ids() {
        assert_eq!(
            ports("qos-match-rule\n  use: service-id stuff\n  qos-class: 32\n  # service-id: 0x1060001"),
            "none"
        );
        assert_eq!(ports("\tService-ID : 0x0000000001061144, 0x1111B58 - 0x1111b5f,0x10000\r\n"), "4420,7000-7007");
        assert_eq!(ports("service-id: 0-0xffffffffffffffff"), "0-65535");
        assert_eq!(ports("service-id: nvme"), "policy:1: \"nvme\" is not a number or a range");
    }

    #[test]
    fn so_does_the_short_form() {
        let policy = "qos-ulps\n default : 0\n sdp, port-num 30000 : 1\n rds : 2\n iser : 3\n iser, port-num 900-901 : 3\n \
                      any, service-id 0x1064E51 : 4\n any, pkey 0x0abc : 5\nend-qos-ulps";
        assert_eq!(ports(policy), "900-901,3260,18634,20049");
    }

    #[test]
    fn the_command_line_names_the_file() {
        for command in [&["opensm", "-Q", "-Y", "/p"][..], &["opensm", "-Y/p"], &["opensm", "--qos_policy_file=/p"]] {
            assert_eq!(policy_file(command), Path::new("/p"));
        }
    }
}
