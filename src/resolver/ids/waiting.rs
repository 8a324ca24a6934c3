//! The register of waiting ids.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use drivers::sys::descriptor::FileId;
use drivers::ucma::KernelId;
use engine::TransactionId;

use crate::caches::Caches;
use crate::route_driver::{Route, RouteDriver};

#[derive(Clone, Copy)]
pub(super) enum Wait {
    /// To the application it has a query pending, though the kernel knows of none.
    Held,
    /// The kernel is asking the SA for it, and the engine knows that query by this name.
    Asking(TransactionId),
    /// It is to ask for itself, if the kernel knows an SM again before its timeout ends.
    TurnedAway,
    /// A twin's event stands for a `ROUTE_ERROR` with this status. The twin is `None` once it has been destroyed.
    Posted { twin: Option<KernelId>, status: i32 },
}

#[derive(Clone, Copy)]
pub struct WaitingId {
    /// Its address in memory.
    pub(super) address: usize,
    pub(super) kernel: KernelId,
    /// The host may close the channel, and its number may then be a file's.
    pub(super) channel_file: FileId,
    pub(super) route: Route,
    pub(super) wait: Wait,
    /// Its program has set another ToS since it asked, so its own query would no longer be for its key.
    pub(super) has_new_tos: bool,
}

impl WaitingId {
    /// False if the kernel will give it its event.
    pub fn is_ours_to_end(&self) -> bool {
        !matches!(self.wait, Wait::Asking(_))
    }

    /// `None` if the host has closed its channel.
    pub(super) fn checked(&self) -> Option<KernelId> {
        FileId::of(self.kernel.channel).is_ok_and(|file| file == self.channel_file).then_some(self.kernel)
    }
}

#[derive(Default)]
pub struct WaitingIds {
    /// By handle.
    pub(super) all: BTreeMap<u32, Box<WaitingId>>,
    pub(super) asking: BTreeMap<TransactionId, u32>,
    pub(super) turned_away: Vec<u32>,
    last_held: u32,
    /// The twins' events that have been fetched and not acknowledged, each with its id, by their addresses.
    pub(super) unacknowledged: BTreeMap<usize, usize>,
}

/// The waiting ids, with what it takes to start and end their waits.
pub struct Ids<'a> {
    pub(super) waiting: &'a mut WaitingIds,
    pub(super) routes: &'a mut RouteDriver,
    pub(super) caches: &'a Caches,
}

impl WaitingIds {
    pub fn with<'a>(&'a mut self, routes: &'a mut RouteDriver, caches: &'a Caches) -> Ids<'a> {
        Ids { waiting: self, routes, caches }
    }

    pub fn is_ours_to_end(&self, handle: u32) -> bool {
        self.all.get(&handle).is_some_and(|id| id.is_ours_to_end())
    }

    pub fn is_held(&self, handle: u32) -> bool {
        self.all.get(&handle).is_some_and(|id| matches!(id.wait, Wait::Held))
    }

    pub fn has_failed(&self, handle: u32) -> bool {
        self.all.get(&handle).is_some_and(|id| matches!(id.wait, Wait::Posted { .. }))
    }

    /// An id that a forked child has inherited may have the handle of one of the child's own.
    pub fn has(&self, address: usize, handle: u32) -> bool {
        self.all.get(&handle).is_some_and(|id| id.address == address)
    }

    pub fn owes_acknowledgement(&self, address: usize) -> bool {
        self.unacknowledged.values().any(|&owner| owner == address)
    }

    pub fn needs_helper(&self) -> bool {
        !self.turned_away.is_empty()
    }

    /// The channel's file, if the last id to be held is on it and still is.
    pub(super) fn held_channel(&self, channel: RawFd) -> Option<FileId> {
        let last = self.all.get(&self.last_held)?;
        (last.kernel.channel == channel && matches!(last.wait, Wait::Held)).then_some(last.channel_file)
    }

    pub(super) fn insert(&mut self, id: WaitingId) {
        match id.wait {
            Wait::Asking(query) => drop(self.asking.insert(query, id.kernel.handle)),
            Wait::TurnedAway => self.turned_away.push(id.kernel.handle),
            Wait::Held => self.last_held = id.kernel.handle,
            Wait::Posted { .. } => {}
        }
        self.all.insert(id.kernel.handle, Box::new(id));
    }

    pub(super) fn remove(&mut self, handle: u32) -> Option<WaitingId> {
        let id = *self.all.remove(&handle)?;
        if let Wait::Asking(query) = id.wait {
            self.asking.remove(&query);
        }
        Some(id)
    }

    pub fn note_new_tos(&mut self, handle: u32) {
        if let Some(id) = self.all.get_mut(&handle) {
            id.has_new_tos = true;
        }
    }

    pub fn stop_listening_for(&mut self, query: TransactionId) {
        if let Some(&handle) = self.asking.get(&query) {
            self.remove(handle);
        }
    }
}
