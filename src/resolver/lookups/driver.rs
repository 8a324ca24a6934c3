//! Carries out the address engine's actions, and reports each lookup's results to those who wait for it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use drivers::ibacm::{self, Question};
use drivers::ucma::{KernelEvent, KernelId};
use drivers::{clock, rtnetlink};
use engine::addresses::{
    self, AddressAction, AddressEngine, AddressError, AddressEvent, Fallbacks, Finder, Location, LookupId,
};
use engine::arp::{ArpAdmission, ArpRequest};
use engine::{Admission, Caller, Need, RouteError, RouteRequest, Timeout, Usable};
use tables::counters::Counter;
use wire::{Endpoints, PathKey, Target, acm, cm_event};

use super::failure::Failure;
use super::progress::{Found, Progress};
use crate::arp_driver::ArpDriver;
use crate::caches::{Caches, Namespace, TableFiles};
use crate::route_driver::{Client, Route, RouteDriver};
use crate::watch::Watch;

const ROUTE_TIMEOUT: Timeout = Timeout(Duration::from_secs(4));

/// What lookups work with.
pub struct Tools<'a> {
    pub caches: &'a Caches,
    pub routes: &'a mut RouteDriver,
    pub arp: &'a mut ArpDriver,
    pub watch: &'a mut Watch,
    pub files: &'a mut TableFiles,
    /// The helper's.
    pub namespace: Namespace,
}

#[derive(Clone)]
struct Lookup {
    target: Target,
    /// `None` if only its neighbour is wanted.
    need: Option<Need>,
    progress: Arc<Progress>,
}

/// Lookups of the same target for the same need are one.
type Name = ([u64; 13], Option<bool>);

fn name_of(target: &Target, need: Option<Need>) -> Name {
    (target.words(), need.map(|need| need == Need::Hint))
}

#[derive(Default)]
pub struct Lookups {
    engine: AddressEngine,
    all: BTreeMap<LookupId, Lookup>,
    by_name: BTreeMap<Name, Arc<Progress>>,
    /// The private ids on which the kernel is resolving an address, by handle.
    asking_kernel: BTreeMap<u32, (LookupId, KernelId)>,
    asking_ibacm: BTreeMap<LookupId, Question>,
}

impl Lookups {
    /// Joins the lookup of this target, or queues one.
    pub fn request(&mut self, caches: &Caches, target: &Target, need: Option<Need>) -> Arc<Progress> {
        if let Some(progress) = self.by_name.get(&name_of(target, need)) {
            return progress.clone();
        }
        let Some(id) = self.engine.request(*target, fallbacks_for(caches, target)) else {
            return Progress::failed(Failure::Unavailable("too many lookups are queued"));
        };
        let progress = Arc::<Progress>::default();
        self.by_name.insert(name_of(target, need), progress.clone());
        self.all.insert(id, Lookup { target: *target, need, progress: progress.clone() });
        progress
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn has_work(&self) -> bool {
        self.engine.has_work()
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.asking_ibacm.values().map(Question::fd)
    }

    /// Takes each lookup as far as it will go without waiting. `events` is an error if the private ids were lost.
    pub fn advance(&mut self, tools: &mut Tools, events: io::Result<Vec<KernelEvent>>) {
        match events {
            Ok(events) => events.iter().for_each(|event| self.take_kernel_event(tools.routes, event)),
            Err(_) => {
                for (id, _) in std::mem::take(&mut self.asking_kernel).into_values() {
                    self.engine.report(id, AddressEvent::KernelLost, clock::now());
                }
            }
        }
        self.take_ibacm_replies();
        self.engine.step(!tools.watch.devices.any_wanted(), clock::now());
        while let Some((id, action)) = self.engine.next_action() {
            if let Some(event) = self.carry_out(tools, id, action) {
                self.engine.report(id, event, clock::now());
            }
        }
    }

    pub fn answer(&mut self, id: LookupId, answer: Result<Usable, RouteError>) {
        self.end(id, answer.map(Found::from).map_err(Failure::from));
    }

    pub fn release(&mut self, id: LookupId, timeout: Duration) {
        self.engine.report(id, AddressEvent::Turn(timeout), clock::now());
    }

    pub fn abandon(&mut self) {
        for progress in std::mem::take(self).by_name.values() {
            progress.end(Err(Failure::Unavailable("the helper thread ended")));
        }
    }

    fn end(&mut self, id: LookupId, outcome: Result<Found, Failure>) {
        let Some(lookup) = self.all.remove(&id) else { return };
        if let Err(failure) = &outcome {
            log::debug!("lookup of {}: {failure}", lookup.target.destination);
        }
        self.engine.end(id);
        self.by_name.remove(&name_of(&lookup.target, lookup.need));
        lookup.progress.end(outcome);
    }

    fn take_kernel_event(&mut self, routes: &mut RouteDriver, event: &KernelEvent) {
        let Some((id, kernel)) = self.asking_kernel.remove(&event.handle) else { return };
        let found = match event.kind {
            cm_event::ADDR_RESOLVED => {
                kernel.endpoints().and_then(|ends| Ok(addresses::Found { ends, source: kernel.source()? }))
            }
            _ => Err(event.error()),
        };
        match found.as_ref().ok().zip(self.all.get(&id)) {
            Some((found, lookup)) => {
                routes.private_ids_mut().keep_addressed(lookup.target.query(found.ends, &found.source), kernel)
            }
            None => kernel.destroy(),
        }
        self.engine.report(id, AddressEvent::Kernel(found.map_err(errno)), clock::now());
    }

    /// Only the GIDs are taken. ibacm's cached path ignores QoS and may be a day old.
    fn take_ibacm_replies(&mut self) {
        self.asking_ibacm.retain(|id, question| {
            let resolved = match question.reply() {
                Ok(None) => return true,
                Ok(Some(reply)) => acm::parse_resolved(reply),
                Err(_) => None,
            };
            let found =
                resolved.zip(self.all.get(id)).map(|(acm::Resolved { record, source }, lookup)| addresses::Found {
                    ends: Endpoints { sgid: record.sgid, dgid: record.dgid, pkey: record.pkey.as_full() },
                    source: if source.is_set() { source } else { lookup.target.source },
                });
            self.engine.report(*id, AddressEvent::Ibacm(found), clock::now());
            false
        });
    }

    /// Returns the action's result, if that is known at once.
    fn carry_out(&mut self, tools: &mut Tools, id: LookupId, action: AddressAction) -> Option<AddressEvent> {
        let lookup = self.all.get(&id)?.clone();
        match action {
            AddressAction::AwaitTurn { timeout, has_fallback } => {
                return await_turn(tools, id, &lookup.target, timeout, has_fallback);
            }
            AddressAction::AskKernel(timeout) => return self.ask_kernel(tools, id, &lookup.target, timeout),
            AddressAction::FindLocalEnd => {
                return Some(AddressEvent::LocalEnd(local_end(tools.routes, &lookup.target).ok()));
            }
            AddressAction::AskIbacm => {
                let request = acm::resolve_address(lookup.target.source.ip(), lookup.target.destination.ip()?);
                let Ok(question) = Question::ask(&request) else { return Some(AddressEvent::Ibacm(None)) };
                self.asking_ibacm.insert(id, question);
            }
            AddressAction::CancelIbacm => drop(self.asking_ibacm.remove(&id)),
            AddressAction::ReadPort(ends) => {
                let attachment = tools.watch.attachment(tools.caches, None, &ends);
                return Some(attachment.map_or(AddressEvent::DeviceNotOpen, AddressEvent::Port));
            }
            AddressAction::Located(location, by, key) => {
                if let Some(outcome) = take_location(tools, id, &lookup, (location, by), key) {
                    self.end(id, outcome);
                }
            }
            AddressAction::Failed(error, nowhere) => {
                if let Some(nowhere) = nowhere {
                    tools.caches.locations.put(&lookup.target, tools.namespace, nowhere);
                }
                self.end(id, Err(error.into()));
            }
        }
        None
    }

    fn ask_kernel(
        &mut self,
        tools: &mut Tools,
        id: LookupId,
        target: &Target,
        timeout: Duration,
    ) -> Option<AddressEvent> {
        if let Some(Err(error)) = target.destination.ip().map(|ip| tools.watch.network.expect(ip)) {
            self.end(id, Err(Failure::NotSent(error)));
            return None;
        }
        match tools.routes.private_ids().resolve_address(target, target.private_space(), timeout) {
            Ok(kernel) => drop(self.asking_kernel.insert(kernel.handle, (id, kernel))),
            Err(error) => return Some(AddressEvent::Kernel(Err(errno(error)))),
        }
        None
    }
}

pub fn fallbacks_for(caches: &Caches, target: &Target) -> Fallbacks {
    target.destination.ip().map_or_else(Fallbacks::default, |ip| Fallbacks {
        listed: caches.hosts.current().and_then(|hosts| hosts.gid_of_address(ip)),
        ibacm: ibacm::is_offered(),
    })
}

/// `None` if the lookup is held until the ARP engine releases it.
fn await_turn(
    tools: &mut Tools,
    id: LookupId,
    target: &Target,
    timeout: Timeout,
    has_fallback: bool,
) -> Option<AddressEvent> {
    let caches = tools.caches;
    let Some(neighbour) = caches.neighbours.unknown(&caches.freshness, &target.source, &target.destination) else {
        return Some(AddressEvent::Turn(timeout.0));
    };
    caches.attach_tables(tools.files);
    caches.count(Counter::NeighbourMisses);
    let request = ArpRequest { neighbour, timeout, since: clock::now(), has_fallback };
    let admission = tools.arp.request(caches, (Client::Lookup(id), *target), request, || true);
    (admission == ArpAdmission::Go).then_some(AddressEvent::Turn(timeout.0))
}

/// Caches the location, and asks the route engine for its path. Returns the lookup's outcome if it has one already.
fn take_location(
    tools: &mut Tools,
    id: LookupId,
    lookup: &Lookup,
    (location, by): (Location, Finder),
    key: Result<PathKey, AddressError>,
) -> Option<Result<Found, Failure>> {
    let (caches, target) = (tools.caches, &lookup.target);
    if let (Ok(_), Some(ip)) = (key, target.destination.ip()) {
        let neighbour = (by == Finder::Kernel).then_some(location.ends.dgid);
        tools.watch.network.rely_on(caches, ip, neighbour, location.source.ip());
    }
    caches.locations.put(target, tools.namespace, location);
    let key = match key {
        Ok(key) => key,
        Err(error) => {
            lookup.progress.locate(location, by.into());
            return Some(Err(error.into()));
        }
    };
    caches.attach_tables(tools.files);
    lookup.progress.locate(location, by.into());
    let Some(need) = lookup.need else { return Some(Err(Failure::Unavailable("no path was asked for"))) };
    let (Some(evidence), now) = (caches.evidence(), clock::now()) else {
        return Some(Err(Failure::Unavailable("there is no memory for a table")));
    };
    let request = RouteRequest::new(Caller::Lookup(need), ROUTE_TIMEOUT, now);
    let route = Route { key, target: location.to_ask(target), request };
    match tools.routes.request(&evidence, Client::Lookup(id), route, |_| true, now) {
        Admission::Hit(usable) => Some(Ok(usable.into())),
        Admission::Held | Admission::OwnQuery(_) => None,
    }
}

/// The local GID, partition and address that the target's connection would start from.
fn local_end(routes: &RouteDriver, target: &Target) -> io::Result<addresses::Found> {
    let source = if target.source.is_one_port() { target.source } else { rtnetlink::source_for(&target.destination)? };
    let id = routes.private_ids().create_id(target.space)?;
    let ends = id.bind(&source).and_then(|()| id.endpoints());
    id.destroy();
    Ok(addresses::Found { ends: ends?, source })
}

fn errno(error: io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EIO)
}
