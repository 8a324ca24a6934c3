//! The one thread that we start. It listens for events, steps the engine and runs lookups, and ends
//! when it has been idle for a while.
//!
//! It never calls `malloc`, which would give it an arena of 64 MB, and never enters librdmacm or the
//! dynamic loader, whose locks a `fork` or a constructor may hold.

use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use drivers::clock;
use drivers::kernel_queries::{self, KERNELS_TIMEOUT};
use drivers::sys::descriptor::{Descriptor, wait};
use drivers::sys::thread::Thread;
use engine::{Outcome, RouteError};
use rustix::event::{EventfdFlags, eventfd};
use tables::Term;
use wire::Moment;

use crate::Resolver;
use crate::caches::Caches;
use crate::namespace::Namespace;
use crate::work::{Client, Work};

/// Also how long a process lives on after its own last thread has called `pthread_exit`.
pub(crate) const IDLE: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(250);
/// Waking the thread costs a route more than the thread's looking this often while routes are being made.
const ATTENTIVE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Helper {
    /// Present while a thread is on duty.
    bell: Option<Descriptor>,
    /// Counts threads, so that each can tell when it has been relieved.
    shift: u64,
    thread: Option<Thread>,
    /// `PAST` while it is awake, or has been rung.
    wakes_at: Moment,
    attentive_until: Moment,
    pub namespace: Namespace,
}

impl Helper {
    pub fn is_on_duty(&self) -> bool {
        self.bell.is_some()
    }

    pub fn wake(&mut self) {
        if std::mem::take(&mut self.wakes_at) != Moment::PAST
            && let Some(Ok(bell)) = self.bell.as_ref().map(|bell| bell.get())
        {
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        }
    }

    /// Give or take a moment.
    pub fn wake_by(&mut self, due_at: Moment) {
        if due_at != Moment::NEVER {
            self.attentive_until = self.attentive_until.max(due_at.min(clock::coarse() + ATTENTIVE) + 5 * ATTENTIVE);
        }
        if self.wakes_at > due_at + ATTENTIVE / 4 {
            self.wake();
        }
    }
}

fn new_bell() -> io::Result<Descriptor> {
    Descriptor::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

/// On success, a helper is on duty and no event is overdue.
pub(crate) fn keep_watching(resolver: &'static Resolver, work: &mut Work) -> io::Result<()> {
    if !work.helper.is_on_duty() {
        start(resolver, work).inspect_err(|error| log::warn!("cannot start the helper thread: {error}"))?;
    }
    if resolver.caches.freshness.watched(clock::coarse()).is_none() {
        work.watch.check(&resolver.caches);
    }
    Ok(())
}

/// The new thread has the caller's namespaces, descriptors and credentials.
fn start(resolver: &'static Resolver, work: &mut Work) -> io::Result<()> {
    let namespace = Namespace::current();
    if std::mem::replace(&mut work.helper.namespace, namespace) != namespace {
        work.watch.stop_watching_network(&resolver.caches);
    }
    let (bell, number) = (new_bell()?, work.helper.shift);
    work.helper.thread = Some(Thread::spawn(c"rdmaresolve", move || run(resolver, number))?);
    work.helper.bell = Some(bell);
    work.couriers.open_channel();
    Ok(())
}

/// Whether the helper can be counted on to run, and has the caller's credentials. After a `setuid` no two
/// threads share those, so an unoccupied helper is replaced.
pub(crate) fn is_dependable(resolver: &'static Resolver, work: &mut Work) -> bool {
    let is_fit = |work: &Work| {
        work.helper.thread.as_ref().is_some_and(|thread| thread.is_ordinary) && work.couriers.channel_is_usable()
    };
    is_fit(work) || {
        if work.is_relied_on() || work.couriers.channel_is_usable() {
            return false;
        }
        relieve(resolver, work);
        keep_watching(resolver, work).is_ok() && is_fit(work)
    }
}

/// Settles whatever depended on the thread. It ends when it next wakes, for which the returned
/// bell has been rung.
fn relieve(resolver: &Resolver, work: &mut Work) -> Option<Descriptor> {
    let caches = &resolver.caches;
    caches.freshness.set_watched_until(Moment::PAST);
    work.helper.shift += 1;
    work.helper.wake();
    let bell = work.helper.bell.take();
    work.act(resolver);
    for client in caches.evidence().into_iter().flat_map(|evidence| work.engine.abandon(&evidence, clock::now())) {
        if let Client::Id(handle) = client {
            work.ids.answer(caches, handle, Err(RouteError::NotSent(libc::ECANCELED)));
        }
    }
    work.act(resolver);
    work.lookups.abandon();
    work.couriers = Default::default();
    resolver.progress.notify_all();
    bell
}

/// Returns once the kernel no longer counts our thread: entering a user or mount namespace fails
/// in a process that has more than one.
pub fn stop(resolver: &Resolver) {
    let mut work = resolver.work();
    let (_bell, thread) = (relieve(resolver, &mut work), work.helper.thread.take());
    work.watch.stop_watching_network(&resolver.caches);
    drop(work);
    thread.into_iter().for_each(Thread::join);
}

/// Ids that the kernel turned away while the helper was stopping still need one.
pub fn resume(resolver: &'static Resolver) {
    let mut work = resolver.work();
    if work.ids.needs_helper() {
        let _ = keep_watching(resolver, &mut work);
    }
}

fn run(resolver: &Resolver, number: u64) {
    let now = clock::now();
    let mut shift = Shift { number, next_tick: now + TICK, last_used: now, detour_checked_at: Moment::PAST };
    let _ = catch_unwind(AssertUnwindSafe(|| {
        let mut ready = Vec::new();
        while let Some((fds, until)) = shift.round(resolver, &ready) {
            ready = wait(&fds, until.since(clock::now()));
        }
    }));
    let _ = catch_unwind(AssertUnwindSafe(|| {
        let mut work = resolver.work();
        if work.helper.shift == number {
            relieve(resolver, &mut work);
        }
    }));
}

/// What the thread remembers between rounds.
struct Shift {
    number: u64,
    next_tick: Moment,
    last_used: Moment,
    detour_checked_at: Moment,
}

impl Shift {
    /// Does all that is due. Returns what to wait for next, or `None` when the thread should end.
    fn round(&mut self, resolver: &Resolver, ready: &[RawFd]) -> Option<(Vec<RawFd>, Moment)> {
        let (caches, work) = (&resolver.caches, &mut *resolver.work());
        let bell = work.helper.bell.as_ref().filter(|_| work.helper.shift == self.number)?;
        let began = clock::now();
        let is_tick = began >= self.next_tick;
        work.helper.wakes_at = Moment::PAST;
        if is_tick || ready.contains(&bell.number()) {
            match bell.get() {
                Ok(fd) => drop(rustix::io::read(fd, &mut [0; 8])),
                Err(_) => work.helper.bell = Some(new_bell().ok()?),
            }
        }
        if is_tick || work.watch.fds().any(|fd| ready.contains(&fd)) {
            work.watch.check(caches);
        }
        if is_tick && !self.tick(caches, work, began) {
            return None;
        }
        if !work.is_idle() || work.couriers.fds().any(|fd| ready.contains(&fd)) {
            self.advance(resolver, work, began);
            resolver.progress.notify_all();
        }

        let attentive_at = if began < work.helper.attentive_until && !work.engine.is_waiting() {
            began + ATTENTIVE
        } else {
            Moment::NEVER
        };
        work.helper.wakes_at = self.next_tick.min(attentive_at).min(work.engine.due_at()).min(work.lookups.due_at());
        let bell = work.helper.bell.iter().map(|bell| bell.number());
        Some((
            bell.chain(work.watch.fds()).chain(work.couriers.fds()).chain(work.lookups.fds()).collect(),
            work.helper.wakes_at,
        ))
    }

    /// False if the thread has been idle for long enough.
    fn tick(&mut self, caches: &Caches, work: &mut Work, now: Moment) -> bool {
        self.next_tick = now + TICK;
        caches.publish_hits();
        work.files.follow_change_of_user(caches);
        work.ids.retry_turned_away(caches);
        if caches.freshness.take_used() || !work.is_idle() {
            self.last_used = now;
        }
        now.since(self.last_used) < IDLE
    }

    /// Whatever has come is taken before the engine looks at the time.
    fn advance(&mut self, resolver: &Resolver, work: &mut Work, now: Moment) {
        let caches = &resolver.caches;
        if work.couriers.fds().next().is_none() {
            work.couriers.open_channel();
        }
        let events = work.couriers.poll();
        let (lookups, mut tools) = work.lookups_with_tools(caches);
        lookups.advance(&mut tools, events);
        let Some(evidence) = caches.evidence() else { return };
        for (errand, path) in work.ids.take_replies() {
            work.engine.report(&evidence, errand, Outcome::Path(path, Term::Short), clock::now());
        }
        work.act(resolver);
        // ibacm, or a service that has hung, sits on a query until the kernel's own patience ends.
        if work.engine.is_waiting() && now.since(self.detour_checked_at) > 4 * TICK {
            let is_in_the_way = evidence.live_service(now).is_none() && kernel_queries::anyone_listens();
            let patience = if evidence.system.is_some() { engine::LONGEST_HOLD } else { KERNELS_TIMEOUT };
            (work.engine.detour, self.detour_checked_at) = (if is_in_the_way { patience } else { Duration::ZERO }, now);
        }
        work.engine.step(&evidence, clock::now());
        work.act(resolver);
    }
}
