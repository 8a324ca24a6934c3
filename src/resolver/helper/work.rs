//! Everything that a miss may change, behind one lock.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use drivers::clock;
use drivers::sys::descriptor::Descriptor;
use drivers::sys::thread::Thread;
use drivers::ucma::KernelId;
use engine::arp::{ArpAdmission, ArpRequest};
use engine::{Need, RouteError};
use wire::{Moment, Target};

use super::duty::Duty;
use crate::arp_driver::ArpDriver;
use crate::caches::{Caches, Namespace, TableFiles};
use crate::ids::{AddressCall, Connection, HeldAddress, HeldAddresses, HelperFitness, Ids, WaitingId, WaitingIds};
use crate::lookups::{Failure, Lookups, Progress};
use crate::route_driver::{Client, Notice, Route, RouteDriver};
use crate::watch::Watch;

pub struct State {
    pub(super) routes: RouteDriver,
    pub(super) arp: ArpDriver,
    pub(super) addresses: HeldAddresses,
    pub(super) ids: WaitingIds,
    pub(super) lookups: Lookups,
    pub(super) watch: Watch,
    pub(super) files: TableFiles,
    pub(super) duty: Duty,
}

impl State {
    pub fn waiting_ids(&self) -> &WaitingIds {
        &self.ids
    }

    pub fn wants_devices(&self) -> bool {
        self.watch.devices.any_wanted()
    }

    pub fn is_opening_devices(&self) -> bool {
        self.watch.devices.is_opening()
    }

    pub fn has_helper(&self) -> bool {
        self.duty.is_taken()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.routes.engine().is_idle() && self.arp.is_idle() && self.lookups.is_empty() && !self.ids.needs_helper()
    }

    /// Whether anyone waits for the helper. An id that carries its own query does not.
    pub(super) fn is_relied_on(&self) -> bool {
        self.holds_any() || !self.lookups.is_empty() || self.ids.needs_helper()
    }

    pub(super) fn holds_any(&self) -> bool {
        self.routes.engine().holds_any() || self.arp.engine().holds_any()
    }

    /// When either engine is next to be stepped.
    pub(super) fn due_at(&self) -> Moment {
        self.routes.engine().due_at().min(self.arp.engine().due_at())
    }
}

pub struct Helper {
    state: Mutex<State>,
    /// Signalled when something that a caller may be waiting for has happened.
    progress: Condvar,
    /// How many wait for that. It changes only under the lock. Signalling nobody would cost a system call.
    waiters: AtomicUsize,
    /// Whether our own contexts have made way for librdmacm's.
    shares_devices: AtomicBool,
}

impl Helper {
    pub fn new() -> Self {
        let (addresses, ids, lookups, watch, files, duty) = Default::default();
        Self {
            state: Mutex::new(State {
                routes: RouteDriver::new(),
                arp: ArpDriver::new(),
                addresses,
                ids,
                lookups,
                watch,
                files,
                duty,
            }),
            progress: Condvar::new(),
            waiters: AtomicUsize::new(0),
            shares_devices: AtomicBool::new(false),
        }
    }
}

/// The way to the lock.
#[derive(Clone, Copy)]
pub struct Background {
    pub caches: &'static Caches,
    helper: &'static Helper,
}

impl Background {
    #[inline(always)]
    pub fn new(caches: &'static Caches, helper: &'static Helper) -> Self {
        Self { caches, helper }
    }

    /// A panic under this lock can cost a lookup, but leaves nothing that would give a wrong answer.
    pub fn lock(self) -> Work {
        Work { background: self, state: self.helper.state.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    /// For work that may open a device or start the helper. The dynamic loader is never entered under the
    /// lock, or by the helper: a library's constructor holds the loader's lock, and may be waiting for either.
    pub fn lock_after_loading(self) -> Work {
        drivers::verbs::load();
        Thread::prepare();
        self.lock()
    }

    /// Returns with the lock held, when the condition has ceased or the deadline has come.
    pub fn wait_while(self, deadline: Moment, condition: impl Fn(&State) -> bool) -> Work {
        let (Helper { progress, waiters, .. }, state) = (self.helper, self.lock().state);
        waiters.fetch_add(1, Relaxed);
        let waited = progress.wait_timeout_while(state, deadline.since(clock::now()), |state| condition(state));
        waiters.fetch_sub(1, Relaxed);
        Work { background: self, state: waited.unwrap_or_else(PoisonError::into_inner).0 }
    }

    /// Call after a change that was made under the lock.
    pub fn notify_waiters(self) {
        if self.helper.waiters.load(Relaxed) != 0 {
            self.helper.progress.notify_all();
        }
    }

    #[inline(always)]
    pub fn shares_devices(self) -> bool {
        self.helper.shares_devices.load(Acquire)
    }

    pub fn note_devices_shared(self) {
        self.helper.shares_devices.store(true, Release);
    }
}

/// The lock, held.
pub struct Work {
    pub(super) background: Background,
    pub(super) state: MutexGuard<'static, State>,
}

impl Work {
    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn watch(&mut self) -> &mut Watch {
        &mut self.state.watch
    }

    /// Call [`Work::act`] after anything that reaches the engine.
    pub fn ids(&mut self) -> Ids<'_> {
        let State { ids, routes, .. } = &mut *self.state;
        ids.with(routes, self.background.caches)
    }

    pub fn start_route(&mut self, connection: &Connection, route: Route) -> Option<io::Result<()>> {
        let State { ids, routes, duty, .. } = &mut *self.state;
        let result = ids.with(routes, self.background.caches).start(connection, route, &mut duty.fitness);
        self.act();
        result
    }

    pub fn take_back(&mut self, id: WaitingId, kernel: KernelId) {
        let State { ids, routes, duty, .. } = &mut *self.state;
        ids.with(routes, self.background.caches).take_back(id, kernel, &mut duty.fitness);
        self.act();
    }

    pub fn addresses(&mut self) -> (&mut HeldAddresses, &mut ArpDriver) {
        let State { addresses, arp, .. } = &mut *self.state;
        (addresses, arp)
    }

    /// A helper must be on duty. Call [`Work::act`] afterwards.
    pub fn start_address(&mut self, call: AddressCall, request: ArpRequest) -> ArpAdmission {
        if self.state.duty.namespace != Namespace::current() {
            return ArpAdmission::Go;
        }
        // It has yet to poll the descriptors that this opens.
        if self.state.arp.fds().next().is_none() {
            self.wake_helper();
        }
        let State { addresses, arp, routes, duty, .. } = &mut *self.state;
        addresses
            .start(arp, self.background.caches, (call, request), || duty.fitness.serves_caller(routes.private_ids()))
    }

    pub fn take_back_address(&mut self, id: HeldAddress, kernel: KernelId) {
        let State { addresses, arp, routes, duty, .. } = &mut *self.state;
        addresses
            .take_back(arp, self.background.caches, (id, kernel), || duty.fitness.serves_caller(routes.private_ids()));
        self.wake_helper();
        self.act();
    }

    /// A helper must be on duty.
    pub fn start_lookup(&mut self, target: &Target, need: Option<Need>) -> Arc<Progress> {
        if self.state.duty.namespace != Namespace::current() {
            return Progress::failed(Failure::Unavailable("the helper thread is in another namespace"));
        }
        self.wake_helper();
        self.state.lookups.request(self.background.caches, target, need)
    }

    pub fn note_new_tos(&mut self, handle: u32) {
        self.state.ids.note_new_tos(handle);
    }

    pub fn wake_helper(&mut self) {
        self.state.duty.wake();
    }

    pub fn attach_tables(&mut self) {
        let has_changed_user = self.background.caches.attach_tables(&mut self.state.files);
        if has_changed_user && self.state.duty.is_taken() {
            self.state.duty.fitness = HelperFitness::Outdated;
        }
    }

    /// Does what the engines have decided, and hands each answer to the id or lookup that it is for.
    pub fn act(&mut self) {
        let mut has_answered = false;
        while let Some(notice) = self.state.routes.next_notice(self.background.caches) {
            has_answered |= !matches!(notice, Notice::Cancelled(_));
            match notice {
                Notice::Answer(Client::Id(handle), answer) => self.ids().answer(handle, answer),
                Notice::Answer(Client::Lookup(id), answer) => self.state.lookups.answer(id, answer),
                Notice::AskItself(handle, query) => self.ids().ask_itself(handle, query),
                Notice::Cancelled(query) => self.state.ids.stop_listening_for(query),
            }
        }
        if has_answered {
            self.background.notify_waiters();
        }
        while let Some((client, timeout)) = self.state.arp.next_release(self.background.caches) {
            match client {
                Client::Id(handle) => self.state.addresses.release(handle, timeout),
                Client::Lookup(id) => self.state.lookups.release(id, timeout),
            }
        }
        let due_at = if self.state.lookups.has_work() { Moment::PAST } else { self.state.due_at() };
        self.state.duty.wake_by(due_at);
    }

    /// Does nothing unless the process is idle and has only looked addresses up. With stock such a one would hold
    /// nothing of the fabric, and could be checkpointed.
    pub fn let_go_of_fabric(&mut self) {
        if !self.background.shares_devices() && !self.state.has_helper() {
            let caches = self.background.caches;
            self.state.watch.stop(caches);
            caches.detach_tables(&mut self.state.files);
        }
    }

    /// Settles whatever depended on the thread. Returns what `Duty::relieve` does.
    pub(super) fn relieve_helper(&mut self) -> Option<Descriptor> {
        self.background.caches.freshness.set_watched_until(Moment::PAST);
        let wakeup = self.state.duty.relieve();
        self.state.arp.abandon(self.background.caches);
        self.act();
        for client in self.state.routes.abandon(self.background.caches) {
            if let Client::Id(handle) = client {
                self.ids().answer(handle, Err(RouteError::NotSent(libc::ECANCELED)));
            }
        }
        self.act();
        self.state.lookups.abandon();
        self.background.notify_waiters();
        wakeup
    }
}
