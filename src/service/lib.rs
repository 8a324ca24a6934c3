//! `rdmaresolve serve`: the one writer of the system table, and the answerer of the kernel's path
//! queries. It is a single thread around one `poll`.

mod control;
mod home;
mod link;
mod port;

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::kernel_queries::Answerer;
use drivers::port::Port;
use drivers::settings::Settings;
use drivers::sys::descriptor::wait;
use drivers::table_file::Unusable;
use drivers::table_memory::MappedTable;
use engine::upkeep::Pacer;
use engine::{Evidence, Rules};
use tables::{Heartbeat, Kind};
use wire::Moment;

use home::Home;
use port::ServedPort;

/// Readers that have seen a port event pass the table by until our next heartbeat.
const TICK: Duration = Duration::from_millis(250);
/// How often to look for new ports and for ibacm, and to tell systemd's watchdog that we run.
const RESCAN: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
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
    rules: Rules,
    table: MappedTable,
    kernel: Answerer,
}

impl Shared {
    fn evidence(&self) -> Evidence<'_> {
        Evidence { own: &self.table, system: None, rules: &self.rules, ports_changed: Moment::PAST }
    }
}

pub struct Service {
    shared: Shared,
    /// `None` only while it is being taken again.
    home: Option<Home>,
    ports: Vec<ServedPort>,
    fetch_now: bool,
    has_seen_qos: bool,
    is_outdated: bool,
}

impl Service {
    /// With `fetch_now`, each port's first bulk fetch does not wait its turn.
    pub fn start(settings: Settings, fetch_now: bool) -> Result<Self, ServiceError> {
        if !rustix::process::geteuid().is_root() {
            return Err(ServiceError::NotRoot);
        }
        let (home, file) = Home::take(&settings.service_dir)?;
        let table = MappedTable::new(Kind::System, Some(file)).map_err(|cause| table_error(&settings, cause))?;
        // Nobody has heard this host's port events since the last service ended.
        table.doubt_all_ports(clock::now());
        let shared = Shared { rules: rules(&settings), settings, table, kernel: Answerer::default() };
        if Port::with_sa().next().is_none() {
            log::warn!("this host has no InfiniBand or Omni-Path port; waiting for one");
        }
        Ok(Self { shared, home: Some(home), ports: Vec::new(), fetch_now, has_seen_qos: false, is_outdated: false })
    }

    /// Serves until `interrupt` is readable.
    pub fn run(&mut self, interrupt: RawFd) -> Result<(), ServiceError> {
        let (mut next_tick, mut next_rescan) = (Moment::PAST, Moment::PAST);
        loop {
            let began = clock::now();
            if began >= next_tick {
                self.keep_home()?;
                next_tick = began + TICK;
            }
            if began >= next_rescan {
                self.rescan();
                next_rescan = began + RESCAN;
                // Without systemd this does nothing.
                let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
            }
            self.serve();
            self.beat(began, began + self.shared.settings.ttl);

            let (now, kernel) = (clock::now(), &mut self.shared.kernel);
            let due = self
                .ports
                .iter()
                .map(ServedPort::next_due)
                .fold(next_tick.min(kernel.step_aside_for_gateways(now)), Moment::min);
            let own = [interrupt].into_iter().chain(self.home.iter().map(|home| home.control.fd())).chain(kernel.fd());
            let fds: Vec<_> = own.chain(self.ports.iter().flat_map(ServedPort::fds)).collect();
            if wait(&fds, due.since(clock::now())).contains(&interrupt) {
                return Ok(());
            }
        }
    }

    /// Its directory stays what it was.
    pub fn reconfigure(&mut self, settings: Settings) {
        self.shared.rules = rules(&settings);
        self.shared.settings = Settings { service_dir: self.shared.settings.service_dir.clone(), ..settings };
        self.ports.iter_mut().for_each(|port| port.set_service_ttl(self.shared.settings.service_ttl, &self.shared));
        log::info!("has read its settings again");
    }

    pub fn stop(mut self) {
        self.beat(clock::now(), Moment::PAST);
        self.ports.iter_mut().for_each(|port| port.leave(&self.shared));
        log::info!("stopped");
    }

    /// Tells the table's readers that we have acted on every event up to `checked_at`.
    fn beat(&mut self, checked_at: Moment, until: Moment) {
        let has_seen_qos = self.ports.iter().any(|port| port.has_seen_qos);
        if !std::mem::replace(&mut self.has_seen_qos, has_seen_qos) && has_seen_qos && self.shared.settings.qos_off {
            log::warn!("`qos off` is set, but the SA has QoS on: programs on this host now ignore that setting");
        }
        self.shared.table.set_expected_paths(
            self.ports.iter_mut().filter_map(|port| port.link()?.server.upkeep.pacer.ports).map(u64::from).sum(),
        );
        let Settings { ttl, service_ttl, .. } = self.shared.settings;
        self.shared.table.set_heartbeat(Heartbeat {
            checked_at,
            until,
            ttl,
            service_ttl,
            has_seen_qos,
            is_outdated: self.is_outdated,
        });
    }

    fn keep_home(&mut self) -> Result<(), ServiceError> {
        if self.home.as_ref().is_some_and(Home::is_intact) {
            return Ok(());
        }
        log::warn!("{} was removed or changed; making it again", self.shared.settings.service_dir.display());
        self.beat(clock::now(), Moment::PAST);
        self.ports.iter_mut().for_each(|port| port.end_link(&self.shared, Duration::ZERO));
        self.home = None;
        let (home, file) = Home::take(&self.shared.settings.service_dir)?;
        self.shared.table.turn_to(Some(file)).map_err(|cause| table_error(&self.shared.settings, cause))?;
        self.shared.table.doubt_all_ports(clock::now());
        self.home = Some(home);
        Ok(())
    }

    fn rescan(&mut self) {
        self.shared.kernel.listen_unless_taken();
        // The kernel adds " (deleted)" to the name of a program that has been replaced.
        self.is_outdated = std::env::current_exe().is_ok_and(|program| !program.exists());
        for port in Port::with_sa() {
            if !self.ports.iter().any(|served| served.port == port) {
                let pacer = Pacer::new(self.shared.settings.service_ttl, self.fetch_now, fastrand::Rng::new());
                self.ports.push(ServedPort::new(port, pacer));
            }
        }
    }

    /// Whatever voids a path is dealt with before any query is answered.
    fn serve(&mut self) {
        let queries = self.shared.kernel.receive();
        let requests = self.home.as_mut().map(|home| home.control.receive()).unwrap_or_default();
        self.ports.retain_mut(|port| port.serve(&self.shared));

        if requests.flush {
            self.shared.table.note_change(clock::now());
        }
        for link in self.ports.iter_mut().filter_map(ServedPort::link) {
            if requests.flush {
                link.server.upkeep.flush(&self.shared.table, clock::now());
            }
            if let Some(timeout) = requests.shortest_timeout {
                link.server.hurry(timeout, clock::now());
            }
            requests.suspects.iter().for_each(|&ends| link.server.check(&self.shared.evidence(), ends, clock::now()));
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

/// The service finds out about QoS for itself.
fn rules(settings: &Settings) -> Rules {
    Rules { qos_off: false, ..settings.rules() }
}

fn table_error(settings: &Settings, cause: Unusable) -> ServiceError {
    ServiceError::Table(settings.service_dir.display().to_string(), cause)
}
