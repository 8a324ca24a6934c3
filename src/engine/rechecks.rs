//! Which uses of the service's paths it is to hear of, so that it spends its share of the SA on those.

use std::time::Duration;

use tables::{Kind, Lifetime, Origin, PathTable, PortTraffic, hash};
use wire::{Moment, PathKey};

use crate::judge::{Evidence, served_keys};
use crate::routes::Purpose;

/// An SA that takes this long to answer is not asked first. The first of a burst, which looked lone, waits no longer.
pub const PROMPT_RECHECK: Duration = Duration::from_millis(50);

impl Evidence<'_> {
    /// Whether a connection with this exact key is news to the service, or would be to it as our own table's writer.
    #[inline(never)]
    pub fn has_news(&self, exact: &PathKey, now: Moment) -> bool {
        self.topics(exact, now).any(|topic| now.since(self.own.told_at(topic, now)) > self.rules.ttl)
    }

    pub(crate) fn note_told(&self, exact: &PathKey, now: Moment) {
        self.topics(exact, now).for_each(|topic| self.own.note_told(topic, now));
    }

    /// Whether the service's path for this key comes from a map, or from the SA over `service_ttl` ago.
    pub(crate) fn is_old(&self, key: &PathKey, now: Moment) -> bool {
        let is_old = |(entry, table)| {
            let tables::Entry { lifetime, origin, asked_at, .. } = entry;
            let service_ttl = self.served(now).map_or(Duration::MAX, |system| system.heartbeat().service_ttl);
            table == Kind::System
                && lifetime == Lifetime::WhileSamplesAgree
                && (origin == Origin::Secondhand || now.since(asked_at) > service_ttl)
        };
        self.entry_for(key, now).is_some_and(is_old)
    }

    /// Whether the service would ask the SA at once, and have the answer soon.
    pub(crate) fn may_ask_first(&self, key: &PathKey, now: Moment) -> bool {
        self.served_traffic(key, now).is_some_and(|(_, traffic)| traffic.timing(now).may_ask_first)
    }

    /// Whether the service is asking for this path, or would. On a loaded host, it may not have read our message yet.
    pub(crate) fn is_recheck_coming(&self, key: &PathKey, now: Moment) -> bool {
        self.may_ask_first(key, now) || self.is_service_asking(key, now)
    }

    fn is_service_asking(&self, key: &PathKey, now: Moment) -> bool {
        let Some((system, traffic)) = self.served_traffic(key, now) else { return false };
        let keys = served_keys(system, &key.without_sm());
        keys.iter().flatten().any(|key| traffic.queries().is_asked(Purpose::Query.question(key)))
    }

    /// An old path, and a port number and class that share a path by promise, are each told once in a `ttl`.
    fn topics(&self, exact: &PathKey, now: Moment) -> impl Iterator<Item = u64> + use<> {
        let (shared, guid, service) = exact.split();
        let is_promised =
            self.served(now).and_then(PathTable::qos_ports).is_some_and(|ports| ports.served_key(exact) != *exact);
        let key = if self.own.kind == Kind::System { exact.without_sm() } else { self.shared_key(exact) };
        let of_port = hash(&shared.words());
        let topics = [
            self.is_old(&key, now).then(|| hash(&[of_port, guid, 0])),
            is_promised.then(|| hash(&[of_port, service, 1])),
        ];
        topics.into_iter().flatten()
    }

    fn served_traffic(&self, key: &PathKey, now: Moment) -> Option<(&PathTable, PortTraffic<'_>)> {
        let system = self.served(now)?;
        Some((system, system.existing_traffic(key.ends.sgid)?))
    }

    fn served(&self, now: Moment) -> Option<&PathTable> {
        if self.own.kind == Kind::System { Some(self.own) } else { self.live_service(now) }
    }
}

#[cfg(test)]
mod tests {
    use tables::Entry;

    use super::*;
    use crate::fixtures::{Host, SECOND, SERVICE_TTL, START, key, path, served_key};

    #[test]
    fn an_old_path_is_news_once_in_a_ttl() {
        let host = Host::library_with_service();
        host.system().put(&served_key(9), Entry::from_sa(Some(path(9)), START, Lifetime::WhileSamplesAgree));
        let has_news = |now| {
            host.beat(now);
            host.system().note_sample(&served_key(9), now);
            host.evidence().has_news(&key(9), now)
        };
        let old = START + SERVICE_TTL + SECOND;
        assert_eq!([START + SERVICE_TTL, old].map(has_news), [false, true]);
        host.evidence().note_told(&key(9), old);
        assert_eq!([old + 9 * SECOND, old + 11 * SECOND].map(has_news), [false, true]);
    }

    #[test]
    fn a_port_that_shares_a_path_by_promise_is_news_whatever_its_peer() {
        let host = Host::library_with_service();
        host.beat(START);
        let has_news = |promise: &str, peer| {
            host.system().set_qos_ports(promise.parse().ok());
            host.evidence().has_news(&key(peer), START)
        };
        assert_eq!([has_news("", 9), has_news("7000", 9), has_news("none", 9)], [false, false, true]);
        host.evidence().note_told(&key(9), START);
        assert!(!has_news("none", 8));
    }
}
