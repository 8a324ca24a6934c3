//! One lookup on a private id: the kernel resolves the address and queries the SA, exactly as it
//! would for the application. An address that the kernel cannot resolve goes to ibacm's hosts file,
//! then to ibacm.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::paths::{Next, Turn};
use super::{Failure, Found, Location, Resolver, Source, Target, Ticket, Work};
use crate::cache::counters::Counter;
use drivers::clock;
use drivers::ibacm::{self, Question};
use drivers::rtnetlink;
use drivers::ucma::{KernelEvent, KernelId, event};
use wire::Moment;
use wire::acm;
use wire::{AF_IB, Endpoints, Gid, PathKey, PathRecord, PortSpace, SockAddr};

const ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);
/// The kernel's start over the hosts file and ibacm. If ARP answers later, its event voids theirs.
const HEAD_START: Duration = Duration::from_millis(30);
const IBACM_TIMEOUT: Duration = Duration::from_secs(1);
/// The kernel sends again after each tenth.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(4);

enum Stage {
    Queued,
    KernelAddress,
    /// With what the kernel said.
    IbacmAddress(Question, io::Error),
    /// Waiting for someone else's answer, or for a turn to ask.
    Located(PathKey),
    /// Binding an id by GIDs, since the address would not resolve.
    Binding(Turn),
    KernelPath(Turn),
    IbacmPath(Question, Turn),
    Done,
}

pub struct Lookup {
    pub target: Target,
    pub ticket: Arc<Ticket>,
    stage: Stage,
    stage_began: Moment,
    began: Moment,
    keyed_at: Moment,
    id: Option<KernelId>,
}

impl Lookup {
    pub fn new(target: Target) -> Self {
        let now = clock::now();
        Self {
            target,
            ticket: Arc::default(),
            stage: Stage::Queued,
            stage_began: now,
            began: now,
            keyed_at: now,
            id: None,
        }
    }

    pub fn owns(&self, handle: u32) -> bool {
        self.id.is_some_and(|id| id.handle == handle)
    }

    pub fn has_id(&self) -> bool {
        self.id.is_some()
    }

    pub fn is_asking(&self) -> bool {
        matches!(self.stage, Stage::IbacmAddress(..) | Stage::Binding(..) | Stage::KernelPath(_) | Stage::IbacmPath(..))
    }

    pub fn waiting_since(&self) -> Option<Moment> {
        matches!(self.stage, Stage::Queued | Stage::Located(_)).then_some(self.stage_began)
    }

    pub fn fd(&self) -> Option<RawFd> {
        match &self.stage {
            Stage::IbacmAddress(question, _) | Stage::IbacmPath(question, _) => Some(question.fd()),
            _ => None,
        }
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.stage_began) = (stage, clock::now());
    }

    fn turn(&self) -> Option<Turn> {
        match self.stage {
            Stage::Binding(turn) | Stage::KernelPath(turn) | Stage::IbacmPath(_, turn) => Some(turn),
            _ => None,
        }
    }

    fn drop_id(&mut self) {
        if let Some(id) = self.id.take() {
            id.destroy();
        }
    }

    /// ibacm's reply once it is due: `Some(None)` if there is none to be had.
    fn ibacm_reply(&mut self) -> Option<Option<acm::Resolved>> {
        let (Stage::IbacmAddress(question, _) | Stage::IbacmPath(question, _)) = &mut self.stage else { return None };
        match question.reply() {
            Ok(None) if clock::now() < self.stage_began + IBACM_TIMEOUT => None,
            reply => Some(reply.ok().flatten().and_then(acm::parse_resolved)),
        }
    }
}

impl Resolver {
    /// Takes the steps that no event of the private id triggers.
    pub(super) fn advance_lookup(&self, work: &mut Work, lookup: &mut Lookup) {
        if let Stage::Queued = lookup.stage
            && let Err(error) = self.ask_kernel_for_address(work, lookup)
        {
            self.ask_others_for_address(work, lookup, error);
        }
        if let Some(reply) = lookup.ibacm_reply() {
            self.ibacm_replied(work, lookup, reply);
        }
        if let Stage::Located(key) = lookup.stage {
            self.find_path(work, lookup, key);
        }
    }

    pub(super) fn lookup_event(&self, work: &mut Work, lookup: &mut Lookup, event: &KernelEvent) {
        let Some(id) = lookup.id else { return };
        let succeeded = |kind| match event.status {
            0 if event.kind == kind => Ok(id),
            0 => Err(io::Error::from(Errno::NODEV)),
            status => Err(io::Error::from_raw_os_error(status.saturating_abs())),
        };
        match lookup.stage {
            Stage::KernelAddress => {
                match succeeded(event::ADDR_RESOLVED).and_then(|id| Ok((id.endpoints()?, id.source()?))) {
                    Ok((ends, source)) => self.locate(work, lookup, ends, source, Source::Kernel),
                    Err(error) => self.ask_others_for_address(work, lookup, error),
                }
            }
            Stage::Binding(turn) => match succeeded(event::ADDR_RESOLVED) {
                Ok(id) => self.ask_kernel_for_path(lookup, id, turn),
                Err(error) => self.finish(lookup, Err(Failure::NotSent(error))),
            },
            Stage::KernelPath(_) => {
                let reply = succeeded(event::ROUTE_RESOLVED).and_then(KernelId::path).map_err(Failure::of_route);
                self.finish(lookup, reply.map(from_sa));
            }
            _ => {}
        }
    }

    /// Returns a lookup to the start after its channel, and with it its id, has gone.
    pub(super) fn restart_lookup(&self, lookup: &mut Lookup) {
        lookup.id = None;
        if let Some(turn) = lookup.turn() {
            self.end_turn(turn, None);
        }
        if lookup.ticket.located().is_some() {
            lookup.ticket.end(Err(Failure::Unavailable("the process closed our rdma_cm channel")));
            lookup.enter(Stage::Done);
        } else {
            lookup.enter(Stage::Queued);
        }
    }

    fn ask_kernel_for_address(&self, work: &mut Work, lookup: &mut Lookup) -> io::Result<()> {
        let Target { source, destination, space, tos, .. } = lookup.target;
        let mut timeout = ADDRESS_TIMEOUT;
        if let Some(ip) = destination.ip() {
            if let Err(error) = work.watch.expect(ip) {
                self.finish(lookup, Err(Failure::NotSent(error)));
                return Ok(());
            }
            if self.listed_gid(&destination).is_some() || ibacm::is_offered() {
                timeout = HEAD_START;
            }
        }
        lookup.began = clock::now();
        // An AF_IB address carries its whole service ID, and PS_IB takes any.
        let id = *lookup.id.insert(work.lookups.create_id(if destination.family() == AF_IB {
            PortSpace::IB
        } else {
            space
        })?);
        if tos != 0 {
            id.set_tos(tos)?;
        }
        lookup.enter(Stage::KernelAddress);
        id.resolve_address(&source, &destination, timeout)
    }

    fn listed_gid(&self, destination: &SockAddr) -> Option<Gid> {
        self.hosts()?.gid_of_address(destination.ip()?)
    }

    fn ask_others_for_address(&self, work: &mut Work, lookup: &mut Lookup, kernel_said: io::Error) {
        lookup.drop_id();
        let Target { source, destination, .. } = lookup.target;
        if let Some(dgid) = self.listed_gid(&destination)
            && let Ok((ends, source)) = local_end(work, &lookup.target)
        {
            return self.locate(work, lookup, Endpoints { dgid, ..ends }, source, Source::HostsFile);
        }
        let ip = destination.ip().filter(|_| ibacm::is_offered() && work.lookups.may_ask());
        match ip.and_then(|ip| Question::ask(&acm::resolve_address(source.ip(), ip)).ok()) {
            Some(question) => lookup.enter(Stage::IbacmAddress(question, kernel_said)),
            None => self.give_up_on_address(work, lookup, kernel_said),
        }
    }

    fn ibacm_replied(&self, work: &mut Work, lookup: &mut Lookup, reply: Option<acm::Resolved>) {
        if let Stage::IbacmPath(..) = lookup.stage {
            return self.finish(lookup, reply.map(|reply| from_sa(reply.record)).ok_or(Failure::NoPath));
        }
        let Stage::IbacmAddress(_, kernel_said) = std::mem::replace(&mut lookup.stage, Stage::Done) else { return };
        // Only the GIDs are taken. ibacm's cached path ignores QoS and may be a day old.
        let Some(acm::Resolved { record: PathRecord { sgid, dgid, pkey, .. }, source }) = reply else {
            return self.give_up_on_address(work, lookup, kernel_said);
        };
        let source = if source.is_set() { source } else { lookup.target.source };
        self.locate(work, lookup, Endpoints { sgid, dgid, pkey: pkey.as_full() }, source, Source::Ibacm);
    }

    fn give_up_on_address(&self, work: &mut Work, lookup: &mut Lookup, error: io::Error) {
        // These follow from this host's configuration, whose changes we hear. The rest are failures.
        if let Some(Errno::NODEV | Errno::NETUNREACH | Errno::ADDRNOTAVAIL) = Errno::from_io_error(&error) {
            self.locations.put(
                &lookup.target,
                work.helper.namespace,
                Location { asked_at: lookup.began, ..Location::default() },
            );
        }
        self.finish(lookup, Err(Failure::of_address(error)));
    }

    fn locate(&self, work: &mut Work, lookup: &mut Lookup, ends: Endpoints, source: SockAddr, by: Source) {
        lookup.keyed_at = clock::now();
        let location = Location {
            ends,
            by_gid: (by != Source::Kernel).into(),
            padding: 0,
            attachment: self.attachment(work, None, &ends),
            source: source.without_port(),
            asked_at: lookup.began,
        };
        let key = location.key(&lookup.target);
        if let (Some(_), Some(ip)) = (key, lookup.target.destination.ip()) {
            self.rely_on_neighbour(&mut work.watch, ip, (by == Source::Kernel).then_some(ends.dgid));
        }
        self.locations.put(&lookup.target, work.helper.namespace, location);
        let Some(key) = key else {
            lookup.ticket.locate(location, by);
            return self.finish(lookup, Err(Failure::NoSa));
        };
        self.attach_tables(&mut work.files);
        work.set_up_time += clock::now().since(lookup.keyed_at);
        lookup.ticket.locate(location, by);
        lookup.enter(Stage::Located(key));
    }

    fn find_path(&self, work: &mut Work, lookup: &mut Lookup, key: PathKey) {
        if let Some(found) = self.cached_path(&key, clock::coarse()) {
            return self.finish(lookup, Ok(found));
        }
        if !work.lookups.has_room_to_ask() {
            return;
        }
        match self.next_step(key, lookup.keyed_at) {
            Next::Wait => {}
            Next::Use(found) => self.finish(lookup, Ok(found)),
            Next::Ask(turn) => {
                work.lookups.may_ask();
                match lookup.id {
                    Some(id) => self.ask_kernel_for_path(lookup, id, turn),
                    None => self.ask_for_path_by_gid(work, lookup, key, turn),
                }
            }
        }
    }

    fn ask_kernel_for_path(&self, lookup: &mut Lookup, id: KernelId, turn: Turn) {
        lookup.enter(Stage::KernelPath(turn));
        match id.resolve_route(ROUTE_TIMEOUT) {
            Ok(()) => self.count(Counter::SaQueries),
            Err(error) => self.finish(lookup, Err(Failure::NotSent(error))),
        }
    }

    fn ask_for_path_by_gid(&self, work: &mut Work, lookup: &mut Lookup, key: PathKey, turn: Turn) {
        let (Endpoints { sgid, dgid, pkey }, query) = (key.ends, key.query());
        lookup.enter(Stage::Binding(turn));
        let sent = match work.lookups.create_id(PortSpace::IB) {
            Ok(id) => {
                let destination = SockAddr::ib(dgid, pkey).with_service(query.service.unwrap_or_default());
                lookup.id.insert(id).resolve_address(&SockAddr::ib(sgid, pkey), &destination, ADDRESS_TIMEOUT)
            }
            // Without rdma_cm, ibacm can still pass the query on.
            Err(_) => Question::ask(&acm::query_sa(&query)).map(|question| {
                self.count(Counter::SaQueries);
                lookup.enter(Stage::IbacmPath(question, turn));
            }),
        };
        if let Err(error) = sent {
            self.finish(lookup, Err(Failure::NotSent(error)));
        }
    }

    fn finish(&self, lookup: &mut Lookup, outcome: Result<Found, Failure>) {
        if let Some(turn) = lookup.turn() {
            self.end_turn(turn, outcome.as_ref().ok().map(|found| found.record));
        }
        if let Err(failure) = &outcome {
            log::debug!("lookup of {}: {failure}", lookup.target.destination);
        }
        lookup.drop_id();
        lookup.enter(Stage::Done);
        lookup.ticket.end(outcome);
    }
}

fn from_sa(record: PathRecord) -> Found {
    Found { record, source: Source::Sa, expires: Moment::PAST }
}

/// The local GID, partition and address that the target's connection would start from.
fn local_end(work: &Work, target: &Target) -> io::Result<(Endpoints, SockAddr)> {
    let source = if target.source.is_one_port() { target.source } else { rtnetlink::source_for(&target.destination)? };
    let id = work.lookups.create_id(target.space)?;
    let ends = id.bind(&source).and_then(|()| id.endpoints());
    id.destroy();
    Ok((ends?, source))
}
