//! All that the service remembers of one port, beside its table.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tables::PathTable;
use wire::mad::SaRequest;
use wire::{Attachment, Gid, Moment, PKey, QosPorts, Subnet};

use super::guessing::{GivenMap, Guesses};
use super::pacing::Pacer;
use super::promise::PromiseChecks;
use super::survey::{REQUESTS_FOR_ONE_PARTITION, Survey};
use super::usual_path::UsualPath;

/// A port, for as long as its LID, partitions and SM stay the same.
pub struct PortFacts {
    pub name: String,
    pub gid: Gid,
    pub subnet: Subnet,
    /// By the keys as the port has them, with their membership.
    pub partitions: Vec<(PKey, Attachment)>,
    pub hears_traps: bool,
    /// Its link's, if known.
    pub rate_gbps: Option<f64>,
    /// `None` if the QoS policy may name any port number.
    pub qos_ports: Option<QosPorts>,
}

/// What the SA has said of QoS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Qos {
    NotAsked,
    /// It refused to say, so paths may depend on the service.
    Unknown,
    On,
    Off,
}

/// Whether the SA answers questions about links and switches. A guarded one drops those, and tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topology {
    NotAsked,
    Told,
    Withheld,
}

pub(super) enum Surveying {
    Due(Moment),
    Running(Survey),
}

/// Tables that misses have brought forward.
pub(super) struct AwaitedTables {
    pub count: usize,
    pub until: Moment,
}

pub struct Upkeep {
    pub(super) port: PortFacts,
    pub pacer: Pacer,
    /// The port's own GID, and the aliases that queries have come from.
    pub(super) sources: BTreeSet<Gid>,
    pub(super) qos: Qos,
    pub(super) topology: Topology,
    pub(super) usual_paths: BTreeMap<PKey, UsualPath>,
    pub(super) surveying: Surveying,
    /// How many surveys in a row the SA has not answered.
    pub(super) unanswered_surveys: u32,
    pub(super) is_subscribed: bool,
    /// `None` while no fetch is planned.
    pub(super) fetch_at: Option<Moment>,
    /// Since the last fetch.
    pub(super) misses: u32,
    /// How many misses bring the next fetch forward. It is drawn once they come near.
    pub(super) fetch_after_misses: Option<u32>,
    pub(super) awaited_tables: Option<AwaitedTables>,
    pub(super) map: Option<GivenMap>,
    pub(super) guesses: Guesses,
    pub(super) promise_checks: PromiseChecks,
    /// When to read the QoS bit, between surveys.
    pub(super) read_qos_at: Moment,
    pub(super) has_asked_for_size: bool,
    /// Counts the tables that have been fetched.
    pub tables_loaded: u64,
    pub(super) to_send: VecDeque<SaRequest>,
}

impl Upkeep {
    /// Whatever the table has of this port is in doubt until a survey agrees with it.
    pub fn new(port: PortFacts, mut pacer: Pacer, table: &PathTable, now: Moment) -> Self {
        table.doubt_port(port.gid, now);
        Self {
            surveying: Surveying::Due(pacer.first_survey_at(REQUESTS_FOR_ONE_PARTITION, now)),
            sources: [port.gid].into(),
            port,
            pacer,
            qos: Qos::NotAsked,
            topology: Topology::NotAsked,
            usual_paths: BTreeMap::new(),
            unanswered_surveys: 0,
            is_subscribed: false,
            fetch_at: None,
            misses: 0,
            fetch_after_misses: None,
            awaited_tables: None,
            map: None,
            guesses: Guesses::NotStored,
            promise_checks: PromiseChecks::default(),
            read_qos_at: Moment::NEVER,
            has_asked_for_size: false,
            tables_loaded: 0,
            to_send: VecDeque::new(),
        }
    }

    pub fn gid(&self) -> Gid {
        self.port.gid
    }

    /// `None` until the SA has said.
    pub fn qos_is_on(&self) -> Option<bool> {
        match self.qos {
            Qos::NotAsked | Qos::Unknown => None,
            Qos::On => Some(true),
            Qos::Off => Some(false),
        }
    }

    pub fn is_subscribed(&self) -> bool {
        self.is_subscribed
    }
}
