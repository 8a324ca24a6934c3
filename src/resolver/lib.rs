//! The resolver of one process: the engine's driver for a program that uses librdmacm.
//!
//! [`addrinfo`] and [`routes`] hold the two flows. Each first reads the `Caches`, without a lock or a
//! system call. On a miss it locks `Work`, which it shares with the [`helper`] thread.
#![forbid(unsafe_code)]

pub mod addrinfo;
mod answers;
mod attachments;
mod caches;
mod freshness;
pub mod helper;
mod id_note;
mod key;
mod locations;
mod lookup;
pub mod lookups;
mod names;
pub mod namespace;
mod paths;
mod pending;
mod request;
pub mod routes;
mod tally;
mod ticket;
mod watch;
mod work;

use std::io;
use std::os::fd::RawFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use drivers::clock;
use drivers::port::Port;
use drivers::settings::Settings;
use drivers::sys::thread::Thread;
use tables::counters::Counters;
use wire::Moment;

pub use answers::{Answer, AnswerFields, AnswerHead, RouteMark};
pub use attachments::VerbsPort;
pub use id_note::{IdNote, IdState};
pub use locations::Location;
pub use pending::PendingId;
pub use request::{Hints, Name, Request, flag, qp_type};
pub use ticket::{Failure, Found, Source, Ticket};

use caches::Caches;
use work::Work;

/// Gives the command descriptor of librdmacm's context for a port's device, opening that if need be.
pub type LendContext = fn(&Port) -> Option<RawFd>;

pub struct Resolver {
    caches: Caches,
    process: u32,
    lend_context: LendContext,
    work: Mutex<Work>,
    /// Signalled when something that a caller may be waiting for has happened.
    progress: Condvar,
}

impl Resolver {
    /// Maps empty tables. It opens no device and starts no thread.
    pub fn new(settings: Settings, lend_context: LendContext) -> io::Result<Self> {
        let process = std::process::id();
        // Processes in different pid namespaces may share a table.
        let work = Mutex::new(Work::new(clock::now().0 << 22 ^ u64::from(process)));
        Ok(Self { caches: Caches::new(settings)?, process, lend_context, work, progress: Condvar::new() })
    }

    #[inline(always)]
    pub fn settings(&self) -> &Settings {
        &self.caches.settings
    }

    /// This process's own.
    pub fn counters(&self) -> Counters<'_> {
        self.publish_hits();
        self.caches.tally.own()
    }

    pub fn publish_hits(&self) {
        self.caches.publish_hits();
    }

    /// False in a `vfork` child, which sees its parent's resolver.
    pub fn is_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// Drops all that this process and its user's table hold.
    pub fn flush(&self) {
        self.work().files.attach(&self.caches);
        self.caches.note_port_change();
    }

    pub fn addresses_changed(&self) {
        self.caches.note_address_change();
    }

    /// A panic under this lock can cost a lookup, but leaves nothing that would give a wrong answer.
    fn work(&self) -> MutexGuard<'_, Work> {
        self.work.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For work that may open a device or start the helper. The dynamic loader is never entered under the
    /// lock, or by the helper: a library's constructor holds the loader's lock, and may be waiting for either.
    fn work_after_loading(&self) -> MutexGuard<'_, Work> {
        drivers::verbs::load();
        Thread::prepare();
        self.work()
    }

    /// Returns with the lock held, when the condition has ceased or the deadline has come.
    fn wait_while(&self, deadline: Moment, condition: impl Fn(&Work) -> bool) -> MutexGuard<'_, Work> {
        let waited =
            self.progress.wait_timeout_while(self.work(), deadline.since(clock::now()), |work| condition(work));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
