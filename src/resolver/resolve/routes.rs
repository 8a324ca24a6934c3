//! The flow of `rdma_resolve_route`, and the life of the ids that it serves.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::io::Errno;

use super::ids::Record;
use super::paths::{Next, Turn};
use super::tally::Hit;
use super::{Found, Resolver, Target, VerbsPort};
use crate::cache::counters::Counter;
use drivers::clock;
use drivers::ucma;
use wire::Attachment;
use wire::{Endpoints, PathKey, PathQuery, PathRecord, PortSpace, SockAddr};

/// An application's id whose address is resolved.
pub struct Connection<'a> {
    /// Its address in memory.
    pub id: usize,
    pub kernel: ucma::KernelId,
    pub port: VerbsPort<'a>,
    pub ends: Endpoints,
    pub source: SockAddr,
    pub destination: SockAddr,
    pub space: PortSpace,
}

impl Connection<'_> {
    #[inline(always)]
    fn key(&self, tos: u8, attachment: Attachment) -> Option<PathKey> {
        let query = PathQuery::of_connection(self.ends, &self.source, &self.destination, self.space, tos);
        Some(PathKey::new(query, attachment.get()?))
    }

    pub(super) fn target(&self, tos: u8) -> Target {
        Target::new(self.source, self.destination, self.space, tos)
    }
}

pub enum Cached {
    Injected(io::Result<()>),
    /// Its port has no SA.
    NotOurs,
    Miss,
}

impl Resolver {
    /// The hit.
    #[inline(always)]
    pub fn cached_route(&self, connection: &Connection, record: Record) -> Cached {
        let now = clock::coarse();
        let Some(attachment) = self.cached_attachment(Some(connection.port), &connection.ends, now) else {
            return Cached::Miss;
        };
        let Some(key) = connection.key(record.tos, attachment) else { return Cached::NotOurs };
        match self.cached_path(&key, now) {
            Some(found) if !record.waiting => Cached::Injected(self.inject(connection, &found)),
            _ => Cached::Miss,
        }
    }

    /// Sees to it that the id gets exactly one event, without waiting. `None` leaves it to librdmacm.
    pub fn resolve_route(&'static self, connection: &Connection, timeout: Duration) -> Option<io::Result<()>> {
        let Record { tos, waiting, .. } = self.ids.get(connection.id)?;
        let mut work = self.work_with_verbs();
        if waiting {
            return work.waiting.is_held(connection.id).then(|| Err(Errno::INVAL.into()));
        }
        let attachment = self.attachment(&mut work, Some(connection.port), &connection.ends);
        connection.key(tos, attachment)?;
        // Making a table can outlast the trust that watching gives, so it comes first.
        self.attach_tables(&mut work.files);
        self.keep_watching(&mut work).ok()?;

        // Catching up on events may have changed the attachment.
        let keyed_at = clock::now();
        let key = connection.key(tos, self.attachment(&mut work, Some(connection.port), &connection.ends))?;
        let turn = match self.next_step(key, keyed_at) {
            Next::Use(found) => return Some(self.inject(connection, &found)),
            Next::Ask(turn) => Some(turn),
            Next::Wait => None,
        };
        self.count(Counter::RouteMisses);
        work.waiting.is_progressing = true;
        self.ids.set_waiting(connection.id, true);
        if turn.is_none() && self.hold(&mut work, connection, tos, key, keyed_at, timeout) {
            log::debug!("route to {}: waiting for a query that is under way", connection.destination);
            return Some(Ok(()));
        }
        log::debug!("route to {}: asking the SA", connection.destination);
        let turn = turn.unwrap_or(Turn::unclaimed(key, keyed_at));
        let asked = self.ask(&mut work.waiting, connection.id, connection.kernel, turn, timeout);
        Some(asked.inspect_err(|_| self.ids.set_waiting(connection.id, false)))
    }

    #[inline(always)]
    fn inject(&self, connection: &Connection, found: &Found) -> io::Result<()> {
        self.count_hit(Hit::Route);
        // The braces copy, so that only a hit that is logged needs these in memory.
        log::debug!("route to {}: from {}", { connection.destination }, { found.source });
        connection.kernel.set_path(&found.record)
    }

    pub fn id_created(&self, id: usize, synchronous: bool) {
        self.ids.insert(id, Record { tos: 0, synchronous, waiting: false });
    }

    /// `None` for an id that is left to librdmacm.
    #[inline(always)]
    pub fn id_record(&self, id: usize) -> Option<Record> {
        self.ids.get(id)
    }

    pub fn tos_set(&self, id: usize, tos: u8) {
        self.ids.update(id, |record| Record { tos, ..record });
    }

    /// To the application, such an id has a query pending, though the kernel knows of none.
    pub fn is_held(&self, id: usize) -> bool {
        self.work().waiting.is_held(id)
    }

    #[inline(always)]
    pub fn is_waiting(&self, id: usize) -> bool {
        self.ids.get(id).is_some_and(|record| record.waiting)
    }

    /// A waiting id's `ROUTE_RESOLVED` or `ROUTE_ERROR` has been fetched. The path is learned only if
    /// we had the kernel ask for it.
    pub fn route_ended(&self, id: usize, path: Option<PathRecord>) {
        self.stop_waiting(id, path);
        self.ids.set_waiting(id, false);
    }

    /// Call before the id is destroyed. Nothing touches it afterwards.
    pub fn id_ending(&self, id: usize) {
        if self.is_waiting(id) {
            self.stop_waiting(id, None);
        }
        self.ids.remove(id);
    }

    pub fn id_migrated(&self, id: usize, synchronous: bool) {
        self.ids.update(id, |record| Record { synchronous, ..record });
    }

    pub fn channel_ending(&self, channel: RawFd) {
        self.work().waiting.forget_channel(channel);
    }

    /// Whatever led to this peer may be stale: its name, its location or its path.
    pub fn connection_failed(&self, ends: Endpoints) {
        log::debug!("a connection to {} failed: dropping its paths", ends.dgid);
        self.distrust(ends);
        self.addresses_changed();
    }

    pub fn addresses_changed(&self) {
        self.freshness.note_address_change();
        self.count(Counter::Invalidations);
    }
}
