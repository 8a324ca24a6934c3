//! Changes to the addresses, routes and neighbours that cached locations rest on.

use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;

use drivers::rtnetlink::Monitor;
use engine::addresses::Neighbours;
use wire::Gid;

use crate::caches::Caches;

#[derive(Default)]
pub struct Network {
    monitor: Option<Monitor>,
    neighbours: Neighbours,
}

impl Network {
    /// Call before asking the kernel about an address.
    pub fn expect(&mut self, ip: IpAddr) -> io::Result<()> {
        let monitor = self.monitor.take().map_or_else(|| Monitor::open(ip), Ok)?;
        self.monitor.insert(monitor).watch(ip)?;
        self.neighbours.expect(ip);
        Ok(())
    }

    /// Notes what the neighbour table said when a location was made, and the source that it has.
    pub fn rely_on(&mut self, caches: &Caches, ip: IpAddr, gid: Option<Gid>, source: Option<IpAddr>) {
        let is_unwatched = source.is_some_and(|source| self.expect(source).is_err());
        if is_unwatched || self.neighbours.rely(ip, gid) || self.neighbours.is_full() {
            self.forget_addresses(caches);
        }
    }

    pub fn stop(&mut self, caches: &Caches) {
        if self.monitor.take().is_some() {
            self.forget_addresses(caches);
        }
    }

    pub(super) fn fd(&self) -> Option<RawFd> {
        self.monitor.as_ref().map(Monitor::fd)
    }

    /// Acts on every queued message.
    pub(super) fn drain(&mut self, caches: &Caches) {
        let Some(monitor) = &self.monitor else { return };
        let mut is_voided = self.neighbours.is_full();
        match monitor.drain(|change| is_voided |= self.neighbours.is_voided_by(change)) {
            Err(_) => self.stop(caches),
            Ok(()) if is_voided => self.forget_addresses(caches),
            Ok(()) => {}
        }
    }

    fn forget_addresses(&mut self, caches: &Caches) {
        log::debug!("the network changed: dropping names and addresses");
        self.neighbours.clear();
        caches.note_address_change();
    }
}
