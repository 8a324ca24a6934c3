//! The paths that IPoIB has had from us. It keeps each until its port's next event, and cannot be told to forget one.

use std::collections::BTreeMap;

use tables::PathTable;
use wire::{CheckedPath, Gid, PKey, PathKey};

use crate::map::PathValues;

/// One for each peer of the largest fabric.
const MOST_PATHS: usize = 1 << 16;

#[derive(Default)]
pub struct IpoibPaths(BTreeMap<(Gid, PKey), PathValues>);

impl IpoibPaths {
    pub fn note(&mut self, path: &CheckedPath) {
        if self.0.len() < MOST_PATHS {
            self.0.insert((path.dgid, path.pkey.as_full()), PathValues::of(path));
        }
    }

    /// The peers whose SL, MTU or rate is now another in the table. Each is returned once.
    pub fn take_stale(&mut self, table: &PathTable, key_of: impl Fn(Gid, PKey) -> Option<PathKey>) -> Vec<Gid> {
        let is_stale = |&(peer, pkey): &(Gid, PKey), told: &mut PathValues| {
            let kept = key_of(peer, pkey).and_then(|key| table.get(&key)?.record);
            kept.is_some_and(|path| PathValues { lifetime: told.lifetime, ..PathValues::of(&path) } != *told)
        };
        self.0.extract_if(.., is_stale).map(|((peer, _), _)| peer).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Host, START, changed_path, gid, key, path};

    #[test]
    fn a_path_is_stale_once_the_table_has_other_values_for_it() {
        let (host, mut told) = (Host::service(), IpoibPaths::default());
        [path(7), path(8), changed_path(9, |path| path.mtu = 0x84)].iter().for_each(|path| told.note(path));
        [8, 9].into_iter().for_each(|peer| host.learn(peer, START));
        let mut stale = || told.take_stale(&host.own, |peer, _| Some(key(peer.guid() as u16)));
        assert_eq!([stale(), stale()], [vec![gid(9)], vec![]]);
    }
}
