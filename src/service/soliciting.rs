//! Having the kernel ask us before it broadcasts on the links that the map covers, and sending its requests for it.
//!
//! While nobody answers, each first broadcast is a second late. So the links that we have changed are noted in a file,
//! from which a later service, or the unit after one that was killed, puts them back.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use drivers::arp_requests::{ArpRequests, NeighbourNews};
use drivers::network_state::{HardwareAddress, IpoibLink, NetworkState};
use engine::arp::{Link, Neighbour};
use engine::map::{FabricMap, MapAddress};

const NOTE: &str = "app_solicit";

pub struct Soliciting {
    requests: ArpRequests,
    network: NetworkState,
    /// As they were in this round. A bond's hardware address changes when it fails over.
    links: BTreeMap<u32, Option<IpoibLink>>,
    changed: BTreeSet<u32>,
    note: PathBuf,
}

/// Undoes what a service that was killed has left.
pub fn put_back(service_dir: &Path) -> io::Result<()> {
    let Ok(note) = std::fs::read_to_string(service_dir.join(NOTE)) else { return Ok(()) };
    let mut network = NetworkState::open()?;
    for index in note.split_whitespace().flat_map(str::parse) {
        // The link may have gone.
        let _ = network.set_app_solicit(index, 0);
    }
    std::fs::remove_file(service_dir.join(NOTE))
}

impl Soliciting {
    pub fn open(service_dir: &Path) -> io::Result<Self> {
        let (links, changed) = Default::default();
        Ok(Self {
            requests: ArpRequests::open()?,
            network: NetworkState::open()?,
            links,
            changed,
            note: service_dir.join(NOTE),
        })
    }

    pub fn fd(&self) -> RawFd {
        self.requests.fd()
    }

    /// Call now and then, since links come and go.
    pub fn cover(&mut self, map: &FabricMap) -> io::Result<()> {
        let has_addresses =
            |link: &Link| map.partition(link.port, link.pkey).is_some_and(|found| !found.addresses().is_empty());
        let mut wanted = BTreeSet::new();
        for link in self.network.ipoib_links()?.iter().filter(|link| has_addresses(&link.link)) {
            // One that is set and not by us is another program's, whose setting serves us too.
            if self.changed.contains(&link.link.index) || link.app_solicit()? == 0 {
                wanted.insert(link.link.index);
            }
        }
        self.change_to(wanted)
    }

    pub fn receive(&mut self) -> Vec<NeighbourNews> {
        self.links.clear();
        self.requests.receive()
    }

    /// `None` unless it is IPoIB.
    pub fn link(&mut self, index: u32) -> Option<IpoibLink> {
        self.links.entry(index).or_insert_with(|| self.network.link(index).ok().flatten()).clone()
    }

    /// To this port, or else to all.
    pub fn send(&mut self, neighbour: &Neighbour, guess: Option<MapAddress>) {
        let Some(link) = self.link(neighbour.link.index) else { return };
        let to = guess.map_or(link.broadcast, HardwareAddress::of);
        let sent = self.network.source_on(neighbour).and_then(|source| match (source, neighbour.ip) {
            (IpAddr::V4(source), IpAddr::V4(wanted)) => self.requests.send(&link, source, wanted, to),
            _ => Ok(()),
        });
        if let Err(error) = sent {
            log::debug!("{}: the ARP request for {} is left to the kernel: {error}", link.name, neighbour.ip);
        }
    }

    fn change_to(&mut self, wanted: BTreeSet<u32>) -> io::Result<()> {
        if wanted == self.changed && self.note.exists() {
            return Ok(());
        }
        for &index in self.changed.difference(&wanted) {
            let _ = self.network.set_app_solicit(index, 0);
        }
        self.changed = wanted;
        std::fs::write(&self.note, self.changed.iter().map(|index| format!("{index}\n")).collect::<String>())?;
        self.changed.iter().try_for_each(|&index| self.network.set_app_solicit(index, 1))
    }
}

impl Drop for Soliciting {
    fn drop(&mut self) {
        let _ = self.change_to(BTreeSet::new());
        let _ = std::fs::remove_file(&self.note);
    }
}
