//! The ranges of addresses whose neighbours are being followed, for as long as any neighbour is being asked for.

use std::net::IpAddr;
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use engine::addresses::NetworkChange;
use engine::arp::{AddressRange, InRange};

/// Each has the origin for which its route was found.
#[derive(Default)]
pub struct Ranges(RwLock<Vec<(u64, AddressRange)>>);

impl Ranges {
    /// `None` if no range has the address. It never waits for another thread.
    pub fn find(&self, origin: u64, ip: IpAddr) -> Option<InRange> {
        let ranges = self.0.try_read().ok()?;
        ranges.iter().filter(|(from, _)| *from == origin).find_map(|(_, range)| range.find(ip))
    }

    pub fn add(&self, origin: u64, range: AddressRange) {
        self.write().push((origin, range));
    }

    pub fn follow(&self, change: &NetworkChange) {
        self.write().retain_mut(|(_, range)| range.survives(change));
    }

    pub fn clear(&self) {
        self.write().clear();
    }

    fn write(&self) -> RwLockWriteGuard<'_, Vec<(u64, AddressRange)>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}
