//! Telling an SA that has stalled for a moment from one that a crowd has found.
//!
//! Both bring a long pause, which takes seconds to wear off. But a crowd keeps the queue long for as long as each
//! host has a query in it. So a host that begins such a pause tests the SA again at once, and ends the pause if the
//! answer is quick.

use std::time::Duration;

use wire::Moment;

use super::answers::take_sample;
use super::interface::Link;
use super::pause::{BEARABLE_DELAY, Sample, is_steady};
use super::state::ArpEngine;
use super::turns::UNPROVEN_WINDOW;
use crate::judge::Evidence;
use crate::window::PROMPT_REPLY;

/// So many slow tests show a crowd. With four, 10,000 simulated hosts flood the SA.
const TESTS: u32 = 2;
/// A shorter pause wears off within a quarter of a second.
const LONG_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default)]
pub(super) struct StallCheck {
    tests_left: u32,
    /// When this process last found that the port had no pause.
    paused_at: Moment,
    /// Whether it had so many turns then that the queue may have been of its own making.
    was_wide: bool,
    /// Only a test that leaves at about this time counts. A later one would meet a crowd that is pausing.
    test_at: Moment,
    /// What the pause was then, and the delay that had just been measured.
    pause: Duration,
    delay: Duration,
}

impl<W: Ord + Copy, H: Copy> ArpEngine<W, H> {
    /// Takes a sample of a turn or test that began at `began`, and checks any long pause that it brings.
    pub(super) fn take_checked_sample(
        &mut self,
        evidence: &Evidence,
        link: Link,
        sample: Sample,
        began: Moment,
        now: Moment,
    ) {
        let (window, check) = (evidence.arp_window(link.port, now), self.stall_checks.entry(link.port).or_default());
        if window.traffic.timing(now).pause.is_zero() {
            let was_wide = sample.in_flight > UNPROVEN_WINDOW;
            *check = StallCheck { tests_left: TESTS, paused_at: now, was_wide, ..StallCheck::default() };
        }
        if sample.is_test && (check.test_at..check.test_at + PROMPT_REPLY).contains(&began) {
            // In a crowd these tests make their own queue, which is no reason for a longer pause.
            window.traffic.change_timing(now, |timing| {
                timing.note_delay(sample.took);
                if check.shows_stall(sample.took, timing.least) {
                    (timing.pause, timing.slow_in_a_row) = Default::default();
                }
            });
        } else {
            take_sample(evidence, window, sample, now);
            if began > check.paused_at {
                // In a crowd that is pausing, the queue is short for a host that tests it alone.
                check.tests_left = 0;
            }
        }
        let pause = window.traffic.timing(now).pause;
        // A test that is out already is let finish, and ours follows it.
        let is_testing = self.tests.iter().any(|test| test.link.port == link.port);
        if pause >= LONG_PAUSE && check.tests_left != 0 && !is_testing {
            *check = StallCheck { tests_left: check.tests_left - 1, test_at: now, pause, delay: sample.took, ..*check };
            self.in_doubt.push(link);
        }
    }
}

impl StallCheck {
    /// Takes the time of one of its tests.
    fn shows_stall(&mut self, took: Duration, least: Duration) -> bool {
        // A queue that is draining this fast holds our peers' resends from during the stall.
        if took < self.delay / 2 {
            self.tests_left = self.tests_left.max(1);
        }
        took <= BEARABLE_DELAY.min(self.pause / 4) || self.was_wide && is_steady(took, least)
    }
}

#[cfg(test)]
mod tests {
    use crate::arp::rig::Rig;
    use crate::fixtures::MS;

    /// Whether the pause stands that a first test brings on. The next tests take these times, and no more follow.
    fn stands(mut rig: Rig, first: u32, times: &[u32]) -> bool {
        rig.ask_all(10..20);
        // The first leaves when the turns have taken twice the usual time.
        let mut now = 2 * rig.timing().recent.as_millis() as u32 + first;
        rig.run_to(now);
        rig.answer_test(0);
        let pause = rig.timing().pause;
        for took in times {
            assert_eq!((rig.timing().pause, rig.test_times().pop()), (pause, Some(now)));
            let test = rig.tests.len() - 1;
            now += took;
            rig.run_to(now);
            rig.answer_test(test);
        }
        assert!(rig.test_times().pop() < Some(now));
        !rig.timing().pause.is_zero()
    }

    #[test]
    fn a_long_pause_stands_only_if_two_more_tests_are_slow_too() {
        let results = [&[20][..], &[150, 20], &[150, 150]].map(|times| stands(Rig::new().warmed(1, 20), 200, times));
        assert_eq!(results, [false, false, true]);
    }

    #[test]
    fn another_process_does_not_check_a_pause_that_stands() {
        let mut second = Rig::new().warmed(1, 20);
        second.ask(9);
        second.run_to(20);
        second.answer(9);
        second.run_to(30);
        second.ask_all(10..20);
        second.window().traffic.change_timing(second.now, |timing| timing.pause = 800 * MS);
        second.run_to(400);
        let tests = second.tests.len();
        second.answer_test(0);
        second.run_to(410);
        assert_eq!(second.tests.len(), tests);
    }

    #[test]
    fn tests_go_on_while_each_takes_under_half_the_time_of_the_last() {
        let results =
            [&[500, 200, 20][..], &[500, 200, 150]].map(|times| stands(Rig::new().warmed(1, 20), 1050, times));
        assert_eq!(results, [false, true]);
    }

    #[test]
    fn a_slow_sas_usual_time_ends_the_pause_only_after_a_wide_window() {
        assert!(!stands(Rig::new().warmed(8, 300), 500, &[300]));
        assert!(stands(Rig::new().warmed(1, 300), 500, &[300, 300]));
    }
}
