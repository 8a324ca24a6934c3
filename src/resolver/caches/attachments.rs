//! Whether a local port has an SA, and how it is attached, without reading sysfs on every call.

use std::io;
use std::time::Duration;

use drivers::table_memory::private_table;
use drivers::verbs::{Context, Device};
use tables::Table;
use wire::{Attachment, Endpoints, Moment};
use zerocopy::transmute;

use super::freshness::Freshness;

/// The port that an application's id is bound to. A GID alone would not do: RoCE's may equal
/// InfiniBand's.
#[derive(Clone, Copy)]
pub struct VerbsPort<'a> {
    pub context: &'a Context,
    pub device: &'a Device,
    pub number: u8,
}

pub struct Attachments {
    table: Table<'static, 4, 2>,
    ttl: Duration,
}

impl Attachments {
    pub fn new(ttl: Duration) -> io::Result<Self> {
        Ok(Self { table: private_table(&[32, 256])?, ttl })
    }

    /// With no `port`, it is whichever has the source GID.
    #[inline(always)]
    pub fn get(
        &self,
        freshness: &Freshness,
        port: Option<VerbsPort>,
        ends: &Endpoints,
        now: Moment,
    ) -> Option<Attachment> {
        let [attachment, read_at] = self.table.get(&key(port, ends))?;
        let is_fresh = Moment(read_at) > freshness.ports_changed() && now < Moment(read_at) + self.ttl;
        is_fresh.then_some(transmute!(attachment))
    }

    pub fn put(&self, port: Option<VerbsPort>, ends: &Endpoints, attachment: Attachment, read_at: Moment) {
        self.table.put(&key(port, ends), &[transmute!(attachment), read_at.0]);
    }
}

#[inline(always)]
fn key(port: Option<VerbsPort>, ends: &Endpoints) -> [u64; 4] {
    let (device, number) = port.map_or((0, 0), |port| (std::ptr::from_ref(port.device).addr() as u64, port.number));
    let [prefix, guid] = transmute!(ends.sgid);
    [device, u64::from(number) << 16 | u64::from(ends.pkey.0.get()), prefix, guid]
}
