//! From addresses to GIDs. Addresses depend on the namespace, so this table stays in the process.

use std::io;
use std::time::Duration;

use drivers::table_memory::private_table;
use tables::Table;
use wire::{Attachment, Endpoints, Moment, PathKey, SockAddr, Target};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::freshness::Freshness;
use crate::helper;
use crate::namespace::Namespace;

/// Where a target's addresses lead. The default leads to no port with an SA.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Location {
    pub ends: Endpoints,
    /// Set if the kernel could not resolve the address, so that the peer is reached by its GID.
    pub(crate) by_gid: u16,
    pub(crate) padding: u32,
    pub(crate) attachment: Attachment,
    pub source: SockAddr,
    pub(crate) asked_at: Moment,
}

impl Location {
    /// The connection to have the kernel ask the SA about.
    pub fn to_ask(&self, target: &Target) -> Target {
        if self.by_gid == 0 {
            Target::new(self.source, target.destination, target.space, target.tos)
        } else {
            target.by_gid(self.ends)
        }
    }

    pub fn key(&self, target: &Target) -> Option<PathKey> {
        let asked = self.to_ask(target);
        Some(PathKey::new(
            asked.query(self.ends, &asked.source),
            self.attachment.get().filter(|_| !self.ends.is_routed())?,
        ))
    }

    /// False after any change to an address or a port.
    pub(crate) fn still_holds(&self, freshness: &Freshness) -> bool {
        self.asked_at > freshness.addresses_changed()
    }

    pub(crate) fn is_local(&self) -> bool {
        self.ends.sgid == self.ends.dgid
    }

    pub(crate) fn ip_source(&self) -> SockAddr {
        if self.source.ip().is_some() { self.source } else { SockAddr::default() }
    }
}

pub struct Locations {
    table: Table<'static, 13, 13>,
    ttl: Duration,
}

impl Locations {
    pub fn new(ttl: Duration) -> io::Result<Self> {
        Ok(Self { table: private_table(&[1 << 6, 1 << 8, 1 << 10, 1 << 12, 1 << 14])?, ttl })
    }

    pub fn put(&self, target: &Target, namespace: Namespace, location: Location) {
        self.table.put(&key(target, namespace), &transmute!(location));
    }

    /// The location, and when it expires.
    pub fn get(&self, freshness: &Freshness, target: &Target, now: Moment) -> Option<(Location, Moment)> {
        let location: Location = transmute!(self.table.get(&key(target, Namespace::current()))?);
        // Using an address off the fabric does not keep the helper listening for changes.
        let expires =
            location.asked_at + if location.attachment.get().is_some() { self.ttl } else { self.ttl.min(helper::IDLE) };
        (location.still_holds(freshness) && now < expires).then_some((location, expires))
    }
}

fn key(target: &Target, namespace: Namespace) -> [u64; 13] {
    let mut words = Target::new(target.source, target.destination.without_port(), target.space, 0).words();
    words[12] = namespace.0;
    words
}
