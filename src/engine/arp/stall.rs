//! Telling an SA that has stalled for a moment from one that a crowd has found.
//!
//! Both bring a long pause, which takes many seconds to wear off. But a crowd keeps the queue long for as long as each
//! host has a query in it. So a host that begins such a pause tests the SA again at once, and ends the pause if the
//! answer is quick.

use std::time::Duration;

use wire::Moment;

use super::answers::take_sample;
use super::interface::Link;
use super::pause::{BEARABLE_DELAY, IPOIB_RESEND, Sample};
use super::state::ArpEngine;
use crate::judge::Evidence;
use crate::window::PROMPT_REPLY;

/// The first may wait behind our own resends from during the stall. With four, 10,000 simulated hosts flood the SA.
const TESTS: u32 = 2;
const LONG_PAUSE: Duration = IPOIB_RESEND.saturating_mul(3);

#[derive(Clone, Copy, Default)]
pub(super) struct StallCheck {
    tests_left: u32,
    /// Only a test that leaves at about this time counts. A later one would meet a crowd that is pausing.
    test_at: Moment,
    /// What the pause was then.
    pause: Duration,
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
        let (window, check) = (evidence.arp_window(link.port, now), &mut self.stall_check);
        // In a crowd that is pausing, the queue is short for a host that tests it alone.
        if window.traffic.timing(now).pause.is_zero() {
            check.tests_left = TESTS;
        }
        take_sample(evidence, window, sample, now);
        if sample.is_test && (check.test_at..check.test_at + PROMPT_REPLY).contains(&began) {
            // In a crowd these tests make their own queue, which is no reason for a longer pause.
            let longest = if sample.took <= BEARABLE_DELAY { Duration::ZERO } else { check.pause };
            window.traffic.change_timing(now, |timing| timing.pause = timing.pause.min(longest));
        }
        let pause = window.traffic.timing(now).pause;
        // A test that is out already is let finish, and ours follows it.
        let is_testing = self.tests.iter().any(|test| test.link.port == link.port);
        if pause < LONG_PAUSE {
            check.tests_left = 0;
        } else if check.tests_left != 0 && !is_testing {
            *check = StallCheck { tests_left: check.tests_left - 1, test_at: now, pause };
            self.in_doubt.push(link);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::arp::rig::Rig;

    #[test]
    fn a_long_pause_stands_only_if_two_more_tests_are_slow_too() {
        for (times, stands) in [(&[20][..], false), (&[150, 20], false), (&[150, 150], true)] {
            let (mut rig, mut now) = (Rig::new().warmed(1, 20), 240);
            rig.ask_all(10..20);
            rig.run_to(now);
            rig.answer_test(0);
            assert_eq!(rig.timing().pause.as_millis(), 600);
            for took in times {
                assert_eq!(rig.test_times().pop(), Some(now));
                let test = rig.tests.len() - 1;
                now += took;
                rig.run_to(now);
                rig.answer_test(test);
            }
            assert_eq!(rig.timing().pause.as_millis(), if stands { 600 } else { 0 });
            assert!(rig.test_times().pop() < Some(now));
        }
    }
}
