//! The lookups of one process: those under way, and the queue behind them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, PoisonError};

use rustix::io::Errno;

use super::lookup::Lookup;
use super::namespace::Namespace;
use super::{Failure, Resolver, Target, Ticket, Work};
use drivers::clock;
use drivers::ucma::{Channel, KernelId};
use wire::Moment;
use wire::PortSpace;

const MOST_ACTIVE: usize = 256;
const MOST_QUEUED: usize = 4096;
/// Of the active ones, so many may be asking the SA or ibacm.
const MOST_ASKING: usize = 32;

#[derive(Default)]
pub struct Lookups {
    /// Opened with the helper's credentials.
    channel: Option<Channel>,
    tickets: BTreeMap<[u64; 13], Arc<Ticket>>,
    queue: VecDeque<Lookup>,
    active: Vec<Lookup>,
    asking: usize,
}

impl Lookups {
    /// Joins the lookup of this target, or queues one.
    pub fn start(&mut self, target: &Target) -> Arc<Ticket> {
        if let Some(ticket) = self.tickets.get(&target.words()) {
            return ticket.clone();
        }
        if self.queue.len() >= MOST_QUEUED {
            return Ticket::failed(Failure::Unavailable("too many lookups are queued"));
        }
        let lookup = Lookup::new(*target);
        let ticket = lookup.ticket.clone();
        self.tickets.insert(target.words(), ticket.clone());
        self.queue.push_back(lookup);
        ticket
    }

    pub fn is_empty(&self) -> bool {
        self.tickets.is_empty()
    }

    /// Since when the newest lookup that no descriptor will wake has waited.
    pub fn newest_waiting(&self) -> Option<Moment> {
        let startable = self.queue.front().filter(|_| self.active.len() < MOST_ACTIVE);
        self.active.iter().chain(startable).filter_map(Lookup::waiting_since).max()
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        let channel = self.channel.iter().map(|channel| channel.descriptor().number());
        channel.chain(self.active.iter().filter_map(Lookup::fd))
    }

    pub fn open_channel(&mut self) {
        self.channel = Channel::open().ok();
    }

    pub fn channel_is_usable(&self) -> bool {
        self.channel.as_ref().is_some_and(Channel::is_usable)
    }

    pub fn create_id(&self, space: PortSpace) -> io::Result<KernelId> {
        self.channel.as_ref().ok_or(Errno::NOENT)?.create_id(space)
    }

    /// Takes one of the places for asking, until the next round counts again.
    pub fn may_ask(&mut self) -> bool {
        self.asking += 1;
        self.asking <= MOST_ASKING
    }

    pub fn has_room_to_ask(&self) -> bool {
        self.asking < MOST_ASKING
    }
}

impl Resolver {
    /// Starts to find the target's path, in the background.
    pub fn look_up(&'static self, target: &Target) -> Arc<Ticket> {
        let mut work = self.work_with_verbs();
        if self.keep_watching(&mut work).is_err() {
            return Ticket::failed(Failure::Unavailable("the helper thread cannot be started"));
        }
        if work.helper.namespace != Namespace::current() {
            return Ticket::failed(Failure::Unavailable("the helper thread is in another namespace"));
        }
        work.helper.wake();
        work.lookups.start(target)
    }

    /// Waits for a condition on tickets. False if the deadline came first.
    pub fn wait_until(&self, deadline: Moment, holds: impl Fn() -> bool) -> bool {
        let waited = self.progress.wait_timeout_while(self.work(), deadline.since(clock::now()), |_| !holds());
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Looks up many targets, a bounded number at a time, and reports each in order. One that is
    /// unfinished at the deadline goes on, if it had begun.
    pub fn prefetch(&'static self, targets: &[Target], deadline: Moment, mut report: impl FnMut(usize, &Ticket)) {
        let mut unstarted = targets.iter();
        let mut window: VecDeque<_> =
            unstarted.by_ref().take(MOST_QUEUED / 2).map(|target| self.look_up(target)).collect();
        for index in 0.. {
            let Some(ticket) = window.pop_front() else { break };
            self.wait_until(deadline, || ticket.outcome().is_some());
            report(index, &ticket);
            window.extend(unstarted.next().map(|target| self.look_up(target)));
        }
    }

    /// The helper's part: takes each lookup as far as it will go without waiting.
    pub(super) fn advance_lookups(&self, work: &mut Work, ready: &[RawFd]) {
        let signalled =
            work.lookups.channel.as_ref().is_some_and(|channel| ready.contains(&channel.descriptor().number()));
        if work.lookups.is_empty() && !signalled {
            return;
        }
        let mut active = std::mem::take(&mut work.lookups.active);
        work.lookups.asking = active.iter().filter(|lookup| lookup.is_asking()).count();
        // Reading also shows whether the host has closed the channel or changed its credentials.
        if self.deliver_events(work, &mut active).is_err() || work.lookups.channel.is_none() {
            active.iter_mut().filter(|lookup| lookup.has_id()).for_each(|lookup| self.restart_lookup(lookup));
            work.lookups.open_channel();
        }
        let room = (MOST_ACTIVE - active.len()).min(work.lookups.queue.len());
        active.extend(work.lookups.queue.drain(..room));

        active.retain_mut(|lookup| {
            self.advance_lookup(work, lookup);
            lookup.ticket.outcome().is_none() || work.lookups.tickets.remove(&lookup.target.words()).is_none()
        });
        work.lookups.active = active;
        self.progress.notify_all();
    }

    fn deliver_events(&self, work: &mut Work, active: &mut [Lookup]) -> io::Result<()> {
        while let Some(event) = work.lookups.channel.as_ref().map_or(Ok(None), Channel::next_event)? {
            if let Some(lookup) = active.iter_mut().find(|lookup| lookup.owns(event.handle)) {
                self.lookup_event(work, lookup, &event);
            }
        }
        Ok(())
    }

    pub(super) fn abandon_lookups(&self, lookups: &mut Lookups) {
        let mut abandoned = std::mem::take(lookups);
        abandoned.active.iter_mut().for_each(|lookup| self.restart_lookup(lookup));
        abandoned.tickets.values().for_each(|ticket| ticket.end(Err(Failure::Unavailable("the helper thread ended"))));
        self.progress.notify_all();
    }
}
