//! An application's id whose address is resolved.

use std::io;

use drivers::ucma::KernelId;
use engine::Usable;
use wire::{Attachment, Endpoints, PathKey, PathQuery, PortSpace, SockAddr};

use super::note::IdNote;
use crate::caches::VerbsPort;

pub struct Connection<'a> {
    /// Its address in memory.
    pub address: usize,
    pub note: &'a IdNote,
    pub kernel: KernelId,
    pub port: VerbsPort<'a>,
    pub ends: Endpoints,
    pub source: SockAddr,
    pub destination: SockAddr,
    pub space: PortSpace,
}

impl Connection<'_> {
    /// `None` if its port has no SA, or its peer is beyond a router.
    #[inline(always)]
    pub(crate) fn key(&self, tos: u8, attachment: Attachment) -> Option<PathKey> {
        let query = PathQuery::of_connection(self.ends, &self.source, &self.destination, self.space, tos);
        Some(PathKey::new(query, attachment.get().filter(|_| !self.ends.is_routed())?))
    }

    #[inline(always)]
    pub(crate) fn set_path(&self, usable: &Usable) -> io::Result<()> {
        // The braces copy, so that only a hit that is logged needs these in memory.
        log::debug!("route to {}: from {}", { self.destination }, source_of(&{ *usable }));
        self.kernel.set_path(&usable.record)
    }
}

pub(super) fn source_of(usable: &Usable) -> &'static str {
    usable.table.map_or("SA", tables::Kind::name)
}
