//! `rdmaresolve serve`: the one writer of the system table, and the answerer of the kernel's path
//! queries. It is one thread around one `poll`, but for the reading and writing of maps.

mod control;
mod home;
mod link;
mod maps;
mod port;
mod soliciting;

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::arp_requests::NeighbourNews;
use drivers::clock;
use drivers::kernel_queries::Answerer;
use drivers::port::Port;
use drivers::settings::Settings;
use drivers::sys::descriptor::wait;
use drivers::table_file::Unusable;
use drivers::table_memory::MappedTable;
use engine::arp::Neighbour;
use engine::upkeep::{GivenMap, Pacer};
use engine::{Evidence, Rules};
use tables::{Heartbeat, Kind};
use wire::Moment;

use home::Home;
use maps::Maps;
use port::ServedPort;
use soliciting::Soliciting;
pub use soliciting::put_back;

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
    /// Its `qos_ports` is `None` once that has proved wrong.
    rules: Rules,
    map: Option<GivenMap>,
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
    maps: Maps,
    /// Present while the map has addresses.
    soliciting: Option<Soliciting>,
    /// How many tables the ports had fetched when ours was last saved.
    tables_saved: u64,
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
        if let Err(error) = put_back(&settings.service_dir) {
            log::warn!("cannot undo the last service's `app_solicit`: {error}");
        }
        let maps = Maps::start(&settings);
        let shared = Shared { rules: rules(&settings), map: None, settings, table, kernel: Answerer::default() };
        if Port::with_sa().next().is_none() {
            log::warn!("this host has no InfiniBand or Omni-Path port; waiting for one");
        }
        let (ports, soliciting, tables_saved, has_seen_qos, is_outdated) = Default::default();
        let mut service = Self {
            shared,
            home: Some(home),
            ports,
            maps,
            soliciting,
            tables_saved,
            fetch_now,
            has_seen_qos,
            is_outdated,
        };
        service.take_map(true);
        Ok(service)
    }

    /// Serves until `interrupt` is readable.
    pub fn run(&mut self, interrupt: RawFd) -> Result<(), ServiceError> {
        let (mut next_tick, mut next_rescan) = (Moment::PAST, Moment::PAST);
        loop {
            let began = clock::now();
            if began >= next_tick {
                self.keep_home()?;
                self.take_map(false);
                self.save_new_tables();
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
            let own = own.chain(self.soliciting.as_ref().map(Soliciting::fd));
            let fds: Vec<_> = own.chain(self.ports.iter().flat_map(ServedPort::fds)).collect();
            if wait(&fds, due.since(clock::now())).contains(&interrupt) {
                return Ok(());
            }
        }
    }

    /// Its directory stays what it was.
    pub fn reconfigure(&mut self, settings: Settings) {
        let (old, rules) = (&self.shared.settings, rules(&settings));
        let has_changed = (old.ttl, old.service_ttl, self.shared.rules.qos_ports)
            != (settings.ttl, settings.service_ttl, rules.qos_ports);
        (self.shared.rules, self.shared.settings) =
            (rules, Settings { service_dir: old.service_dir.clone(), ..settings });
        if has_changed {
            self.ports.iter_mut().for_each(|port| port.start_over(&self.shared));
        }
        if !self.maps.is_for(&self.shared.settings) {
            self.maps = Maps::start(&self.shared.settings);
        }
        log::info!("has read its settings again");
    }

    pub fn stop(mut self) {
        self.beat(clock::now(), Moment::PAST);
        self.soliciting = None;
        self.maps.finish_saving();
        self.save_table();
        self.ports.iter_mut().for_each(|port| port.leave(&self.shared));
        self.maps.finish_saving();
        log::info!("stopped");
    }

    fn take_map(&mut self, is_start: bool) {
        let Some(map) = self.maps.news(is_start) else { return };
        let sites = map.as_ref().filter(|given| given.is_sites).map(|given| &given.map);
        let gids: Vec<_> = Port::with_sa().flat_map(|port| port.gids().next()).collect();
        if sites.is_some_and(|map| !gids.is_empty() && !gids.iter().any(|&gid| map.lists(gid))) {
            log::warn!(
                "the map is refused: it lists none of this host's ports, so it is of another fabric or older than this adapter"
            );
        }
        self.shared.table.set_map_made_at(sites.map(|map| map.made_at));
        self.shared.map = map;
        for link in self.ports.iter_mut().filter_map(ServedPort::link) {
            link.server.upkeep.set_map(&self.shared.table, self.shared.map.clone(), clock::now());
        }
        self.cover_links();
    }

    fn save_new_tables(&mut self) {
        let loaded =
            self.ports.iter_mut().filter_map(ServedPort::link).map(|link| link.server.upkeep.tables_loaded).sum();
        if std::mem::replace(&mut self.tables_saved, loaded) < loaded {
            self.save_table();
        }
    }

    fn save_table(&mut self) {
        let links = self.ports.iter_mut().filter_map(ServedPort::link);
        self.maps.save(|| links.flat_map(|link| link.server.upkeep.to_map(&self.shared.table)).collect());
    }

    /// Takes over ARP on the links for which the site's map has addresses, and on no others.
    fn cover_links(&mut self) {
        let Some(given) = self.shared.map.as_ref().filter(|given| given.is_sites) else {
            return self.soliciting = None;
        };
        let opened = self.soliciting.take().map_or_else(|| Soliciting::open(&self.shared.settings.service_dir), Ok);
        match opened.and_then(|mut soliciting| soliciting.cover(&given.map).map(|()| soliciting)) {
            Ok(soliciting) => self.soliciting = Some(soliciting),
            Err(error) => log::warn!("ARP requests are left to the kernel: {error}"),
        }
    }

    /// A link with no port of ours behind it just now gets its broadcast at once.
    fn solicit(&mut self) {
        let Some(soliciting) = &mut self.soliciting else { return };
        for news in soliciting.receive() {
            let (NeighbourNews::Wanted(index, _) | NeighbourNews::Found(index, _)) = news;
            let Some(link) = soliciting.link(index).map(|found| found.link) else { continue };
            let served = self
                .ports
                .iter_mut()
                .filter_map(ServedPort::link)
                .find(|served| served.server.upkeep.gid() == link.port);
            match (news, served) {
                (NeighbourNews::Wanted(_, ip), Some(served)) => {
                    served.server.solicit(Neighbour { ip: ip.into(), link }, clock::now())
                }
                (NeighbourNews::Wanted(_, ip), None) => soliciting.send(&Neighbour { ip: ip.into(), link }, None),
                (NeighbourNews::Found(_, found), Some(served)) => {
                    served.server.learn_neighbour(&self.shared.evidence(), index, found)
                }
                (NeighbourNews::Found(..), None) => {}
            }
        }
    }

    /// One port's finding holds for the host, whose programs have one setting.
    fn follow_promise(&mut self) {
        let mut links = self.ports.iter_mut().filter_map(ServedPort::link);
        if links.any(|link| link.server.upkeep.is_promise_broken()) {
            self.shared.rules.qos_ports = None;
            self.ports.iter_mut().for_each(|port| port.start_over(&self.shared));
        }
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
        let (shared, now) = (&self.shared, clock::now());
        let servers: Vec<_> = self.ports.iter_mut().filter_map(ServedPort::link).map(|link| &link.server).collect();
        shared.table.set_qos_ports(
            shared.rules.qos_ports.filter(|_| servers.iter().any(|server| server.upkeep.relies_on_promise())),
        );
        servers.iter().for_each(|server| server.offer_rechecks(&shared.evidence(), now));
        shared.table.set_heartbeat(Heartbeat {
            checked_at,
            until,
            ttl: shared.settings.ttl,
            service_ttl: shared.settings.service_ttl,
            has_seen_qos,
            is_outdated: self.is_outdated,
            is_promise_broken: shared.rules.qos_ports != shared.settings.qos_ports,
            is_holding: servers.iter().any(|server| server.is_holding()),
            uses_map: shared.settings.map.is_some() && servers.iter().any(|server| server.upkeep.uses_map()),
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
        self.shared
            .table
            .set_map_made_at(self.shared.map.as_ref().filter(|given| given.is_sites).map(|given| given.map.made_at));
        self.home = Some(home);
        Ok(())
    }

    fn rescan(&mut self) {
        self.shared.kernel.listen_unless_taken();
        // The kernel adds " (deleted)" to the name of a program that has been replaced.
        self.is_outdated = std::env::current_exe().is_ok_and(|program| !program.exists());
        self.cover_links();
        for port in Port::with_sa() {
            if !self.ports.iter().any(|served| served.port == port) {
                let pacer = Pacer::new(
                    self.shared.settings.ttl,
                    self.shared.settings.service_ttl,
                    self.fetch_now,
                    fastrand::Rng::new(),
                );
                self.ports.push(ServedPort::new(port, pacer));
            }
        }
    }

    /// Whatever voids a path is dealt with before any query is answered.
    fn serve(&mut self) {
        let queries = self.shared.kernel.receive();
        let requests = self.home.as_mut().map(|home| home.control.receive()).unwrap_or_default();
        self.solicit();
        self.ports.retain_mut(|port| port.serve(&self.shared));
        self.follow_promise();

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
            let gid = link.server.upkeep.gid();
            for &(query, is_awaited) in requests.rechecks.iter().filter(|(query, _)| query.ends.sgid == gid) {
                link.server.recheck(&self.shared.evidence(), query, is_awaited, clock::now());
            }
            link.act(&self.shared);
            for (neighbour, guess) in link.arp_requests.drain(..) {
                self.soliciting.iter_mut().for_each(|soliciting| soliciting.send(&neighbour, guess));
            }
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
