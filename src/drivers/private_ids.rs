//! Carries out the engine's transactions on rdma_cm ids of our own, which needs no privilege.
//!
//! A query is the kernel's, exactly as it would send it for the application. A probe is a datagram
//! connection request for port 0, where nothing can listen. The peer's kernel refuses it at once.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use engine::{Outcome, TransactionId};
use rustix::io::Errno;
use tables::Lifetime;
use wire::{CheckedPath, Endpoints, PathQuery, PortSpace, SockAddr, Target, cm_event};

use crate::ucma::{Channel, KernelEvent, KernelId};

/// The address was resolved a moment ago. If its neighbour has gone since, the caller's own id does better.
const ADDRESS_TIMEOUT: Duration = Duration::from_millis(250);
/// The kernel resends no sooner than a tenth of this, by when the engine has cancelled the transaction.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(200);

enum Stage {
    /// With the ends that the address must lead to.
    BeforeQuery(Endpoints),
    Query,
    BeforeProbe(CheckedPath),
    Probe,
}

/// What to report of a transaction, and its next stage unless it has ended.
type Step = io::Result<(Outcome, Option<Stage>)>;

struct Unawaited {
    id: KernelId,
    /// `None` for the id of a cancelled query.
    solicits: Option<IpAddr>,
}

#[derive(Default)]
pub struct PrivateIds {
    /// The kernel lets only those use it who have the credentials that it was opened with.
    channel: Option<Channel>,
    /// By handle.
    ids: BTreeMap<u32, (TransactionId, KernelId, Stage)>,
    /// Ids that lookups have just resolved an address on, each with the query that it would send.
    addressed: Vec<(PathQuery, KernelId)>,
    /// By handle, ids that nobody waits for, whose IP address the kernel is still resolving. Each is kept until its event.
    ///
    /// The kernel finds the request to cancel by the id's place in memory. If its worker is held up, the finished request
    /// of an earlier id in that place is still listed. That one is cancelled, ours outlives its id, and the host crashes.
    unawaited: BTreeMap<u32, Unawaited>,
    /// The solicited addresses that the kernel has resolved.
    found: Vec<IpAddr>,
    /// Ids whose transactions have ended. Destroying one takes long enough that its answer should go first.
    spent: Vec<KernelId>,
    outcomes: Vec<(TransactionId, Outcome)>,
}

impl PrivateIds {
    /// Whatever was on the old channel is abandoned.
    pub fn open_channel(&mut self) {
        self.outcomes.extend(
            std::mem::take(&mut self.ids).into_values().map(|(transaction, ..)| (transaction, Outcome::Abandoned)),
        );
        self.addressed.clear();
        self.unawaited.clear();
        self.spent.clear();
        self.channel = None;
        self.channel = Channel::open().ok();
    }

    pub fn channel_is_usable(&self) -> bool {
        self.channel.as_ref().is_some_and(Channel::is_usable)
    }

    /// An id for a caller's own use. [`PrivateIds::poll`] hands back its events.
    pub fn create_id(&self, space: PortSpace) -> io::Result<KernelId> {
        self.channel.as_ref().ok_or(Errno::NOENT)?.create_id(space)
    }

    /// The same, and it has begun to resolve the target's address.
    pub fn resolve_address(&self, target: &Target, space: PortSpace, timeout: Duration) -> io::Result<KernelId> {
        let id = self.create_id(space)?;
        id.resolve(target, timeout).inspect_err(|_| id.destroy())?;
        Ok(id)
    }

    /// Has the kernel ask for the target's neighbour, which it goes on doing after the id has timed out.
    pub fn solicit(&mut self, target: &Target) -> io::Result<()> {
        const AT_ONCE: Duration = Duration::from_millis(1);
        let id = self.resolve_address(target, target.space, AT_ONCE)?;
        self.unawaited.insert(id.handle, Unawaited { id, solicits: target.destination.ip() });
        Ok(())
    }

    /// The addresses that [`PrivateIds::poll`] has seen resolved on soliciting ids.
    pub fn take_found(&mut self) -> Vec<IpAddr> {
        std::mem::take(&mut self.found)
    }

    pub fn fd(&self) -> Option<RawFd> {
        self.channel.as_ref().map(|channel| channel.descriptor().number())
    }

    pub fn take_outcomes(&mut self) -> Vec<(TransactionId, Outcome)> {
        std::mem::take(&mut self.outcomes)
    }

    /// Takes over an id whose address is resolved. If its query is asked for before
    /// [`PrivateIds::destroy_unused`], the kernel need not resolve that address again.
    pub fn keep_addressed(&mut self, query: PathQuery, id: KernelId) {
        self.addressed.push((query, id));
    }

    /// Call at the end of each round that began with [`PrivateIds::poll`].
    pub fn destroy_unused(&mut self) {
        let unused = self.addressed.drain(..).map(|(_, id)| id).chain(self.spent.drain(..));
        destroy(self.channel.as_ref(), unused);
    }

    pub fn ask(&mut self, transaction: TransactionId, ends: Endpoints, target: &Target) {
        let query = target.query(ends, &target.source);
        match self.addressed.iter().position(|(kept, _)| *kept == query) {
            Some(index) => {
                let (_, id) = self.addressed.swap_remove(index);
                self.take_step(transaction, id, send_query(id));
            }
            None => self.start(transaction, target, target.private_space(), Stage::BeforeQuery(ends)),
        }
    }

    pub fn probe(&mut self, transaction: TransactionId, ends: Endpoints, path: CheckedPath) {
        let [source, destination] =
            [ends.sgid, ends.dgid].map(|gid| SockAddr::ib(gid, ends.pkey).with_port_in(PortSpace::UDP, 0));
        self.start(
            transaction,
            &Target::new(source, destination, PortSpace::UDP, 0),
            PortSpace::UDP,
            Stage::BeforeProbe(path.with_grh()),
        );
    }

    /// Destroying an id cancels its packet.
    pub fn cancel(&mut self, transaction: TransactionId) {
        for (handle, (_, id, stage)) in self.ids.extract_if(.., |_, (carried, ..)| *carried == transaction) {
            match stage {
                Stage::BeforeQuery(_) => drop(self.unawaited.insert(handle, Unawaited { id, solicits: None })),
                Stage::Query | Stage::BeforeProbe(_) | Stage::Probe => destroy(self.channel.as_ref(), [id].into_iter()),
            }
        }
    }

    /// Whether the channel can be closed without cancelling an address that nobody waits for.
    pub fn is_settled(&self) -> bool {
        self.unawaited.is_empty() || !is_open(self.channel.as_ref())
    }

    /// False if no transaction is under way, and the channel is open and not among the `ready` descriptors.
    pub fn needs_poll(&self, ready: &[RawFd]) -> bool {
        !self.ids.is_empty() || self.fd().is_none_or(|fd| ready.contains(&fd))
    }

    /// Takes what has come, without waiting, and returns the events of ids that are not transactions'. An
    /// error means that the channel was lost, and all its ids: the host closed it or changed its user.
    pub fn poll(&mut self) -> io::Result<Vec<KernelEvent>> {
        self.take_events().inspect_err(|_| self.open_channel())
    }

    fn take_events(&mut self) -> io::Result<Vec<KernelEvent>> {
        let mut others = Vec::new();
        for event in self.channel.as_ref().map(Channel::events).transpose()?.into_iter().flatten() {
            match event? {
                event if self.ids.contains_key(&event.handle) => self.advance(&event),
                event => {
                    if let Some(Unawaited { id, solicits }) = self.unawaited.remove(&event.handle) {
                        self.found.extend(solicits.filter(|_| event.kind == cm_event::ADDR_RESOLVED));
                        self.spent.push(id);
                    }
                    others.push(event);
                }
            }
        }
        Ok(others)
    }

    fn start(&mut self, transaction: TransactionId, target: &Target, space: PortSpace, stage: Stage) {
        match self.resolve_address(target, space, ADDRESS_TIMEOUT) {
            Ok(id) => drop(self.ids.insert(id.handle, (transaction, id, stage))),
            Err(error) => self.outcomes.push((transaction, not_sent(&error))),
        }
    }

    fn advance(&mut self, event: &KernelEvent) {
        let Some((transaction, id, stage)) = self.ids.remove(&event.handle) else { return };
        let step = match (stage, event.kind) {
            (Stage::BeforeQuery(ends), cm_event::ADDR_RESOLVED) => match id.endpoints() {
                Ok(found) if found == ends => send_query(id),
                other => other.and(Err(Errno::STALE.into())),
            },
            (Stage::Query, cm_event::ROUTE_RESOLVED) => {
                id.path().map(|path| (Outcome::Path(path, Lifetime::Ttl), None))
            }
            (Stage::Query, cm_event::ROUTE_ERROR) => Ok((Outcome::of_route_error(event.status), None)),
            (Stage::BeforeProbe(path), cm_event::ADDR_RESOLVED) => {
                id.set_path(&path).and_then(|()| id.connect()).map(|()| (Outcome::Left, Some(Stage::Probe)))
            }
            (Stage::Probe, cm_event::ROUTE_RESOLVED) => {
                self.ids.insert(id.handle, (transaction, id, Stage::Probe));
                return;
            }
            // A negative status is our own kernel's.
            (Stage::Probe, cm_event::UNREACHABLE | cm_event::ESTABLISHED) if event.status >= 0 => {
                Ok((Outcome::Confirmed, None))
            }
            _ => Err(event.error()),
        };
        self.take_step(transaction, id, step);
    }

    fn take_step(&mut self, transaction: TransactionId, id: KernelId, step: Step) {
        let (outcome, next) = step.unwrap_or_else(|error| match error.kind() {
            // The kernel knows no SM just now.
            io::ErrorKind::WouldBlock => (Outcome::Lost, None),
            _ => (not_sent(&error), None),
        });
        self.outcomes.push((transaction, outcome));
        match next {
            Some(stage) => drop(self.ids.insert(id.handle, (transaction, id, stage))),
            None => self.spent.push(id),
        }
    }
}

/// The host may have closed the channel, and its number may be a file's by now.
fn is_open(channel: Option<&Channel>) -> bool {
    channel.is_some_and(|channel| channel.descriptor().get().is_ok())
}

fn destroy(channel: Option<&Channel>, ids: impl Iterator<Item = KernelId>) {
    let is_open = LazyCell::new(|| is_open(channel));
    ids.filter(|_| *is_open).for_each(KernelId::destroy);
}

fn send_query(id: KernelId) -> Step {
    id.resolve_route(ROUTE_TIMEOUT).map(|()| (Outcome::Left, Some(Stage::Query)))
}

fn not_sent(error: &io::Error) -> Outcome {
    Outcome::NotSent(error.raw_os_error().unwrap_or(libc::EIO))
}
