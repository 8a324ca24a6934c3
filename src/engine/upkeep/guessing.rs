//! Filling the table from a map.
//!
//! Each guess is stored as a secondhand entry, which is void until a survey's samples equal it, and must then be
//! confirmed by its peer like any other. So nothing here has to be right.

use std::sync::Arc;

use tables::{Entry, Lifetime, Origin, PathTable};
use wire::{CheckedPath, Endpoints, Moment, PKey, PathQuery};

use super::state::{Qos, Surveying, Upkeep};
use crate::map::{FabricMap, MapPartition, MapPort, PathValues};

#[derive(Clone, Debug)]
pub struct GivenMap {
    pub map: Arc<FabricMap>,
    /// Otherwise it is this host's own table from before a reboot, which nobody else makes anew.
    pub is_sites: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Guesses {
    /// The SA has yet to say whether one path serves every service.
    NotStored,
    AwaitSurvey,
    InUse,
    /// The map has no usual path for this port, or the SA disagrees with it.
    Useless,
}

impl Upkeep {
    pub fn map(&self) -> Option<&FabricMap> {
        self.map.as_ref().map(|given| &*given.map)
    }

    /// Whether the map's paths have passed a survey.
    pub fn uses_map(&self) -> bool {
        self.map.is_some() && self.guesses == Guesses::InUse
    }

    pub fn set_map(&mut self, table: &PathTable, given: Option<GivenMap>, now: Moment) {
        self.map = given.filter(|given| given.map.lists(self.port.gid));
        self.guesses = Guesses::NotStored;
        let largest = self.map_partitions().map(|partition| partition.ports().len() as u32).max();
        self.pacer.ports = self.pacer.ports.max(largest);
        self.store_guesses(table, now);
        self.plan_fetch(now);
    }

    /// Whether the query's answer is about to come from the map. If so, the survey does not wait its turn.
    pub fn will_guess(&mut self, query: &PathQuery, now: Moment) -> bool {
        let Endpoints { sgid, dgid, pkey } = query.ends;
        let is_pending = match self.guesses {
            Guesses::NotStored => self.qos == Qos::NotAsked,
            Guesses::AwaitSurvey => self.key(*query) == self.general_key(sgid, dgid, pkey),
            Guesses::InUse | Guesses::Useless => false,
        };
        let peer = self.map().and_then(|map| map.partition(sgid, pkey)?.port(dgid));
        let will = is_pending && self.unanswered_surveys == 0 && sgid != dgid && peer.is_some_and(|peer| peer.is_usual);
        if let (true, Surveying::Due(at)) = (will, &mut self.surveying) {
            *at = now.min(*at);
        }
        will
    }

    /// The SA is too slow or silent for queries to wait for the survey. It goes on without them.
    pub fn stop_awaiting_survey(&mut self) {
        self.unanswered_surveys = self.unanswered_surveys.max(1);
    }

    /// This port's part of a map, for after a reboot.
    pub fn to_map(&self, table: &PathTable) -> Vec<MapPartition> {
        let partition = |pkey: PKey| {
            let lasting = || self.sampled_paths(table, pkey, 0).filter_map(|(_, entry)| Some(*entry.record?));
            let to_itself =
                lasting().next().map(|path| wire::PathRecord { dgid: path.sgid, dlid: path.slid, ..path })?;
            Some(MapPartition::of_paths(pkey, || lasting().chain([to_itself]), Vec::new()))
        };
        self.port.partitions.iter().filter_map(|(pkey, _)| partition(pkey.as_full())).collect()
    }

    /// A site's map is made anew by one host, so the others need fetch no tables.
    pub(super) fn relies_on_map(&self) -> bool {
        self.map.as_ref().is_some_and(|given| given.is_sites) && self.guesses != Guesses::Useless
    }

    /// Call whenever the map, the table or what is known of QoS has changed.
    pub(super) fn store_guesses(&mut self, table: &PathTable, now: Moment) {
        if self.guesses != Guesses::NotStored || !self.is_general() {
            return;
        }
        let stored = self.map_partitions().filter(|partition| self.store_partition(table, partition, now)).count();
        self.guesses = if stored == 0 { Guesses::Useless } else { Guesses::AwaitSurvey };
        if let (Guesses::AwaitSurvey, Surveying::Due(at)) = (self.guesses, &mut self.surveying) {
            *at = self.pacer.first_survey_at(super::survey::REQUESTS_FOR_ONE_PARTITION, now).min(*at);
        }
    }

    pub(super) fn note_survey_agrees(&mut self) {
        if self.guesses == Guesses::AwaitSurvey {
            log::info!("{}: the SA's samples agree with the map", self.port.name);
            self.guesses = Guesses::InUse;
        }
    }

    /// Call when a survey has disagreed with the table, or has ended without agreeing.
    pub(super) fn give_up_guesses(&mut self, now: Moment) {
        if matches!(self.guesses, Guesses::AwaitSurvey | Guesses::InUse) {
            log::warn!("{}: the SA's samples do not agree with the map, so its paths are not used", self.port.name);
            self.guesses = Guesses::Useless;
            self.plan_fetch(now);
        }
    }

    fn map_partitions(&self) -> impl Iterator<Item = &MapPartition> {
        self.port.partitions.iter().filter_map(|&(pkey, _)| self.map()?.partition(self.port.gid, pkey))
    }

    /// False if no path can be guessed in it.
    fn store_partition(&self, table: &PathTable, partition: &MapPartition, now: Moment) -> bool {
        // Samples of the paths that the table has would renew the guesses too, so the two must be alike.
        let known = self.sampled_paths(table, partition.pkey, 0).find_map(|(_, entry)| entry.record);
        let usual = partition.usual.filter(|&usual| known.is_none_or(|path| PathValues::of(&path) == usual));
        // The map shows only how fast each peer was to its maker. Some may be faster to us.
        let rate_of = |usual: PathValues| usual.path(Endpoints::default(), 0, 0).rate_gbps();
        let Some(usual) = usual.filter(|&usual| self.port.rate_gbps <= rate_of(usual)) else {
            log::warn!(
                "{}: the map has no path that is usual for this port in partition {}",
                self.port.name,
                partition.pkey
            );
            return false;
        };
        for peer in partition.ports().iter().filter(|peer| peer.gid != self.port.gid) {
            self.store_guess(table, partition.pkey, peer, usual, now);
        }
        true
    }

    fn store_guess(&self, table: &PathTable, pkey: PKey, peer: &MapPort, usual: PathValues, now: Moment) {
        let Some(key) = self.general_key(self.port.gid, peer.gid, pkey) else { return };
        let kept = table.get(&key);
        let is_lasting = |entry: &Entry| entry.lifetime == Lifetime::WhileSamplesAgree;
        if !peer.is_usual {
            // A new map is how news of a slow link reaches every host.
            if kept.is_some_and(|entry| is_lasting(&entry)) {
                table.note_peer_change(peer.gid, now);
                table.put(&key, Entry::from_sa(None, Moment::PAST, Lifetime::Ttl));
            }
            return;
        }
        // The SA's word outweighs a guess, and if it was that the peer is slow, even once it is old.
        let outweighs = |entry: Entry| match entry.record.filter(|_| entry.origin == Origin::Sa) {
            Some(path) => {
                PathValues::of(&path) != usual
                    || is_lasting(&entry) && entry.asked_at > table.port_changed_at(&key.ends)
            }
            None => false,
        };
        if let Ok(path) = CheckedPath::new(usual.path(key.ends, self.port.subnet.lid as u16, peer.lid), &key)
            && !kept.is_some_and(outweighs)
        {
            // It must count as later than a flush in the same instant.
            let asked_at = now.max(Moment(table.port_changed_at(&key.ends).0 + 1));
            let (lifetime, origin) = (Lifetime::WhileSamplesAgree, Origin::Secondhand);
            table.put(&key, Entry { record: Some(path), asked_at, lifetime, origin });
        }
    }
}

#[cfg(test)]
mod tests {
    use tables::counters::Counter;
    use wire::mad::SaRequest;
    use wire::{Lid, PathRecord};

    use super::*;
    use crate::fixtures::{MS, START, gid, key, map_of, record, served_key};
    use crate::judge::{Need, Verdict};
    use crate::upkeep::rig::{Rig, Sa, is_sample, when};

    fn is_fetch(request: &SaRequest) -> bool {
        matches!(request, SaRequest::AllPaths(..))
    }

    fn give(rig: &mut Rig, paths: &[PathRecord]) {
        rig.upkeep.set_map(&rig.host.own, Some(GivenMap { map: map_of(paths).into(), is_sites: true }), rig.now);
    }

    /// With a map of peers 2 to 9, and an SA that drops tables and has changed each path so.
    fn started(change: impl Fn(&mut PathRecord)) -> Rig {
        let mut rig = Rig::new(Sa { drops: is_fetch, ..Sa::new() });
        rig.sa.paths.iter_mut().for_each(change);
        give(&mut rig, &(1..10).map(record).collect::<Vec<_>>());
        rig
    }

    fn served(rig: &Rig) -> usize {
        (2..10).filter(|&peer| rig.serves(peer)).count()
    }

    #[test]
    fn two_samples_fill_the_table_and_no_table_is_fetched() {
        let mut rig = started(|_| ());
        assert!(served(&rig) == 0 && rig.upkeep.will_guess(&key(5).query(), START));
        assert!(!rig.upkeep.will_guess(&key(20).query(), START));
        let sent = rig.run_to(1);
        assert_eq!((when(&sent, is_sample).len(), served(&rig), rig.upkeep.uses_map()), (2, 8, true));
        assert_eq!((when(&rig.run_to(3000), is_fetch), served(&rig)), (vec![], 8));
    }

    #[test]
    fn a_guess_needs_its_peers_word_even_for_a_hint() {
        let mut rig = started(|_| ());
        rig.run_to(1);
        rig.host.beat(rig.now);
        let needs_probe = |&peer: &u16| {
            matches!(rig.host.evidence().judge(&served_key(peer), Need::Hint, rig.now, rig.now), Verdict::Probe(_))
        };
        assert_eq!((2..10).filter(needs_probe).count(), 6);
    }

    #[test]
    fn a_map_that_the_samples_do_not_equal_is_not_used_and_the_table_is_fetched() {
        let changes: [fn(&mut PathRecord); 4] = [
            |path| path.qos_class_sl = 1.into(),
            |path| path.mtu = 0x84,
            |path| path.lifetime = 0x90,
            |path| path.dlid = Lid((path.dlid.get() + 100).into()),
        ];
        for change in changes {
            let mut rig = started(change);
            assert_eq!((when(&rig.run_to(1), is_fetch).len(), served(&rig), rig.upkeep.uses_map()), (1, 0, false));
            assert!(rig.host.own.counters().total(Counter::MapWrongGuesses) > 0);
        }
    }

    #[test]
    fn nor_is_one_from_before_qos_or_of_another_fabric_or_from_a_slower_port() {
        let (mut with_qos, mut elsewhere, mut faster) = (started(|_| ()), started(|_| ()), started(|_| ()));
        with_qos.sa.qos_is_on = true;
        give(&mut elsewhere, &(2..10).map(record).collect::<Vec<_>>());
        faster.upkeep.port.rate_gbps = Some(200.0);
        for mut rig in [with_qos, elsewhere, faster] {
            rig.run_to(1);
            assert!(served(&rig) == 0 && !rig.upkeep.will_guess(&key(5).query(), rig.now));
        }
    }

    #[test]
    fn a_new_map_drops_the_path_of_a_peer_that_it_shows_as_slow() {
        let mut rig = started(|_| ());
        rig.run_to(1);
        let paths =
            (1..10).map(record).map(|path| if path.dgid == gid(5) { PathRecord { mtu: 0x84, ..path } } else { path });
        give(&mut rig, &paths.collect::<Vec<_>>());
        assert_eq!((rig.serves(5), served(&rig)), (false, 7));
    }

    #[test]
    fn after_a_flush_the_guesses_need_new_samples() {
        let mut rig = started(|_| ());
        rig.run_to(1);
        rig.upkeep.flush(&rig.host.own, rig.now);
        rig.now = rig.now + MS;
        assert_eq!(served(&rig), 0);
        rig.run_to(2);
        assert_eq!(served(&rig), 8);
    }

    #[test]
    fn a_table_that_was_saved_serves_after_a_reboot() {
        let before = Rig::settled(Sa::new());
        let map = FabricMap { partitions: before.upkeep.to_map(&before.host.own), ..map_of(&[]) };
        let mut after = Rig::new(Sa { drops: is_fetch, ..Sa::new() });
        after.upkeep.set_map(&after.host.own, Some(GivenMap { map: map.into(), is_sites: false }), START);
        assert_eq!((when(&after.run_to(1), is_fetch).len(), served(&after)), (1, 8));
    }
}
