//! The lookups of one process: those under way, the queue behind them, and waiting for them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use drivers::clock;
use drivers::port::Port;
use drivers::ucma::KernelEvent;
use drivers::verbs::PortEvents;
use engine::{Need, RouteError, Usable};
use wire::{Moment, Target};

use crate::lookup::{Lookup, Tools};
use crate::namespace::Namespace;
use crate::{Failure, Found, Resolver, Ticket, helper};

const MOST_ACTIVE: usize = 256;
const MOST_QUEUED: usize = 4096;
/// Of the active ones, so many may be asking ibacm.
const MOST_ASKING: usize = 32;

#[derive(Default)]
pub(crate) struct Lookups {
    tickets: BTreeMap<([u64; 13], bool), Arc<Ticket>>,
    queue: VecDeque<Lookup>,
    active: BTreeMap<u64, Lookup>,
    last_number: u64,
}

fn name_of(target: &Target, need: Need) -> ([u64; 13], bool) {
    (target.words(), need == Need::Hint)
}

impl Lookups {
    /// Joins the lookup of this target, or queues one.
    fn join_or_queue(&mut self, target: &Target, need: Need) -> Arc<Ticket> {
        if let Some(ticket) = self.tickets.get(&name_of(target, need)) {
            return ticket.clone();
        }
        if self.queue.len() >= MOST_QUEUED || self.queue.try_reserve(1).is_err() {
            return Ticket::failed(Failure::Unavailable("too many lookups are queued"));
        }
        self.last_number += 1;
        let lookup = Lookup::new(self.last_number, *target, need);
        let ticket = lookup.ticket.clone();
        self.tickets.insert(name_of(target, need), ticket.clone());
        self.queue.push_back(lookup);
        ticket
    }

    pub fn is_empty(&self) -> bool {
        self.tickets.is_empty()
    }

    /// At once, if one could start.
    pub fn due_at(&self) -> Moment {
        if self.queue.is_empty() || self.active.len() >= MOST_ACTIVE { Moment::NEVER } else { Moment(1) }
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.active.values().filter_map(Lookup::fd)
    }

    /// Takes each lookup as far as it will go without waiting. `events` fails if their ids were lost.
    pub fn advance(&mut self, tools: &mut Tools, events: io::Result<Vec<KernelEvent>>) {
        let mut asking = self.fds().count();
        let mut with_room = |lookup: &mut Lookup, step: &mut dyn FnMut(&mut Lookup, bool)| {
            let was_asking = lookup.fd().is_some();
            step(lookup, asking < MOST_ASKING);
            asking = asking + usize::from(lookup.fd().is_some()) - usize::from(was_asking);
        };
        for event in events.inspect_err(|_| self.active.values_mut().for_each(Lookup::lose_id)).unwrap_or_default() {
            if let Some(lookup) = self.active.values_mut().find(|lookup| lookup.owns(event.handle)) {
                with_room(lookup, &mut |lookup, has_room| lookup.take_event(tools, &event, has_room));
            }
        }
        let room = (MOST_ACTIVE - self.active.len()).min(self.queue.len());
        self.active.extend(self.queue.drain(..room).map(|lookup| (lookup.number, lookup)));
        self.active.retain(|_, lookup| {
            if lookup.ticket.outcome().is_none() {
                with_room(lookup, &mut |lookup, has_room| lookup.advance(tools, has_room));
            }
            lookup.ticket.outcome().is_none() || self.tickets.remove(&name_of(&lookup.target, lookup.need)).is_none()
        });
    }

    pub fn answer(&mut self, number: u64, answer: Result<Usable, RouteError>) {
        if let Some(lookup) = self.active.remove(&number) {
            self.tickets.remove(&name_of(&lookup.target, lookup.need));
            lookup.end(answer.map(Found::from).map_err(Failure::from));
        }
    }

    pub fn abandon(&mut self) {
        std::mem::take(self)
            .tickets
            .values()
            .for_each(|ticket| ticket.end(Err(Failure::Unavailable("the helper thread ended"))));
    }
}

/// Starts to find the target's path, in the background.
pub fn start(resolver: &'static Resolver, target: &Target, need: Need) -> Arc<Ticket> {
    let mut work = resolver.work_after_loading();
    if helper::keep_watching(resolver, &mut work).is_err() {
        return Ticket::failed(Failure::Unavailable("the helper thread cannot be started"));
    }
    if work.helper.namespace != Namespace::current() {
        return Ticket::failed(Failure::Unavailable("the helper thread is in another namespace"));
    }
    work.helper.wake();
    let (ticket, wants_devices) = (work.lookups.join_or_queue(target, need), work.watch.wants_devices());
    drop(work);
    if wants_devices {
        open_devices(resolver);
    }
    ticket
}

/// Waits for a condition on tickets. False if the deadline came first. The wait is for the fabric, so
/// the time that it takes to open a device is added.
pub fn wait_until(resolver: &Resolver, mut deadline: Moment, holds: impl Fn() -> bool) -> bool {
    loop {
        let wants_devices =
            resolver.wait_while(deadline, |work| !holds() && !work.watch.wants_devices()).watch.wants_devices();
        if holds() || !wants_devices {
            return holds();
        }
        let began = clock::now();
        open_devices(resolver);
        deadline = deadline + clock::now().since(began);
    }
}

/// Opens the devices of these ports now, for lookups that nobody will wait for.
pub(crate) fn prepare_devices(resolver: &Resolver, ports: &[Port]) {
    let mut work = resolver.work_after_loading();
    for port in ports {
        work.watch.listen_to(port, None, resolver.settings().ttl);
    }
    drop(work);
    open_devices(resolver);
}

/// This needs `malloc` and librdmacm, so it is for a caller's thread, outside the lock.
fn open_devices(resolver: &Resolver) {
    let wanted = resolver.work().watch.wanted_devices();
    for (port, is_first_time) in wanted {
        // If we lost its stream, the host may have closed librdmacm's descriptors as well.
        let lent = is_first_time.then(|| (resolver.lend_context)(&port)).flatten();
        let opened = lent
            .and_then(|fd| PortEvents::beside(&port.device, fd).ok())
            .map_or_else(|| PortEvents::open(&port.device), Ok);
        let mut work = resolver.work();
        work.watch.add_device(&port.device, opened);
        work.helper.wake();
    }
}

/// Looks up many targets, a bounded number at a time, and reports each in order with its tag. One that
/// is unfinished at the deadline goes on, if it had begun.
pub fn prefetch<T>(
    resolver: &'static Resolver,
    targets: impl Iterator<Item = (T, Target)>,
    deadline: Moment,
    mut report: impl FnMut(T, &Ticket),
) {
    prepare_devices(resolver, &Port::with_sa().filter(|port| port.subnet().is_some()).collect::<Vec<_>>());
    let mut unstarted = targets.map(|(tag, target)| (tag, start(resolver, &target, Need::Hint)));
    let mut window: VecDeque<_> = unstarted.by_ref().take(MOST_QUEUED / 2).collect();
    while let Some((tag, ticket)) = window.pop_front() {
        wait_until(resolver, deadline, || ticket.outcome().is_some());
        report(tag, &ticket);
        window.extend(unstarted.next());
    }
}
