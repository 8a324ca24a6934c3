//! Probing the map's guesses while the survey that lets them be used is still out.
//!
//! A guess needs both the SA's samples and its peer's answer. After a boot, the kernel broadcasts for every neighbour that
//! has not answered within a second, so there is no time to wait for one and then for the other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tables::{PathTable, PortTraffic, Sighting};
use wire::{CheckedPath, Endpoints, Gid, Moment, PKey};

use crate::routes::{Outcome, TransactionId};
use crate::server::Order;

/// The route engine numbers its transactions from one, and never gets this far.
const FIRST_NUMBER: u64 = 1 << 63;

#[derive(Default)]
pub struct EarlyProbes {
    /// Each peer is probed once.
    peers: BTreeSet<(Gid, PKey)>,
    waiting: VecDeque<(Endpoints, CheckedPath)>,
    /// Each with when it began.
    in_flight: BTreeMap<TransactionId, (Endpoints, CheckedPath, Moment)>,
    unwanted: Vec<TransactionId>,
    count: u64,
}

impl EarlyProbes {
    pub fn add(&mut self, ends: Endpoints, guess: CheckedPath) {
        if self.peers.insert((ends.dgid, ends.pkey)) {
            self.waiting.push_back((ends, guess));
        }
    }

    /// Only an answer is noted. A peer that stays silent is probed again as usual, once the survey has ended.
    pub fn report(&mut self, table: &PathTable, probe: TransactionId, outcome: Outcome, now: Moment) {
        if outcome != Outcome::Left
            && let Some((ends, guess, began)) = self.in_flight.remove(&probe)
            && outcome == Outcome::Confirmed
        {
            table.note_sighting(&ends, &guess, Sighting { at: began, is_there: true }, now);
        }
    }

    /// Call when no query waits for the survey any longer.
    pub fn stop(&mut self) {
        self.unwanted.extend(std::mem::take(&mut self.in_flight).into_keys());
        (self.peers, self.waiting) = Default::default();
    }

    pub fn next_order<Q>(&mut self, now: Moment) -> Option<Order<Q>> {
        if let Some(probe) = self.unwanted.pop() {
            return Some(Order::Cancel(probe));
        }
        let (ends, guess) = self.waiting.pop_front_if(|_| self.in_flight.len() < PortTraffic::PROBE_SLOTS)?;
        self.count += 1;
        let probe = TransactionId(FIRST_NUMBER + self.count);
        self.in_flight.insert(probe, (ends, guess, now));
        Some(Order::Probe(probe, ends, guess))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Host, MS, START, key, path};

    fn orders(probes: &mut EarlyProbes) -> Vec<Order<()>> {
        std::iter::from_fn(|| probes.next_order(START)).collect()
    }

    fn probing(peers: impl IntoIterator<Item = u16>) -> EarlyProbes {
        let mut probes = EarlyProbes::default();
        peers.into_iter().for_each(|peer| probes.add(key(peer).ends, path(peer)));
        probes
    }

    #[test]
    fn each_peer_is_probed_once_and_only_an_answer_is_a_sighting() {
        let (host, mut probes) = (Host::service(), probing([8, 9, 8]));
        let [Order::Probe(answered, ..), Order::Probe(lost, ..)] = orders(&mut probes)[..] else { panic!() };
        for (probe, outcome) in [(answered, Outcome::Left), (answered, Outcome::Confirmed), (lost, Outcome::Lost)] {
            probes.report(&host.own, probe, outcome, START + MS);
        }
        let is_there = |peer| host.own.sighting(&key(peer).ends, &path(peer), START + MS).map(|seen| seen.is_there);
        assert_eq!([8, 9].map(is_there), [Some(true), None]);
    }

    #[test]
    fn so_many_are_in_flight_and_stopping_cancels_them() {
        let (host, mut probes) = (Host::service(), probing(2..100));
        let first = orders(&mut probes);
        let Order::Probe(probe, ..) = first[0] else { panic!() };
        probes.report(&host.own, probe, Outcome::Confirmed, START);
        assert_eq!((first.len(), orders(&mut probes).len()), (32, 1));
        probes.stop();
        let last = orders(&mut probes);
        assert!(last.len() == 32 && last.iter().all(|order| matches!(order, Order::Cancel(_))));
    }
}
