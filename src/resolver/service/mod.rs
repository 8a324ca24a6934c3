//! `rdmaresolve serve`: the one writer of the system table, and the answerer of the kernel's path
//! queries. It is a single thread around one `poll`.

mod control;
mod evict;
pub mod kernel;
mod link;
mod pacing;
mod port;
mod survey;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use control::Control;
use kernel::Kernel;
use pacing::Pacer;
use port::ServedPort;

use crate::cache::PathTable;
use crate::cache::files::{Location, Unusable};
use drivers::clock;
use drivers::port::Port;
use drivers::settings::Settings;
use drivers::sys::descriptor::wait;
use wire::Moment;

/// Readers that have seen a port event pass the table by until we have checked in after it.
const TICK: Duration = Duration::from_millis(250);
/// How often to look for new ports, and for ibacm.
const RESCAN: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the service must run as root: libraries trust its table only if root owns it")]
    NotRoot,
    #[error("another rdmaresolve service is already running")]
    AlreadyRunning,
    #[error("cannot make the system table in {0}: {1}")]
    Table(String, Unusable),
    #[error("cannot set up {0}: {1}")]
    Directory(String, io::Error),
}

/// What the parts of the service share.
struct Shared {
    settings: Settings,
    table: PathTable,
    kernel: Kernel,
}

pub struct Service {
    shared: Shared,
    control: Control,
    ports: Vec<ServedPort>,
    fetch_now: bool,
    _lock: File,
}

impl Service {
    /// With `fetch_now`, each port's first bulk fetch does not wait its turn.
    pub fn start(settings: Settings, fetch_now: bool) -> Result<Self, Error> {
        if !rustix::process::geteuid().is_root() {
            return Err(Error::NotRoot);
        }
        let directory = &settings.service_dir;
        let in_directory = |error| Error::Directory(directory.display().to_string(), error);
        if fs::create_dir(directory).is_ok() {
            fs::set_permissions(directory, Permissions::from_mode(0o755)).map_err(in_directory)?;
        }
        // Users must not be able to open this file, or they could hold its lock.
        let flags = rustix::fs::OFlags::CREATE | rustix::fs::OFlags::NOFOLLOW | rustix::fs::OFlags::CLOEXEC;
        let lock = rustix::fs::open(directory.join("lock"), flags, 0o600.into())
            .map_err(|errno| in_directory(errno.into()))?;
        rustix::fs::flock(&lock, rustix::fs::FlockOperation::NonBlockingLockExclusive)
            .map_err(|_| Error::AlreadyRunning)?;

        let table = Location::system(directory).publish();
        let table = table.map_err(|cause| Error::Table(directory.display().to_string(), cause))?;
        let control = Control::open(directory).map_err(in_directory)?;
        let shared = Shared { settings, table, kernel: Kernel::default() };
        Ok(Self { shared, control, ports: Vec::new(), fetch_now, _lock: lock.into() })
    }

    /// Serves until `stop` is readable.
    pub fn run(mut self, stop: RawFd) {
        if Port::with_sa().next().is_none() {
            log::warn!("this host has no InfiniBand or Omni-Path port; waiting for one");
        }
        let mut next_rescan = Moment::PAST;
        loop {
            let began = clock::now();
            if began >= next_rescan {
                self.rescan();
                next_rescan = began + RESCAN;
            }
            self.serve();
            self.shared.table.vouch(began, began + self.shared.settings.ttl);

            let due = self.ports.iter().map(ServedPort::next_due).fold(began + TICK, Moment::min);
            let own = [stop, self.control.fd()].into_iter().chain(self.shared.kernel.fd());
            let fds: Vec<_> = own.chain(self.ports.iter().flat_map(ServedPort::fds)).collect();
            if wait(&fds, due.since(clock::now())).contains(&stop) {
                break;
            }
        }
        self.shared.table.vouch(clock::now(), Moment::PAST);
        self.ports.iter_mut().for_each(|port| port.leave(&self.shared));
        log::info!("stopped");
    }

    fn rescan(&mut self) {
        self.shared.kernel.listen_unless_taken();
        for port in Port::with_sa() {
            if !self.ports.iter().any(|served| served.port == port) {
                self.ports.push(ServedPort::new(port, Pacer::new(self.shared.settings.service_ttl, self.fetch_now)));
            }
        }
    }

    /// Whatever voids a path is dealt with before any query is answered.
    fn serve(&mut self) {
        // A program reports its failed connection before it asks again, so read in the other order.
        let queries = self.shared.kernel.receive();
        let requests = self.control.receive();
        self.ports.retain_mut(|port| port.serve(&self.shared));

        evict::peers(&self.shared.table, requests.evict.into_iter());
        for link in self.ports.iter_mut().filter_map(ServedPort::link) {
            if requests.flush {
                link.flush(&self.shared);
            }
            requests.refetch.iter().for_each(|&ends| link.refetch(&self.shared, ends));
        }

        for query in queries {
            let served = self.ports.iter_mut().find(|served| query.is_for(&served.port));
            match served.and_then(ServedPort::link) {
                Some(link) => link.answer(&self.shared, query),
                None => self.shared.kernel.reply(&query, None),
            }
        }
    }
}
