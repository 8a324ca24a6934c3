//! Asking the one port that the map names for an address, in place of a broadcast to every host.
//!
//! The kernel asks us first, and would broadcast only a second later. So whatever we cannot place, we broadcast for it.
//! The peer's own reply fills the neighbour table, so a wrong guess is only silence.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use wire::{Gid, Moment};

use crate::arp::Neighbour;
use crate::map::MapAddress;

/// What a loaded peer may take, beside its own query to the SA.
const PEERS_TIME: Duration = Duration::from_millis(100);
/// The kernel gives up on a neighbour within this.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// An ARP request to send: to this port, or else to all.
pub type ArpOrder = (Neighbour, Option<MapAddress>);

struct Asked {
    neighbour: Neighbour,
    guess: MapAddress,
    began: Moment,
    /// The earliest time at which the request can have left. `None` once it has been broadcast.
    left_at: Option<Moment>,
}

#[derive(Default)]
pub struct UnicastArp {
    asked: BTreeMap<(IpAddr, u32), Asked>,
    orders: VecDeque<ArpOrder>,
    /// When the oldest request began that has been answered since the last step.
    oldest_answered: Option<Moment>,
    next_step: Moment,
}

impl UnicastArp {
    pub fn solicit(&mut self, neighbour: Neighbour, guess: Option<MapAddress>, now: Moment) {
        if let Some(guess) = guess {
            self.next_step = self.due_at().min(now + PEERS_TIME);
            self.asked.insert(
                (neighbour.ip, neighbour.link.index),
                Asked { neighbour, guess, began: now, left_at: Some(now) },
            );
        }
        self.orders.push_back((neighbour, guess));
    }

    /// The kernel has learned where an address is. True if we had guessed otherwise.
    pub fn learn(&mut self, link: u32, found: MapAddress) -> bool {
        let Some(asked) = self.asked.remove(&(found.ip, link)) else { return false };
        self.oldest_answered = Some(self.oldest_answered.map_or(asked.began, |oldest| oldest.min(asked.began)));
        asked.guess != found
    }

    pub fn next_order(&mut self) -> Option<ArpOrder> {
        self.orders.pop_front()
    }

    /// Whether a port that was asked may yet answer.
    pub fn awaits_answers(&self) -> bool {
        self.asked.values().any(|asked| asked.left_at.is_some())
    }

    pub fn due_at(&self) -> Moment {
        if self.asked.is_empty() { Moment::NEVER } else { self.next_step }
    }

    /// Broadcasts for the ports that have stayed silent. A request cannot leave while IPoIB `awaits_path` to its port.
    /// Nor is it late while answers to earlier ones still come, as when this host is slow to take a job's.
    pub fn step(&mut self, sa_reply: Duration, awaits_path: impl Fn(Gid) -> bool, now: Moment) {
        let oldest_answered = self.oldest_answered.take().unwrap_or(Moment::NEVER);
        for asked in self.asked.values_mut() {
            match asked.left_at {
                Some(_) if asked.began >= oldest_answered || awaits_path(asked.guess.gid) => asked.left_at = Some(now),
                Some(left_at) if now >= left_at + PEERS_TIME + 3 * sa_reply => {
                    asked.left_at = None;
                    self.orders.push_back((asked.neighbour, None));
                }
                _ => {}
            }
        }
        self.asked.retain(|_, asked| now < asked.began + LONGEST_WAIT);
        self.next_step = now + PEERS_TIME / 4;
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use wire::PKey;

    use super::*;
    use crate::arp::Link;
    use crate::fixtures::{MS, START, gid};

    fn guess() -> MapAddress {
        MapAddress { ip: Ipv4Addr::new(192, 0, 2, 9).into(), gid: gid(9), queue_pair: 2 }
    }

    fn asking(guess: Option<MapAddress>) -> UnicastArp {
        let mut arp = UnicastArp::default();
        let neighbour = Neighbour { ip: self::guess().ip, link: Link { index: 1, port: gid(1), pkey: PKey::DEFAULT } };
        arp.solicit(neighbour, guess, START);
        assert_eq!((arp.next_order(), arp.next_order()), (Some((neighbour, guess)), None));
        arp
    }

    /// In milliseconds, if IPoIB has its path at `path_at`.
    fn broadcasts(mut arp: UnicastArp, sa_reply: u32, path_at: u32) -> Vec<u128> {
        let mut times = Vec::new();
        while arp.due_at() != Moment::NEVER {
            let now = arp.due_at();
            arp.step(sa_reply * MS, |_| now < START + path_at * MS, now);
            times.extend(arp.next_order().map(|_| now.since(START).as_millis()));
        }
        times
    }

    #[test]
    fn silence_leads_to_one_broadcast_once_the_peer_has_had_its_time() {
        assert_eq!(broadcasts(asking(Some(guess())), 0, 0), [100]);
        assert_eq!(broadcasts(asking(Some(guess())), 200, 410), [1100]);
        assert_eq!(broadcasts(asking(None), 0, 0), []);
    }

    #[test]
    fn only_an_answer_to_an_earlier_request_gives_more_time() {
        for (other_began, broadcast_at) in [(START - MS, 200), (START + MS, 100)] {
            let mut arp = asking(Some(guess()));
            let other = MapAddress { ip: Ipv4Addr::new(192, 0, 2, 10).into(), ..guess() };
            let link = Link { index: 1, port: gid(1), pkey: PKey::DEFAULT };
            arp.solicit(Neighbour { ip: other.ip, link }, Some(other), other_began);
            (arp.orders, arp.next_step) = (VecDeque::new(), START + PEERS_TIME);
            arp.learn(1, other);
            assert_eq!(broadcasts(arp, 0, 0), [broadcast_at]);
        }
    }

    #[test]
    fn an_answer_ends_it_and_shows_whether_the_guess_was_wrong() {
        for (found, is_wrong) in [(guess(), false), (MapAddress { queue_pair: 3, ..guess() }, true)] {
            let mut arp = asking(Some(guess()));
            assert_eq!((arp.learn(1, found), arp.due_at()), (is_wrong, Moment::NEVER));
        }
    }
}
