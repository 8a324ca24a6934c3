//! Whether a cached path may be used. [`Evidence::judge`] is the only place that says so.

use std::time::Duration;

use tables::counters::Counter;
use tables::{Entry, Heartbeat, Kind, Lifetime, Origin, PathTable, Sighting};
use wire::{CheckedPath, Moment, PathKey, PathRecord, QosPorts};

/// How long a sighting of a peer serves connections.
pub const SIGHTING_LIFETIME: Duration = Duration::from_secs(1);

/// The settings, and the one fact of the kernel, that the engine depends on.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub ttl: Duration,
    /// How long after its lifetime a confirmed path may stand in for an SA that is silent or behind.
    pub grace: Duration,
    pub qos_off: bool,
    /// `None` if the QoS policy may name any port number.
    pub qos_ports: Option<QosPorts>,
    /// One tick of the kernel's clock, by which it rounds its waits for the SA.
    pub tick: Duration,
}

/// What a path is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A route in a result of `rdma_getaddrinfo`. It is judged again if it comes back for a connection.
    Hint,
    Connection,
    /// A connection that the SA has kept waiting, which may take an expired path within `grace`.
    Overdue,
}

#[derive(Clone, Copy, Debug)]
pub struct Usable {
    pub record: CheckedPath,
    /// `None` if it comes straight from the SA's reply.
    pub table: Option<Kind>,
    /// When the peer was last known to be at this LID.
    pub seen_at: Moment,
    /// When its lifetime ends.
    pub expires: Moment,
}

impl Usable {
    /// What a hit on this path adds one to, for a process that writes a table of the kind `own`.
    #[inline(always)]
    pub fn hit_counters(&self, own: Kind) -> impl Iterator<Item = Counter> + use<> {
        let is_from_service = own == Kind::User && self.table == Some(Kind::System);
        [Counter::RouteHits].into_iter().chain(is_from_service.then_some(Counter::ServiceTableHits))
    }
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
    expires: Moment,
    /// A hint needs a sighting from after this.
    hint_needs_sighting_after: Moment,
    /// When the service's last heartbeat runs out. `NEVER` for an entry of our own table.
    heartbeat_ends: Moment,
}

impl Evidence<'_> {
    /// Judges for a caller who has waited `since` then. A path that was good enough when it asked, or has
    /// become so, stays good for it unless it is voided.
    #[inline(always)]
    pub fn judge(&self, key: &PathKey, need: Need, since: Moment, now: Moment) -> Verdict {
        let Some(found) = self.candidate(key, since, now) else { return Verdict::Ask };
        let Some(record) = found.entry.record else {
            return if found.entry.asked_at >= since { Verdict::Refused } else { Verdict::Ask };
        };
        let is_within_grace = need == Need::Overdue && now < found.expires + self.rules.grace;
        if since >= found.expires && !is_within_grace {
            return Verdict::Ask;
        }
        let recently = since - SIGHTING_LIFETIME;
        let needs_sighting_after = if need == Need::Hint { found.hint_needs_sighting_after } else { recently };
        match self.last_sighting(key, &record, &found.entry, now) {
            Some(Sighting { is_there: true, at }) if at > needs_sighting_after => {
                let expires = found.expires.min(found.heartbeat_ends);
                Verdict::Use(Usable { record, table: Some(found.table), seen_at: at, expires })
            }
            // The peer has just ignored a probe. That proves nothing, so the SA decides.
            Some(Sighting { is_there: false, at }) if at > recently => Verdict::Ask,
            _ if key.attachment.may_probe() => Verdict::Probe(record),
            _ => Verdict::Ask,
        }
    }

    /// The key under which this query's answer is shared. What the service has found out overrules the settings.
    #[inline(always)]
    pub fn shared_key(&self, key: &PathKey) -> PathKey {
        let is_general = self.rules.qos_off && !self.system.is_some_and(|system| system.heartbeat().has_seen_qos);
        match &self.rules.qos_ports {
            _ if is_general => key.without_qos(),
            Some(ports) if !self.system.is_some_and(|system| system.heartbeat().is_promise_broken) => {
                ports.shared_key(key)
            }
            _ => *key,
        }
    }

    /// The entry that a verdict would rest on, and whose table it is in.
    pub(crate) fn entry_for(&self, key: &PathKey, now: Moment) -> Option<(Entry, Kind)> {
        let served = (self.own.kind == Kind::System).then(|| served_candidate(self.own, key, self.own.heartbeat()));
        served.unwrap_or_else(|| self.candidate(key, now, now)).map(|found| (found.entry, found.table))
    }

    /// A reply to a query that left up to this moment may be out of date.
    #[inline(always)]
    pub fn voided_at(&self, key: &PathKey) -> Moment {
        let for_all_users = self.system.map_or(Moment::PAST, |system| system.changed_at(&key.ends));
        self.own.changed_at(&key.ends).max(for_all_users).max(self.ports_changed)
    }

    /// The service's table, if the service is running and keeping up.
    pub fn live_service(&self, now: Moment) -> Option<&PathTable> {
        self.system.filter(|system| system.heartbeat().is_live(now))
    }

    /// When the lifetime of our own table's entry ends. `None` if there is none, or it is void.
    pub fn own_entry_expires(&self, key: &PathKey) -> Option<Moment> {
        self.own_candidate(key).map(|found| found.expires)
    }

    /// The latest word of whether the peer is at this path's LID. Having stored an entry is no such word,
    /// unless the entry is the SA's reply.
    #[inline(always)]
    pub(crate) fn last_sighting(
        &self,
        key: &PathKey,
        path: &PathRecord,
        entry: &Entry,
        now: Moment,
    ) -> Option<Sighting> {
        let by_sa = (entry.origin == Origin::Sa).then_some(Sighting { at: entry.asked_at, is_there: true });
        let by_us = self.own.sighting(&key.ends, path, now);
        let by_service = self.system.and_then(|system| system.sighting(&key.ends, path, now));
        by_sa.max(by_us).max(by_service)
    }

    /// Of two entries, an unexpired one goes before an expired one, and then the later.
    #[inline(always)]
    fn candidate(&self, key: &PathKey, since: Moment, now: Moment) -> Option<Candidate> {
        let own = self.own_candidate(key);
        let Some(system) = self.system else { return own };
        let rank = |candidate: &Candidate| (since < candidate.expires, candidate.entry.asked_at);
        own.into_iter().chain(self.services_candidate(system, key, now)).max_by_key(rank)
    }

    #[inline(always)]
    fn own_candidate(&self, key: &PathKey) -> Option<Candidate> {
        if self.own.kind == Kind::System {
            return system_candidate(self.own, key, self.own.heartbeat());
        }
        let entry = self.own.get(key).filter(|entry| entry.asked_at > self.voided_at(key))?;
        Some(Candidate {
            entry,
            table: Kind::User,
            expires: entry.asked_at + self.rules.ttl,
            hint_needs_sighting_after: Moment::PAST,
            heartbeat_ends: Moment::NEVER,
        })
    }

    /// The service hears the same port events as we do, so its entries are good again once it has had a
    /// heartbeat after our last event.
    #[inline(never)]
    fn services_candidate(&self, system: &PathTable, key: &PathKey, now: Moment) -> Option<Candidate> {
        let (heartbeat, key) = (system.heartbeat(), key.without_sm());
        let heartbeat_ends = heartbeat.until.min(heartbeat.checked_at + self.rules.ttl);
        if heartbeat.checked_at <= self.ports_changed || now >= heartbeat_ends {
            return None;
        }
        let found = served_candidate(system, &key, heartbeat)?;
        (found.entry.asked_at > self.own.peer_changed_at(&key.ends)).then_some(Candidate { heartbeat_ends, ..found })
    }
}

/// The latest of the entries that may serve this key. The service stores one for any service and class only where QoS is off.
fn served_candidate(system: &PathTable, key: &PathKey, heartbeat: Heartbeat) -> Option<Candidate> {
    let keys = served_keys(system, key);
    keys.iter()
        .flatten()
        .filter_map(|key| system_candidate(system, key, heartbeat))
        .max_by_key(|found| found.entry.asked_at)
}

/// The keys under which the service may keep this one's path.
#[inline(always)]
pub(crate) fn served_keys(system: &PathTable, key: &PathKey) -> [Option<PathKey>; 3] {
    [Some(key.without_qos()), Some(*key), system.qos_ports().map(|ports| ports.served_key(key))]
}

/// An entry of the system table, by the service's own settings.
#[inline(never)]
fn system_candidate(system: &PathTable, key: &PathKey, heartbeat: Heartbeat) -> Option<Candidate> {
    let entry = system.get(key).filter(|entry| entry.asked_at > system.port_changed_at(&key.ends))?;
    let doubted_at = system.port_doubted_at(&key.ends);
    // Peers share their change times by hash. The service rewrites a longer-lived entry when its peer changes,
    // so that such an entry need not be voided by a bystander.
    let (counts_from, lifetime, voided_at) = match entry.lifetime {
        Lifetime::Ttl => (entry.asked_at, heartbeat.ttl, doubted_at.max(system.peer_changed_at(&key.ends))),
        Lifetime::ServiceTtl => (entry.asked_at, heartbeat.service_ttl, doubted_at),
        // A guess counts for nothing until the SA's samples have equalled it.
        Lifetime::WhileSamplesAgree if entry.origin == Origin::Secondhand => {
            (system.sampled_at(key), heartbeat.service_ttl, doubted_at.max(system.port_changed_at(&key.ends)))
        }
        Lifetime::WhileSamplesAgree => (entry.asked_at.max(system.sampled_at(key)), heartbeat.service_ttl, doubted_at),
    };
    // A sample renews a path's SL, MTU and rate, but says nothing of where this peer is.
    let hint_needs_sighting_after = match entry.lifetime {
        Lifetime::WhileSamplesAgree => doubted_at.max(heartbeat.checked_at - lifetime),
        Lifetime::Ttl | Lifetime::ServiceTtl => Moment::PAST,
    };
    (counts_from > voided_at).then_some(Candidate {
        entry,
        table: Kind::System,
        expires: counts_from + lifetime,
        hint_needs_sighting_after,
        heartbeat_ends: Moment::NEVER,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Host, MS, SECOND, START, key, path, served_key};

    fn kind(verdict: Verdict) -> &'static str {
        match verdict {
            Verdict::Use(_) => "use",
            Verdict::Probe(_) => "probe",
            Verdict::Refused => "refused",
            Verdict::Ask => "ask",
        }
    }

    /// The verdict on peer 9 for a caller who asks this long after the start.
    fn after(host: &Host, need: Need, span: Duration) -> &'static str {
        host.beat(START + span);
        kind(host.evidence().judge(&key(9), need, START + span, START + span))
    }

    fn knowing_peer() -> Host {
        let host = Host::library();
        host.learn(9, START);
        host
    }

    fn served(lifetime: Lifetime) -> Host {
        let host = Host::library_with_service();
        host.system().put(&served_key(9), Entry::from_sa(Some(path(9)), START, lifetime));
        host
    }

    #[test]
    fn an_unknown_path_is_asked_for() {
        assert_eq!(after(&Host::library(), Need::Connection, MS), "ask");
    }

    #[test]
    fn the_sas_reply_serves_for_a_second_and_then_needs_a_probe_until_its_ttl() {
        let spans = [999 * MS, SECOND, 10 * SECOND - MS, 10 * SECOND];
        assert_eq!(spans.map(|span| after(&knowing_peer(), Need::Connection, span)), ["use", "probe", "probe", "ask"]);
    }

    #[test]
    fn a_hint_needs_no_probe() {
        assert_eq!([9, 10].map(|n| after(&knowing_peer(), Need::Hint, n * SECOND)), ["use", "ask"]);
    }

    #[test]
    fn an_entry_from_a_file_is_never_used_unprobed() {
        let host = Host::library();
        host.own
            .put(&key(9), Entry { origin: Origin::Secondhand, ..Entry::from_sa(Some(path(9)), START, Lifetime::Ttl) });
        assert_eq!([Need::Hint, Need::Connection].map(|need| after(&host, need, MS)), ["probe", "probe"]);
        host.sight(9, true, START + 2 * MS);
        assert_eq!(after(&host, Need::Connection, 3 * MS), "use");
    }

    #[test]
    fn a_sighting_serves_for_a_second() {
        let host = knowing_peer();
        host.sight(9, true, START + 5 * SECOND);
        assert_eq!([5900, 6001].map(|ms| after(&host, Need::Connection, ms * MS)), ["use", "probe"]);
    }

    #[test]
    fn an_ignored_probe_sends_callers_to_the_sa_for_a_second() {
        let host = knowing_peer();
        host.sight(9, false, START + 5 * SECOND);
        assert_eq!([5900, 6001].map(|ms| after(&host, Need::Connection, ms * MS)), ["ask", "probe"]);
    }

    #[test]
    fn where_probes_do_harm_the_sa_confirms() {
        let (host, mut key) = (Host::library(), key(9));
        key.attachment = key.attachment.without_probes();
        host.own.put(&key, Entry::from_sa(Some(path(9)), START, Lifetime::Ttl));
        let at = |span| kind(host.evidence().judge(&key, Need::Connection, START + span, START + span));
        assert_eq!([at(MS), at(2 * SECOND)], ["use", "ask"]);
    }

    #[test]
    fn only_an_overdue_connection_takes_an_expired_path_and_only_within_grace() {
        let spans = [610 * SECOND - MS, 610 * SECOND];
        assert_eq!(spans.map(|span| after(&knowing_peer(), Need::Overdue, span)), ["probe", "ask"]);
    }

    #[test]
    fn what_was_good_when_the_caller_asked_stays_good() {
        assert_eq!(kind(knowing_peer().evidence().judge(&key(9), Need::Connection, START, START + 60 * SECOND)), "use");
    }

    #[test]
    fn a_refusal_is_only_for_those_who_were_waiting() {
        let host = Host::library();
        host.own.put(&key(9), Entry::from_sa(None, START, Lifetime::Ttl));
        assert_eq!([Duration::ZERO, MS].map(|span| after(&host, Need::Connection, span)), ["refused", "ask"]);
    }

    #[test]
    fn each_kind_of_change_voids_an_entry_of_its_own_moment() {
        let changes: [fn(&mut Host); 4] = [
            |host| host.own.note_change(START),
            |host| host.own.note_peer_change(key(9).ends.dgid, START),
            |host| host.system().note_port_change(key(9).ends.sgid, START),
            |host| host.ports_changed = START,
        ];
        for change in changes {
            let mut host = Host::library_with_service();
            host.learn(9, START);
            change(&mut host);
            assert_eq!(after(&host, Need::Connection, MS), "ask");
        }
    }

    #[test]
    fn the_services_entries_last_by_their_lifetime() {
        let last_second = |lifetime| (1..400).rfind(|&n| after(&served(lifetime), Need::Hint, n * SECOND) == "use");
        assert_eq!([Lifetime::Ttl, Lifetime::ServiceTtl].map(last_second), [Some(9), Some(299)]);
    }

    #[test]
    fn a_sample_renews_a_path_but_is_no_sighting() {
        let host = served(Lifetime::WhileSamplesAgree);
        host.system().note_sample(&served_key(9), START + 250 * SECOND);
        assert_eq!(
            [299, 300, 549, 550].map(|n| after(&host, Need::Hint, n * SECOND)),
            ["use", "probe", "probe", "ask"]
        );
    }

    #[test]
    fn a_doubted_path_returns_when_a_sample_agrees() {
        let host = served(Lifetime::WhileSamplesAgree);
        host.system().doubt_port(key(9).ends.sgid, START);
        assert_eq!(after(&host, Need::Connection, 2 * SECOND), "ask");
        host.system().note_sample(&served_key(9), START + SECOND);
        assert_eq!(after(&host, Need::Connection, 2 * SECOND), "probe");
    }

    #[test]
    fn a_changed_port_voids_the_services_entries_for_good() {
        let host = served(Lifetime::WhileSamplesAgree);
        host.system().note_port_change(key(9).ends.sgid, START);
        host.system().note_sample(&served_key(9), START + SECOND);
        assert_eq!(after(&host, Need::Connection, 2 * SECOND), "ask");
    }

    #[test]
    fn the_services_table_is_passed_by_until_it_has_heard_our_event() {
        let mut host = served(Lifetime::ServiceTtl);
        host.ports_changed = START + 5 * MS;
        assert_eq!([5, 6].map(|ms| after(&host, Need::Connection, ms * MS)), ["ask", "use"]);
    }

    #[test]
    fn a_dead_services_table_serves_for_one_ttl() {
        let host = served(Lifetime::ServiceTtl);
        host.beat(START);
        let at = |span| kind(host.evidence().judge(&key(9), Need::Hint, START + span, START + span));
        assert_eq!([at(10 * SECOND - MS), at(10 * SECOND)], ["use", "ask"]);
        let is_live = |span| host.evidence().live_service(START + span).is_some();
        assert_eq!([is_live(999 * MS), is_live(SECOND)], [true, false]);
    }

    #[test]
    fn our_own_failed_connection_voids_the_services_path_for_us() {
        let host = served(Lifetime::ServiceTtl);
        host.own.note_peer_change(key(9).ends.dgid, START);
        assert_eq!(after(&host, Need::Connection, MS), "ask");
    }

    #[test]
    fn an_unexpired_entry_goes_before_a_later_expired_one() {
        let host = served(Lifetime::ServiceTtl);
        host.learn(9, START + SECOND);
        let table_at = |span| {
            host.beat(START + span);
            let Verdict::Use(usable) = host.evidence().judge(&key(9), Need::Hint, START + span, START + span) else {
                panic!("no path")
            };
            (usable.table.unwrap(), usable.hit_counters(Kind::User).count(), usable.hit_counters(Kind::System).count())
        };
        assert_eq!([table_at(10 * SECOND), table_at(11 * SECOND)], [(Kind::User, 1, 1), (Kind::System, 2, 1)]);
    }

    #[test]
    fn qos_off_shares_a_key_unless_the_service_has_seen_qos() {
        let mut host = Host::library_with_service();
        assert_eq!(host.evidence().shared_key(&key(9)), key(9));
        host.rules.qos_off = true;
        assert_eq!(host.evidence().shared_key(&key(9)), key(9).without_qos());
        host.system().set_heartbeat(Heartbeat { has_seen_qos: true, ..Heartbeat::default() });
        assert_eq!(host.evidence().shared_key(&key(9)), key(9));
    }

    #[test]
    fn an_entrys_end_is_known_for_listing() {
        let host = knowing_peer();
        assert_eq!([9, 8].map(|peer| host.evidence().own_entry_expires(&key(peer))), [Some(START + 10 * SECOND), None]);
    }

    #[test]
    fn an_ignored_probe_is_tried_again_after_a_second() {
        let host = knowing_peer();
        host.sight(9, false, START + 2 * SECOND);
        assert_eq!([3 * SECOND - MS, 3 * SECOND].map(|span| after(&host, Need::Connection, span)), ["ask", "probe"]);
    }
}
