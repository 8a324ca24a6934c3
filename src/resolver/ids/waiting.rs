//! The application's ids whose route event is on its way, and the three ways to end their wait.
//!
//! A path is set, for which the kernel queues the event. An error is posted through a twin: a second id
//! on the same channel, which librdmacm takes for the first. Or the id asks the SA itself, as with stock.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::sys::descriptor::FileId;
use drivers::ucma::KernelId;
use engine::{ErrandId, Plea, RouteError, Usable};
use tables::counters::Counter;
use wire::{PathKey, PathRecord, PortSpace, Target};

use crate::caches::Caches;
use crate::ticket::Source;

/// What the engine needs in order to wait for an id.
#[derive(Clone, Copy)]
pub struct Hold {
    pub key: PathKey,
    pub target: Target,
    pub plea: Plea,
    /// Whether it has been counted as a miss. Otherwise it waits only for a probe.
    pub is_miss: bool,
}

#[derive(Clone, Copy)]
pub enum Wait {
    /// To the application it has a query pending, though the kernel knows of none.
    Held(Hold),
    /// It carries this errand of the engine's.
    Asking(ErrandId),
    /// It is to ask for itself, if the kernel knows an SM again before its timeout ends.
    TurnedAway(Hold),
    /// The twin's event stands for a `ROUTE_ERROR` with this status.
    Posted(Hold, Option<KernelId>, i32),
}

#[derive(Clone, Copy)]
pub struct PendingId {
    /// Its address in memory.
    pub address: usize,
    pub kernel: KernelId,
    /// The host may close the channel, and its number may then be a file's.
    pub channel_file: FileId,
    pub wait: Wait,
}

impl PendingId {
    /// False if the kernel will give it its event.
    pub fn is_ours_to_end(&self) -> bool {
        !matches!(self.wait, Wait::Asking(_))
    }

    /// `None` if the host has closed its channel.
    fn checked(&self) -> Option<KernelId> {
        FileId::of(self.kernel.channel).is_ok_and(|file| file == self.channel_file).then_some(self.kernel)
    }
}

#[derive(Default)]
pub struct PendingIds {
    /// By handle.
    ids: BTreeMap<u32, PendingId>,
    asking: BTreeMap<ErrandId, u32>,
    turned_away: Vec<u32>,
    last_held: u32,
    /// The twins' events that have been fetched and not acknowledged, each with its id, by their addresses.
    unacknowledged: BTreeMap<usize, usize>,
}

impl PendingIds {
    pub fn get(&self, handle: u32) -> Option<&PendingId> {
        self.ids.get(&handle)
    }

    pub fn is_held(&self, handle: u32) -> bool {
        self.get(handle).is_some_and(PendingId::is_ours_to_end)
    }

    /// The channel's file, if the last id to be held is on it and still is.
    pub fn held_channel(&self, channel: RawFd) -> Option<FileId> {
        let last =
            self.get(self.last_held).filter(|id| id.kernel.channel == channel && matches!(id.wait, Wait::Held(_)));
        last.map(|id| id.channel_file)
    }

    pub fn needs_helper(&self) -> bool {
        !self.turned_away.is_empty()
    }

    pub fn insert(&mut self, id: PendingId) {
        match id.wait {
            Wait::Asking(errand) => self.asking.extend([(errand, id.kernel.handle)]),
            Wait::TurnedAway(_) => self.turned_away.push(id.kernel.handle),
            Wait::Held(_) => self.last_held = id.kernel.handle,
            Wait::Posted(..) => {}
        }
        self.ids.insert(id.kernel.handle, id);
    }

    pub fn remove(&mut self, handle: u32) -> Option<PendingId> {
        let id = self.ids.remove(&handle)?;
        if let Wait::Asking(errand) = id.wait {
            self.asking.remove(&errand);
        }
        Some(id)
    }

    pub fn on_channel(&self, channel: RawFd) -> Vec<u32> {
        self.ids.values().filter(|id| id.kernel.channel == channel).map(|id| id.kernel.handle).collect()
    }

    pub fn stop_listening_for(&mut self, errand: ErrandId) {
        self.asking.get(&errand).copied().and_then(|handle| self.remove(handle));
    }

    /// Replies that the kernel has for ids, though their program may not fetch the events for a long time.
    pub fn take_replies(&mut self) -> Vec<(ErrandId, PathRecord)> {
        // Some kernels show a path while they are still copying it.
        let settled = |id: &PendingId| {
            let id = id.checked()?;
            id.path().ok().filter(|path| path.mtu_bytes().is_some() && id.path().is_ok_and(|again| again == *path))
        };
        let replies: Vec<_> = self
            .asking
            .iter()
            .filter_map(|(&errand, handle)| Some((errand, settled(self.ids.get(handle)?)?)))
            .collect();
        replies.iter().for_each(|&(errand, _)| self.stop_listening_for(errand));
        replies
    }

    /// Sees to it that a held id gets its one event.
    pub fn answer(&mut self, caches: &Caches, handle: u32, answer: Result<Usable, RouteError>) {
        let Some(id @ PendingId { wait: Wait::Held(hold), .. }) = self.remove(handle) else { return };
        match (hold.is_miss, answer.ok().filter(|usable| usable.table.is_some())) {
            (true, Some(_)) => caches.count(Counter::Coalesced),
            (true, None) => {}
            (false, Some(usable)) => caches.count_route_hit(&usable),
            (false, None) => caches.count(Counter::RouteMisses),
        }
        // The kernel itself refuses a path for an id that needs none.
        if id.checked().is_none_or(|kernel| answer.is_err() && !kernel.lacks_route()) {
            return;
        }
        let destination = hold.target.destination;
        let ended = match answer {
            Ok(usable) => {
                log::debug!("route to {destination}: from {}", Source::of(&usable));
                id.kernel.set_path(&usable.record)
            }
            Err(RouteError::NoPath) => self.post(id, hold, -libc::EINVAL),
            Err(RouteError::Silent) => self.post(id, hold, -libc::ETIMEDOUT),
            Err(RouteError::Unreadable(fault)) => Err(io::Error::other(fault)),
            Err(RouteError::NotSent(errno)) => Err(io::Error::from_raw_os_error(errno)),
        };
        if let Err(error) = ended {
            log::debug!("route to {destination}: it asks the SA itself, since we cannot: {error}");
            let timeout = hold.plea.timeout;
            let left = if answer.is_err_and(|error| error == RouteError::Silent) { timeout / 20 } else { timeout };
            self.let_ask(caches, id, hold, left.max(Duration::from_millis(1)));
        }
    }

    /// The kernel answers the id from here on. We learn nothing from that: its ToS may have changed meanwhile.
    pub fn let_ask(&mut self, caches: &Caches, id: PendingId, hold: Hold, timeout: Duration) {
        match id.kernel.resolve_route(timeout) {
            Ok(()) => caches.count(Counter::SaQueries),
            Err(_)
                if clock::now() > hold.plea.since + hold.plea.timeout
                    && self.post(id, hold, -libc::ETIMEDOUT).is_ok() => {}
            Err(_) => self.insert(PendingId { wait: Wait::TurnedAway(hold), ..id }),
        }
    }

    pub fn retry_turned_away(&mut self, caches: &Caches) {
        for handle in std::mem::take(&mut self.turned_away) {
            if let Some(&id @ PendingId { wait: Wait::TurnedAway(hold), .. }) = self.ids.get(&handle) {
                self.ids.remove(&handle);
                if id.checked().is_some_and(KernelId::lacks_route) {
                    self.let_ask(caches, id, hold, hold.plea.timeout);
                }
            }
        }
    }

    /// The twin resolves an address by GIDs, which sends nothing and ends in one event.
    pub fn post(&mut self, id: PendingId, hold: Hold, status: i32) -> io::Result<()> {
        log::debug!("route to {}: failed after {:?}", hold.target.destination, clock::now().since(hold.plea.since));
        let twin = KernelId::create(id.kernel.channel, PortSpace::IB, id.address as u64)?;
        twin.resolve(&hold.target.by_gid(hold.key.ends), Duration::from_secs(1)).inspect_err(|_| twin.destroy())?;
        self.insert(PendingId { wait: Wait::Posted(hold, Some(twin), status), ..id });
        Ok(())
    }

    pub fn owe_acknowledgement(&mut self, event: usize, id: usize) {
        self.unacknowledged.insert(event, id);
    }

    /// False if the event is not a twin's.
    pub fn acknowledge(&mut self, event: usize) -> bool {
        self.unacknowledged.remove(&event).is_some()
    }

    pub fn owes_acknowledgement(&self, id: usize) -> bool {
        self.unacknowledged.values().any(|&owner| owner == id)
    }
}
