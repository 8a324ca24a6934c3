//! The subnet administrator: one queue, served in order, that drops what would wait for ten seconds.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::Timeout;
use engine::upkeep::{PATH_COST, QUERY_COST};
use tables::hash;
use wire::mad::method;
use wire::{Endpoints, Gid, Moment, PathRecord};
use zerocopy::{FromBytes, IntoBytes};

use crate::fabric::Fabric;
use crate::kernel::TICK;
use crate::neighbours::IPOIB_TIMEOUT;
use crate::timeline::{Happening, Timeline};

const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// How often a latency that varies takes a new value.
const JITTER_STEP: Duration = Duration::from_millis(20);
/// Where things are in a MAD.
const METHOD: usize = 3;
const STATUS: usize = 4;
const ATTRIBUTE: usize = 17;
const STRIDE: usize = 45;
const DATA: usize = 56;
const CLASS_PORT_INFO: u8 = 0x01;
const INFORM_INFO: u8 = 0x03;
const SWITCH: u8 = 0x14;
const LINK: u8 = 0x20;
const PATH_RECORD: u8 = 0x35;
const NO_RECORDS: u8 = 3;

/// Which requests it drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    None,
    Tables,
    TablesAndTopology,
}

#[derive(Clone, Copy, Debug)]
pub struct SaTraits {
    /// Each request takes as long as so many, which stands for the hosts that are not simulated.
    pub crowd: f64,
    pub latency: Duration,
    /// The share by which that varies, either way.
    pub jitter: f64,
    /// The chance that a request is lost.
    pub loss: f64,
    pub guard: Guard,
}

impl SaTraits {
    pub const IDLE: Self =
        Self { crowd: 1.0, latency: Duration::from_micros(100), jitter: 0.0, loss: 0.0, guard: Guard::None };

    pub fn at_rate(replies_per_second: f64) -> Self {
        Self { crowd: 1.0 / replies_per_second / QUERY_COST.as_secs_f64(), ..Self::IDLE }
    }
}

pub struct SaModel {
    traits: SaTraits,
    pub(crate) is_up: bool,
    free_at: Moment,
    last_reply_at: Moment,
    seed: u64,
    /// How often each pair of ports has been asked about.
    tries: BTreeMap<[u64; 2], u64>,
    /// All that the simulated hosts sent, answered or not.
    pub requests: u64,
    pub path_queries: u64,
    pub tables: u64,
    pub subscriptions: u64,
    /// Its time spent on them, and the longest that one had to queue.
    pub work: Duration,
    pub longest_queue: Duration,
}

impl SaModel {
    pub(crate) fn new(traits: SaTraits, seed: u64) -> Self {
        let (requests, path_queries, tables, subscriptions, work, longest_queue) = Default::default();
        Self {
            traits,
            is_up: true,
            free_at: Moment::PAST,
            last_reply_at: Moment::PAST,
            seed,
            tries: BTreeMap::new(),
            requests,
            path_queries,
            tables,
            subscriptions,
            work,
            longest_queue,
        }
    }

    pub fn set_traits(&mut self, traits: SaTraits) {
        (self.traits, self.tries, self.last_reply_at) = (traits, BTreeMap::new(), Moment::PAST);
    }

    pub(crate) fn stall(&mut self, span: Duration, now: Moment) {
        self.free_at = self.free_at.max(now) + span;
    }

    fn latency(&self, now: Moment) -> Duration {
        let draw = fastrand::Rng::with_seed(hash(&[self.seed, now.0 / JITTER_STEP.as_nanos() as u64])).f64();
        self.traits.latency.mul_f64(1.0 + self.traits.jitter * (2.0 * draw - 1.0))
    }

    fn loses(&mut self, source: Gid, destination: Gid) -> bool {
        let tries = self.tries.entry([source.guid(), destination.guid()]).or_default();
        *tries += 1;
        is_lost(self.seed, [source, destination], *tries, self.traits.loss)
    }

    /// When the peer's IPoIB would have the path back, if it asked now. This takes none of the SA's time.
    pub(crate) fn would_answer_ipoib_at(&mut self, ends: &Endpoints, now: Moment) -> Option<Moment> {
        let interval = Timeout(IPOIB_TIMEOUT).resend_interval(TICK);
        let lost = (0..Timeout::TRIES).find(|_| !self.loses(ends.dgid, ends.sgid))?;
        let at = self.free_at.max(now + lost * interval) + QUERY_COST.mul_f64(self.traits.crowd) + self.latency(now);
        (self.is_up && at < now + Timeout::TRIES * interval).then_some(at)
    }

    pub(crate) fn receive(&mut self, timeline: &mut Timeline, fabric: &Fabric, number: u64, mad: Vec<u8>) {
        let (is_table, queue) = (mad[METHOD] == method::GET_TABLE, self.free_at.since(timeline.now));
        self.requests += 1;
        self.path_queries += u64::from(mad[ATTRIBUTE] == PATH_RECORD && !is_table);
        self.tables += u64::from(is_table);
        self.subscriptions += u64::from(mad[ATTRIBUTE] == INFORM_INFO);
        self.longest_queue = self.longest_queue.max(queue);
        let is_forbidden = match self.traits.guard {
            Guard::None => false,
            Guard::Tables => is_table,
            Guard::TablesAndTopology => is_table || [LINK, SWITCH].contains(&mad[ATTRIBUTE]),
        };
        if self.is_up
            && !is_forbidden
            && queue < LONGEST_WAIT
            && !self.loses(record_in(&mad).sgid, record_in(&mad).dgid)
        {
            let cost = if is_table { PATH_COST * fabric.nodes.len() as u32 } else { QUERY_COST };
            self.work += cost;
            self.free_at = timeline.now + queue + cost.mul_f64(self.traits.crowd);
            self.last_reply_at = self.last_reply_at.max(self.free_at + self.latency(timeline.now));
            timeline.at(self.last_reply_at, Happening::Served(number, mad));
        }
    }
}

/// The nth query for a pair of ports, from 1, has the same fate whoever sends it, so that contenders meet the same luck.
pub(crate) fn is_lost(seed: u64, [source, destination]: [Gid; 2], nth: u64, loss: f64) -> bool {
    fastrand::Rng::with_seed(hash(&[seed, source.guid(), destination.guid(), nth])).f64() < loss
}

fn record_in(mad: &[u8]) -> PathRecord {
    PathRecord::read_from_prefix(&mad[DATA..]).map(|(record, _)| record).unwrap_or_default()
}

/// Turns a request into its reply.
pub fn answer(fabric: &Fabric, mut mad: Vec<u8>) -> Vec<u8> {
    let asked = record_in(&mad);
    match (mad[ATTRIBUTE], mad[METHOD]) {
        (CLASS_PORT_INFO, _) => mad[DATA + 7] = if fabric.qos_is_on { 0x40 } else { 0 },
        (SWITCH, _) => mad[DATA + 10..][..2].copy_from_slice(&fabric.top_lid.to_be_bytes()),
        (LINK | INFORM_INFO, _) => {}
        (_, method::GET_TABLE) => {
            mad.truncate(DATA);
            mad[STRIDE] = size_of::<PathRecord>() as u8 / 8;
            let paths =
                (0..fabric.nodes.len()).filter_map(|peer| fabric.path(PathRecord { dgid: Fabric::gid(peer), ..asked }));
            paths.for_each(|path| mad.extend(path.as_bytes()));
        }
        _ => match fabric.path(asked) {
            Some(path) => mad[DATA..][..size_of::<PathRecord>()].copy_from_slice(path.as_bytes()),
            None => mad[STATUS] = NO_RECORDS,
        },
    }
    mad[METHOD] |= method::RESPONSE;
    mad
}
