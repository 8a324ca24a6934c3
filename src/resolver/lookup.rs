//! One lookup. The kernel resolves the address on a private id, exactly as it would for the application,
//! and the engine finds the path. An address that the kernel cannot resolve goes to ibacm's hosts file,
//! then to ibacm.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use drivers::clock;
use drivers::couriers::Couriers;
use drivers::ibacm::{self, Question};
use drivers::rtnetlink;
use drivers::ucma::{KernelEvent, KernelId};
use engine::{Need, Plea};
use rustix::io::Errno;
use wire::{Endpoints, Gid, Moment, PathRecord, SockAddr, Target, acm, cm_event};

use crate::caches::Caches;
use crate::namespace::Namespace;
use crate::paths::Files;
use crate::watch::Watch;
use crate::work::{Client, RouteEngine};
use crate::{Failure, Found, Location, Source, Ticket};

const ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);
/// The kernel's start over the hosts file and ibacm. If ARP answers later, its event voids theirs.
const HEAD_START: Duration = Duration::from_millis(30);
const IBACM_TIMEOUT: Duration = Duration::from_secs(1);
const DEVICE_TIMEOUT: Duration = Duration::from_secs(5);
const ROUTE_TIMEOUT: Duration = Duration::from_secs(4);

/// What lookups work with.
pub struct Tools<'a> {
    pub caches: &'a Caches,
    pub engine: &'a mut RouteEngine,
    pub couriers: &'a Couriers,
    pub watch: &'a mut Watch,
    pub files: &'a mut Files,
    pub namespace: Namespace,
}

enum Stage {
    Queued,
    KernelAddress(KernelId),
    /// With what the kernel said.
    IbacmAddress(Question, io::Error),
    /// Located, but a caller has yet to open the device.
    Device(Endpoints, SockAddr, Source),
    Engine,
}

pub struct Lookup {
    pub number: u64,
    pub target: Target,
    pub need: Need,
    pub ticket: Arc<Ticket>,
    stage: Stage,
    stage_began: Moment,
    began: Moment,
}

impl Lookup {
    pub fn new(number: u64, target: Target, need: Need) -> Self {
        let now = clock::now();
        Self { number, target, need, ticket: Arc::default(), stage: Stage::Queued, stage_began: now, began: now }
    }

    pub fn owns(&self, handle: u32) -> bool {
        matches!(self.stage, Stage::KernelAddress(id) if id.handle == handle)
    }

    pub fn fd(&self) -> Option<RawFd> {
        if let Stage::IbacmAddress(question, _) = &self.stage { Some(question.fd()) } else { None }
    }

    /// Returns it to the start after the channel, and with it its id, has gone.
    pub fn lose_id(&mut self) {
        if let Stage::KernelAddress(_) = self.stage {
            self.stage = Stage::Queued;
        }
    }

    /// Takes the steps that no event of the private id triggers.
    pub fn advance(&mut self, tools: &mut Tools, may_ask_ibacm: bool) {
        let waited = clock::now().since(self.stage_began);
        match &mut self.stage {
            Stage::Queued if may_ask_ibacm => {
                self.ask_kernel(tools).unwrap_or_else(|error| self.ask_others(tools, error, true))
            }
            Stage::IbacmAddress(question, _) => match question.reply() {
                Ok(None) if waited < IBACM_TIMEOUT => {}
                reply => {
                    let reply = reply.ok().flatten().and_then(acm::parse_resolved);
                    self.take_from_ibacm(tools, reply);
                }
            },
            Stage::Device(..) if waited > DEVICE_TIMEOUT => {
                self.end(Err(Failure::Unavailable("the device was not opened in time")))
            }
            &mut Stage::Device(ends, source, by) if !tools.watch.wants_devices() => {
                self.locate(tools, ends, source, by)
            }
            _ => {}
        }
    }

    pub fn take_event(&mut self, tools: &mut Tools, event: &KernelEvent, may_ask_ibacm: bool) {
        let Stage::KernelAddress(id) = self.stage else { return };
        let found = if event.kind == cm_event::ADDR_RESOLVED {
            id.endpoints().and_then(|ends| Ok((ends, id.source()?)))
        } else {
            Err(event.error())
        };
        id.destroy();
        match found {
            Ok((ends, source)) => self.locate(tools, ends, source, Source::Kernel),
            Err(error) => self.ask_others(tools, error, may_ask_ibacm),
        }
    }

    pub fn end(&self, outcome: Result<Found, Failure>) {
        if let Err(failure) = &outcome {
            log::debug!("lookup of {}: {failure}", self.target.destination);
        }
        self.ticket.end(outcome);
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.stage_began) = (stage, clock::now());
    }

    fn ask_kernel(&mut self, tools: &mut Tools) -> io::Result<()> {
        let destination = self.target.destination;
        if let Err(error) = destination.ip().map_or(Ok(()), |ip| tools.watch.expect(ip)) {
            self.end(Err(Failure::NotSent(error)));
            return Ok(());
        }
        let has_others = destination.ip().is_some() && (self.listed_gid(tools).is_some() || ibacm::is_offered());
        self.began = clock::now();
        let id = tools.couriers.create_id(self.target.private_space())?;
        id.resolve(&self.target, if has_others { HEAD_START } else { ADDRESS_TIMEOUT })
            .inspect_err(|_| id.destroy())?;
        self.enter(Stage::KernelAddress(id));
        Ok(())
    }

    fn listed_gid(&self, tools: &Tools) -> Option<Gid> {
        tools.caches.hosts.current()?.gid_of_address(self.target.destination.ip()?)
    }

    fn ask_others(&mut self, tools: &mut Tools, kernel_said: io::Error, may_ask_ibacm: bool) {
        let Target { source, destination, .. } = self.target;
        if let Some(dgid) = self.listed_gid(tools)
            && let Ok((ends, source)) = local_end(tools.couriers, &self.target)
        {
            return self.locate(tools, Endpoints { dgid, ..ends }, source, Source::HostsFile);
        }
        let ip = destination.ip().filter(|_| may_ask_ibacm && ibacm::is_offered());
        match ip.and_then(|ip| Question::ask(&acm::resolve_address(source.ip(), ip)).ok()) {
            Some(question) => self.enter(Stage::IbacmAddress(question, kernel_said)),
            None => self.give_up(tools, kernel_said),
        }
    }

    fn take_from_ibacm(&mut self, tools: &mut Tools, reply: Option<acm::Resolved>) {
        let Stage::IbacmAddress(_, kernel_said) = std::mem::replace(&mut self.stage, Stage::Engine) else { return };
        // Only the GIDs are taken. ibacm's cached path ignores QoS and may be a day old.
        let Some(acm::Resolved { record: PathRecord { sgid, dgid, pkey, .. }, source }) = reply else {
            return self.give_up(tools, kernel_said);
        };
        let source = if source.is_set() { source } else { self.target.source };
        self.locate(tools, Endpoints { sgid, dgid, pkey: pkey.as_full() }, source, Source::Ibacm);
    }

    fn give_up(&mut self, tools: &Tools, error: io::Error) {
        // These follow from this host's configuration, whose changes we hear. The rest are failures.
        if let Some(Errno::NODEV | Errno::NOENT | Errno::NETUNREACH | Errno::ADDRNOTAVAIL) =
            Errno::from_io_error(&error)
        {
            tools.caches.locations.put(
                &self.target,
                tools.namespace,
                Location { asked_at: self.began, ..Location::default() },
            );
        }
        self.end(Err(Failure::of_address(error)));
    }

    fn locate(&mut self, tools: &mut Tools, ends: Endpoints, source: SockAddr, by: Source) {
        let (caches, since) = (tools.caches, clock::now());
        let Some(attachment) = caches.attachments.find(&caches.freshness, tools.watch, None, &ends) else {
            return self.enter(Stage::Device(ends, source, by));
        };
        let by_gid = (by != Source::Kernel).into();
        let location =
            Location { ends, by_gid, padding: 0, attachment, source: source.without_port(), asked_at: self.began };
        // The kernel gives a broadcast address a multicast GID, which has no path.
        let key = location.key(&self.target).filter(|_| !ends.dgid.is_multicast());
        let location = if key.is_some() { location } else { Location { attachment: Default::default(), ..location } };
        if let (Some(_), Some(ip)) = (key, self.target.destination.ip()) {
            tools.watch.rely_on(caches, ip, (by == Source::Kernel).then_some(ends.dgid), source.ip());
        }
        caches.locations.put(&self.target, tools.namespace, location);
        if key.is_some() {
            tools.files.attach(caches);
        }
        self.ticket.locate(location, by);
        self.enter(Stage::Engine);
        match (key, caches.evidence()) {
            (Some(key), Some(evidence)) => {
                let plea = Plea { need: self.need, since, timeout: ROUTE_TIMEOUT, is_urgent: self.need != Need::Hint };
                tools.engine.wait(
                    &evidence,
                    Client::Lookup(self.number),
                    evidence.shared_key(&key),
                    location.to_ask(&self.target),
                    plea,
                    clock::now(),
                );
            }
            (Some(_), None) => self.end(Err(Failure::Unavailable("there is no memory for a table"))),
            (None, _) if ends.dgid.is_multicast() => self.end(Err(Failure::Broadcast)),
            (None, _) if ends.is_routed() && attachment.get().is_some() => self.end(Err(Failure::Routed)),
            (None, _) => self.end(Err(Failure::NoSa)),
        }
    }
}

/// The local GID, partition and address that the target's connection would start from.
fn local_end(couriers: &Couriers, target: &Target) -> io::Result<(Endpoints, SockAddr)> {
    let source = if target.source.is_one_port() { target.source } else { rtnetlink::source_for(&target.destination)? };
    let id = couriers.create_id(target.space)?;
    let ends = id.bind(&source).and_then(|()| id.endpoints());
    id.destroy();
    Ok((ends?, source))
}
