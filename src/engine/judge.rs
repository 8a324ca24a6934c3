//! Whether a path may be used. [`Evidence::judge`] is the only place that says so.

use std::time::Duration;

use tables::{Entry, Kind, PathTable, Sighting, Term, Vouch};
use wire::{CheckedPath, Moment, PathKey, PathRecord};

/// How long a sighting of a peer serves connections.
pub const SIGHTING_LIFE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub ttl: Duration,
    /// How long after its term a confirmed path may stand in for an SA that is silent or behind.
    pub grace: Duration,
    pub qos_off: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A route in a result of `rdma_getaddrinfo`. It is judged again if it comes back for a connection.
    Hint,
    Connection,
    /// A connection that the SA has kept waiting.
    Overdue,
}

#[derive(Clone, Copy, Debug)]
pub struct Usable {
    pub record: CheckedPath,
    /// `None` if it comes straight from the SA's reply.
    pub table: Option<Kind>,
    pub asked_at: Moment,
    pub seen_at: Moment,
    /// Until when the SA stands behind it.
    pub expires: Moment,
}

#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    Use(Usable),
    /// It may be used once the peer has confirmed it.
    Probe(CheckedPath),
    /// The SA has said, since the caller asked, that there is no path.
    Refused,
    Ask,
}

/// All that a verdict rests on. Reading it takes no lock.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    /// The table that we write: the user's, or in the service the system's.
    pub own: &'a PathTable,
    /// The service's table, as a library sees it.
    pub system: Option<&'a PathTable>,
    pub rules: &'a Rules,
    /// When this process last heard that a local port had changed.
    pub ports_changed: Moment,
}

/// An entry that nothing has voided.
#[derive(Clone, Copy)]
struct Candidate {
    entry: Entry,
    table: Kind,
    stands_until: Moment,
    /// The earliest sighting that will do for a hint.
    hint_horizon: Moment,
    /// When the table's writer stops vouching for it.
    vouched_until: Moment,
}

impl Evidence<'_> {
    /// Judges for a caller who has waited `since` then. What was good enough when it asked, or has
    /// become so, stays good for it unless it is voided.
    #[inline(always)]
    pub fn judge(&self, key: &PathKey, need: Need, since: Moment, now: Moment) -> Verdict {
        let Some(Candidate { entry, table, stands_until, hint_horizon, vouched_until }) =
            self.candidate(key, since, now)
        else {
            return Verdict::Ask;
        };
        let Some(record) = entry.record else {
            return if entry.asked_at >= since { Verdict::Refused } else { Verdict::Ask };
        };
        if since >= stands_until && !(need == Need::Overdue && now < stands_until + self.rules.grace) {
            return Verdict::Ask;
        }
        let (recently, last) = (since - SIGHTING_LIFE, self.last_sighting(key, &record, entry.asked_at, now));
        match last {
            Sighting { is_there: true, at } if at > if need == Need::Hint { hint_horizon } else { recently } => {
                let expires = stands_until.min(vouched_until);
                Verdict::Use(Usable { record, table: Some(table), asked_at: entry.asked_at, seen_at: at, expires })
            }
            // Silence proves nothing, so the SA decides.
            Sighting { is_there: false, at } if at > recently => Verdict::Ask,
            _ if key.attachment.may_probe() => Verdict::Probe(record),
            _ => Verdict::Ask,
        }
    }

    /// The key under which this query's answer is shared. Where the service has seen QoS, it wins over `qos off`.
    #[inline(always)]
    pub fn shared_key(&self, key: &PathKey) -> PathKey {
        let is_general = self.rules.qos_off && !self.system.is_some_and(|system| system.vouch().has_seen_qos);
        if is_general { key.without_qos() } else { *key }
    }

    /// A reply to a query that left up to this moment may be out of date.
    #[inline(always)]
    pub fn voided_at(&self, key: &PathKey) -> Moment {
        let for_all_users = self.system.map_or(Moment::PAST, |system| system.changed_at(&key.ends));
        self.own.changed_at(&key.ends).max(for_all_users).max(self.ports_changed)
    }

    /// The service's table, if the service is running and keeping up.
    pub fn live_service(&self, now: Moment) -> Option<&PathTable> {
        /// It checks in four times a second.
        const SILENCE: Duration = Duration::from_secs(1);
        self.system.filter(|system| now < system.vouch().until.min(system.vouch().checked_at + SILENCE))
    }

    /// The SA's reply counts as a sighting.
    #[inline(always)]
    pub(crate) fn last_sighting(&self, key: &PathKey, record: &PathRecord, asked_at: Moment, now: Moment) -> Sighting {
        let reply = Sighting { at: asked_at, is_there: true };
        let own = self.own.sighting(&key.ends, record, now).map_or(reply, |own| own.max(reply));
        self.system.and_then(|system| system.sighting(&key.ends, record, now)).map_or(own, |served| served.max(own))
    }

    /// Of two entries, one that stands goes before one that does not, and then the later.
    #[inline(always)]
    fn candidate(&self, key: &PathKey, since: Moment, now: Moment) -> Option<Candidate> {
        let own = self.own_candidate(key);
        let Some(system) = self.system else { return own };
        let rank = |candidate: &Candidate| (since < candidate.stands_until, candidate.entry.asked_at);
        own.into_iter().chain(self.served(system, key, now)).max_by_key(rank)
    }

    #[inline(always)]
    fn own_candidate(&self, key: &PathKey) -> Option<Candidate> {
        if self.own.kind == Kind::System {
            return kept(self.own, key, self.own.vouch());
        }
        let entry = self.own.get(key).filter(|entry| entry.asked_at > self.voided_at(key))?;
        let stands_until = entry.asked_at + self.rules.ttl;
        Some(Candidate {
            entry,
            table: Kind::User,
            stands_until,
            hint_horizon: Moment::PAST,
            vouched_until: Moment::NEVER,
        })
    }

    /// The service hears the same port events and acts on them, so its entries stand once it has
    /// checked in after ours. It stores a general key only where QoS is off.
    #[inline(never)]
    fn served(&self, system: &PathTable, key: &PathKey, now: Moment) -> Option<Candidate> {
        let (vouch, key) = (system.vouch(), key.without_sm());
        let vouched_until = vouch.until.min(vouch.checked_at + self.rules.ttl);
        if vouch.checked_at <= self.ports_changed || now >= vouched_until {
            return None;
        }
        let found = [key.without_qos(), key]
            .iter()
            .filter_map(|key| kept(system, key, vouch))
            .max_by_key(|found| found.entry.asked_at)?;
        (found.entry.asked_at > self.own.peer_changed_at(&key.ends)).then_some(Candidate { vouched_until, ..found })
    }

    /// Until when the SA stands behind our own table's entry. `None` if there is none, or it is void.
    pub fn own_entry_expires(&self, key: &PathKey) -> Option<Moment> {
        self.own_candidate(key).map(|found| found.stands_until)
    }
}

/// An entry of the system table, by the service's own rules.
#[inline(never)]
fn kept(system: &PathTable, key: &PathKey, vouch: Vouch) -> Option<Candidate> {
    let entry = system.get(key).filter(|entry| entry.asked_at > system.port_changed_at(&key.ends))?;
    let doubted_at = system.port_doubted_at(&key.ends);
    let (backed_at, life, voided_at) = match entry.term {
        // Longer terms are mended in place, which spares the peers that share a change time.
        Term::Short => (entry.asked_at, vouch.ttl, doubted_at.max(system.peer_changed_at(&key.ends))),
        Term::Long => (entry.asked_at, vouch.service_ttl, doubted_at),
        Term::Lasting => (entry.asked_at.max(system.sampled_at(key)), vouch.service_ttl, doubted_at),
    };
    // A sample speaks for the way to a peer, and not for where it is.
    let hint_horizon = if entry.term == Term::Lasting { doubted_at.max(vouch.checked_at - life) } else { Moment::PAST };
    let stands_until = backed_at + life;
    (backed_at > voided_at).then_some(Candidate {
        entry,
        table: Kind::System,
        stands_until,
        hint_horizon,
        vouched_until: Moment::NEVER,
    })
}
