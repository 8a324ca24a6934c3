//! What an application's thread does to start a lookup and to wait for it. That includes opening devices, which
//! needs `malloc` and librdmacm, and so is not for the helper.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use drivers::clock;
use drivers::port::Port;
use drivers::verbs::PortEvents;
use engine::Need;
use engine::addresses::AddressEngine;
use wire::{Moment, Target};

use crate::helper::{Background, Work};
use crate::lookups::{Failure, Progress};
use crate::watch::WantedDevice;

/// Gives the command descriptor of librdmacm's context for a port's device, opening that if need be.
pub type LendContext = fn(&Port) -> Option<RawFd>;

#[derive(Clone, Copy)]
pub struct LookupCalls {
    background: Background,
    lend_context: &'static LendContext,
}

impl LookupCalls {
    #[inline(always)]
    pub(crate) fn new(background: Background, lend_context: &'static LendContext) -> Self {
        Self { background, lend_context }
    }

    /// Starts to find the target's path, in the background.
    pub fn start(self, target: &Target, need: Need) -> Arc<Progress> {
        self.begin(target, Some(need))
    }

    fn begin(self, target: &Target, need: Option<Need>) -> Arc<Progress> {
        let mut work = self.background.lock_after_loading();
        if work.keep_watching().is_err() {
            return Progress::failed(Failure::Unavailable("the helper thread cannot be started"));
        }
        let (progress, wants_devices) = (work.start_lookup(target, need), work.state().wants_devices());
        drop(work);
        if wants_devices {
            self.open_devices();
        }
        progress
    }

    /// Waits for a condition on lookups' progress. False if the deadline came first. The wait is for the fabric,
    /// so the time that it takes to open a device is added.
    pub fn wait_until(self, mut deadline: Moment, holds: impl Fn() -> bool) -> bool {
        loop {
            let work = self.background.wait_while(deadline, |state| !holds() && !state.wants_devices());
            let wants_devices = work.state().wants_devices();
            drop(work);
            if holds() || !wants_devices {
                return holds();
            }
            let began = clock::now();
            self.open_devices();
            deadline = deadline + clock::now().since(began);
        }
    }

    /// Looks up many targets, a bounded number at a time, and reports each in order with its tag. One that
    /// is unfinished at the deadline goes on, if it had begun. Returns the tags of those that were reported
    /// to have a path, and have none by the end.
    pub fn prefetch<T: Copy>(
        self,
        targets: impl Iterator<Item = (T, Target)>,
        deadline: Moment,
        mut report: impl FnMut(T, &Progress),
    ) -> Vec<T> {
        let (began, mut found) = (clock::now(), Vec::new());
        self.look_up_all(targets, Some(Need::Hint), deadline, |tag, target, progress| {
            let located = progress.located().filter(|_| matches!(progress.outcome(), Some(Ok(_))));
            found.extend(located.and_then(|at| at.location.key(target)).map(|key| (tag, key)));
            report(tag, progress);
        });
        // The lock keeps the table from being replaced while we write to it.
        let _work = self.background.lock();
        let Some(evidence) = self.background.caches.evidence() else { return Vec::new() };
        found.retain(|(_, key)| !evidence.keep_prefetched(&evidence.shared_key(key), began, clock::now()));
        found.into_iter().map(|(tag, _)| tag).collect()
    }

    /// The same for their neighbours alone. No lookup ends with a path.
    pub fn locate<T>(
        self,
        targets: impl Iterator<Item = (T, Target)>,
        deadline: Moment,
        mut report: impl FnMut(T, &Progress),
    ) {
        self.look_up_all(targets, None, deadline, |tag, _, progress| report(tag, progress));
    }

    fn look_up_all<T>(
        self,
        targets: impl Iterator<Item = (T, Target)>,
        need: Option<Need>,
        deadline: Moment,
        mut report: impl FnMut(T, &Target, &Progress),
    ) {
        // What is fetched ahead must outlast an idle spell.
        if !self.shares_devices() {
            self.share_devices();
        }
        self.prepare_devices(&Port::with_sa().filter(|port| port.subnet().is_some()).collect::<Vec<_>>());
        let mut unstarted = targets.map(|(tag, target)| (tag, target, self.begin(&target, need)));
        let mut started: VecDeque<_> = unstarted.by_ref().take(AddressEngine::MOST_QUEUED / 2).collect();
        while let Some((tag, target, progress)) = started.pop_front() {
            self.wait_until(deadline, || progress.outcome().is_some());
            report(tag, &target, &progress);
            started.extend(unstarted.next());
        }
    }

    /// Starts the helper, and catches up on events. False if the host has no port with an SA.
    pub(crate) fn watch_fabric(self, will_wait: bool) -> bool {
        let mut work = self.background.lock_after_loading();
        let ports = (!work.state().has_helper()).then(|| Port::with_sa().collect::<Vec<_>>());
        if ports.as_ref().is_some_and(Vec::is_empty) {
            return false;
        }
        let is_watching = work.keep_watching().is_ok();
        drop(work);
        // Of several devices, a later call opens the one that the lookup turns out to need.
        let of_only_device = ports.filter(|ports| ports.iter().all(|port| port.device == ports[0].device));
        if let Some(ports) = of_only_device.filter(|_| is_watching && !will_wait) {
            self.prepare_devices(&ports);
        }
        true
    }

    /// Opens the devices of these ports now, for lookups that nobody will wait for.
    fn prepare_devices(self, ports: &[Port]) {
        let mut work = self.background.lock_after_loading();
        for port in ports {
            work.watch().devices.listen_to(port, None, self.background.caches.settings.ttl);
        }
        drop(work);
        self.open_devices();
    }

    #[inline(always)]
    pub fn shares_devices(self) -> bool {
        self.background.shares_devices()
    }

    /// Call before librdmacm may open a device. A job's limit may allow only one context, so we listen on its from now on.
    pub fn share_devices(self) {
        let mut work = self.lock_between_openings();
        let subnets = || Port::with_sa().map(|port| port.subnet()).collect::<Vec<_>>();
        let before = work.watch().devices.has_own_contexts().then(subnets);
        work.watch().share_devices(self.background.caches);
        self.background.note_devices_shared();
        drop(work);
        self.open_devices();
        // Nobody heard the ports' events between the closing of one context and the opening of the next.
        if before.is_some_and(|before| before != subnets() || self.background.lock().watch().devices.any_failed()) {
            self.background.caches.freshness.note_port_change();
        }
    }

    /// Opening a device is slow, and one thread's opening serves all.
    fn lock_between_openings(self) -> Work {
        /// The thread that is opening a device may need the loader's lock, which a constructor that calls us holds.
        const LONGEST_WAIT: Duration = Duration::from_secs(1);
        self.background.wait_while(clock::now() + LONGEST_WAIT, |state| state.is_opening_devices())
    }

    /// Call without the lock.
    fn open_devices(self) {
        let wanted = self.lock_between_openings().watch().devices.begin_opening();
        for device in &wanted {
            let WantedDevice { port, may_borrow, prefers_own } = device;
            let own = || PortEvents::open(&port.device);
            let borrowed = || PortEvents::beside(may_borrow.then(|| (self.lend_context)(port))??).ok();
            let opened = match prefers_own {
                true => own().or_else(|error| borrowed().ok_or(error)),
                false => borrowed().map_or_else(own, Ok),
            };
            let mut work = self.background.lock();
            work.watch().devices.end_opening(device, opened);
            work.wake_helper();
            self.background.notify_waiters();
        }
    }
}
