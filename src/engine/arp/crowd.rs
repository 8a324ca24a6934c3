//! Whether many other hosts are asking for neighbours too.
//!
//! By its delay alone, a queue that such a crowd has made looks like a stall of the SA, or like its work for something
//! else. Standing back cures only the first. But every ARP request is a broadcast, so a crowd can be heard: while a
//! host waits for an answer, it reads how many packets its kernel has taken in.

use std::collections::BTreeMap;
use std::time::Duration;

use tables::SaTiming;
use wire::Moment;

use super::interface::{ArpAction, Link, PacketCounts};
use super::state::ArpEngine;
use crate::judge::Evidence;
use crate::window::Window;

/// So many packets for each place in our window make a crowd. A turn of our own brings two or three.
const PACKETS_PER_TURN: u64 = 32;
/// A packet this often is a network's usual chatter, and too little to keep an SA busy.
const BACKGROUND_INTERVAL: Duration = Duration::from_millis(5);
/// A wait that is over sooner needs no explaining.
const FIRST_COUNT_AFTER: Duration = Duration::from_millis(20);
/// The second count is then in time for the shortest delay that brings a pause.
const COUNT_INTERVAL: Duration = Duration::from_millis(30);
/// This outlasts the longest pause, in which nothing is counted.
const MEMORY: Duration = Duration::from_secs(8);

/// The first counts of a wait that is still going on.
#[derive(Clone, Copy)]
pub(super) struct Listening {
    since: Moment,
    counts: PacketCounts,
    /// How many the window had room for.
    turns: u64,
}

pub(super) fn is_in_crowd(timing: &SaTiming, now: Moment) -> bool {
    timing.crowd_heard_at != Moment::PAST && now.since(timing.crowd_heard_at) < MEMORY
}

impl PacketCounts {
    /// Each count includes other things than a crowd's requests, so the one that grew less is nearer the truth.
    fn since(self, earlier: Self) -> u64 {
        self.arp_lookups.saturating_sub(earlier.arp_lookups).min(self.received.saturating_sub(earlier.received))
    }
}

impl<W: Ord + Copy, H: Copy> ArpEngine<W, H> {
    /// Asks for the counts that are due. Only pauses depend on them, and beside a service there are none.
    pub(super) fn listen(&mut self, evidence: &Evidence, now: Moment) {
        if now < self.next_count || evidence.live_service(now).is_some() {
            return;
        }
        let waits = self.waits().filter(|&(_, began)| now.since(began) >= FIRST_COUNT_AFTER);
        let links: BTreeMap<_, _> = waits.map(|(link, _)| (link.index, link)).collect();
        for link in links.into_values() {
            self.next_count = now + COUNT_INTERVAL;
            self.actions.push_back(ArpAction::CountPackets(link));
        }
    }

    /// Takes the counts, or `None` if the kernel would not give them. True if a crowd is now taken to be there, and was not.
    pub fn hear(&mut self, evidence: &Evidence, link: Link, counts: Option<PacketCounts>, now: Moment) -> bool {
        let window = evidence.arp_window(link.port, now);
        // IPv6 asks only the hosts that may have the address. To miss a crowd costs routes, and to imagine one only time.
        let counts = counts.filter(|_| !self.turns.keys().any(|(ip, _)| ip.is_ipv6()));
        if counts.is_some_and(|counts| !self.shows_crowd(window, link, counts, now)) {
            return false;
        }
        let is_new = !is_in_crowd(&window.traffic.timing(now), now);
        window.traffic.change_timing(now, |timing| {
            timing.crowd_heard_at = now;
            if is_new {
                // What pauses did not cure before, they may now. And the SA's rate is no longer all ours.
                (timing.slow_in_a_row, timing.capacity) = (0, 0);
            }
        });
        is_new
    }

    /// Only counts from within one wait are compared. Our own turns go round once in it, or else widen the window.
    fn shows_crowd(&mut self, window: Window, link: Link, counts: PacketCounts, now: Moment) -> bool {
        let turns = window.size(now).max(window.traffic.queries().in_flight()) as u64;
        let has_waited_since = |since| self.waits().any(|(on, began)| on == link && began < since);
        let Some(first) = self.listening.get(&link.index).filter(|first| has_waited_since(first.since)) else {
            self.listening.insert(link.index, Listening { since: now, counts, turns });
            return false;
        };
        let background = now.since(first.since).as_nanos() / BACKGROUND_INTERVAL.as_nanos();
        counts.since(first.counts) >= (PACKETS_PER_TURN * turns.max(first.turns)).max(background as u64)
    }

    /// Where and when each of our turns and tests began.
    fn waits(&self) -> impl Iterator<Item = (Link, Moment)> {
        let turns = self.turns.values().map(|turn| (turn.neighbour.link, turn.began));
        turns.chain(self.tests.iter().map(|test| (test.link, test.began)))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;
    use crate::arp::Neighbour;
    use crate::arp::rig::{Rig, neighbour};
    use crate::fixtures::{MS, gid};

    /// Whether a crowd has been heard after a turn has waited so long, while the counts grew by so much each millisecond.
    fn is_heard(mut rig: Rig, wait: u32, [arp_lookups, received]: [u64; 2]) -> bool {
        rig.packets_each_ms = PacketCounts { arp_lookups, received };
        rig.ask(1);
        rig.run_to(wait);
        is_in_crowd(&rig.timing(), rig.now)
    }

    #[test]
    fn a_crowd_is_heard_before_a_delay_would_bring_a_pause() {
        assert_eq!([45, 69].map(|wait| is_heard(Rig::new(), wait, [2, 2])), [false, true]);
    }

    #[test]
    fn other_traffic_on_the_link_is_no_crowd_nor_are_other_lookups() {
        assert_eq!([[0, 100], [100, 0]].map(|rates| is_heard(Rig::new(), 500, rates)), [false; 2]);
    }

    #[test]
    fn a_wide_window_takes_more_packets() {
        assert_eq!([2, 20].map(|rate| is_heard(Rig::new().warmed(10, 300), 100, [rate; 2])), [false, true]);
    }

    #[test]
    fn a_long_wait_does_not_add_up_chatter() {
        let heard = [150, 250].map(|packets| {
            let (mut rig, link) = (Rig::new(), neighbour(1).link);
            rig.ask(1);
            rig.run_to(1020);
            rig.engine.hear(
                &rig.host.evidence(),
                link,
                Some(PacketCounts { arp_lookups: packets, received: packets }),
                rig.now,
            )
        });
        assert_eq!(heard, [false, true]);
    }

    #[test]
    fn each_rail_is_listened_to() {
        let (mut rig, second) = (Rig::new(), Link { index: 2, port: gid(2), ..neighbour(1).link });
        rig.packets_each_ms = PacketCounts { arp_lookups: 2, received: 2 };
        rig.ask(1);
        rig.run_to(5);
        rig.ask_for(2, Neighbour { link: second, ..neighbour(2) });
        rig.run_to(100);
        assert!(is_in_crowd(&rig.host.evidence().arp_window(second.port, rig.now).traffic.timing(rig.now), rig.now));
    }

    #[test]
    fn nothing_is_counted_beside_a_service() {
        assert!(!is_heard(Rig::with_service(), 100, [100, 100]));
    }

    #[test]
    fn one_is_assumed_where_it_could_not_be_heard() {
        let mut rig = Rig::new();
        rig.ask_for(1, Neighbour { ip: Ipv6Addr::LOCALHOST.into(), ..neighbour(1) });
        rig.run_to(30);
        assert!(is_in_crowd(&rig.timing(), rig.now));

        let mut rig = Rig::new();
        assert!(rig.engine.hear(&rig.host.evidence(), neighbour(1).link, None, rig.now));
    }

    #[test]
    fn packets_between_waits_do_not_count() {
        let mut rig = Rig::new();
        rig.packets_each_ms = PacketCounts { arp_lookups: 100, received: 100 };
        for peer in 1..10 {
            rig.ask(peer);
            rig.run_to(40 * u32::from(peer));
            rig.answer(peer);
            rig.tests.clone().iter().enumerate().for_each(|(nth, _)| rig.answer_test(nth));
        }
        assert!(!is_in_crowd(&rig.timing(), rig.now));
    }

    #[test]
    fn a_crowd_is_remembered_through_the_longest_pause() {
        let rig = Rig::new().in_crowd();
        assert_eq!([7999, 8000].map(|ms| is_in_crowd(&rig.timing(), rig.now + ms * MS)), [true, false]);
    }
}
