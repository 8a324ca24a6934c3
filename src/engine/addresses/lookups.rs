//! Who is asked for an address, in which order, and for how long.
//!
//! The kernel goes first, on a private id, exactly as it would for the application. An address that it cannot
//! resolve goes to ibacm's hosts file, and then to ibacm. Last, the local port is read.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use wire::{Attachment, Endpoints, Gid, Moment, PathKey, SockAddr, Target};

use super::location::Location;
use crate::timeout::Timeout;

/// The kernel's time where another source may know the address. If ARP answers later, its event voids theirs.
const KERNEL_HEAD_START: Duration = Duration::from_millis(30);
const IBACM_TIMEOUT: Duration = Duration::from_secs(1);
/// How long to wait for a caller's thread to open the device, which the helper may not do.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(5);
/// Each may take a private id, and each that asks ibacm takes a descriptor.
const MOST_STARTED: usize = 256;
const MOST_ASKING_IBACM: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LookupId(pub u64);

/// Who beside the kernel may know an address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fallbacks {
    /// What the hosts file has for it.
    pub listed: Option<Gid>,
    pub ibacm: bool,
}

impl Fallbacks {
    pub fn exist(self) -> bool {
        self.listed.is_some() || self.ibacm
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finder {
    Kernel,
    HostsFile,
    Ibacm,
}

/// Both ends of a connection, and its source address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub ends: Endpoints,
    pub source: SockAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressAction {
    /// Bring the address to the ARP engine if its neighbour is unknown. Report [`AddressEvent::Turn`].
    AwaitTurn {
        timeout: Timeout,
        has_fallback: bool,
    },
    /// Report [`AddressEvent::Kernel`].
    AskKernel(Duration),
    /// Find the local GID, partition and address that a connection would start from. Report [`AddressEvent::LocalEnd`].
    FindLocalEnd,
    /// Report [`AddressEvent::Ibacm`].
    AskIbacm,
    CancelIbacm,
    /// Report [`AddressEvent::Port`], or [`AddressEvent::DeviceNotOpen`].
    ReadPort(Endpoints),
    /// Cache the location, and go on to the route if there is a key.
    Located(Location, Finder, Result<PathKey, AddressError>),
    /// Cache the location, if there is one. It says that the address has no route of ours.
    Failed(AddressError, Option<Location>),
}

#[derive(Clone, Copy, Debug)]
pub enum AddressEvent {
    /// The kernel may be asked now, and has this long.
    Turn(Duration),
    /// An error is an `errno`.
    Kernel(Result<Found, i32>),
    /// The private id has gone with its channel.
    KernelLost,
    LocalEnd(Option<Found>),
    Ibacm(Option<Found>),
    Port(Attachment),
    DeviceNotOpen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressError {
    /// The kernel's `errno`. Nobody else knew the address either.
    Kernel(i32),
    DeviceNotOpened,
    Broadcast,
    BeyondRouter,
    NoSa,
}

#[derive(Clone, Copy)]
enum Stage {
    AwaitingTurn,
    AskingKernel,
    /// The hosts file has the peer's GID. These two stages keep the kernel's `errno`.
    FindingLocalEnd(i32),
    AskingIbacm {
        errno: i32,
        until: Moment,
    },
    ReadingPort(Found, Finder),
    AwaitingDevice {
        found: Found,
        by: Finder,
        until: Moment,
    },
    /// It counts as started until the driver has its route too, and ends it.
    Done,
}

#[derive(Clone, Copy)]
struct Lookup {
    target: Target,
    fallbacks: Fallbacks,
    stage: Stage,
    began: Moment,
}

#[derive(Default)]
pub struct AddressEngine {
    queue: VecDeque<(LookupId, Target, Fallbacks)>,
    started: BTreeMap<LookupId, Lookup>,
    actions: VecDeque<(LookupId, AddressAction)>,
    asking_ibacm: usize,
    last_id: u64,
}

impl AddressEngine {
    pub const MOST_QUEUED: usize = 4096;

    /// `None` if too many are queued.
    pub fn request(&mut self, target: Target, fallbacks: Fallbacks) -> Option<LookupId> {
        if self.queue.len() >= Self::MOST_QUEUED || self.queue.try_reserve(1).is_err() {
            return None;
        }
        self.last_id += 1;
        self.queue.push_back((LookupId(self.last_id), target, fallbacks));
        Some(LookupId(self.last_id))
    }

    /// Call when a lookup has its route or has failed.
    pub fn end(&mut self, id: LookupId) {
        self.started.remove(&id);
    }

    pub fn next_action(&mut self) -> Option<(LookupId, AddressAction)> {
        self.actions.pop_front()
    }

    /// Whether a step would lead to an action. Timeouts are long, and need only a step now and then.
    pub fn has_work(&self) -> bool {
        self.can_start() || !self.actions.is_empty()
    }

    fn can_start(&self) -> bool {
        !self.queue.is_empty() && self.started.len() < MOST_STARTED && self.asking_ibacm < MOST_ASKING_IBACM
    }

    /// `are_devices_open` is false while a caller's thread has yet to open one.
    pub fn step(&mut self, are_devices_open: bool, now: Moment) {
        for (id, lookup) in self.started.iter().map(|(&id, lookup)| (id, lookup.stage)).collect::<Vec<_>>() {
            match lookup {
                Stage::AskingIbacm { until, .. } if now >= until => {
                    self.actions.push_back((id, AddressAction::CancelIbacm));
                    self.report(id, AddressEvent::Ibacm(None), now);
                }
                Stage::AwaitingDevice { until, .. } if now >= until => {
                    self.enter(id, Stage::Done, AddressAction::Failed(AddressError::DeviceNotOpened, None));
                }
                Stage::AwaitingDevice { found, by, .. } if are_devices_open => self.read_port(id, found, by),
                _ => {}
            }
        }
        while self.can_start()
            && let Some((id, target, fallbacks)) = self.queue.pop_front()
        {
            self.start(id, target, fallbacks, now);
        }
    }

    pub fn report(&mut self, id: LookupId, event: AddressEvent, now: Moment) {
        let Some(&lookup) = self.started.get(&id) else { return };
        match (lookup.stage, event) {
            (Stage::AwaitingTurn, AddressEvent::Turn(timeout)) => {
                let timeout = if lookup.fallbacks.exist() { timeout.min(KERNEL_HEAD_START) } else { timeout };
                self.started.insert(id, Lookup { began: now, ..lookup });
                self.enter(id, Stage::AskingKernel, AddressAction::AskKernel(timeout));
            }
            (Stage::AskingKernel, AddressEvent::Kernel(Ok(found))) => self.read_port(id, found, Finder::Kernel),
            (Stage::AskingKernel, AddressEvent::Kernel(Err(errno))) if lookup.fallbacks.listed.is_some() => {
                self.enter(id, Stage::FindingLocalEnd(errno), AddressAction::FindLocalEnd);
            }
            (Stage::AskingKernel, AddressEvent::Kernel(Err(errno))) => self.ask_ibacm(id, &lookup, errno, now),
            (Stage::AskingKernel, AddressEvent::KernelLost) => self.start(id, lookup.target, lookup.fallbacks, now),
            (Stage::FindingLocalEnd(errno), AddressEvent::LocalEnd(local)) => {
                match local.zip(lookup.fallbacks.listed) {
                    Some((local, dgid)) => {
                        self.read_port(
                            id,
                            Found { ends: Endpoints { dgid, ..local.ends }, ..local },
                            Finder::HostsFile,
                        );
                    }
                    None => self.ask_ibacm(id, &lookup, errno, now),
                }
            }
            (Stage::AskingIbacm { errno, .. }, AddressEvent::Ibacm(found)) => {
                self.asking_ibacm -= 1;
                match found {
                    Some(found) => self.read_port(id, found, Finder::Ibacm),
                    None => self.give_up(id, &lookup, errno),
                }
            }
            (Stage::ReadingPort(found, by), AddressEvent::Port(attachment)) => {
                self.enter(id, Stage::Done, locate(&lookup, found, by, attachment));
            }
            (Stage::ReadingPort(found, by), AddressEvent::DeviceNotOpen) => {
                let stage = Stage::AwaitingDevice { found, by, until: now + DEVICE_TIMEOUT };
                self.started.insert(id, Lookup { stage, ..lookup });
            }
            _ => {}
        }
    }

    fn start(&mut self, id: LookupId, target: Target, fallbacks: Fallbacks, now: Moment) {
        self.started.insert(id, Lookup { target, fallbacks, stage: Stage::AwaitingTurn, began: now });
        self.actions
            .push_back((id, AddressAction::AwaitTurn { timeout: Timeout::USUAL, has_fallback: fallbacks.exist() }));
    }

    fn enter(&mut self, id: LookupId, stage: Stage, action: AddressAction) {
        if let Some(lookup) = self.started.get_mut(&id) {
            lookup.stage = stage;
            self.actions.push_back((id, action));
        }
    }

    fn read_port(&mut self, id: LookupId, found: Found, by: Finder) {
        self.enter(id, Stage::ReadingPort(found, by), AddressAction::ReadPort(found.ends));
    }

    fn ask_ibacm(&mut self, id: LookupId, lookup: &Lookup, errno: i32, now: Moment) {
        if lookup.fallbacks.ibacm && self.asking_ibacm < MOST_ASKING_IBACM {
            self.asking_ibacm += 1;
            self.enter(id, Stage::AskingIbacm { errno, until: now + IBACM_TIMEOUT }, AddressAction::AskIbacm);
        } else {
            self.give_up(id, lookup, errno);
        }
    }

    /// An error that follows from this host's configuration is cached, since we hear when that changes.
    fn give_up(&mut self, id: LookupId, lookup: &Lookup, errno: i32) {
        let is_settled = matches!(errno, libc::ENODEV | libc::ENOENT | libc::ENETUNREACH | libc::EADDRNOTAVAIL);
        let nowhere = is_settled.then(|| Location { asked_at: lookup.began, ..Location::default() });
        self.enter(id, Stage::Done, AddressAction::Failed(AddressError::Kernel(errno), nowhere));
    }
}

fn locate(lookup: &Lookup, Found { ends, source }: Found, by: Finder, attachment: Attachment) -> AddressAction {
    let by_gid = (by != Finder::Kernel).into();
    let location =
        Location { ends, by_gid, padding: 0, attachment, source: source.without_port(), asked_at: lookup.began };
    let key = match location.key(&lookup.target) {
        // The kernel gives a broadcast address a multicast GID.
        _ if ends.dgid.is_multicast() => Err(AddressError::Broadcast),
        Some(key) => Ok(key),
        None if location.has_sa() => Err(AddressError::BeyondRouter),
        None => Err(AddressError::NoSa),
    };
    let attachment = if key.is_ok() { attachment } else { Attachment::default() };
    AddressAction::Located(Location { attachment, ..location }, by, key)
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;
    use crate::fixtures::{MS, SECOND, START, attachment, gid, key};
    use AddressAction::{AskIbacm, AskKernel, AwaitTurn, CancelIbacm, Failed, FindLocalEnd, Located, ReadPort};
    use AddressEvent::{DeviceNotOpen, Ibacm, Kernel, KernelLost, LocalEnd, Port, Turn};

    const ID: LookupId = LookupId(1);
    const ONLY_KERNEL: Fallbacks = Fallbacks { listed: None, ibacm: false };
    const WITH_IBACM: Fallbacks = Fallbacks { listed: None, ibacm: true };
    const TIMED_OUT: AddressEvent = Kernel(Err(libc::ETIMEDOUT));

    fn address(text: &str) -> SockAddr {
        text.parse::<SocketAddr>().unwrap().into()
    }

    fn target() -> Target {
        Target::new(SockAddr::default(), address("192.0.2.9:7000"), wire::PortSpace::TCP, 0)
    }

    fn found() -> Found {
        Found { ends: key(9).ends, source: address("192.0.2.1:4242") }
    }

    fn actions(engine: &mut AddressEngine) -> Vec<AddressAction> {
        std::iter::from_fn(|| engine.next_action()).map(|(_, action)| action).collect()
    }

    /// One lookup that has had these events, and the last thing that it asked for.
    fn after(fallbacks: Fallbacks, events: &[AddressEvent]) -> (AddressEngine, AddressAction) {
        let mut engine = AddressEngine::default();
        engine.request(target(), fallbacks);
        engine.step(true, START);
        engine.report(ID, Turn(2 * SECOND), START);
        for &event in events {
            engine.report(ID, event, START + MS);
        }
        let last = actions(&mut engine).pop().unwrap();
        (engine, last)
    }

    #[test]
    fn the_kernels_answer_gives_the_key_of_the_programs_own_query() {
        let (_, Located(location, by, found_key)) = after(ONLY_KERNEL, &[Kernel(Ok(found())), Port(attachment())])
        else {
            panic!("not located")
        };
        assert_eq!((by, found_key, location.asked_at), (Finder::Kernel, Ok(key(9)), START));
        assert_eq!(
            (location.ip_source(), location.has_sa(), location.is_local()),
            (address("192.0.2.1:0"), true, false)
        );
    }

    #[test]
    fn the_kernel_has_only_a_head_start_where_another_may_know() {
        let listed = Fallbacks { listed: Some(gid(9)), ibacm: false };
        let first = [ONLY_KERNEL, listed, WITH_IBACM].map(|fallbacks| after(fallbacks, &[]).1);
        assert_eq!(first, [2 * SECOND, 30 * MS, 30 * MS].map(AskKernel));
    }

    #[test]
    fn the_hosts_file_goes_before_ibacm_and_its_peer_is_asked_for_by_gid() {
        let both = Fallbacks { listed: Some(gid(7)), ibacm: true };
        assert_eq!(after(both, &[TIMED_OUT]).1, FindLocalEnd);
        assert_eq!(after(both, &[TIMED_OUT, LocalEnd(None)]).1, AskIbacm);
        let (_, Located(location, by, _)) = after(both, &[TIMED_OUT, LocalEnd(Some(found())), Port(attachment())])
        else {
            panic!("not located")
        };
        assert_eq!((by, location.to_ask(&target()).destination.gid()), (Finder::HostsFile, Some(gid(7))));
    }

    #[test]
    fn ibacm_has_a_second_and_then_the_kernels_error_stands() {
        assert_eq!(after(WITH_IBACM, &[TIMED_OUT, Ibacm(Some(found()))]).1, ReadPort(found().ends));
        let (mut engine, _) = after(WITH_IBACM, &[TIMED_OUT]);
        engine.step(true, START + SECOND);
        assert_eq!(actions(&mut engine), []);
        engine.step(true, START + MS + SECOND);
        assert_eq!(actions(&mut engine), [CancelIbacm, Failed(AddressError::Kernel(libc::ETIMEDOUT), None)]);
    }

    #[test]
    fn only_an_error_of_this_hosts_configuration_is_cached() {
        let nowhere = Location { asked_at: START, ..Location::default() };
        let expected = Failed(AddressError::Kernel(libc::ENETUNREACH), Some(nowhere));
        assert_eq!(after(ONLY_KERNEL, &[Kernel(Err(libc::ENETUNREACH))]).1, expected);
        assert_eq!(after(ONLY_KERNEL, &[TIMED_OUT]).1, Failed(AddressError::Kernel(libc::ETIMEDOUT), None));
    }

    #[test]
    fn a_lost_id_starts_over() {
        let (mut engine, _) = after(ONLY_KERNEL, &[]);
        engine.report(ID, KernelLost, START);
        assert_eq!(actions(&mut engine), [AwaitTurn { timeout: Timeout::USUAL, has_fallback: false }]);
    }

    #[test]
    fn it_waits_five_seconds_for_the_device() {
        let step = |is_open, span| {
            let (mut engine, _) = after(ONLY_KERNEL, &[Kernel(Ok(found())), DeviceNotOpen]);
            engine.step(is_open, START + MS + span);
            actions(&mut engine)
        };
        assert_eq!(step(false, 4 * SECOND), []);
        assert_eq!(step(true, 4 * SECOND), [ReadPort(found().ends)]);
        assert_eq!(step(false, 5 * SECOND), [Failed(AddressError::DeviceNotOpened, None)]);
    }

    #[test]
    fn an_address_with_no_route_of_ours_says_why() {
        let why = |sgid: &str, dgid: &str, attachment| {
            let ends = Endpoints { sgid: sgid.parse().unwrap(), dgid: dgid.parse().unwrap(), ..found().ends };
            match after(ONLY_KERNEL, &[Kernel(Ok(Found { ends, ..found() })), Port(attachment)]).1 {
                Located(location, _, Err(error)) if !location.has_sa() => error,
                other => panic!("{other:?}"),
            }
        };
        assert_eq!(why("fe80::1", "ff12::1", attachment()), AddressError::Broadcast);
        assert_eq!(why("fec0::1", "fec1::9", attachment()), AddressError::BeyondRouter);
        assert_eq!(why("fe80::1", "fe80::9", Attachment::default()), AddressError::NoSa);
    }

    #[test]
    fn so_many_are_queued_started_and_asking_ibacm() {
        let mut engine = AddressEngine::default();
        assert_eq!(std::iter::from_fn(|| engine.request(target(), WITH_IBACM)).take(5000).count(), 4096);
        engine.step(true, START);
        assert_eq!((actions(&mut engine).len(), engine.can_start()), (256, false));
        for id in (1..=40).map(LookupId) {
            engine.report(id, Turn(SECOND), START);
            engine.report(id, TIMED_OUT, START);
        }
        assert_eq!(actions(&mut engine).iter().filter(|&&action| action == AskIbacm).count(), 32);
        engine.end(LookupId(40));
        assert!(!engine.can_start());
        engine.report(ID, Ibacm(None), START);
        assert!(engine.can_start());
    }
}
