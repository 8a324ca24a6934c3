//! The text of a map. docs/map.md defines it, and every later release must read what this one writes.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::SystemTime;

use engine::map::{FabricMap, MapAddress, MapPartition, MapPort, PathValues};
use wire::{Endpoints, Gid, PKey, PathRecord};

use crate::text_file::{self, Problem, quoted};

const HEADING: &str = "rdmaresolve-map";
const VERSION: u32 = 1;
/// Four rails or partitions of 48,000 ports, with two addresses each.
const FILE_LIMIT: u64 = 32 << 20;

#[derive(Debug, thiserror::Error)]
pub enum MapError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is not a plain file")]
    NotAFile,
    #[error("others than root can write it (its owner is user {0}, and its mode is {1:04o})")]
    Writable(u32, u32),
    #[error("it does not begin with the line `{HEADING} {VERSION}`")]
    NotAMap,
    #[error("it has version {0} of the format, which needs a later rdmaresolve")]
    Later(u32),
    #[error("it lists no port")]
    Empty,
}

/// The map, and the lines that were skipped. This can block for as long as the file system does.
pub fn load(path: &Path) -> Result<(FabricMap, Vec<Problem>), MapError> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let about = file.metadata()?;
    if !about.is_file() {
        return Err(MapError::NotAFile);
    }
    if about.uid() != 0 || about.mode() & 0o022 != 0 {
        return Err(MapError::Writable(about.uid(), about.mode() & 0o7777));
    }
    parse(path, &text_file::read_from(file, FILE_LIMIT)?, about.modified()?)
}

/// `made_at` counts if the text does not say.
pub fn parse(path: &Path, text: &str, made_at: SystemTime) -> Result<(FabricMap, Vec<Problem>), MapError> {
    let mut reader = Reader { version: None, map: FabricMap { made_at, partitions: Vec::new() }, section: None };
    let problems = text_file::parse(path, text, |line| reader.take(&line.to_ascii_lowercase()));
    reader.end_section();
    match reader.version {
        Some(Some(VERSION)) if reader.map.port_count() == 0 => Err(MapError::Empty),
        Some(Some(VERSION)) => Ok((reader.map, problems)),
        Some(Some(later @ VERSION..)) => Err(MapError::Later(later)),
        _ => Err(MapError::NotAMap),
    }
}

pub fn write(out: &mut impl Write, map: &FabricMap) -> io::Result<()> {
    writeln!(out, "{HEADING} {VERSION}\nmade {}", humantime::format_rfc3339_seconds(map.made_at))?;
    for partition in &map.partitions {
        let usual = partition.usual.map(|usual| (usual, usual.path(Endpoints::default(), 0, 0)));
        let usual = usual.and_then(|(usual, path)| Some((usual, path.mtu_bytes()?, path.rate_gbps()?)));
        write!(out, "\npartition {}", partition.pkey)?;
        if let Some((PathValues { sl, lifetime, .. }, mtu, rate)) = usual {
            write!(out, " sl {sl} mtu {mtu} rate {rate} lifetime {lifetime}")?;
        }
        writeln!(out, "\n# GID, LID, path, and each address with its queue pair")?;
        let mut addresses: Vec<_> = partition.addresses().iter().collect();
        addresses.sort_by_key(|address| address.gid);
        for port in partition.ports() {
            write!(
                out,
                "{} {} {}",
                port.gid,
                port.lid,
                if port.is_usual && usual.is_some() { "usual" } else { "unusual" }
            )?;
            let first = addresses.partition_point(|address| address.gid < port.gid);
            for address in addresses[first..].iter().take_while(|address| address.gid == port.gid) {
                write!(out, " {} {:#x}", address.ip, address.queue_pair)?;
            }
            writeln!(out)?;
        }
    }
    Ok(())
}

struct Reader {
    /// `None` before the first line, and `Some(None)` if that was no heading.
    version: Option<Option<u32>>,
    map: FabricMap,
    /// `None` also after a bad `partition` line, whose ports must not join the partition before it.
    section: Option<Section>,
}

struct Section {
    pkey: PKey,
    usual: Option<PathValues>,
    ports: Vec<MapPort>,
    addresses: Vec<MapAddress>,
}

impl Reader {
    fn take(&mut self, line: &str) -> Result<(), String> {
        let words: Vec<_> = line.split_whitespace().collect();
        match (self.version, &words[..]) {
            (None, [HEADING, version]) => self.version = Some(version.parse().ok()),
            (None, _) => self.version = Some(None),
            (Some(version), _) if version != Some(VERSION) => {}
            (_, ["made", time]) => {
                let made_at = humantime::parse_rfc3339_weak(&time.to_ascii_uppercase());
                self.map.made_at = made_at.map_err(|_| expected(time, "a time such as 2027-01-31T12:00:00Z"))?;
            }
            // Even a misspelt one ends the partition before it.
            (_, [first, ..]) if first.starts_with('p') => {
                self.end_section();
                self.section = Some(Section::begin(&words)?);
            }
            _ => self.section.as_mut().ok_or("no sound `partition` line comes before this port")?.add_port(&words)?,
        }
        Ok(())
    }

    fn end_section(&mut self) {
        if let Some(Section { pkey, usual, ports, addresses }) = self.section.take() {
            self.map.partitions.push(MapPartition::new(pkey, usual, ports, addresses));
        }
    }
}

impl Section {
    fn begin(words: &[&str]) -> Result<Self, String> {
        let (pkey, usual) = match words {
            ["partition", pkey] => (pkey, None),
            ["partition", pkey, "sl", sl, "mtu", mtu, "rate", rate, "lifetime", lifetime] => {
                let code_of = |has_value: &dyn Fn(PathRecord) -> bool| {
                    (1..64).find(|&code| has_value(PathRecord { mtu: code, rate: code, ..PathRecord::default() }))
                };
                let usual = PathValues {
                    sl: number(sl, 15, "an SL")? as u8,
                    mtu: code_of(&|path| path.mtu_bytes().is_some_and(|bytes| mtu.parse() == Ok(bytes)))
                        .ok_or_else(|| expected(mtu, "an MTU"))?,
                    rate: code_of(&|path| path.rate_gbps().is_some_and(|gbps| rate.parse() == Ok(gbps)))
                        .ok_or_else(|| expected(rate, "a rate in Gb/s"))?,
                    lifetime: number(lifetime, 63, "a packet lifetime")? as u8,
                };
                (pkey, Some(usual))
            }
            _ => {
                return Err(expected(
                    &words.join(" "),
                    "a line such as `partition 0xffff sl 0 mtu 4096 rate 100 lifetime 18`",
                ));
            }
        };
        Ok(Self {
            pkey: PKey::new(number(pkey, 0xffff, "a pkey")? as u16),
            usual,
            ports: Vec::new(),
            addresses: Vec::new(),
        })
    }

    fn add_port(&mut self, words: &[&str]) -> Result<(), String> {
        let [gid, lid, path @ ("usual" | "unusual"), rest @ ..] = words else {
            return Err(expected(&words.join(" "), "a GID, a LID, and `usual` or `unusual`"));
        };
        let gid: Gid = gid.parse().map_err(|_| expected(gid, "a GID"))?;
        let port = MapPort { gid, lid: number(lid, 0xbfff, "a LID")? as u16, is_usual: *path == "usual" };
        let address = |pair: &[&str]| {
            let ip = pair[0].parse().map_err(|_| expected(pair[0], "an IP address"))?;
            Ok(MapAddress {
                ip,
                gid,
                queue_pair: number(pair.get(1).unwrap_or(&""), 0xff_fffe, "a queue pair's number")?,
            })
        };
        self.addresses.extend(rest.chunks(2).map(address).collect::<Result<Vec<_>, String>>()?);
        self.ports.push(port);
        Ok(())
    }
}

fn number(text: &str, most: u32, what: &str) -> Result<u32, String> {
    let value = text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
    value.ok().filter(|&value| value <= most).ok_or_else(|| expected(text, what))
}

fn expected(text: &str, what: &str) -> String {
    format!("{} is not {what}", quoted(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never change this file: it is what users have stored.
    const VERSION_1: &str = include_str!("tests/version-1.map");

    fn read(text: &str) -> Result<(FabricMap, Vec<String>), String> {
        let parsed = parse(Path::new("map"), text, SystemTime::UNIX_EPOCH).map_err(|error| error.to_string())?;
        Ok((parsed.0, parsed.1.iter().map(Problem::to_string).collect()))
    }

    #[test]
    fn version_1_opens_whole_and_is_written_as_it_was() {
        let (map, problems) = read(VERSION_1).unwrap();
        let (peer, ip) = ("fe80::2:c903:0:2".parse().unwrap(), "198.18.0.2".parse().unwrap());
        let partition = map.partition(peer, PKey::DEFAULT).unwrap();
        assert_eq!((map.port_count(), problems), (7, vec![]));
        assert_eq!(partition.usual, Some(PathValues { sl: 0, mtu: 5, rate: 16, lifetime: 18 }));
        assert_eq!(partition.address(ip), Some(&MapAddress { ip, gid: peer, queue_pair: 0x49 }));
        let mut text = Vec::new();
        write(&mut text, &map).unwrap();
        assert_eq!(String::from_utf8(text).unwrap(), VERSION_1);
    }

    #[test]
    fn case_line_ends_tabs_and_blank_lines_make_no_difference() {
        let typed =
            format!("\u{feff}\n# ours\n{}", VERSION_1.to_uppercase().replace(' ', " \t").replace('\n', "  \r\n\r\n "));
        assert_eq!(read(&typed), read(VERSION_1));
    }

    #[test]
    fn a_bad_line_is_named_and_skipped() {
        let (map, problems) = read(&VERSION_1.replace(" 0x49 ", " ").replace("0:3 5 ", "0:3 99999 ")).unwrap();
        assert_eq!(problems, ["map:7: \"fd00::2\" is not a queue pair's number", "map:8: \"99999\" is not a LID"]);
        assert_eq!(map.port_count(), 5);
        let (map, problems) = read(&VERSION_1.replace("0:3 5 ", "0:3\n5 ")).unwrap();
        assert_eq!((map.port_count(), problems.len()), (6, 2));
    }

    #[test]
    fn the_ports_of_a_bad_partition_line_join_no_other() {
        for bad in ["partition 0x18001", "partion 0x8001"] {
            let (map, problems) = read(&VERSION_1.replace("partition 0x8001", bad)).unwrap();
            assert_eq!((map.partitions.len(), map.port_count(), problems.len()), (2, 5, 3));
        }
    }

    #[test]
    fn other_files_and_later_versions_are_refused() {
        let refusal = |text: &str| read(text).unwrap_err();
        assert!(refusal("").contains("does not begin") && refusal("127.0.0.1 localhost").contains("does not begin"));
        assert!(refusal(&VERSION_1.replace("map 1", "map 2")).contains("version 2"));
        assert!(refusal("rdmaresolve-map 1").contains("no port"));
    }
}
