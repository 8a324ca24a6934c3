//! `ibacm_hosts.data`: lines of a name or an IP address, and a GID.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use crate::text_file::{self, Problem, quoted};
use wire::Gid;

const FILE_LIMIT: u64 = 16 << 20;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Hosts {
    by_name: BTreeMap<String, Gid>,
    by_address: BTreeMap<IpAddr, Gid>,
    /// In the file's order.
    addresses: BTreeMap<Gid, Vec<IpAddr>>,
}

impl Hosts {
    pub fn load(path: &Path) -> (Self, Vec<Problem>) {
        match text_file::read(path, FILE_LIMIT) {
            Ok(text) => Self::parse(path, &text),
            Err(error) => (Self::default(), vec![Problem::with_file(path, &error)]),
        }
    }

    pub fn parse(path: &Path, text: &str) -> (Self, Vec<Problem>) {
        let mut hosts = Self::default();
        let problems = text_file::parse(path, text, |line| hosts.add(line));
        (hosts, problems)
    }

    /// As in ibacm, a later line for the same name or address wins.
    fn add(&mut self, line: &str) -> Result<(), String> {
        refuse_section(line)?;
        let mut words = line.split_whitespace();
        let (Some(host), Some(gid)) = (words.next(), words.next()) else {
            return Err(format!("{} needs a name or address, then a GID", quoted(line)));
        };
        let gid = gid.parse().map_err(|_| format!("{} is not a GID, such as fe80::2:c903:0:1", quoted(gid)))?;
        if let Ok(address) = host.parse() {
            self.by_address.insert(address, gid);
            self.addresses.entry(gid).or_default().push(address);
        } else {
            self.by_name.insert(host.to_ascii_lowercase(), gid);
        }
        Ok(())
    }

    pub fn gid_of_name(&self, name: &str) -> Option<Gid> {
        self.by_name.get(&name.to_ascii_lowercase()).copied()
    }

    pub fn gid_of_address(&self, address: IpAddr) -> Option<Gid> {
        self.by_address.get(&address).copied()
    }

    pub fn addresses_of(&self, gid: Gid) -> impl Iterator<Item = IpAddr> {
        let listed = self.addresses.get(&gid).into_iter().flatten().copied();
        listed.filter(move |&address| self.gid_of_address(address) == Some(gid))
    }

    pub fn count(&self) -> usize {
        self.by_name.len() + self.by_address.len()
    }
}

/// SSA's form of this file has sections such as `[pkey=6fff]`.
pub fn refuse_section(line: &str) -> Result<(), String> {
    let inside = line.strip_prefix('[').unwrap_or_default().trim_start().to_ascii_lowercase();
    if inside.starts_with("pkey") || inside.starts_with("0x") {
        return Err(format!(
            "{} begins a partition's section of an SSA hosts file, but an address has its interface's partition",
            quoted(line)
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> (Hosts, Vec<Problem>) {
        Hosts::parse(Path::new("f"), text)
    }

    #[test]
    fn a_file_as_typed_reads_like_a_clean_one() {
        let clean = parse("luna3 fe80::8:f104:39a:169\n192.0.2.3 fe80::8:f104:39a:169\n");
        let typed =
            "\u{feff}# rack 1\r\n\tLuna3\tFE80::8:F104:39A:169 # top\r 192.0.2.3  fe80:0:0:0:0008:f104:039a:0169";
        assert_eq!(parse(typed), clean);
        assert_eq!(clean.0.count(), 2);
    }

    #[test]
    fn an_address_that_moved_no_longer_belongs_to_its_old_gid() {
        let (hosts, _) = parse("a fe80::1\n192.0.2.1 fe80::1\n192.0.2.9 fe80::1\n192.0.2.1 fe80::2\n");
        let addresses: Vec<_> = hosts.addresses_of(hosts.gid_of_name("a").unwrap()).collect();
        assert_eq!(addresses, ["192.0.2.9".parse::<IpAddr>().unwrap()]);
    }

    #[test]
    fn bad_lines_are_named_and_skipped() {
        let (hosts, problems) = parse("a\nb 0x2c9\nc fe80::3\n");
        assert_eq!(hosts.count(), 1);
        assert_eq!(problems[0].to_string(), "f:1: \"a\" needs a name or address, then a GID");
        assert_eq!(problems[1].to_string(), "f:2: \"0x2c9\" is not a GID, such as fe80::2:c903:0:1");
    }
}
