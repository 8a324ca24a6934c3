//! How long each of the service's paths lasts.

use tables::{Entry, Lifetime, PathTable};
use wire::{CheckedPath, Endpoints, Moment, PKey, PathKey, PathRecord};

use super::state::Upkeep;
use super::usual_path::UsualPath;
use crate::store;

impl Upkeep {
    /// Stores the reply to a survey's or a fetch's query. `record` is `None` if the SA has no path.
    pub(super) fn store(
        &mut self,
        table: &PathTable,
        key: &PathKey,
        record: Option<CheckedPath>,
        asked_at: Moment,
        now: Moment,
    ) {
        if asked_at > table.port_changed_at(&key.ends) {
            let lifetime = record.map_or(Lifetime::Ttl, |path| self.lifetime_of(table, key, &path));
            store::store(table, key, Entry::from_sa(record, asked_at, lifetime), now);
        }
    }

    /// The path also becomes part of what is usual in its partition.
    pub(super) fn lifetime_of(&mut self, table: &PathTable, key: &PathKey, path: &PathRecord) -> Lifetime {
        if !self.is_general_key(key) {
            return Lifetime::Ttl;
        }
        if !self.samples_speak_for(key) {
            return Lifetime::ServiceTtl;
        }
        let pkey = key.ends.pkey.as_full();
        // After a restart, the table is all that we know of what is usual.
        let from_table = || Some(UsualPath::of(&*self.sampled_paths(table, pkey, 0).next()?.1.record?));
        let known = self.usual_paths.get(&pkey).copied().or_else(from_table);
        let usual = known.map_or(UsualPath::of(path), |known| known.with(path));
        self.set_usual_path(table, pkey, known, usual);
        if usual.admits(path) { Lifetime::WhileSamplesAgree } else { Lifetime::ServiceTtl }
    }

    /// Samples speak only for paths that differ from them in their peer alone.
    pub(super) fn samples_speak_for(&self, key: &PathKey) -> bool {
        let Endpoints { sgid, dgid, .. } = key.ends;
        sgid == self.port.gid && dgid != sgid && dgid.prefix() == sgid.prefix() && self.is_general_key(key)
    }

    fn is_general_key(&self, key: &PathKey) -> bool {
        self.is_general() && self.general_key(key.ends.sgid, key.ends.dgid, key.ends.pkey) == Some(*key)
    }

    /// Paths that are no longer usual get the shorter lifetime.
    pub(super) fn set_usual_path(&mut self, table: &PathTable, pkey: PKey, old: Option<UsualPath>, new: UsualPath) {
        if old.is_some_and(|old| old != new) {
            let is_unusual = |(_, entry): &(PathKey, Entry)| !entry.record.is_some_and(|path| new.admits(&path));
            for (key, entry) in self.sampled_paths(table, pkey, 0).filter(is_unusual).collect::<Vec<_>>() {
                table.put(&key, Entry { lifetime: Lifetime::ServiceTtl, ..entry });
            }
        }
        self.usual_paths.insert(pkey, new);
    }

    /// The partition's paths that last while samples agree, in an order that `start` rotates.
    pub(super) fn sampled_paths(
        &self,
        table: &PathTable,
        pkey: PKey,
        start: usize,
    ) -> impl Iterator<Item = (PathKey, Entry)> {
        table.entries_from(start).filter(move |(key, entry)| {
            let is_ours =
                entry.lifetime == Lifetime::WhileSamplesAgree && key.ends.pkey == pkey && self.samples_speak_for(key);
            is_ours && entry.asked_at > table.port_changed_at(&key.ends)
        })
    }
}

#[cfg(test)]
mod tests {
    use Lifetime::{ServiceTtl, Ttl, WhileSamplesAgree};

    use super::*;
    use crate::fixtures::{MS, key, path, record, served_key};
    use crate::upkeep::rig::{Rig, Sa, upkeep};

    fn lifetimes_with(change: impl Fn(&mut PathRecord)) -> [Lifetime; 2] {
        let mut sa = Sa::new();
        change(&mut sa.paths[7]);
        let rig = Rig::settled(sa);
        [8, 9].map(|peer| rig.lifetime(peer).unwrap())
    }

    #[test]
    fn only_a_path_with_the_one_sl_and_the_best_rate_and_mtu_lasts() {
        assert_eq!(lifetimes_with(|_| ()), [WhileSamplesAgree; 2]);
        assert_eq!(lifetimes_with(|path| path.rate = 0x87), [WhileSamplesAgree, ServiceTtl]);
        assert_eq!(lifetimes_with(|path| path.rate = 0x91), [ServiceTtl, WhileSamplesAgree]);
        assert_eq!(lifetimes_with(|path| path.mtu = 0x84), [WhileSamplesAgree, ServiceTtl]);
        assert_eq!(lifetimes_with(|path| path.qos_class_sl = 1.into()), [ServiceTtl; 2]);
    }

    #[test]
    fn a_path_for_one_service_lasts_for_ttl_and_one_to_ourselves_is_not_sampled() {
        let mut rig = Rig::settled(Sa::new());
        let mut lifetime = |key, peer| rig.upkeep.lifetime_of(&rig.host.own, &key, &record(peer));
        assert_eq!([lifetime(key(9).without_sm(), 9), lifetime(served_key(1), 1)], [Ttl, ServiceTtl]);
    }

    #[test]
    fn a_better_path_shortens_the_others_even_after_a_restart() {
        for has_restarted in [false, true] {
            let mut rig = Rig::settled(Sa::new());
            if has_restarted {
                let qos = rig.upkeep.qos;
                rig.upkeep = upkeep(&rig.host, &[PKey::DEFAULT]);
                rig.upkeep.qos = qos;
            }
            let better = PathRecord { rate: 0x91, ..record(20) };
            assert_eq!(rig.upkeep.lifetime_of(&rig.host.own, &served_key(20), &better), WhileSamplesAgree);
            assert_eq!(rig.lifetime(9), Some(ServiceTtl));
        }
    }

    #[test]
    fn a_reply_to_a_query_from_before_a_flush_is_not_stored() {
        let mut rig = Rig::settled(Sa::new());
        rig.upkeep.flush(&rig.host.own, rig.now);
        let stored = [rig.now, rig.now + MS].map(|asked_at| {
            rig.upkeep.store(&rig.host.own, &served_key(20), Some(path(20)), asked_at, asked_at);
            rig.lifetime(20).is_some()
        });
        assert_eq!(stored, [false, true]);
    }
}
