//! The flow of `rdma_resolve_route`, and the life of the ids that it serves.
//!
//! A hit sets the id's path at once. A miss holds the id and hands its plea to the engine, whose answer
//! becomes the id's one event.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::couriers::outcome_of_route_error;
use drivers::service_socket::ServiceRequest;
use drivers::sys::descriptor::FileId;
use drivers::sys::thread::{is_real_time, nap};
use drivers::ucma::KernelId;
use engine::{Lesson, Need, Outcome, Plea, Usable, Verdict};
use tables::counters::Counter;
use tables::{Sighting, Term};
use wire::{Attachment, Endpoints, Moment, PathKey, PathQuery, PathRecord, PortSpace, SockAddr, Target};

use crate::pending::{Hold, PendingId, Wait};
use crate::work::{Client, Work};
use crate::{IdNote, IdState, Resolver, Source, VerbsPort, helper};

/// An application's id whose address is resolved.
pub struct Connection<'a> {
    /// Its address in memory.
    pub address: usize,
    pub note: &'a IdNote,
    pub kernel: KernelId,
    pub port: VerbsPort<'a>,
    pub ends: Endpoints,
    pub source: SockAddr,
    pub destination: SockAddr,
    pub space: PortSpace,
}

impl Connection<'_> {
    #[inline(always)]
    fn key(&self, tos: u8, attachment: Attachment) -> Option<PathKey> {
        let query = PathQuery::of_connection(self.ends, &self.source, &self.destination, self.space, tos);
        Some(PathKey::new(query, attachment.get().filter(|_| !self.ends.is_routed())?))
    }
}

pub enum Cached {
    Injected(io::Result<()>),
    /// Its port has no SA, or its peer is beyond a router.
    NotOurs,
    Miss,
}

/// The hit.
#[inline(always)]
pub fn from_cache(resolver: &Resolver, connection: &Connection, state: IdState) -> Cached {
    let (caches, now) = (&resolver.caches, clock::coarse());
    let Some(attachment) = caches.attachments.cached(&caches.freshness, Some(connection.port), &connection.ends, now)
    else {
        return Cached::Miss;
    };
    let Some(key) = connection.key(state.tos, attachment) else { return Cached::NotOurs };
    match caches.usable_path(&key, Need::Connection, now) {
        Some(usable) if !state.is(IdState::WAITING) => Cached::Injected(inject(resolver, connection, &usable)),
        _ => Cached::Miss,
    }
}

/// Sees to it that the id gets exactly one event, without waiting. `None` leaves it to librdmacm.
/// An id that `is_promised` a route is waited for when it connects.
pub fn resolve(
    resolver: &'static Resolver,
    connection: &Connection,
    timeout: Duration,
    is_promised: bool,
) -> Option<io::Result<()>> {
    let (caches, state, kernel) = (&resolver.caches, connection.note.get()?, connection.kernel);
    let mut guard = resolver.work_after_loading();
    let work = &mut *guard;
    if state.is(IdState::WAITING) {
        return work.ids.is_held(kernel.handle).then(|| Err(io::Error::from_raw_os_error(libc::EINVAL)));
    }
    let key = |work: &mut Work| {
        connection.key(
            state.tos,
            caches.attachments.find(&caches.freshness, &mut work.watch, Some(connection.port), &connection.ends)?,
        )
    };
    key(work)?;
    // Making a table can outlast the trust that watching gives, so it comes first.
    work.files.attach(caches);
    helper::keep_watching(resolver, work).ok()?;
    // Catching up on events may have changed the attachment.
    let (now, key, evidence) = (clock::now(), key(work)?, caches.evidence()?);
    let key = evidence.shared_key(&key);
    let is_miss = match evidence.judge(&key, Need::Connection, now, now) {
        Verdict::Use(usable) => return Some(inject(resolver, connection, &usable)),
        verdict => !matches!(verdict, Verdict::Probe(_)),
    };

    let target = Target::new(connection.source, connection.destination, connection.space, state.tos);
    let hold =
        Hold { key, target, plea: Plea { need: Need::Connection, since: now, timeout, is_urgent: true }, is_miss };
    // While an id is held, its channel is known to be open to the helper.
    let proven = work.ids.held_channel(kernel.channel);
    let id = PendingId {
        address: connection.address,
        kernel,
        channel_file: proven.or_else(|| FileId::of(kernel.channel).ok())?,
        wait: Wait::Held(hold),
    };
    // An id that had this handle was closed behind our back.
    drop_pending(resolver, work, kernel.handle);
    let offered =
        (is_miss && !is_promised).then(|| work.engine.offer_own_query(&evidence, key, timeout, now)).flatten();
    // A real-time thread that polls its channel could starve the helper. One that waits for it cannot.
    let is_held =
        offered.is_none() && (is_promised || !is_real_time()) && may_hold(resolver, work, kernel, proven.is_some());
    if is_miss || !is_held {
        caches.count(Counter::RouteMisses);
    }
    log::debug!(
        "route to {}: {}",
        target.destination,
        if is_miss || !is_held { "asking the SA" } else { "asking the peer" }
    );
    // From here on, another thread may fetch the event and destroy the id.
    connection.note.set(
        IdState::WAITING
            | if is_held { IdState::WAS_HELD } else { 0 }
            | if is_promised { IdState::PROMISED } else { 0 },
        true,
    );
    let mut result = Ok(());
    if is_held {
        work.ids.insert(id);
        work.engine.wait(&evidence, Client::Id(kernel.handle), key, target, hold.plea, now);
    } else {
        let errand = offered.unwrap_or_else(|| work.engine.note_own_query(&evidence, key, timeout, now));
        work.ids.insert(PendingId { wait: Wait::Asking(errand), ..id });
        result = kernel.resolve_route(timeout).inspect_err(|_| {
            drop_pending(resolver, work, kernel.handle);
            connection.note.set(IdState::WAITING | IdState::PROMISED, false);
        });
    }
    work.act(resolver);
    drop(guard);
    if is_promised && is_real_time() {
        await_route(resolver, kernel, timeout);
    }
    Some(result)
}

#[inline(always)]
fn inject(resolver: &Resolver, connection: &Connection, usable: &Usable) -> io::Result<()> {
    resolver.caches.count_route_hit(usable);
    // The braces copy, so that only a hit that is logged needs these in memory.
    log::debug!("route to {}: from {}", { connection.destination }, Source::of(&{ *usable }));
    connection.kernel.set_path(&usable.record)
}

/// Whether the helper is sure to be able to finish the id. If this thread may use both the id and the
/// helper's channel, so may the helper.
fn may_hold(resolver: &'static Resolver, work: &mut Work, id: KernelId, is_proven: bool) -> bool {
    id.lacks_route() && (is_proven || helper::is_dependable(resolver, work))
}

/// Takes an id out of our hands and the engine's. Its twin, if it has one, is left to the caller.
fn drop_pending(resolver: &Resolver, work: &mut Work, handle: u32) -> Option<PendingId> {
    end_pending(resolver, work, handle, Outcome::Abandoned)
}

fn end_pending(resolver: &Resolver, work: &mut Work, handle: u32, outcome: Outcome) -> Option<PendingId> {
    let id = work.ids.remove(handle)?;
    match (id.wait, resolver.caches.evidence()) {
        (Wait::Asking(errand), Some(evidence)) => work.engine.report(&evidence, errand, outcome, clock::now()),
        _ => work.engine.withdraw(Client::Id(handle)),
    }
    Some(id)
}

/// A waiting id's route event has been fetched. Its path is learned only if we had the kernel ask for it.
pub fn ended(resolver: &Resolver, handle: u32, result: Result<PathRecord, i32>) {
    let mut work = resolver.work();
    end_pending(
        resolver,
        &mut work,
        handle,
        result.map_or_else(outcome_of_route_error, |path| Outcome::Path(path, Term::Short)),
    );
    work.act(resolver);
}

/// A waiting id has had an event about its address. If that was its twin's, returns the status of the
/// `ROUTE_ERROR` that it stands for. `event` is given if we are to see it acknowledged.
pub fn take_posted(resolver: &Resolver, handle: u32, event: Option<usize>) -> Option<i32> {
    let mut work = resolver.work();
    let &PendingId { address, wait: Wait::Posted(_, twin, status), .. } = work.ids.get(handle)? else { return None };
    work.ids.remove(handle);
    twin.inspect(|twin| twin.destroy());
    event.inspect(|&event| work.ids.owe_acknowledgement(event, address));
    resolver.progress.notify_all();
    Some(status)
}

/// True if the event was a twin's, which librdmacm must not count: it waits for as many
/// acknowledgements as the kernel has reported for the id itself.
pub fn acknowledge(resolver: &Resolver, event: usize) -> bool {
    let was_posted = resolver.work().ids.acknowledge(event);
    resolver.progress.notify_all();
    was_posted
}

pub fn is_held(resolver: &Resolver, handle: u32) -> bool {
    resolver.work().ids.is_held(handle)
}

/// Returns once the id has its route, or with false once it has failed. Another thread may then have destroyed it.
pub fn await_route(resolver: &Resolver, kernel: KernelId, timeout: Duration) -> bool {
    let wait_of = |work: &Work| work.ids.get(kernel.handle).map(|id| id.wait);
    let wait = wait_of(&resolver.wait_while(Moment::NEVER, |work| matches!(wait_of(work), Some(Wait::Held(_)))));
    // If it asks the SA itself, only the kernel knows how that is going.
    let deadline =
        if matches!(wait, Some(Wait::Posted(..))) { Moment::PAST } else { clock::now() + timeout + timeout / 5 };
    loop {
        match kernel.path() {
            Err(error) if error.raw_os_error() == Some(libc::ENODATA) && clock::now() < deadline => {
                nap(Duration::from_millis(1))
            }
            found => return found.is_ok(),
        }
    }
}

/// Call before an id is destroyed or moves to another channel. Nothing of ours touches it afterwards.
/// Like librdmacm, this waits until the events that were fetched for it have been acknowledged.
pub fn let_go(resolver: &Resolver, address: usize, handle: u32, is_synchronous: bool) -> Option<PendingId> {
    let mut work = resolver.work();
    // An id that a forked child has inherited may have the handle of one of the child's own.
    let is_ours = |work: &Work| work.ids.get(handle).is_some_and(|id| id.address == address);
    let mut id = is_ours(&work).then(|| drop_pending(resolver, &mut work, handle)).flatten();
    work.act(resolver);
    if let Some(posted @ PendingId { wait: Wait::Posted(hold, Some(twin), status), .. }) = id
        && twin.destroy_and_count() != 0
    {
        // Another thread has the twin's event, and is about to tell us.
        if !is_synchronous {
            work.ids.insert(PendingId { wait: Wait::Posted(hold, None, status), ..posted });
        }
        id = None;
    }
    drop(work);
    drop(resolver.wait_while(Moment::NEVER, |work| is_ours(work) || work.ids.owes_acknowledgement(address)));
    id
}

/// Goes on with an id that was let go of in order to move, and is now `kernel`.
pub fn take_back(resolver: &'static Resolver, id: PendingId, kernel: KernelId) {
    let (caches, work) = (&resolver.caches, &mut *resolver.work_after_loading());
    let (Ok(channel_file), Some(evidence)) = (FileId::of(kernel.channel), caches.evidence()) else { return };
    let (id, is_watching) = (PendingId { kernel, channel_file, ..id }, helper::keep_watching(resolver, work).is_ok());
    match id.wait {
        Wait::Asking(_) => {}
        Wait::Posted(hold, _, status) if work.ids.post(id, hold, status).is_ok() => {}
        Wait::Held(hold) if is_watching && may_hold(resolver, work, kernel, false) => {
            work.ids.insert(id);
            work.engine.wait(&evidence, Client::Id(kernel.handle), hold.key, hold.target, hold.plea, clock::now());
        }
        Wait::Held(hold) | Wait::Posted(hold, ..) | Wait::TurnedAway(hold) => {
            work.ids.let_ask(caches, id, hold, hold.plea.timeout)
        }
    }
    work.act(resolver);
}

/// Closing a channel destroys its ids in the kernel, twins included.
pub fn channel_ending(resolver: &Resolver, channel: RawFd) {
    let work = &mut *resolver.work();
    for handle in work.ids.on_channel(channel) {
        drop_pending(resolver, work, handle);
    }
    work.act(resolver);
}

/// A connection that began at `began` has ended well or badly.
pub fn learn(resolver: &Resolver, lesson: Lesson, ends: Endpoints, path: Option<PathRecord>, began: Moment) {
    let (caches, now) = (&resolver.caches, clock::now());
    let Some(table) = caches.paths.user() else { return caches.note_address_change() };
    if lesson == Lesson::Confirmed {
        return path
            .iter()
            .for_each(|path| table.note_sighting(&ends, path, Sighting { at: began, is_there: true }, now));
    }
    // Whatever led to this peer may be stale: its name, its location or its path.
    log::debug!("a connection to {} failed: dropping its paths", ends.dgid);
    table.note_peer_change(ends.dgid, now);
    if caches.paths.system().is_some() {
        let _ = ServiceRequest::Suspect(ends).send(&caches.settings.service_dir);
    }
    caches.note_address_change();
}
