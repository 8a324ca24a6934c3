//! How many turns a slow SA can take, by the gap between its replies to two queries that leave together.
//!
//! An SA may be slow because it answers few queries a second, and then our turns soon make a queue. Or it may answer
//! many, but late, because of other work. Its delay then varies for reasons that are not ours, and says little about
//! our window. The gap tells the two apart. It is no guide in a crowd, where each host would take the whole rate for its own.

use std::time::Duration;

use tables::SaTiming;
use wire::{Endpoints, Gid, Moment};

use super::answers::IPOIB_TIMEOUT;
use super::crowd::is_in_crowd;
use super::interface::ArpAction;
use super::pause::{BEARABLE_DELAY, IPOIB_RESEND, Sample};
use super::state::ArpEngine;
use crate::judge::Evidence;
use crate::routes::TransactionId;
use crate::window::{LARGEST, Window};

/// A turn costs the SA one query each time that IPoIB resends, and one for our path. Allowing it one this often leaves room.
const QUERY_INTERVAL: Duration = Duration::from_millis(40);
/// With room for fewer turns, an SA's delay is mostly that of our own queries.
const FEWEST: usize = 5;

/// A test of the SA, and a second query straight behind it.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    port: Gid,
    first: TransactionId,
    second: TransactionId,
    first_answered_at: Option<Moment>,
}

/// Whether the SA is slow, and a pair could say why. A service would answer both from its table.
pub(super) fn wants_pair(evidence: &Evidence, port: Gid, now: Moment) -> bool {
    let timing = evidence.arp_window(port, now).traffic.timing(now);
    let is_unexplained = timing.capacity == 0 && timing.recent > BEARABLE_DELAY && !is_in_crowd(&timing, now);
    is_unexplained && evidence.live_service(now).is_none()
}

/// A gap can look too short, and an SA can change. So a delay far beyond the usual calls for a new measure, as does
/// one at which peers cannot answer.
pub(super) fn forget_if_in_doubt(window: Window, sample: Sample, now: Moment) {
    window.traffic.change_timing(now, |timing| {
        if timing.capacity >= FEWEST && sample.took > IPOIB_TIMEOUT.0.min(3 * timing.least + IPOIB_RESEND) {
            timing.capacity = 0;
        }
    });
}

/// Whether the SA is known to have had room for the turns of this sample, so that its delay is not theirs.
pub(super) fn had_room(timing: &SaTiming, sample: Sample, now: Moment) -> bool {
    timing.capacity >= FEWEST && sample.in_flight < timing.capacity.min(LARGEST) && !is_in_crowd(timing, now)
}

impl<W: Ord + Copy, H: Copy> ArpEngine<W, H> {
    /// Call as soon as the test `first` has been sent.
    pub(super) fn pair_if_of_use(&mut self, evidence: &Evidence, first: TransactionId, ends: Endpoints, now: Moment) {
        if wants_pair(evidence, ends.sgid, now) {
            self.cancel_pair();
            self.count += 1;
            let second = TransactionId(self.count);
            self.pair = Some(Pair { port: ends.sgid, first, second, first_answered_at: None });
            self.actions.push_back(ArpAction::TestSa(second, ends));
        }
    }

    /// Takes the reply to any of our queries.
    pub(super) fn time_pair(&mut self, evidence: &Evidence, id: TransactionId, now: Moment) {
        // A process that runs late cannot tell how far apart the replies came.
        let is_in_time = now <= self.late_after(Moment::PAST);
        if let Some(pair) = self.pair.as_mut().filter(|pair| pair.first == id) {
            pair.first_answered_at = is_in_time.then_some(now);
        } else if let Some(pair) = self.pair.take_if(|pair| pair.second == id)
            && let Some(first) = pair.first_answered_at.filter(|_| is_in_time)
        {
            let turns = QUERY_INTERVAL.as_nanos() / now.since(first).as_nanos().max(1);
            let traffic = evidence.arp_window(pair.port, now).traffic;
            traffic.change_timing(now, |timing| timing.capacity = turns.clamp(1, LARGEST as u128) as usize);
        }
    }

    /// Gives up on a pair that has lost either query.
    pub(super) fn expire_pair(&mut self, now: Moment) {
        let is_live = |pair: Pair| match pair.first_answered_at {
            Some(at) => now.since(at) < IPOIB_TIMEOUT.0,
            None => self.tests.iter().any(|test| test.id == pair.first),
        };
        if !self.pair.is_some_and(is_live) {
            self.cancel_pair();
        }
    }

    pub(super) fn cancel_pair(&mut self) {
        self.actions.extend(self.pair.take().map(|pair| ArpAction::Cancel(pair.second)));
    }
}

#[cfg(test)]
mod tests {
    use crate::arp::ArpAction;
    use crate::arp::rig::Rig;
    use crate::fixtures::{MS, START};

    /// A first answer has just taken 300 ms. Returns the rig, and the place of the test that this has brought.
    fn after_a_slow_answer(mut rig: Rig) -> (Rig, usize) {
        rig.ask_all(1..100);
        rig.run_to(300);
        let first = rig.tests.len();
        rig.answer(rig.solicited[0]);
        (rig, first)
    }

    fn measured(gap: u32) -> Rig {
        let (mut rig, first) = after_a_slow_answer(Rig::new());
        rig.run_to(600);
        rig.answer_test(first);
        rig.run_to(600 + gap);
        rig.answer_test(first + 1);
        rig
    }

    #[test]
    fn the_gap_between_two_replies_gives_the_turns_that_fit() {
        assert_eq!([0, 1, 5, 20, 80].map(|gap| measured(gap).timing().capacity), [112, 40, 8, 2, 1]);
    }

    #[test]
    fn a_later_answer_brings_a_pair_if_its_time_holds_the_window_back() {
        let sent = [300, 330].map(|ms| {
            let mut rig = Rig::new().warmed(4, 300);
            rig.ask_all(10..30);
            rig.run_to(ms);
            rig.answer(13);
            rig.tests.len()
        });
        assert_eq!(sent, [0, 2]);
    }

    #[test]
    fn no_pair_is_sent_in_a_crowd() {
        let sent =
            [Rig::new(), Rig::new().in_crowd()].map(after_a_slow_answer).map(|(rig, first)| rig.tests.len() - first);
        assert_eq!(sent, [2, 1]);
    }

    #[test]
    fn replies_that_were_read_late_give_no_measure_nor_does_one_alone() {
        let (mut rig, first) = after_a_slow_answer(Rig::new());
        rig.now = START + 600 * MS;
        rig.answer_test(first);
        rig.answer_test(first + 1);
        assert_eq!(rig.timing().capacity, 0);

        let (mut rig, first) = after_a_slow_answer(Rig::new());
        rig.run_to(600);
        rig.answer_test(first + 1);
        assert_eq!(rig.timing().capacity, 0);
    }

    #[test]
    fn a_second_query_that_is_lost_is_cancelled() {
        let (mut rig, first) = after_a_slow_answer(Rig::new());
        rig.run_to(600);
        rig.answer_test(first);
        rig.engine.expire_pair(START + 1599 * MS);
        assert_eq!(rig.engine.next_action(), None);
        rig.engine.expire_pair(START + 1600 * MS);
        assert_eq!(rig.engine.next_action(), Some(ArpAction::Cancel(rig.tests[first + 1].1)));
    }

    /// Whether the window has grown and whether there is a pause, once the next turn has been answered after so long.
    fn after_answer(mut rig: Rig, took: u32) -> (bool, bool) {
        let size = rig.timing().window;
        rig.sample(took, 1);
        (rig.timing().window > size, !rig.timing().pause.is_zero())
    }

    #[test]
    fn delay_holds_back_only_turns_that_may_have_caused_it() {
        let rigs = [measured(1), measured(10), measured(1).in_crowd()];
        assert_eq!(rigs.map(|rig| after_answer(rig, 450)), [(true, false), (false, true), (false, true)]);
    }

    #[test]
    fn but_one_far_beyond_the_usual_or_too_long_for_ipoib_is_believed() {
        let keeps_capacity = |(least, took)| {
            let mut rig = Rig::new().warmed(1, least);
            rig.window().traffic.change_timing(rig.now, |timing| timing.capacity = 100);
            rig.sample(took, 1);
            rig.timing().capacity != 0
        };
        assert_eq!([(100, 400), (100, 401), (600, 1000), (600, 1001)].map(keeps_capacity), [true, false, true, false]);
    }
}
