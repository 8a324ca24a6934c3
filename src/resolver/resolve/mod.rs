//! The resolver of one process.
//!
//! `addrinfo` and `routes` hold the two flows. Each first reads the tables, without a lock or a
//! system call. On a miss it locks `Work`, which it shares with the helper thread.

mod addrinfo;
mod answers;
mod attachments;
mod freshness;
mod helper;
mod ids;
mod key;
mod locations;
mod lookup;
mod lookups;
mod names;
pub mod namespace;
mod paths;
mod request;
mod routes;
mod tally;
mod ticket;
mod waiting;
mod watch;

use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

pub use answers::{Answer, PlainAnswer};
pub use attachments::VerbsPort;
pub use ids::Record as IdRecord;
pub use locations::{Location, Target};
pub use paths::Found;
pub use request::{Hints, Name, Request, flag, qp_type};
pub use routes::{Cached, Connection};
pub use ticket::{Failure, Ticket};

use crate::cache::Kind;
use crate::cache::counters::Counter;
use drivers::settings::Settings;

/// Who answered one step of a lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Caller,
    Cache,
    HostsFile,
    Getaddrinfo,
    Kernel,
    Ibacm,
    Table(Kind),
    Sa,
}

impl std::fmt::Display for Source {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Self::Caller => "caller",
            Self::Cache => "cache",
            Self::HostsFile => "ACM hosts file",
            Self::Getaddrinfo => "getaddrinfo",
            Self::Kernel => "kernel",
            Self::Ibacm => "ibacm",
            Self::Table(kind) => kind.name(),
            Self::Sa => "SA",
        })
    }
}

pub struct Resolver {
    pub settings: Settings,
    process: u32,
    freshness: freshness::Freshness,
    tally: tally::Tally,
    answers: answers::Answers,
    locations: locations::Locations,
    attachments: attachments::Attachments,
    paths: paths::Paths,
    ids: ids::Ids,
    hosts: names::HostsFile,
    work: Mutex<Work>,
    /// Signalled when a ticket gains a result.
    progress: Condvar,
}

/// Everything that a miss may change.
#[derive(Default)]
struct Work {
    helper: helper::Helper,
    watch: watch::Watch,
    files: paths::Files,
    lookups: lookups::Lookups,
    waiting: waiting::Waiting,
    /// How long lookups have spent opening devices and tables.
    set_up_time: std::time::Duration,
}

impl Resolver {
    /// Maps empty tables. It opens no device and starts no thread.
    pub fn new(settings: Settings) -> io::Result<Self> {
        Ok(Self {
            process: std::process::id(),
            freshness: Default::default(),
            tally: tally::Tally::new(settings.report_file.as_deref())?,
            answers: answers::Answers::new()?,
            locations: locations::Locations::new()?,
            attachments: attachments::Attachments::new()?,
            paths: Default::default(),
            ids: ids::Ids::new()?,
            hosts: Default::default(),
            work: Default::default(),
            progress: Condvar::new(),
            settings,
        })
    }

    /// A panic under this lock can cost a lookup, but leaves nothing that would give a wrong answer.
    fn work(&self) -> MutexGuard<'_, Work> {
        self.work.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For work that may open a device. The dynamic loader is never entered under the lock, or by the
    /// helper: a library's constructor holds the loader's lock, and may be waiting for either.
    fn work_with_verbs(&self) -> MutexGuard<'_, Work> {
        drivers::verbs::load();
        self.work()
    }

    /// False in a `vfork` child, which sees its parent's resolver.
    pub fn is_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// Drops all that this process and its user's table hold.
    pub fn flush(&self) {
        self.attach_tables(&mut self.work().files);
        self.note_port_change();
    }

    fn note_port_change(&self) {
        if let Some(table) = self.paths.user() {
            table.note_change();
        }
        self.freshness.note_port_change();
        self.count(Counter::Invalidations);
    }
}
