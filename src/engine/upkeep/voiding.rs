//! What a trap, a flush or a change of the port drops from the service's table.

use tables::counters::Counter;
use tables::{Entry, Lifetime, PathTable};
use wire::mad::{Notice, SaRequest, trap};
use wire::{Gid, Moment};

use super::guessing::Guesses;
use super::state::{Surveying, Upkeep};
use super::survey::REQUESTS_FOR_ONE_PARTITION;

pub const TRAPS: [u16; 4] = [trap::PATHS_INVALID, trap::PATHS_RECOMPUTED, trap::PORT_APPEARED, trap::PORT_VANISHED];
/// Each reboot costs the SM two reports to every subscriber.
const MOST_PORTS_FOR_TRAPS: u32 = 512;

impl Upkeep {
    /// Call once the switch has told the subnet's size.
    pub(super) fn subscribe_if_small(&mut self) {
        if self.port.hears_traps && self.pacer.ports.is_some_and(|ports| ports <= MOST_PORTS_FOR_TRAPS) {
            self.to_send.extend(TRAPS.map(SaRequest::Subscribe));
            self.is_subscribed = true;
        }
    }

    /// A trap spares a probe's wait, and nothing depends on its coming.
    pub fn hear_trap(&mut self, table: &PathTable, notice: &Notice, now: Moment) {
        log::debug!("{}: trap {} for {}", self.port.name, notice.trap, notice.gid);
        match notice.trap {
            trap::PATHS_INVALID | trap::PATHS_RECOMPUTED => {
                self.doubt(table, now);
                let soon = self.pacer.first_survey_at(REQUESTS_FOR_ONE_PARTITION, now);
                self.surveying = match self.surveying {
                    Surveying::Due(at) => Surveying::Due(at.min(soon)),
                    Surveying::Running(_) => Surveying::Due(soon),
                };
            }
            trap::PORT_APPEARED | trap::PORT_VANISHED => self.forget_peer(table, notice.gid, now),
            _ => {}
        }
    }

    fn forget_peer(&self, table: &PathTable, peer: Gid, now: Moment) {
        table.note_peer_change(peer, now);
        table.counters().add(Counter::Invalidations, 1);
        for &source in &self.sources {
            for key in self.port.partitions.iter().filter_map(|&(pkey, _)| self.general_key(source, peer, pkey)) {
                if table.get(&key).is_some() {
                    table.put(&key, Entry::from_sa(None, Moment::PAST, Lifetime::Ttl));
                }
            }
        }
    }

    /// Drops every path of this port.
    pub fn flush(&mut self, table: &PathTable, now: Moment) {
        for &source in &self.sources {
            table.note_port_change(source, now);
        }
        table.counters().add(Counter::Invalidations, 1);
        self.usual_paths.clear();
        self.fetch_at = None;
        if self.guesses != Guesses::Useless {
            self.guesses = Guesses::NotStored;
            self.store_guesses(table, now);
        }
        self.plan_fetch(now);
    }

    /// Suspends every path of this port. Those that samples speak for return when a survey agrees with them.
    pub fn doubt(&self, table: &PathTable, now: Moment) {
        for &source in &self.sources {
            table.doubt_port(source, now);
        }
        table.counters().add(Counter::Invalidations, 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::gid;
    use crate::upkeep::rig::{Rig, Sa, when};

    fn after_trap(trap: u16) -> Rig {
        let mut rig = Rig::settled(Sa::new());
        rig.upkeep.hear_trap(&rig.host.own, &Notice { trap, gid: gid(9) }, rig.now);
        rig
    }

    #[test]
    fn only_a_small_fabric_subscribes() {
        for (top_lid, count) in [(512, 4), (513, 0)] {
            let mut rig = Rig::new(Sa { top_lid, ..Sa::new() });
            assert_eq!(when(&rig.run_to(10), |request| matches!(request, SaRequest::Subscribe(_))).len(), count);
            assert_eq!(rig.upkeep.is_subscribed(), count != 0);
        }
    }

    #[test]
    fn a_port_that_comes_or_goes_loses_its_path_alone() {
        for (trap, is_kept) in [(trap::PORT_APPEARED, false), (trap::PORT_VANISHED, false), (1, true)] {
            let rig = after_trap(trap);
            assert_eq!([8, 9].map(|peer| rig.serves(peer)), [true, is_kept]);
        }
    }

    #[test]
    fn after_a_reroute_no_path_is_served_until_a_survey_agrees() {
        for trap in [trap::PATHS_INVALID, trap::PATHS_RECOMPUTED] {
            let mut rig = after_trap(trap);
            assert!(!rig.serves(8));
            assert!(when(&rig.run_to(2), SaRequest::is_bulk).is_empty() && rig.serves(8));
        }
    }

    #[test]
    fn after_a_flush_the_table_is_fetched_again() {
        let mut rig = Rig::settled(Sa::new());
        rig.upkeep.flush(&rig.host.own, rig.now);
        assert!(!rig.serves(8));
        assert!(when(&rig.run_to(2), SaRequest::is_bulk) == [1] && rig.serves(8));
    }
}
