//! Whether a local port has an SA, and how it is attached, without reading sysfs on every call.

use std::io;

use zerocopy::transmute;

use super::{Resolver, Work};
use crate::cache::Private;
use drivers::clock;
use drivers::port::Port;
use drivers::verbs::Device;
use wire::Attachment;
use wire::Endpoints;
use wire::Moment;

/// The port that an application's id is bound to. A GID alone would not do: RoCE's may equal
/// InfiniBand's.
#[derive(Clone, Copy)]
pub struct VerbsPort<'a> {
    pub device: &'a Device,
    pub number: u8,
}

pub struct Attachments(Private<4, 2, 256>);

impl Attachments {
    pub fn new() -> io::Result<Self> {
        Private::new().map(Self)
    }
}

fn key(port: Option<VerbsPort>, ends: &Endpoints) -> [u64; 4] {
    let (device, number) = port.map_or((0, 0), |port| (std::ptr::from_ref(port.device).addr() as u64, port.number));
    let [prefix, guid] = transmute!(ends.sgid);
    [device, u64::from(number) << 16 | u64::from(ends.pkey.0.get()), prefix, guid]
}

impl Resolver {
    /// With no `port`, it is whichever has the source GID.
    #[inline(always)]
    pub(super) fn cached_attachment(
        &self,
        port: Option<VerbsPort>,
        ends: &Endpoints,
        now: Moment,
    ) -> Option<Attachment> {
        let [attachment, read_at] = self.attachments.0.table().get(&key(port, ends))?;
        let is_fresh = Moment(read_at) > self.freshness.ports_changed() && now < Moment(read_at) + self.settings.ttl;
        is_fresh.then_some(transmute!(attachment))
    }

    pub(super) fn attachment(&self, work: &mut Work, port: Option<VerbsPort>, ends: &Endpoints) -> Attachment {
        if let Some(attachment) = self.cached_attachment(port, ends, clock::coarse()) {
            return attachment;
        }
        let read_at = clock::now();
        let found = port.map_or_else(|| Port::owning(ends.sgid), |port| Port::named(port.device.name(), port.number));
        // Listen first, so that no change falls between reading and listening. A port that we cannot
        // listen to gets no routes.
        let watched = found.filter(|port| port.technology.has_sa() && work.watch.add_device(&port.device));
        let attachment = watched.and_then(|port| port.attachment(ends.pkey)).unwrap_or_default();
        self.attachments.0.table().put(&key(port, ends), &[transmute!(attachment), read_at.0]);
        attachment
    }
}
