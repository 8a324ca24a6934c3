//! Removing paths from the system table. Each removal is also dated there, which voids replies that
//! are still on their way and the copies in users' tables.

use std::collections::BTreeSet;

use crate::cache::PathTable;
use crate::cache::counters::Counter;
use wire::Gid;
use wire::Moment;

/// Removes the paths to these ports, and to whatever shares their LIDs: traps never name alias GIDs.
pub fn peers(table: &PathTable, gids: impl Iterator<Item = Gid>) {
    let guids: BTreeSet<_> = gids.inspect(|&gid| table.note_peer_change(gid)).map(Gid::guid).collect();
    if guids.is_empty() {
        return;
    }
    table.counters().add(Counter::Invalidations, guids.len() as u64);
    // Expired entries count too: one may be all that ties a trap to an alias's LID.
    let named = table.entries(Moment::PAST).filter(|(key, _)| guids.contains(&key.ends.dgid.guid()));
    let lids: BTreeSet<_> = named.map(|(key, entry)| (key.ends.sgid, entry.record.dlid)).collect();
    for (key, _) in
        table.entries(Moment::PAST).filter(|(key, entry)| lids.contains(&(key.ends.sgid, entry.record.dlid)))
    {
        table.note_peer_change(key.ends.dgid);
        table.remove(&key);
    }
}

/// Removes the paths from these local GIDs.
pub fn sources(table: &PathTable, sgids: &BTreeSet<Gid>) {
    table.note_change();
    table.counters().add(Counter::Invalidations, 1);
    table
        .entries(Moment::PAST)
        .filter(|(key, _)| sgids.contains(&key.ends.sgid))
        .for_each(|(key, _)| table.remove(&key));
}

/// The lab's ports have no alias GUIDs.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{Entry, Kind};
    use drivers::clock;
    use wire::{Endpoints, Lid, PathKey, PathQuery, PathRecord};

    #[test]
    fn aliases_go_with_their_port_but_not_the_same_lid_on_another_subnet() {
        let (table, gid) = (PathTable::private(Kind::System).unwrap(), |guid| Gid::ZERO.with_guid(guid));
        for (source, peer, lid) in [(1, 10, 5), (1, 11, 5), (1, 12, 6), (2, 13, 5)] {
            let query = PathQuery::general(Endpoints { sgid: gid(source), dgid: gid(peer), ..Endpoints::default() });
            let record = PathRecord { dlid: Lid(lid.into()), ..query.template() };
            table.put(
                &PathKey::new(query, Default::default()),
                Entry { record, asked_at: clock::now(), expires: Moment::NEVER },
            );
        }
        peers(&table, [gid(10)].into_iter());
        let left: Vec<_> = table.entries(clock::now()).map(|(key, _)| key.ends.dgid.guid()).collect();
        assert_eq!(left, [12, 13]);
        assert!(table.peer_changed_at(gid(11)) > Moment::PAST);
    }
}
