//! The one thread that we start. It listens for events, runs lookups and finishes held ids, and
//! ends when it has been idle for a while.

use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::namespace::Namespace;
use super::{Resolver, Work};
use drivers::clock;
use drivers::port::Port;
use drivers::sys::descriptor::{Descriptor, wait};
use drivers::sys::thread::Thread;
use wire::Moment;

/// Also how long a process lives on after its own last thread has called `pthread_exit`.
pub const IDLE: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(250);
/// Another process's answer arrives in shared memory, which raises no event.
const POLL: Duration = Duration::from_millis(1);
const SLOW_POLL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Helper {
    /// Present while a thread is on duty.
    bell: Option<Descriptor>,
    /// Counts threads, so that each can tell when it has been relieved.
    shift: u64,
    thread: Option<Thread>,
    wakes_at: Moment,
    pub namespace: Namespace,
}

impl Helper {
    pub fn wake(&mut self) {
        if std::mem::take(&mut self.wakes_at) != Moment::PAST
            && let Some(Ok(bell)) = self.bell.as_ref().map(|bell| bell.get())
        {
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        }
    }

    pub fn wake_soon(&mut self) {
        if self.wakes_at > clock::now() + SLOW_POLL {
            self.wake();
        }
    }
}

fn new_bell() -> io::Result<Descriptor> {
    Descriptor::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

/// What the thread remembers between rounds.
struct Shift {
    number: u64,
    next_tick: Moment,
    last_used: Moment,
}

impl Resolver {
    /// Starts the helper if this host has a port with an SA.
    pub(super) fn watch_fabric(&'static self) {
        let mut work = self.work_with_verbs();
        if work.helper.bell.is_none() && Port::with_sa().next().is_none() {
            (clock::now() + self.settings.ttl).store(&self.freshness.no_sa_until);
        } else {
            let _ = self.keep_watching(&mut work);
        }
    }

    /// On success, a helper is on duty and no event is overdue.
    pub(super) fn keep_watching(&'static self, work: &mut Work) -> io::Result<()> {
        if work.helper.bell.is_none() {
            self.start_helper(work).inspect_err(|error| log::warn!("cannot start the helper thread: {error}"))?;
        }
        if self.freshness.watched(clock::coarse()).is_none() {
            self.check_events(&mut work.watch);
        }
        Ok(())
    }

    /// The new thread has the caller's namespaces, descriptors and credentials.
    fn start_helper(&'static self, work: &mut Work) -> io::Result<()> {
        let namespace = Namespace::current();
        if std::mem::replace(&mut work.helper.namespace, namespace) != namespace {
            self.stop_watching_network(&mut work.watch);
        }
        let (bell, number) = (new_bell()?, work.helper.shift);
        work.helper.thread = Some(Thread::spawn(c"rdmaresolve", move || self.run_helper(number))?);
        work.helper.bell = Some(bell);
        work.lookups.open_channel();
        Ok(())
    }

    /// After a `setuid` no two threads share credentials, so an unoccupied helper is replaced.
    pub(super) fn helper_has_our_credentials(&'static self, work: &mut Work) -> bool {
        if work.lookups.channel_is_usable() {
            return true;
        }
        if !work.lookups.is_empty() || work.waiting.holds_any() {
            return false;
        }
        self.relieve_helper(work);
        self.keep_watching(work).is_ok() && work.lookups.channel_is_usable()
    }

    /// Settles whatever depended on the thread. It ends when it next wakes, for which the returned
    /// bell has been rung.
    fn relieve_helper(&self, work: &mut Work) -> Option<Descriptor> {
        self.freshness.set_watched_until(Moment::PAST);
        work.helper.shift += 1;
        work.helper.wake();
        let bell = work.helper.bell.take();
        self.release_held(&mut work.waiting);
        self.abandon_lookups(&mut work.lookups);
        bell
    }

    /// Returns once the kernel no longer counts our thread: entering a user or mount namespace fails
    /// in a process that has more than one.
    pub fn stop_helper(&self) {
        let mut work = self.work();
        let (_bell, handle) = (self.relieve_helper(&mut work), work.helper.thread.take());
        self.stop_watching_network(&mut work.watch);
        drop(work);
        handle.into_iter().for_each(Thread::join);
    }

    /// Ids that the kernel turned away while the helper was stopping still need one.
    pub fn resume_helper(&'static self) {
        let mut work = self.work();
        if work.waiting.holds_any() {
            let _ = self.keep_watching(&mut work);
        }
    }

    fn run_helper(&self, number: u64) {
        let mut shift = Shift { number, next_tick: clock::now() + TICK, last_used: clock::now() };
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let mut ready = Vec::new();
            while let Some((fds, until)) = self.round(&mut shift, &ready) {
                ready = wait(&fds, until.since(clock::now()));
            }
        }));
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let mut work = self.work();
            if work.helper.shift == number {
                self.relieve_helper(&mut work);
            }
        }));
    }

    /// Does all that is due. Returns what to wait for next, or `None` when the thread should end.
    fn round(&self, shift: &mut Shift, ready: &[RawFd]) -> Option<(Vec<RawFd>, Moment)> {
        let work = &mut *self.work();
        let bell = work.helper.bell.as_ref().filter(|_| work.helper.shift == shift.number)?;
        let began = clock::now();
        let is_tick = began >= shift.next_tick;
        if is_tick || ready.contains(&bell.number()) {
            match bell.get() {
                Ok(fd) => drop(rustix::io::read(fd, &mut [0; 8])),
                Err(_) => work.helper.bell = Some(new_bell().ok()?),
            }
        }
        if is_tick || work.watch.fds().any(|fd| ready.contains(&fd)) {
            self.check_events(&mut work.watch);
        }
        if is_tick {
            shift.next_tick = began + TICK;
            self.extend_turns(&mut work.waiting, began);
            self.publish_hits();
            self.follow_change_of_user(&mut work.files);
            if self.freshness.take_used() || !work.lookups.is_empty() || work.waiting.holds_any() {
                shift.last_used = began;
            } else if began.since(shift.last_used) >= IDLE {
                self.relieve_helper(work);
                return None;
            }
        }
        self.advance_lookups(work, ready);
        self.serve_held(work);

        let now = clock::now();
        let waiting_since = work.waiting.newest_held().max(work.lookups.newest_waiting());
        // Poll briskly while an answer is likely to be near, but never for much of the time.
        let pause = |since| (now.since(since) / 8).clamp(POLL, SLOW_POLL).max(4 * now.since(began));
        work.helper.wakes_at = waiting_since.map_or(shift.next_tick, |since| shift.next_tick.min(now + pause(since)));
        let bell = work.helper.bell.iter().map(|bell| bell.number());
        Some((bell.chain(work.watch.fds()).chain(work.lookups.fds()).collect(), work.helper.wakes_at))
    }
}
