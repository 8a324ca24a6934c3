//! When to fetch a table of all the port's paths, and what to keep of it.

use std::collections::BTreeMap;
use std::time::Duration;

use tables::counters::Counter;
use tables::{Lifetime, PathTable};
use wire::mad::{SaReply, SaRequest};
use wire::{Attachment, CheckedPath, Lid, Moment, PKey, PathFault, PathKey, PathRecord, Subnet};

use super::state::{AwaitedTables, Topology, Upkeep};
use super::usual_path::UsualPath;
use crate::store;

/// Other hosts in the same job fetch theirs too, so for this long a table may be why the SA is silent.
const TABLE_WAIT: Duration = Duration::from_secs(15);
/// A reply slower than this has queued behind other hosts'.
const BUSY_REPLY: Duration = Duration::from_millis(100);

impl Upkeep {
    pub fn awaits_table(&self, now: Moment) -> bool {
        self.awaited_tables.as_ref().is_some_and(|awaited| awaited.count != 0 && now < awaited.until)
    }

    /// The SA has given a path on demand. Returns how long it lasts. Enough such misses bring the fetch forward.
    pub fn take_miss(&mut self, table: &PathTable, key: &PathKey, path: &PathRecord, now: Moment) -> Lifetime {
        if self.may_fetch() && self.samples_speak_for(key) {
            self.misses += 1;
            if self.has_missed_enough(table, now) {
                log::info!(
                    "{}: {} misses have cost the SA what a table does: fetching all paths",
                    self.port.name,
                    self.misses
                );
                self.fetch(table, now);
                if self.topology == Topology::Told {
                    // An SA that has answered so many later queries and not the last table will drop this one too.
                    let was_dropped = self.awaited_tables.as_ref().is_some_and(|last| last.count != 0);
                    let until = if was_dropped { now } else { now + TABLE_WAIT };
                    self.awaited_tables = Some(AwaitedTables { count: self.table_requests().len(), until });
                }
            }
        }
        self.lifetime_of(table, key, path)
    }

    fn has_missed_enough(&mut self, table: &PathTable, now: Moment) -> bool {
        if self.misses < self.pacer.misses_worth_a_table(false) {
            return false;
        }
        let is_busy =
            table.existing_traffic(self.port.gid).is_some_and(|traffic| traffic.timing(now).recent > BUSY_REPLY);
        self.misses >= *self.fetch_after_misses.get_or_insert_with(|| self.pacer.misses_worth_a_table(is_busy))
    }

    /// The switch's highest LID bounds the subnet. Without it, our own LID is a random draw from those in use.
    pub(super) fn take_size(&mut self, top: Option<Lid>, now: Moment) {
        let Subnet { lid, sm_lid, lmc } = self.port.subnet;
        let lids = top.map_or(2 * lid.max(sm_lid), |top| lid.max(top.get().into()));
        self.pacer.ports.get_or_insert(lids >> lmc);
        self.plan_fetch(now);
    }

    pub(super) fn plan_fetch(&mut self, now: Moment) {
        if !self.may_fetch() || self.relies_on_map() {
            self.fetch_at = None;
        } else if self.fetch_at.is_none() {
            let due = *self.fetch_at.insert(self.pacer.refill_at(self.table_requests().len(), now));
            log::info!("{}: will fetch all paths {:.1} s from now", self.port.name, due.since(now).as_secs_f64());
        }
    }

    fn may_fetch(&self) -> bool {
        self.is_general() && self.pacer.ports.is_some() && self.topology != Topology::NotAsked
    }

    /// OpenSM logs an error for each port that it cannot reach in the partition that a query names, and only
    /// a full member of the default partition reaches all. A query that names none gets each port in the
    /// first partition that it shares with ours.
    fn table_requests(&self) -> Vec<SaRequest> {
        let is_default = |(pkey, _): &(PKey, Attachment)| *pkey == PKey::DEFAULT;
        let mut requests = Vec::new();
        if self.port.partitions.iter().any(is_default) {
            requests.push(SaRequest::AllPaths(self.port.gid, Some(PKey::DEFAULT)));
        }
        if !self.port.partitions.iter().all(is_default) {
            requests.push(SaRequest::AllPaths(self.port.gid, None));
        }
        requests
    }

    pub(super) fn fetch(&mut self, table: &PathTable, now: Moment) {
        let requests = self.table_requests();
        table.counters().add(Counter::BulkQueries, requests.len() as u64);
        self.fetch_at = Some(self.pacer.fetched(requests.len(), now)).filter(|_| !self.relies_on_map());
        (self.misses, self.fetch_after_misses) = (0, None);
        self.to_send.extend(requests);
    }

    pub(super) fn take_table(&mut self, table: &PathTable, reply: &SaReply, asked_at: Moment, now: Moment) {
        self.tables_loaded += 1;
        self.learn_usual_paths(table, reply);
        let (mut loaded, mut last_peer) = (BTreeMap::<PKey, u32>::new(), None);
        for record in reply.paths() {
            // With LMC a peer may have several paths in a row, and a query for one gets the first.
            let is_first = last_peer.replace(record.dgid) != Some(record.dgid);
            match self.check(record).filter(|_| is_first) {
                None => {}
                Some((key, Err(fault))) => table.counters().add(store::refuse(&key, fault), 1),
                Some((key, Ok(path))) => {
                    self.store(table, &key, Some(path), asked_at, now);
                    *loaded.entry(path.pkey).or_default() += 1;
                }
            }
        }
        // A limited member's table is small, and says little about what the other nodes fetch.
        let count = loaded.values().sum();
        let has_every_port = self.table_requests() == [SaRequest::AllPaths(self.port.gid, Some(PKey::DEFAULT))];
        if has_every_port || self.pacer.ports < Some(count) {
            self.pacer.ports = Some(count);
        }
        for (pkey, count) in loaded {
            log::info!("{}: loaded {count} paths in partition {pkey}", self.port.name);
        }
    }

    /// A whole table replaces what we took to be usual.
    fn learn_usual_paths(&mut self, table: &PathTable, reply: &SaReply) {
        let mut found = BTreeMap::<PKey, UsualPath>::new();
        for path in reply.paths().filter_map(|record| self.check(record)?.1.ok()).filter(|path| path.dgid != path.sgid)
        {
            found.entry(path.pkey).and_modify(|usual| *usual = usual.with(&path)).or_insert(UsualPath::of(&path));
        }
        for (pkey, usual) in found {
            let old = self.usual_paths.get(&pkey).copied().unwrap_or(UsualPath::Mixed);
            self.set_usual_path(table, pkey, Some(old), usual);
        }
    }

    /// `None` if a table's record is not ours to keep.
    fn check(&self, record: PathRecord) -> Option<(PathKey, Result<CheckedPath, PathFault>)> {
        let key = self.general_key(self.port.gid, record.dgid, record.pkey)?;
        Some((key, CheckedPath::new(PathRecord { pkey: record.pkey.as_full(), ..record }, &key)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{MS, SECOND, gid, record, served_key};
    use crate::upkeep::rig::{Rig, Sa, upkeep, when};

    /// How many misses it takes to bring a table forward, if 2,000 do.
    fn misses_to_fetch(rig: &mut Rig) -> Option<u32> {
        (1..2000).find(|_| {
            rig.upkeep.take_miss(&rig.host.own, &served_key(9), &record(9), rig.now);
            rig.upkeep.take_due(&rig.host.own, rig.now).is_some()
        })
    }

    #[test]
    fn the_table_is_fetched_at_the_start_and_again_within_service_ttl() {
        let mut rig = Rig::new(Sa::new());
        let fetches = when(&rig.run_to(300), SaRequest::is_bulk);
        assert!(matches!(fetches[..], [0, 210..=231]), "{fetches:?}");
        assert!((2..10).all(|peer| rig.serves(peer)) && rig.host.own.counters().total(Counter::BulkQueries) == 2);
    }

    #[test]
    fn but_never_where_qos_is_on() {
        let mut rig = Rig::new(Sa { qos_is_on: true, ..Sa::new() });
        assert!(when(&rig.run_to(600), SaRequest::is_bulk).is_empty() && misses_to_fetch(&mut rig).is_none());
        assert_eq!(rig.upkeep.qos_is_on(), Some(true));
    }

    #[test]
    fn only_a_full_member_of_the_default_partition_names_it() {
        let [named, any] = [Some(PKey::DEFAULT), None].map(|pkey| SaRequest::AllPaths(gid(1), pkey));
        let requests = |pkeys: &[PKey]| upkeep(&Rig::new(Sa::new()).host, pkeys).table_requests();
        assert_eq!(requests(&[PKey::DEFAULT]), [named]);
        assert_eq!(requests(&[PKey::new(0x7fff)]), [any]);
        assert_eq!(requests(&[PKey::DEFAULT, PKey::new(0x8005)]), [named, any]);
    }

    #[test]
    fn the_size_comes_from_the_table_or_the_switch_or_our_own_lid() {
        let size = |drops| Rig::settled(Sa { drops, top_lid: 100, ..Sa::new() }).upkeep.pacer.ports;
        assert_eq!(size(|_| false), Some(8));
        assert_eq!(size(SaRequest::is_bulk), Some(100));
        assert_eq!(size(|request| request.is_bulk() || matches!(request, SaRequest::Link(_))), Some(4));
    }

    #[test]
    fn of_a_peers_paths_the_first_is_kept_and_one_that_is_impossible_is_refused() {
        let at = |peer, lid: u16| PathRecord { dlid: Lid(lid.into()), ..record(peer) };
        let rig = Rig::settled(Sa { paths: vec![at(8, 80), at(8, 81), at(9, 0)], ..Sa::new() });
        let lid = |peer| Some(rig.host.own.get(&served_key(peer))?.record?.dlid.get());
        assert_eq!(([8, 9].map(lid), rig.host.own.counters().total(Counter::PathsRefused)), ([Some(80), None], 1));
    }

    #[test]
    fn misses_that_cost_what_a_table_does_bring_it_forward_and_it_is_awaited() {
        let mut rig = Rig::settled(Sa::new());
        assert!(!rig.upkeep.awaits_table(rig.now));
        assert_eq!(misses_to_fetch(&mut rig), Some(256));
        assert_eq!(
            [15 * SECOND - MS, 15 * SECOND].map(|later| rig.upkeep.awaits_table(rig.now + later)),
            [true, false]
        );
        let request = rig.upkeep.table_requests()[0];
        assert!(rig.upkeep.hear(&rig.host.own, request, rig.now, rig.sa.answer(request), rig.now));
        assert!(!rig.upkeep.awaits_table(rig.now));
    }

    #[test]
    fn the_next_is_not_awaited_if_that_one_never_came() {
        let mut rig = Rig::settled(Sa::new());
        assert_eq!([(); 2].map(|()| misses_to_fetch(&mut rig)), [Some(256); 2]);
        assert!(!rig.upkeep.awaits_table(rig.now));
    }

    #[test]
    fn it_takes_more_on_a_large_fabric_or_a_busy_sa() {
        let mut large = Rig::settled(Sa { top_lid: 8000, ..Sa::new() });
        large.run_to(20);
        assert_eq!(misses_to_fetch(&mut large), Some(1000));
        let mut busy = Rig::settled(Sa::new());
        busy.host.own.traffic(gid(1), busy.now).change_timing(busy.now, |timing| timing.recent = 101 * MS);
        assert!(matches!(misses_to_fetch(&mut busy), Some(257..=1024)));
    }

    #[test]
    fn a_guarded_sas_table_is_not_awaited() {
        let mut rig = Rig::settled(Sa { drops: |request| matches!(request, SaRequest::Link(_)), ..Sa::new() });
        assert!(misses_to_fetch(&mut rig).is_some() && !rig.upkeep.awaits_table(rig.now));
    }

    #[test]
    fn a_whole_table_replaces_what_was_usual_and_the_path_to_ourselves_has_no_say() {
        let mut rig = Rig::settled(Sa::new());
        rig.sa.paths.iter_mut().for_each(|path| path.rate = 0x87);
        rig.sa.paths.push(record(1));
        let request = rig.upkeep.table_requests()[0];
        rig.upkeep.hear(&rig.host.own, request, rig.now, rig.sa.answer(request), rig.now);
        assert_eq!(rig.lifetime(9), Some(Lifetime::WhileSamplesAgree));
    }
}
