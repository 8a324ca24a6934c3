//! Whether many other hosts are asking for neighbours too.
//!
//! By its delay alone, a queue that such a crowd has made looks like a stall of the SA, or like its work for something
//! else. Standing back cures only the first. But every ARP request is a broadcast, so a crowd can be heard: while a
//! host waits for an answer, it reads how many packets its kernel has taken in.

use std::time::Duration;

use tables::SaTiming;
use wire::Moment;

use super::interface::{ArpAction, Link, PacketCounts};
use super::state::ArpEngine;
use crate::judge::Evidence;
use crate::window::Window;

/// So many packets for each place in our window make a crowd. A turn of our own brings two or three.
const PACKETS_PER_TURN: u64 = 32;
/// A wait that is over sooner needs no explaining.
const FIRST_COUNT_AFTER: Duration = Duration::from_millis(20);
/// The second count is then in time for the shortest delay that brings a pause.
const COUNT_INTERVAL: Duration = Duration::from_millis(30);
/// This outlasts the longest pause, in which nothing is counted.
const MEMORY: Duration = Duration::from_secs(8);

/// The first counts of a wait that is still going on.
#[derive(Clone, Copy)]
pub(super) struct Listening {
    link: Link,
    since: Moment,
    counts: PacketCounts,
    /// How many more packets would be a crowd.
    enough: u64,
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
    /// Asks for the counts if they are due. Only pauses depend on them, and beside a service there are none.
    pub(super) fn listen(&mut self, evidence: &Evidence, now: Moment) {
        if now >= self.next_count
            && let Some((began, link)) = self.longest_wait()
            && now.since(began) >= FIRST_COUNT_AFTER
            && evidence.live_service(now).is_none()
        {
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
                // What pauses did not cure before, they may now.
                timing.slow_in_a_row = 0;
            }
        });
        is_new
    }

    /// Only counts from within one wait are compared, since our own turns go round only once in it.
    fn shows_crowd(&mut self, window: Window, link: Link, counts: PacketCounts, now: Moment) -> bool {
        let began = self.longest_wait().map_or(now, |(began, _)| began);
        if let Some(first) = self.listening.filter(|first| first.link == link && first.since > began) {
            return counts.since(first.counts) >= first.enough;
        }
        let turns = window.size(now).max(window.traffic.queries().in_flight());
        self.listening = Some(Listening { link, since: now, counts, enough: PACKETS_PER_TURN * turns as u64 });
        false
    }

    /// When the oldest of our turns and tests began, and on which link.
    fn longest_wait(&self) -> Option<(Moment, Link)> {
        let turns = self.turns.values().map(|turn| (turn.began, turn.neighbour.link));
        turns.chain(self.tests.iter().map(|test| (test.began, test.link))).min_by_key(|&(began, _)| began)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;
    use crate::arp::Neighbour;
    use crate::arp::rig::{Rig, neighbour};
    use crate::fixtures::MS;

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
