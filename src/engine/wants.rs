//! The paths that this process is waiting for: who waits for each, and the order in which they are asked for.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::RangeInclusive;
use std::time::Duration;

use wire::{CheckedPath, Gid, Moment, PathKey};

use crate::judge::Need;

/// One caller's wish for a path.
#[derive(Clone, Copy, Debug)]
pub struct Plea {
    pub need: Need,
    pub since: Moment,
    /// How long the SA may be silent.
    pub timeout: Duration,
    /// False if no id waits for it. Then it goes last.
    pub is_urgent: bool,
}

#[derive(Clone, Copy)]
pub struct Waiter {
    pub plea: Plea,
    /// Silence before this is not held against the SA.
    pub patient_from: Moment,
}

/// In the order in which they are served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Probe,
    Urgent,
    Background,
}

impl Lane {
    const ALL: [Self; 3] = [Self::Probe, Self::Urgent, Self::Background];
}

/// Which lanes a want stands in, indexed by [`Lane`].
pub type Lanes = [bool; 3];

pub struct Want<W, H> {
    pub key: PathKey,
    /// What a driver needs to ask for it.
    pub how: H,
    pub waiters: BTreeMap<W, Waiter>,
    /// The shortest timeout that any has had.
    pub timeout: Duration,
    /// Until then, it is to be asked for once though nobody waits.
    pub refresh_until: Moment,
    pub to_probe: Option<CheckedPath>,
    /// Its queries that went unanswered while others did not, and replies that raced a change.
    pub losses: u32,
    pub races: u32,
    pub lanes: Lanes,
    arrival: u64,
}

/// Begins with the peer's GUID, by which news comes.
pub type WantId = (u64, [u64; 7]);

pub fn id_of(key: &PathKey) -> WantId {
    (key.ends.dgid.guid(), key.words())
}

pub struct Wants<W, H> {
    all: BTreeMap<WantId, Want<W, H>>,
    queues: BTreeMap<(Gid, Lane), BTreeMap<u64, WantId>>,
    arrivals: u64,
}

impl<W: Ord, H> Wants<W, H> {
    pub fn new() -> Self {
        Self { all: BTreeMap::new(), queues: BTreeMap::new(), arrivals: 0 }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn get(&mut self, id: &WantId) -> Option<&mut Want<W, H>> {
        self.all.get_mut(id)
    }

    pub fn get_or_add(&mut self, key: PathKey, how: H, timeout: Duration) -> &mut Want<W, H> {
        self.arrivals += 1;
        let want = self.all.entry(id_of(&key)).or_insert_with(|| Want {
            key,
            how,
            waiters: BTreeMap::new(),
            timeout,
            refresh_until: Moment::PAST,
            to_probe: None,
            losses: 0,
            races: 0,
            lanes: Lanes::default(),
            arrival: self.arrivals,
        });
        want.timeout = want.timeout.min(timeout);
        want
    }

    /// A want keeps its place whenever it returns to a lane. One that stands in none is dropped.
    pub fn set_lanes(&mut self, id: &WantId, lanes: Lanes) {
        let Some(want) = self.all.get_mut(id) else { return };
        for lane in Lane::ALL.into_iter().filter(|&lane| lanes[lane as usize] != want.lanes[lane as usize]) {
            let place = (want.key.ends.sgid, lane);
            let queue = self.queues.entry(place).or_default();
            if queue.remove(&want.arrival).is_none() {
                queue.insert(want.arrival, *id);
            } else if queue.is_empty() {
                self.queues.remove(&place);
            }
        }
        want.lanes = lanes;
        if lanes == Lanes::default() {
            self.all.remove(id);
        }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Want<W, H>> {
        self.all.values_mut()
    }

    /// The first want for one of these peers, or the one after `last`.
    pub fn next_for_peers(&self, guids: &RangeInclusive<u64>, last: Option<WantId>) -> Option<WantId> {
        let start = last.map_or(Included((*guids.start(), [0; 7])), Excluded);
        self.all.range((start, Unbounded)).next().map(|(id, _)| *id).filter(|(guid, _)| guids.contains(guid))
    }

    /// Each port's lanes that are not empty, with their lengths.
    pub fn queues(&self) -> Vec<(Gid, Lane, usize)> {
        self.queues.iter().map(|(&(port, lane), queue)| (port, lane, queue.len())).collect()
    }

    /// The want behind `place`, which starts at zero.
    pub fn next_in(&self, port: Gid, lane: Lane, place: &mut u64) -> Option<&Want<W, H>> {
        let (arrival, id) = self.queues.get(&(port, lane))?.range((Excluded(*place), Unbounded)).next()?;
        *place = *arrival;
        self.all.get(id)
    }
}
