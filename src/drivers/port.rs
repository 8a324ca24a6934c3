//! Local ports, as sysfs describes them.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, Mode, OFlags};
use wire::{Attachment, Gid, PKey, Subnet, Technology};

use crate::nldev::{self, Exceptions};

const DEVICES: &str = "/sys/class/infiniband";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub technology: Technology,
    directory: PathBuf,
}

impl Port {
    pub fn all() -> Vec<Self> {
        Self::all_under(Path::new(DEVICES), &nldev::exceptions().unwrap_or_default())
    }

    fn all_under(root: &Path, exceptions: &Exceptions) -> Vec<Self> {
        let mut ports = Vec::new();
        for device in names_in(root) {
            let numbers = names_in(&root.join(&device).join("ports"));
            ports.extend(numbers.filter_map(|number| Self::under(root, &device, number.parse().ok()?, exceptions)));
        }
        ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
        ports
    }

    pub fn with_sa() -> impl Iterator<Item = Self> {
        Self::all().into_iter().filter(|port| port.technology.has_sa())
    }

    pub fn named(device: &str, number: u8) -> Option<Self> {
        Self::under(Path::new(DEVICES), device, number, &nldev::exceptions().unwrap_or_default())
    }

    /// Every port's own GID is tried before anyone's aliases, of which there may be hundreds.
    pub fn owning(gid: Gid) -> Option<Self> {
        let ports: Vec<_> = Self::with_sa().collect();
        let own = ports.iter().find(|port| port.gids().next() == Some(gid));
        own.or_else(|| ports.iter().find(|port| port.gids().any(|alias| alias == gid))).cloned()
    }

    fn under(root: &Path, device: &str, number: u8, exceptions: &Exceptions) -> Option<Self> {
        let device_directory = root.join(device);
        let directory = device_directory.join(format!("ports/{number}"));
        // Decided for each port: one device can mix link layers.
        let technology = match read(&directory, "link_layer")?.as_str() {
            "InfiniBand" if exceptions.contains_key(device) => exceptions[device],
            // Before Linux 5.2 only its driver tells.
            "InfiniBand" if has_driver(&device_directory, "hfi1") => Technology::OmniPath,
            "InfiniBand" => Technology::InfiniBand,
            _ => match read(&device_directory, "node_type")?.split(':').next() {
                Some("1") => Technology::Roce,
                Some("4") => Technology::Iwarp,
                _ => Technology::Other,
            },
        };
        Some(Self { device: device.to_owned(), number, technology, directory })
    }

    /// `DOWN`, `INIT`, `ARMED` or `ACTIVE`.
    pub fn state(&self) -> String {
        let state = read(&self.directory, "state").unwrap_or_default();
        state.split_once(": ").map_or("UNKNOWN", |(_, name)| name).to_owned()
    }

    /// `None` unless the port is active and has an SA.
    pub fn subnet(&self) -> Option<Subnet> {
        if !self.technology.has_sa() || self.state() != "ACTIVE" {
            return None;
        }
        let lmc = self.number_in("lid_mask_count")? as u8;
        Some(Subnet { lid: self.number_in("lid")?, lmc, sm_lid: self.number_in("sm_lid")? })
            .filter(|subnet| subnet.sm_lid != 0)
    }

    pub fn rate_gbps(&self) -> Option<f64> {
        read(&self.directory, "rate")?.split(' ').next()?.parse().ok()
    }

    pub fn sm_sl(&self) -> u8 {
        self.number_in("sm_sl").unwrap_or(0) as u8
    }

    /// `None` also when the port is not in this partition.
    pub fn attachment(&self, pkey: PKey) -> Option<Attachment> {
        let subnet = self.subnet()?;
        let attachment = Attachment::new(self.technology, subnet, self.membership(pkey)?);
        Some(if self.is_mlx4_with_sriov() { attachment.without_probes() } else { attachment })
    }

    /// Such an adapter passes connection requests through a multiplexer, which logs an error and leaks an
    /// entry for each probe. Only its physical function has `iov`, and its virtual ones have PCI ids of their own.
    pub fn is_mlx4_with_sriov(&self) -> bool {
        const VIRTUAL_FUNCTIONS: [&str; 2] = ["0x1002", "0x1004"];
        let Some(device) = self.directory.ancestors().nth(2) else { return false };
        let is_virtual = || read(device, "device/device").is_some_and(|id| VIRTUAL_FUNCTIONS.contains(&id.as_str()));
        has_driver(device, "mlx4_core") && (device.join("iov").exists() || is_virtual())
    }

    /// The partition's key as this port has it.
    pub fn membership(&self, pkey: PKey) -> Option<PKey> {
        self.pkeys().find(|own| own.same_partition(pkey) && !own.is_unused())
    }

    /// Each of its partitions once, by the key that [`Port::membership`] gives.
    pub fn memberships(&self) -> Vec<PKey> {
        let mut found = Vec::<PKey>::new();
        for pkey in self.pkeys().filter(|pkey| !pkey.is_unused()) {
            if !found.iter().any(|earlier| earlier.same_partition(pkey)) {
                found.push(pkey);
            }
        }
        found
    }

    /// The table by index, holes included. Entries are read as they are asked for.
    pub fn pkeys(&self) -> impl Iterator<Item = PKey> {
        (0..).map_while(|index| self.number_in(&format!("pkeys/{index}"))).map(|pkey| PKey::new(pkey as u16))
    }

    pub fn gids(&self) -> impl Iterator<Item = Gid> {
        (0..).map_while(|index| read(&self.directory, &format!("gids/{index}"))?.parse().ok())
    }

    /// Where the key for talking to the SA is: never a data partition's.
    pub fn sa_pkey_index(&self) -> u16 {
        let index_of = |wanted| self.pkeys().position(|pkey| pkey == PKey::new(wanted));
        index_of(0xffff).or_else(|| index_of(0x7fff)).unwrap_or(0) as u16
    }

    fn number_in(&self, file: &str) -> Option<u32> {
        let text = read(&self.directory, file)?;
        text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16)).ok()
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}/{}", self.device, self.number)
    }
}

fn has_driver(device: &Path, name: &str) -> bool {
    fs::read_link(device.join("device/driver")).is_ok_and(|driver| driver.ends_with(name))
}

/// sysfs gives a whole value to one read, and all that we need are short.
fn read(directory: &Path, file: &str) -> Option<String> {
    let mut value = [0; 64];
    let length = fs::File::open(directory.join(file)).ok()?.read(&mut value).ok()?;
    Some(str::from_utf8(&value[..length]).ok()?.trim_end().to_owned())
}

/// `opendir` would call `malloc`, which gives the helper thread an arena of 64 MB.
fn names_in(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let opened = rustix::fs::open(directory, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).and_then(Dir::new);
    let names =
        opened.into_iter().flatten().filter_map(|entry| Some(entry.ok()?.file_name().to_str().ok()?.to_owned()));
    names.filter(|name| !name.starts_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use wire::{Class, Endpoints, PathKey, PathQuery};

    fn write_port(root: &Path, device: &str, number: u8, node_type: &str, layer: &str, pkeys: &[&str]) {
        let port = root.join(format!("{device}/ports/{number}"));
        fs::create_dir_all(port.join("pkeys")).unwrap();
        fs::write(root.join(device).join("node_type"), node_type).unwrap();
        let files = [
            ("link_layer", layer),
            ("state", "4: ACTIVE"),
            ("lid", "0x1c001"),
            ("sm_lid", "0x1"),
            ("lid_mask_count", "0"),
        ];
        for (name, text) in files {
            fs::write(port.join(name), format!("{text}\n")).unwrap();
        }
        for (index, pkey) in pkeys.iter().enumerate() {
            fs::write(port.join(format!("pkeys/{index}")), pkey).unwrap();
        }
    }

    fn ports() -> (tempfile::TempDir, Vec<Port>) {
        let root = tempfile::tempdir().unwrap();
        write_port(root.path(), "cxgb4_0", 1, "4: RNIC", "Ethernet", &[]);
        write_port(root.path(), "mlx4_0", 1, "1: CA", "InfiniBand", &["0x0123", "0x0000", "0x7fff"]);
        write_port(root.path(), "mlx4_0", 2, "1: CA", "Ethernet", &["0xffff"]);
        write_port(root.path(), "opap1s0", 1, "1: CA", "InfiniBand", &["0x8001", "0x7fff", "0xffff"]);
        fs::create_dir(root.path().join("opap1s0/device")).unwrap();
        std::os::unix::fs::symlink("../../bus/pci/drivers/hfi1", root.path().join("opap1s0/device/driver")).unwrap();
        let ports = Port::all_under(root.path(), &Exceptions::new());
        (root, ports)
    }

    #[test]
    fn each_port_has_its_own_technology() {
        let (_root, ports) = ports();
        let found: Vec<_> = ports.iter().map(|port| (port.technology.name(), port.subnet().is_some())).collect();
        assert_eq!(found, [("iWARP", false), ("InfiniBand", true), ("RoCE", false), ("Omni-Path", true)]);
    }

    #[test]
    fn a_limited_member_matches_the_full_key() {
        let (_root, ports) = ports();
        assert!(ports[1].attachment(PKey::new(0x8123)).is_some());
        assert_eq!(ports[1].attachment(PKey::new(0x8124)), None);
        assert_eq!(ports[1].attachment(PKey::new(0x8000)), None);
    }

    #[test]
    fn each_partition_is_listed_once_and_holes_are_not() {
        let (_root, ports) = ports();
        assert_eq!(ports[1].memberships(), [0x0123, 0x7fff].map(PKey::new));
        assert_eq!(ports[3].memberships(), [0x8001, 0x7fff].map(PKey::new));
    }

    #[test]
    fn only_mlx4_with_sriov_gets_no_probes() {
        let may_probe = |driver: &str, pci_id: &str, has_iov: bool| {
            let (root, ports) = ports();
            let device = root.path().join("mlx4_0");
            fs::create_dir(device.join("device")).unwrap();
            std::os::unix::fs::symlink(format!("../../bus/pci/drivers/{driver}"), device.join("device/driver"))
                .unwrap();
            fs::write(device.join("device/device"), format!("{pci_id}\n")).unwrap();
            if has_iov {
                fs::create_dir(device.join("iov")).unwrap();
            }
            ports[1].attachment(PKey::DEFAULT).unwrap().may_probe()
        };
        assert!(may_probe("mlx4_core", "0x1003", false));
        assert!(!may_probe("mlx4_core", "0x1003", true));
        assert!(!may_probe("mlx4_core", "0x1004", false));
        assert!(may_probe("mlx5_core", "0x1004", false));
    }

    #[test]
    fn the_sa_is_reached_by_the_default_partition() {
        let (_root, ports) = ports();
        assert_eq!((ports[1].sa_pkey_index(), ports[3].sa_pkey_index()), (2, 2));
    }

    #[test]
    fn omni_path_keys_keep_their_service() {
        let (_root, ports) = ports();
        assert_eq!(ports[3].subnet().unwrap().lid, 0x1c001);
        let query = PathQuery { ends: Endpoints::default(), service: Some(Default::default()), class: Class::Qos(0) };
        let kept =
            |port: &Port| PathKey::new(query, port.attachment(PKey::DEFAULT).unwrap()).without_qos().query() == query;
        assert_eq!((kept(&ports[1]), kept(&ports[3])), (false, true));
    }
}
