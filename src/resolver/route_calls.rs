//! What an application's thread does for `rdma_resolve_route`, and for the later calls on an id that waits.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::service_socket::ServiceRequest;
use drivers::sys::thread::{is_real_time, nap};
use drivers::ucma::KernelId;
use engine::{Caller, Lesson, Need, Outcome, RouteRequest, Timeout, Usable};
use tables::{Kind, Lifetime};
use wire::{Endpoints, Moment, PathRecord, Target};

use crate::helper::Background;
use crate::ids::{Connection, IdState, WaitingId};
use crate::route_driver::Route;

/// How often to look at an id whose query is the kernel's, since we must not fetch its event.
const KERNEL_POLL: Duration = Duration::from_millis(1);

pub enum Cached {
    Injected(io::Result<()>),
    /// Its port has no SA, or its peer is beyond a router.
    NotOurs,
    Miss,
}

#[derive(Clone, Copy)]
pub struct RouteCalls(Background);

impl RouteCalls {
    #[inline(always)]
    pub(crate) fn new(background: Background) -> Self {
        Self(background)
    }

    /// The hit.
    #[inline(always)]
    pub fn try_cache(self, connection: &Connection, state: IdState) -> Cached {
        let (caches, now) = (self.0.caches, clock::coarse());
        let Some(attachment) = caches.attachments.get(&caches.freshness, Some(connection.port), &connection.ends, now)
        else {
            return Cached::Miss;
        };
        let Some(key) = connection.key(state.tos, attachment) else { return Cached::NotOurs };
        match caches.usable_path(&key, Need::Connection, now) {
            Some(Usable { table: Some(Kind::System), .. })
                if caches.evidence().is_some_and(|evidence| evidence.has_news(&key, now)) =>
            {
                Cached::Miss
            }
            Some(usable) if !state.is(IdState::WAITING) => {
                for counter in usable.hit_counters(Kind::User) {
                    caches.count_hit(counter);
                }
                Cached::Injected(connection.set_path(&usable))
            }
            _ => Cached::Miss,
        }
    }

    /// The miss. It sees to it that the id gets exactly one event, without waiting. `None` leaves it to librdmacm.
    /// An id that `is_promised` a route is waited for when it connects.
    pub fn resolve(self, connection: &Connection, timeout: Timeout, is_promised: bool) -> Option<io::Result<()>> {
        let (caches, state) = (self.0.caches, connection.note.get()?);
        let mut work = self.0.lock_after_loading();
        if state.is(IdState::WAITING) {
            drop(work);
            return self
                .refuses_another_route(connection.kernel.handle)
                .then(|| Err(io::Error::from_raw_os_error(libc::EINVAL)));
        }
        let attachment = work.watch().attachment(caches, Some(connection.port), &connection.ends)?;
        connection.key(state.tos, attachment)?;
        // Making a table can take longer than a check of the events is good for, so it comes first.
        work.attach_tables();
        work.keep_watching().ok()?;
        // Catching up on events may have changed the attachment.
        let attachment = work.watch().attachment(caches, Some(connection.port), &connection.ends)?;
        let key = connection.key(state.tos, attachment)?;

        let is_real_time = is_real_time();
        let caller = match (is_promised, is_real_time) {
            (true, _) => Caller::PromisedId,
            (false, true) => Caller::RealTimeId,
            (false, false) => Caller::Id,
        };
        let target = Target::new(connection.source, connection.destination, connection.space, state.tos);
        let (kernel, request) = (connection.kernel, RouteRequest::new(caller, timeout, clock::now()));
        let result = work.start_route(connection, Route { key, target, request });
        drop(work);
        // A real-time thread that went on to poll its channel could starve the helper.
        if is_promised && is_real_time && matches!(result, Some(Ok(()))) {
            self.await_route(kernel, timeout);
        }
        result
    }

    /// A waiting id's route event has been fetched.
    pub fn ended(self, handle: u32, result: Result<PathRecord, i32>) {
        let mut work = self.0.lock();
        work.ids()
            .end_wait(handle, result.map_or_else(Outcome::of_route_error, |path| Outcome::Path(path, Lifetime::Ttl)));
        work.act();
    }

    /// A waiting id has had an event about its address. If that was its twin's, returns the status of the
    /// `ROUTE_ERROR` that it stands for. `event` is given if we are to see it acknowledged.
    pub fn take_posted(self, handle: u32, event: Option<usize>) -> Option<i32> {
        let status = self.0.lock().ids().take_posted(handle, event);
        self.0.notify_waiters();
        status
    }

    /// True if the event was a twin's, which librdmacm must not count: it waits for as many
    /// acknowledgements as the kernel has reported for the id itself.
    pub fn acknowledge(self, event: usize) -> bool {
        let was_posted = self.0.lock().ids().acknowledge(event);
        self.0.notify_waiters();
        was_posted
    }

    /// Call before a waiting id is given another ToS.
    pub fn tos_changing(self, handle: u32) {
        self.0.lock().note_new_tos(handle);
    }

    /// The application wants to give a waiting id a route, or to ask again. If the kernel is to judge that,
    /// whatever path the id has from then on may not be the reply to our query.
    pub fn refuses_another_route(self, handle: u32) -> bool {
        let mut work = self.0.lock();
        let is_ours = work.state().waiting_ids().is_ours_to_end(handle);
        if !is_ours {
            work.ids().end_wait(handle, Outcome::Abandoned);
            work.act();
        }
        is_ours
    }

    /// Returns once the id has its route, or with false once it has failed. Another thread may then have destroyed it.
    pub fn await_route(self, kernel: KernelId, timeout: Timeout) -> bool {
        let work = self.0.wait_while(Moment::NEVER, |state| state.waiting_ids().is_held(kernel.handle));
        let has_failed = work.state().waiting_ids().has_failed(kernel.handle);
        drop(work);
        // If it asks the SA itself, only the kernel knows how that is going.
        let deadline = if has_failed { Moment::PAST } else { clock::now() + timeout.latest_error(clock::tick()) };
        loop {
            match kernel.path() {
                Err(error) if error.raw_os_error() == Some(libc::ENODATA) && clock::now() < deadline => {
                    nap(KERNEL_POLL)
                }
                found => return found.is_ok(),
            }
        }
    }

    /// Call before an id is destroyed or moves to another channel. Nothing of ours touches it afterwards.
    /// Like librdmacm, this waits until the events that were fetched for it have been acknowledged.
    pub fn let_go(self, address: usize, handle: u32, is_synchronous: bool) -> Option<WaitingId> {
        let mut work = self.0.lock();
        let id = work.ids().let_go(address, handle, is_synchronous);
        work.act();
        drop(work);
        drop(self.0.wait_while(Moment::NEVER, |state| {
            state.waiting_ids().has(address, handle) || state.waiting_ids().owes_acknowledgement(address)
        }));
        id
    }

    /// Goes on with an id that was let go of in order to move, and is now `kernel`.
    pub fn take_back(self, id: WaitingId, kernel: KernelId) {
        let mut work = self.0.lock_after_loading();
        // Without a helper, the id is left to ask for itself.
        let _ = work.keep_watching();
        work.take_back(id, kernel);
    }

    pub fn channel_ending(self, channel: RawFd) {
        let mut work = self.0.lock();
        work.ids().let_go_of_channel(channel);
        let (addresses, arp) = work.addresses();
        addresses.let_go_of_channel(arp, channel);
        work.act();
    }

    /// A connection that began at `began` has ended well or badly.
    pub fn learn(self, lesson: Lesson, ends: Endpoints, path: Option<PathRecord>, began: Moment) {
        let caches = self.0.caches;
        let evidence = caches.evidence();
        if let Some(evidence) = evidence {
            lesson.note(evidence.own, &ends, path.as_ref(), began, clock::now());
        }
        if lesson == Lesson::Blamed {
            // Whatever led to this peer may be stale: its name, its location or its path.
            log::debug!("a connection to {} failed: dropping its paths", ends.dgid);
            if evidence.is_some_and(|evidence| evidence.system.is_some()) {
                let _ = ServiceRequest::Suspect(ends).send(&caches.settings.service_dir);
            }
            caches.note_address_change();
        }
    }
}
