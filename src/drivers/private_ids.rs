//! Carries out the engine's errands on rdma_cm ids of our own, which needs no privilege.
//!
//! A query is the kernel's, exactly as it would send it for the application. A probe is a datagram
//! connection request for port 0, where nothing can listen. The peer's kernel refuses it at once.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use engine::{ErrandId, Outcome};
use rustix::io::Errno;
use tables::Term;
use wire::{CheckedPath, Endpoints, PortSpace, SockAddr, Target, acm, cm_event};

use crate::ibacm::Question;
use crate::ucma::{Channel, KernelEvent, KernelId};

/// The address was resolved a moment ago. If its neighbour has gone since, the caller's own id does better.
const ADDRESS_TIMEOUT: Duration = Duration::from_millis(250);
/// The kernel resends after a tenth of this, by when the engine has cancelled the errand.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(200);

enum Leg {
    /// With the ends that the address must lead to.
    BeforeQuery(Endpoints),
    Query,
    BeforeProbe(CheckedPath),
    Probe,
}

#[derive(Default)]
pub struct Couriers {
    /// The kernel lets only those use it who have the credentials that it was opened with.
    channel: Option<Channel>,
    trips: BTreeMap<u32, (ErrandId, KernelId, Leg)>,
    questions: Vec<(ErrandId, Question)>,
    outcomes: Vec<(ErrandId, Outcome)>,
}

impl Couriers {
    /// Whatever was on the old channel is abandoned.
    pub fn open_channel(&mut self) {
        self.outcomes
            .extend(std::mem::take(&mut self.trips).into_values().map(|(errand, ..)| (errand, Outcome::Abandoned)));
        self.channel = None;
        self.channel = Channel::open().ok();
    }

    pub fn channel_is_usable(&self) -> bool {
        self.channel.as_ref().is_some_and(Channel::is_usable)
    }

    /// An id for a caller's own use. [`Couriers::poll`] hands back its events.
    pub fn create_id(&self, space: PortSpace) -> io::Result<KernelId> {
        self.channel.as_ref().ok_or(Errno::NOENT)?.create_id(space)
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        let channel = self.channel.iter().map(|channel| channel.descriptor().number());
        channel.chain(self.questions.iter().map(|(_, question)| question.fd()))
    }

    pub fn take_outcomes(&mut self) -> Vec<(ErrandId, Outcome)> {
        std::mem::take(&mut self.outcomes)
    }

    pub fn ask(&mut self, errand: ErrandId, ends: Endpoints, target: &Target) {
        // Without rdma_cm, ibacm can still pass the query on.
        if self.channel.is_none() {
            return match Question::ask(&acm::query_sa(&target.query(ends, &target.source))) {
                Ok(question) => self.questions.push((errand, question)),
                Err(error) => self.outcomes.push((errand, not_sent(&error))),
            };
        }
        let space = target.private_space();
        self.start(errand, &Target::new(target.source, target.destination, space, target.tos), Leg::BeforeQuery(ends));
    }

    pub fn probe(&mut self, errand: ErrandId, ends: Endpoints, path: CheckedPath) {
        let [source, destination] =
            [ends.sgid, ends.dgid].map(|gid| SockAddr::ib(gid, ends.pkey).with_port_in(PortSpace::UDP, 0));
        self.start(errand, &Target::new(source, destination, PortSpace::UDP, 0), Leg::BeforeProbe(path.with_grh()));
    }

    /// Destroying an id cancels its packet.
    pub fn cancel(&mut self, errand: ErrandId) {
        // The host may have closed the channel, and its number may be a file's by now.
        let is_open = || self.channel.as_ref().is_some_and(|channel| channel.descriptor().get().is_ok());
        self.trips
            .extract_if(.., |_, trip| trip.0 == errand)
            .filter(|_| is_open())
            .for_each(|(_, (_, id, _))| id.destroy());
        self.questions.retain(|question| question.0 != errand);
    }

    /// Takes what has come, without waiting, and returns the events of ids that are not errands'. An
    /// error means that the channel was lost, and all its ids: the host closed it or changed its user.
    pub fn poll(&mut self) -> io::Result<Vec<KernelEvent>> {
        self.questions.retain_mut(|(errand, question)| {
            let outcome = match question.reply() {
                Ok(None) => return true,
                Ok(Some(reply)) => {
                    acm::parse_resolved(reply).map_or(Outcome::NoPath, |reply| Outcome::Path(reply.record, Term::Short))
                }
                Err(error) => not_sent(&error),
            };
            self.outcomes.push((*errand, outcome));
            false
        });
        let mut others = Vec::new();
        loop {
            match self.channel.as_ref().map_or(Ok(None), Channel::next_event) {
                Ok(None) => return Ok(others),
                Ok(Some(event)) if self.trips.contains_key(&event.handle) => self.advance(&event),
                Ok(Some(event)) => others.push(event),
                Err(error) => {
                    self.open_channel();
                    return Err(error);
                }
            }
        }
    }

    fn start(&mut self, errand: ErrandId, target: &Target, leg: Leg) {
        let started = self
            .create_id(target.space)
            .and_then(|id| id.resolve(target, ADDRESS_TIMEOUT).map(|()| id).inspect_err(|_| id.destroy()));
        match started {
            Ok(id) => self.trips.extend([(id.handle, (errand, id, leg))]),
            Err(error) => self.outcomes.push((errand, not_sent(&error))),
        }
    }

    fn advance(&mut self, event: &KernelEvent) {
        let Some((errand, id, leg)) = self.trips.remove(&event.handle) else { return };
        let sent = |result: io::Result<()>, next| result.map(|()| (Outcome::Left, Some(next)));
        let step = match (leg, event.kind) {
            (Leg::BeforeQuery(ends), cm_event::ADDR_RESOLVED) => match id.endpoints() {
                Ok(found) if found == ends => sent(id.resolve_route(ROUTE_TIMEOUT), Leg::Query),
                other => other.and(Err(Errno::STALE.into())),
            },
            (Leg::Query, cm_event::ROUTE_RESOLVED) => id.path().map(|path| (Outcome::Path(path, Term::Short), None)),
            (Leg::Query, cm_event::ROUTE_ERROR) => Ok((outcome_of_route_error(event.status), None)),
            (Leg::BeforeProbe(path), cm_event::ADDR_RESOLVED) => {
                sent(id.set_path(&path).and_then(|()| id.connect()), Leg::Probe)
            }
            (Leg::Probe, cm_event::ROUTE_RESOLVED) => {
                return self.trips.extend([(id.handle, (errand, id, Leg::Probe))]);
            }
            // A negative status is our own kernel's.
            (Leg::Probe, cm_event::UNREACHABLE | cm_event::ESTABLISHED) if event.status >= 0 => {
                Ok((Outcome::Confirmed, None))
            }
            _ => Err(event.error()),
        };
        let (outcome, next) = step.unwrap_or_else(|error| match error.kind() {
            // The kernel knows no SM just now.
            io::ErrorKind::WouldBlock => (Outcome::Lost, None),
            _ => (not_sent(&error), None),
        });
        self.outcomes.push((errand, outcome));
        match next {
            Some(leg) => self.trips.extend([(id.handle, (errand, id, leg))]),
            None => id.destroy(),
        }
    }
}

/// The kernel reports every refusal by the SA as `EINVAL`.
pub fn outcome_of_route_error(status: i32) -> Outcome {
    if status == -libc::EINVAL { Outcome::NoPath } else { Outcome::Lost }
}

fn not_sent(error: &io::Error) -> Outcome {
    Outcome::NotSent(error.raw_os_error().unwrap_or(libc::EIO))
}
