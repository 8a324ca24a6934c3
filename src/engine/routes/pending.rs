//! The paths that this process is waiting for: who waits for each, and the order in which they are asked for.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::{Range, RangeInclusive};

use wire::{CheckedPath, Gid, Moment, PathKey};

use super::interface::RouteRequest;
use crate::rechecks::PROMPT_RECHECK;
use crate::timeout::Timeout;

/// A held request.
#[derive(Clone, Copy)]
pub struct Waiter {
    pub request: RouteRequest,
    /// Whether it has been counted as a miss. Otherwise it began by waiting only for a probe.
    pub is_miss: bool,
    /// The SA's silence before this does not count towards its timeout. `None` until it needs the SA.
    pub counts_silence_from: Option<Moment>,
    /// Until then it does not take an old path, if the SA is being asked again.
    pub awaits_recheck_until: Moment,
}

impl Waiter {
    /// It gives a prompt SA's time to any recheck, and more only to one that `is_coming`.
    pub fn would_await_recheck(&self, is_coming: impl FnOnce() -> bool, now: Moment) -> bool {
        now < self.awaits_recheck_until && (now < self.request.since + PROMPT_RECHECK || is_coming())
    }

    /// A new path is announced, but nothing tells of a recheck that is no longer coming.
    pub fn next_recheck_review(&self, now: Moment) -> Moment {
        let first = self.request.since + PROMPT_RECHECK;
        self.awaits_recheck_until.min(if now < first { first } else { now + PROMPT_RECHECK })
    }
}

/// Each port has these queues, which are served in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    Probe,
    /// Queries that a connection waits for.
    Urgent,
    Background,
}

/// The queues that a path stands in. Its waiters may need different things.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Queues {
    /// The path for the probe to take.
    pub probe: Option<CheckedPath>,
    pub urgent: bool,
    pub background: bool,
    /// It is in no queue on that account, but is still pending.
    pub awaits_recheck: bool,
}

impl Queues {
    pub fn has(&self, queue: Queue) -> bool {
        match queue {
            Queue::Probe => self.probe.is_some(),
            Queue::Urgent => self.urgent,
            Queue::Background => self.background,
        }
    }
}

pub struct PendingPath<W, H> {
    pub key: PathKey,
    /// What a driver needs in order to ask for it.
    pub how: H,
    pub waiters: BTreeMap<W, Box<Waiter>>,
    /// The shortest that any waiter has had.
    pub timeout: Timeout,
    /// If set, it is to be asked for once before then, even if nobody waits.
    pub refresh_until: Option<Moment>,
    /// Its queries that went unanswered while others were answered.
    pub losses: u32,
    /// Its replies that raced a change.
    pub races: u32,
    pub queues: Queues,
    /// Its place in every queue.
    pub arrival: u64,
}

/// Begins with the peer's GUID, since other processes announce their answers by that.
pub type PathId = (u64, [u64; 7]);

pub fn id_of(key: &PathKey) -> PathId {
    (key.ends.dgid.guid(), key.words())
}

/// A path in a queue. It keeps its place while it is being asked for.
struct Member {
    id: PathId,
    /// The pass in which it was last found to be in flight.
    asked_in: Option<u64>,
}

/// Paths and waiters are boxed, since a map moves its values about and keeps room for more than it has.
pub struct PendingPaths<W, H> {
    all: BTreeMap<PathId, Box<PendingPath<W, H>>>,
    queues: BTreeMap<(Gid, Queue), BTreeMap<u64, Member>>,
    arrivals: u64,
    pass: u64,
}

impl<W: Ord, H> PendingPaths<W, H> {
    pub fn new() -> Self {
        Self { all: BTreeMap::new(), queues: BTreeMap::new(), arrivals: 0, pass: 0 }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn get(&mut self, id: &PathId) -> Option<&mut PendingPath<W, H>> {
        self.all.get_mut(id).map(Box::as_mut)
    }

    pub fn get_or_add(&mut self, key: PathKey, how: H, timeout: Timeout) -> &mut PendingPath<W, H> {
        self.arrivals += 1;
        let path = self.all.entry(id_of(&key)).or_insert_with(|| {
            Box::new(PendingPath {
                key,
                how,
                waiters: BTreeMap::new(),
                timeout,
                refresh_until: None,
                losses: 0,
                races: 0,
                queues: Queues::default(),
                arrival: self.arrivals,
            })
        });
        path.timeout = path.timeout.min(timeout);
        path
    }

    /// A path has the same place whenever it returns to a queue. One that stands in none is dropped.
    pub fn set_queues(&mut self, id: &PathId, queues: Queues) {
        let Some(path) = self.all.get_mut(id) else { return };
        for queue in [Queue::Probe, Queue::Urgent, Queue::Background] {
            let name = (path.key.ends.sgid, queue);
            if queues.has(queue) && !path.queues.has(queue) {
                self.queues.entry(name).or_default().insert(path.arrival, Member { id: *id, asked_in: None });
            } else if !queues.has(queue) && path.queues.has(queue) {
                let members = self.queues.entry(name).or_default();
                members.remove(&path.arrival);
                if members.is_empty() {
                    self.queues.remove(&name);
                }
            }
        }
        path.queues = queues;
        if queues == Queues::default() {
            self.all.remove(id);
        }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut PendingPath<W, H>> {
        self.all.values_mut().map(Box::as_mut)
    }

    /// The first path to one of these peers, or the one after `last`.
    pub fn next_for_peers(&self, guids: &RangeInclusive<u64>, last: Option<PathId>) -> Option<PathId> {
        let start = last.map_or(Included((*guids.start(), [0; 7])), Excluded);
        self.all.range((start, Unbounded)).next().map(|(id, _)| *id).filter(|(guid, _)| guids.contains(guid))
    }

    /// Each port's queues that are not empty, with their lengths.
    pub fn queues(&self) -> Vec<(Gid, Queue, usize)> {
        self.queues.iter().map(|(&(port, queue), members)| (port, queue, members.len())).collect()
    }

    pub fn oldest_in(&self, port: Gid, queue: Queue) -> Option<PathId> {
        self.queues.get(&(port, queue))?.values().next().map(|member| member.id)
    }

    /// The oldest or the newest path among these places in a queue, other than those that are known to be in flight.
    /// Its place is taken out of the range.
    pub fn take_place(
        &self,
        port: Gid,
        queue: Queue,
        places: &mut Range<u64>,
        newest: bool,
    ) -> Option<&PendingPath<W, H>> {
        let members = self.queues.get(&(port, queue))?.range(places.clone());
        let mut waiting = members.filter(|(_, member)| member.asked_in != Some(self.pass));
        let (&place, member) = if newest { waiting.next_back() } else { waiting.next() }?;
        *places = if newest { places.start..place } else { place + 1..places.end };
        self.all.get(&member.id).map(Box::as_ref)
    }

    /// The path at this place is in flight, for this process or another.
    pub fn note_asked(&mut self, port: Gid, queue: Queue, place: u64) {
        if let Some(member) = self.queues.get_mut(&(port, queue)).and_then(|members| members.get_mut(&place)) {
            member.asked_in = Some(self.pass);
        }
    }

    /// Call when a transaction may have ended without answering its path's waiters.
    pub fn forget_asked(&mut self) {
        self.pass += 1;
    }
}
