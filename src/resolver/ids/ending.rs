//! Giving a waiting id its event, in the way that the engine has chosen.
//!
//! User space cannot post `ROUTE_ERROR`. So a twin, a second id on the same channel that librdmacm takes for the
//! first, raises a harmless event, and our `rdma_get_cm_event` rewrites it.

use std::io;
use std::time::Duration;

use drivers::clock;
use drivers::ucma::KernelId;
use engine::held_id::{self, Ending};
use engine::{Outcome, RouteError, Usable};
use tables::Lifetime;
use tables::counters::Counter;
use wire::PortSpace;

use super::connection::source_of;
use super::waiting::{Ids, Wait, WaitingId};

/// A twin resolves an address by GIDs, which sends nothing and ends at once.
const TWIN_TIMEOUT: Duration = Duration::from_secs(1);

impl Ids<'_> {
    pub fn answer(&mut self, handle: u32, answer: Result<Usable, RouteError>) {
        let Some(id @ WaitingId { wait: Wait::Held, .. }) = self.waiting.remove(handle) else { return };
        // The kernel itself refuses a path for an id that needs none.
        if id.checked().is_some_and(|kernel| answer.is_ok() || kernel.lacks_route()) {
            match &answer {
                Ok(usable) => log::debug!("route to {}: from {}", id.route.target.destination, source_of(usable)),
                Err(error) => log::debug!("route to {}: we have none: {error:?}", id.route.target.destination),
            }
            self.finish(id, held_id::ending(&answer, id.route.request.timeout));
        }
    }

    pub(super) fn finish(&mut self, id: WaitingId, ending: Ending) {
        /// One try of each ending.
        const MOST_TRIES: usize = 3;
        let mut next = Some(ending);
        for _ in 0..MOST_TRIES {
            let Some(ending) = next else { break };
            let Err(error) = self.try_to_finish(id, ending) else { return };
            log::debug!("route to {}: the kernel refuses its ending: {error}", id.route.target.destination);
            next = held_id::after_refusal(ending, &id.route.request, clock::now());
        }
        self.waiting.insert(WaitingId { wait: Wait::TurnedAway, ..id });
    }

    fn try_to_finish(&mut self, id: WaitingId, ending: Ending) -> io::Result<()> {
        match ending {
            Ending::SetPath(path) => id.kernel.set_path(&path)?,
            // We learn nothing from this query: the id's ToS may have changed meanwhile.
            Ending::AskItself(timeout) => {
                id.kernel.resolve_route(timeout)?;
                self.caches.count(Counter::SaQueries);
            }
            Ending::PostError(status) => {
                let twin = KernelId::create(id.kernel.channel, PortSpace::IB, id.address as u64)?;
                twin.resolve(&id.route.target.by_gid(id.route.key.ends), TWIN_TIMEOUT)
                    .inspect_err(|_| twin.destroy())?;
                self.waiting.insert(WaitingId { wait: Wait::Posted { twin: Some(twin), status }, ..id });
            }
        }
        Ok(())
    }

    pub fn retry_turned_away(&mut self) {
        for handle in std::mem::take(&mut self.waiting.turned_away) {
            if let Some(&id @ WaitingId { wait: Wait::TurnedAway, .. }) = self.waiting.all.get(&handle).map(Box::as_ref)
            {
                self.waiting.remove(handle);
                if id.checked().is_some_and(KernelId::lacks_route) {
                    self.finish(id, Ending::AskItself(id.route.request.timeout.0));
                }
            }
        }
    }

    /// Reports the replies that the kernel has for ids, whose program may not fetch the events for a long time.
    pub fn collect_replies(&mut self) {
        let mut open = None;
        // Some kernels show a path while they are still copying it.
        let mut settled = |id: &WaitingId| {
            let channel = Some((id.kernel.channel, id.channel_file));
            let id = if open == channel { id.kernel } else { id.checked()? };
            open = channel;
            id.path().ok().filter(|path| path.mtu_bytes().is_some() && id.path().is_ok_and(|again| again == *path))
        };
        let asking = self.waiting.asking.values().filter_map(|handle| self.waiting.all.get(handle));
        let replies: Vec<_> = asking.filter_map(|id| Some((id.kernel.handle, settled(id)?))).collect();
        for (handle, path) in replies {
            self.end_wait(handle, Outcome::Path(path, Lifetime::Ttl));
        }
    }

    /// A waiting id has had an event about its address. If that was its twin's, returns the status of the
    /// `ROUTE_ERROR` that it stands for. `event` is given if we are to see it acknowledged.
    pub fn take_posted(&mut self, handle: u32, event: Option<usize>) -> Option<i32> {
        let &WaitingId { address, wait: Wait::Posted { twin, status }, .. } = &**self.waiting.all.get(&handle)? else {
            return None;
        };
        self.waiting.remove(handle);
        if let Some(twin) = twin {
            twin.destroy();
        }
        if let Some(event) = event {
            self.waiting.unacknowledged.insert(event, address);
        }
        Some(status)
    }

    /// False if the event is not a twin's.
    pub fn acknowledge(&mut self, event: usize) -> bool {
        self.waiting.unacknowledged.remove(&event).is_some()
    }
}
