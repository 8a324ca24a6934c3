//! Applications' ids whose route is on its way: those that asked the SA, and those held back to
//! share another's answer.
//!
//! User space cannot post `ROUTE_ERROR`. So a held id that gets no answer asks the SA after all,
//! in time to fail when stock would.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use super::paths::Turn;
use super::{Connection, Failure, Resolver, Target, Ticket, Work};
use crate::cache::counters::Counter;
use drivers::clock;
use drivers::sys::descriptor::FileId;
use drivers::sys::thread::is_real_time;
use drivers::ucma;
use wire::Moment;
use wire::{PathKey, PathRecord};

/// With a shorter timeout, the id's own query would end too long after it.
const LEAST_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Waiting {
    asked: BTreeMap<usize, Turn>,
    held: BTreeMap<usize, Held>,
    /// Whether the application has missed a route or fetched one since the helper's last tick.
    pub is_progressing: bool,
}

struct Held {
    kernel: ucma::KernelId,
    channel_file: FileId,
    target: Target,
    key: PathKey,
    since: Moment,
    timeout: Duration,
    /// Our own query, once the first asker has gone quiet. The id stays held, so it can still take
    /// whichever reply comes first.
    takeover: Option<Arc<Ticket>>,
}

impl Held {
    fn time_left(&self, now: Moment) -> Duration {
        (self.since + self.timeout).since(now)
    }

    /// What the id's own query gets after the timeout. For stock the kernel overruns by twice as much.
    fn reserve(&self) -> Duration {
        self.timeout / 20
    }

    /// False once the host has closed the channel, whose number may now be a file's.
    fn is_reachable(&self) -> bool {
        FileId::of(self.kernel.channel).is_ok_and(|file| file == self.channel_file)
    }
}

impl Waiting {
    pub fn is_held(&self, id: usize) -> bool {
        self.held.contains_key(&id)
    }

    /// When the id that was held last began to wait.
    pub fn newest_held(&self) -> Option<Moment> {
        self.held.values().map(|held| held.since).max()
    }

    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn forget_channel(&mut self, channel: RawFd) {
        self.held.retain(|_, held| held.kernel.channel != channel);
    }
}

impl Resolver {
    /// Has the kernel query the SA on the application's id. We learn the reply when it is fetched.
    pub(super) fn ask(
        &self,
        waiting: &mut Waiting,
        id: usize,
        kernel: ucma::KernelId,
        turn: Turn,
        timeout: Duration,
    ) -> io::Result<()> {
        kernel.resolve_route(timeout).inspect_err(|_| self.end_turn(turn, None))?;
        waiting.asked.insert(id, turn);
        self.count(Counter::SaQueries);
        Ok(())
    }

    /// Holds the id back if the helper is sure to be able to finish it.
    pub(super) fn hold(
        &'static self,
        work: &mut Work,
        connection: &Connection,
        tos: u8,
        key: PathKey,
        since: Moment,
        timeout: Duration,
    ) -> bool {
        // A real-time thread that polls its channel would starve the helper. If this thread may use
        // both the id and the helper's channel, so may the helper.
        let kernel = connection.kernel;
        let has_no_route = kernel.path().is_err_and(|error| error.raw_os_error() == Some(libc::ENODATA));
        let possible =
            timeout >= LEAST_TIMEOUT && !is_real_time() && has_no_route && self.helper_has_our_credentials(work);
        let (true, Ok(channel_file)) = (possible, FileId::of(kernel.channel)) else { return false };
        let held = Held { kernel, channel_file, target: connection.target(tos), key, since, timeout, takeover: None };
        work.waiting.held.insert(connection.id, held);
        work.helper.wake_soon();
        true
    }

    pub(super) fn stop_waiting(&self, id: usize, reply: Option<PathRecord>) {
        let mut work = self.work();
        work.waiting.is_progressing = true;
        work.waiting.held.remove(&id);
        if let Some(turn) = work.waiting.asked.remove(&id) {
            self.end_turn(turn, reply);
            if work.waiting.holds_any() || !work.lookups.is_empty() {
                work.helper.wake();
            }
        }
    }

    /// A program may ask for all its routes before it fetches any. While it is at that, the replies
    /// are on their way, and nobody need take over.
    pub(super) fn extend_turns(&self, waiting: &mut Waiting, now: Moment) {
        if std::mem::take(&mut waiting.is_progressing) {
            waiting.asked.values_mut().for_each(|turn| self.extend_turn(turn, now));
        }
    }

    /// The helper's part: finishes each held id that can be finished.
    pub(super) fn serve_held(&self, work: &mut Work) {
        let now = clock::now();
        let mut held = std::mem::take(&mut work.waiting.held);
        held.retain(|&id, held| {
            if let Some(found) = self.cached_path(&held.key, now) {
                if held.is_reachable() && held.kernel.set_path(&found.record).is_ok() {
                    self.count(Counter::Coalesced);
                }
                return false;
            }
            match held.takeover.as_ref().map(|ticket| ticket.outcome()) {
                _ if held.time_left(now).is_zero() => return self.let_go(&mut work.waiting, id, held),
                Some(Some(Err(Failure::SaSilent))) => held.takeover = None,
                // The SA said no, which the id has to hear for itself, or the reply did not fit.
                Some(Some(_)) => return self.let_go(&mut work.waiting, id, held),
                None if !self.is_being_asked(&held.key, now) => held.takeover = Some(work.lookups.start(&held.target)),
                _ => {}
            }
            true
        });
        work.waiting.held = held;
    }

    /// Lets every held id ask for itself.
    pub(super) fn release_held(&self, waiting: &mut Waiting) {
        let mut held = std::mem::take(&mut waiting.held);
        held.retain(|&id, held| self.let_go(waiting, id, held));
        waiting.held = held;
    }

    /// Has the id ask for itself now, if it is held: before its ToS changes, and before it moves to a
    /// channel that the helper may be unable to use. False if the kernel would not take the query.
    pub fn release(&self, id: usize) -> bool {
        if !self.is_waiting(id) {
            return true;
        }
        let waiting = &mut self.work().waiting;
        let refused = waiting.held.remove(&id).filter(|held| self.let_go(waiting, id, held));
        refused.map(|held| waiting.held.insert(id, held)).is_none()
    }

    /// Has a held id ask the SA. True if that must be tried again: the kernel knows no SM just now.
    fn let_go(&self, waiting: &mut Waiting, id: usize, held: &Held) -> bool {
        let (turn, timeout) = (Turn::unclaimed(held.key, held.since), held.time_left(clock::now()).max(held.reserve()));
        held.is_reachable()
            && self
                .ask(waiting, id, held.kernel, turn, timeout)
                .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}
