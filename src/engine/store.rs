//! How the SA's reply gets into a table, whoever asked for it.

use tables::counters::Counter;
use tables::{Entry, Kind, Lifetime, Origin, PathTable};
use wire::{CheckedPath, Moment, PathFault, PathKey};

/// What storing an entry did.
#[derive(Debug, PartialEq, Eq)]
pub enum Stored {
    /// The table has the answer to a later query, and keeps that.
    Outdated,
    /// The path is new, or the same as before.
    Kept,
    /// It took the place of this entry, whose path was another.
    Replaced(Entry),
}

pub fn store(table: &PathTable, key: &PathKey, entry: Entry, now: Moment) -> Stored {
    let old = table.get(key);
    // An entry dated in the future is garbage, and must not stay for good.
    if old.is_some_and(|old| old.asked_at > entry.asked_at && old.asked_at <= now) {
        return Stored::Outdated;
    }
    table.put(key, entry);
    let essentials = |path: Option<CheckedPath>| path.map(|path| path.essentials());
    match old {
        Some(old) if old.record.is_some() && essentials(old.record) != essentials(entry.record) => {
            if table.kind == Kind::System && old.origin == Origin::Secondhand {
                table.counters().add(Counter::MapWrongGuesses, 1);
            }
            // Users may have copies of the old path. A copy of one that lasts only for `ttl` ends as soon.
            if table.kind == Kind::System && old.lifetime != Lifetime::Ttl {
                table.note_peer_change(key.ends.dgid, now);
            }
            Stored::Replaced(old)
        }
        _ => Stored::Kept,
    }
}

/// Logs a reply that is not stored because it makes no sense. Returns what to count.
pub fn refuse(key: &PathKey, fault: PathFault) -> Counter {
    log::warn!("the path to {} is left to librdmacm and the kernel: {fault}", key.ends.dgid);
    Counter::PathsRefused
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Host, MS, SECOND, START, changed_path, key, path};

    const NOW: Moment = Moment(START.0 + 1_000_000_000);

    fn entry(asked_at: Moment) -> Entry {
        Entry::from_sa(Some(path(9)), asked_at, Lifetime::ServiceTtl)
    }

    fn moved() -> Entry {
        Entry { record: Some(changed_path(9, |path| path.dlid.0 = 77.into())), ..entry(START + MS) }
    }

    fn store_both(host: &Host, old: Entry, new: Entry) -> Stored {
        assert_eq!(store(&host.own, &key(9), old, NOW), Stored::Kept);
        store(&host.own, &key(9), new, NOW)
    }

    #[test]
    fn the_answer_to_the_later_query_stays() {
        let host = Host::library();
        assert_eq!(store_both(&host, entry(NOW), moved()), Stored::Outdated);
        assert_eq!(host.own.get(&key(9)), Some(entry(NOW)));
        assert_eq!(store_both(&Host::library(), entry(START), entry(START)), Stored::Kept);
    }

    #[test]
    fn an_entry_from_the_future_is_overwritten() {
        assert_eq!(store_both(&Host::library(), entry(NOW + SECOND), entry(START)), Stored::Kept);
    }

    #[test]
    fn only_another_path_or_a_refusal_replaces_a_path() {
        let refusal = Entry { record: None, ..entry(START + MS) };
        assert_eq!(store_both(&Host::library(), entry(START), moved()), Stored::Replaced(entry(START)));
        assert_eq!(store_both(&Host::library(), entry(START), refusal), Stored::Replaced(entry(START)));
        assert_eq!(store_both(&Host::library(), refusal, moved()), Stored::Kept);
    }

    #[test]
    fn a_change_to_the_services_long_lived_path_voids_users_copies() {
        let voids = |host: Host, lifetime| {
            store_both(&host, Entry { lifetime, ..entry(START) }, moved());
            host.own.peer_changed_at(&key(9).ends) == NOW
        };
        assert!(voids(Host::service(), Lifetime::ServiceTtl));
        assert!(!voids(Host::service(), Lifetime::Ttl));
        assert!(!voids(Host::library(), Lifetime::ServiceTtl));
    }
}
