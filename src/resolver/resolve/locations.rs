//! From addresses to GIDs. Addresses depend on the namespace, so this table stays in the process.

use std::io;

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::namespace::Namespace;
use super::{Resolver, helper};
use crate::cache::Private;
use wire::Attachment;
use wire::Moment;
use wire::{Class, Endpoints, PathKey, PathQuery, PortSpace, SockAddr};

/// A connection that someone may want to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    /// Unset to leave the choice to the kernel.
    pub source: SockAddr,
    pub destination: SockAddr,
    pub space: PortSpace,
    pub tos: u8,
    padding: [u8; 3],
}

impl Target {
    pub fn new(source: SockAddr, destination: SockAddr, space: PortSpace, tos: u8) -> Self {
        Self { source: source.without_port(), destination, space, tos, padding: [0; 3] }
    }

    pub(super) fn words(&self) -> [u64; 13] {
        transmute!(*self)
    }
}

/// Where a target's addresses lead. The default leads to no port with an SA.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Location {
    pub ends: Endpoints,
    /// Set if the kernel could not resolve the address, so that the peer is reached by its GID.
    pub(super) by_gid: u16,
    pub(super) padding: u32,
    pub(super) attachment: Attachment,
    pub source: SockAddr,
    pub(super) asked_at: Moment,
}

impl Location {
    pub fn key(&self, target: &Target) -> Option<PathKey> {
        let query = PathQuery::of_connection(self.ends, &self.source, &target.destination, target.space, target.tos);
        let query = if self.by_gid == 0 { query } else { PathQuery { class: Class::Traffic(0), ..query } };
        Some(PathKey::new(query, self.attachment.get()?))
    }

    pub(super) fn is_local(&self) -> bool {
        self.ends.sgid == self.ends.dgid
    }

    pub(super) fn ip_source(&self) -> SockAddr {
        if self.source.ip().is_some() { self.source } else { SockAddr::default() }
    }
}

pub struct Locations(Private<13, 13, { 1 << 14 }>);

impl Locations {
    pub fn new() -> io::Result<Self> {
        Private::new().map(Self)
    }

    pub fn put(&self, target: &Target, namespace: Namespace, location: Location) {
        self.0.table().put(&key(target, namespace), &transmute!(location));
    }
}

fn key(target: &Target, namespace: Namespace) -> [u64; 13] {
    let mut words = Target { destination: target.destination.without_port(), ..*target }.words();
    words[12] = namespace.0;
    words
}

impl Resolver {
    /// False after any change to an address or a port.
    pub(super) fn still_holds(&self, location: &Location) -> bool {
        location.asked_at > self.freshness.addresses_changed()
    }

    /// The location, and when it expires.
    pub(super) fn cached_location(&self, target: &Target, now: Moment) -> Option<(Location, Moment)> {
        let location: Location = transmute!(self.locations.0.table().get(&key(target, Namespace::current()))?);
        // Using an address off the fabric does not keep the helper listening for changes.
        let life =
            if location.attachment.get().is_some() { self.settings.ttl } else { self.settings.ttl.min(helper::IDLE) };
        let expires = location.asked_at + life;
        (self.still_holds(&location) && now < expires).then_some((location, expires))
    }
}
