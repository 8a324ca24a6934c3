//! From addresses to GIDs. Addresses depend on the namespace, so this table stays in the process.

use std::io;
use std::time::Duration;

use drivers::table_memory::private_table;
use engine::addresses::Location;
use tables::Table;
use wire::{Moment, Target};
use zerocopy::transmute;

use super::freshness::{Freshness, HELPER_IDLE_LIMIT};
use super::namespace::Namespace;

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
        let expires = location.asked_at + if location.has_sa() { self.ttl } else { self.ttl.min(HELPER_IDLE_LIMIT) };
        (freshness.holds(location.asked_at) && now < expires).then_some((location, expires))
    }
}

fn key(target: &Target, namespace: Namespace) -> [u64; 13] {
    let mut words = Target::new(target.source, target.destination.without_port(), target.space, 0).words();
    words[12] = namespace.0;
    words
}
