//! One host's service: what `service::PortLink` does with the engine.

use std::time::Duration;

use engine::sa_client::{MadAddress, SaClient};
use engine::upkeep::{GivenMap, Pacer, PortFacts, Upkeep};
use engine::{Evidence, Rules, Server};
use fastrand::Rng;
use tables::{Heap, Heartbeat, Kind, PathTable};
use wire::{Moment, PKey};

use crate::fabric::Fabric;
use crate::kernel::TICK;

pub const SERVICE_TTL: Duration = Duration::from_secs(300);
pub const RULES: Rules = Rules {
    ttl: Duration::from_secs(10),
    grace: Duration::from_secs(600),
    qos_off: false,
    qos_ports: None,
    tick: TICK,
};

pub struct HostService {
    pub table: &'static PathTable,
    /// Its askers are the kernel's queries, by number.
    pub server: Server<u64>,
    pub client: SaClient,
    /// Its requests' transaction IDs, and the kernel's numbers for them.
    pub in_kernel: Vec<(u32, u64)>,
    pub wakes_at: Moment,
    pub map: Option<GivenMap>,
}

impl HostService {
    pub fn new(host: usize, random: Rng, now: Moment) -> Self {
        let table = PathTable::new(Heap::leaked(), Kind::System).expect("the heap has room");
        Self::open(host, Box::leak(Box::new(table)), Pacer::new(RULES.ttl, SERVICE_TTL, false, random), now)
    }

    fn open(host: usize, table: &'static PathTable, mut pacer: Pacer, now: Moment) -> Self {
        let facts = PortFacts {
            name: host.to_string(),
            gid: Fabric::gid(host),
            subnet: Fabric::subnet(host),
            partitions: vec![(PKey::DEFAULT, Fabric::attachment(host))],
            hears_traps: true,
            rate_gbps: None,
            qos_ports: None,
        };
        let client = SaClient::new(MadAddress::default(), vec![PKey::DEFAULT], pacer.random.fork());
        Self {
            table,
            server: Server::new(Upkeep::new(facts, pacer, table, now)),
            client,
            in_kernel: Vec::new(),
            wakes_at: Moment::NEVER,
            map: None,
        }
    }

    /// After a port event. Returns the queries that it hands back to the kernel.
    pub fn reopen(self, host: usize, now: Moment) -> (Self, Vec<u64>) {
        let evidence = self.evidence();
        let (pacer, unanswered) = self.server.close(&evidence, now);
        let mut service = Self { in_kernel: self.in_kernel, ..Self::open(host, self.table, pacer, now) };
        service.set_map(self.map, now);
        (service, unanswered.collect())
    }

    /// The table's memory is used again, with all of its paths void.
    pub fn after_reboot(self, host: usize, map: &GivenMap, random: Rng, now: Moment) -> Self {
        self.table.note_change(now - Duration::from_nanos(1));
        let pacer = Pacer::new(RULES.ttl, SERVICE_TTL, false, random);
        let mut service = Self { in_kernel: self.in_kernel, ..Self::open(host, self.table, pacer, now) };
        service.set_map(Some(map.clone()), now);
        service
    }

    fn set_map(&mut self, map: Option<GivenMap>, now: Moment) {
        self.server.upkeep.set_map(self.table, map.clone(), now);
        self.table.set_map_made_at(map.as_ref().map(|given| given.map.made_at));
        self.map = map;
    }

    pub fn evidence(&self) -> Evidence<'static> {
        Evidence { own: self.table, system: None, rules: &RULES, ports_changed: Moment::PAST }
    }

    /// The real one does so four times a second. Here it is done whenever anyone looks.
    pub fn beat(&self, now: Moment) -> &'static PathTable {
        let heartbeat = Heartbeat {
            checked_at: now,
            until: now + RULES.ttl,
            ttl: RULES.ttl,
            service_ttl: SERVICE_TTL,
            is_holding: self.server.is_holding(),
            uses_map: self.server.upkeep.uses_map(),
            ..Heartbeat::default()
        };
        self.server.offer_rechecks(&self.evidence(), now);
        self.table.set_heartbeat(heartbeat);
        self.table
    }
}
