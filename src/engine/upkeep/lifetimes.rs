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
        if !self.is_general() || key.query().service.is_some() {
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
        sgid == self.port.gid
            && dgid != sgid
            && dgid.prefix() == sgid.prefix()
            && self.key(key.query()) == Some(*key)
            && self.is_general()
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
