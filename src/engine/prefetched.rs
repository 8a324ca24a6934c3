//! Keeping the first paths of a prefetch usable until its last has come.
//!
//! A batch that outlasts `ttl` does so because the SA is behind, which is when `grace` lets an expired path stand in for
//! a connection. Asking again would never catch up.

use tables::{Entry, Origin};
use wire::{Moment, PathKey};

use crate::judge::{Evidence, Need, Verdict};

impl Evidence<'_> {
    /// The time since the batch `began` does not count towards this path's lifetime, up to `grace`. That is so only
    /// once for each of the SA's replies, and the peer must then confirm it. False if the path is not usable even so.
    pub fn keep_prefetched(&self, key: &PathKey, began: Moment, now: Moment) -> bool {
        let is_ageing = self.own_entry_expires(key).is_some_and(|expires| expires < now + self.rules.ttl / 2);
        if let Some(entry) = self.own.get(key).filter(|entry| is_ageing && entry.origin == Origin::Sa) {
            let waited = now.since(began.max(entry.asked_at)).min(self.rules.grace);
            self.own.put(key, Entry { asked_at: entry.asked_at + waited, origin: Origin::Secondhand, ..entry });
        }
        matches!(self.judge(key, Need::Hint, now, now), Verdict::Use(_) | Verdict::Probe(_))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::fixtures::{Host, SECOND, START, gid, key};

    /// For how many seconds a path that was asked for at `asked_at` lasts, after a batch from `START` of this length.
    fn lasts(host: &Host, asked_at: Moment, batch: u32) -> Option<u64> {
        let now = START + batch * SECOND;
        host.learn(9, asked_at);
        let is_kept = host.evidence().keep_prefetched(&key(9), START, now);
        is_kept.then(|| host.evidence().own_entry_expires(&key(9)).unwrap().since(now).as_secs())
    }

    #[test]
    fn a_path_has_as_long_left_as_it_had_when_the_batch_found_it() {
        let host = Host::library();
        assert_eq!([1, 8, 40].map(|batch| lasts(&host, START, batch)), [Some(9), Some(10), Some(10)]);
        assert_eq!(lasts(&host, START - 7 * SECOND, 40), Some(3));
    }

    #[test]
    fn not_beyond_grace_nor_after_a_change_nor_twice() {
        let mut host = Host::library();
        assert_eq!(lasts(&host, START, 611), None);
        assert_eq!(lasts(&host, START, 20), Some(10));
        assert!(!host.evidence().keep_prefetched(&key(9), START + 20 * SECOND, START + 40 * SECOND));
        host.own.note_peer_change(gid(9), START + SECOND);
        assert_eq!(lasts(&host, START, 20), None);
        host.rules.grace = Duration::ZERO;
        assert_eq!(lasts(&host, START + 2 * SECOND, 20), None);
    }

    #[test]
    fn a_connection_needs_the_peers_word() {
        let (host, now) = (Host::library(), START + 20 * SECOND);
        lasts(&host, START, 20);
        assert!(matches!(host.evidence().judge(&key(9), Need::Connection, now, now), Verdict::Probe(_)));
    }
}
