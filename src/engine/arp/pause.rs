//! How long to wait between turns, where even one at a time is too many.
//!
//! With one query from each of 10,000 hosts, the SA's queue is 200 ms long. That does our own queries no harm, but
//! IPoIB then sends each of its own twice, which makes the queue longer still. So a host leaves a pause after each
//! turn, and lengthens it until the SA answers well before IPoIB resends. The constants were tuned in the simulator.
//!
//! A host that hears no crowd can cure only the queue that it has made itself. Its pauses are short, and do not add up.

use std::time::Duration;

use tables::{PortTraffic, SaTiming, hash};
use wire::{Gid, Moment};

use super::crowd::is_in_crowd;
use crate::judge::Evidence;
use crate::window::{PROMPT_REPLY, Window};

pub(super) const IPOIB_RESEND: Duration = Duration::from_millis(100);
/// Pauses begin at this delay, which is safely less.
pub(super) const BEARABLE_DELAY: Duration = Duration::from_millis(70);
/// They then keep it to this, since hosts that are in a pause hear of a longer queue only late.
const TARGET_DELAY: Duration = Duration::from_millis(45);
/// No crowd that pauses can help needs more than this once the queue is short again. Longer ones are for draining it.
const LONGEST_STEADY_PAUSE: Duration = Duration::from_millis(800);
/// A crowd's pauses shorten the queue within a few rounds. Delay that outlasts so many is not ours to cure, so only the
/// window follows it.
const MOST_SLOW_IN_A_ROW: u64 = 10;

/// One measure of how long the SA takes.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub took: Duration,
    pub in_flight: usize,
    /// Otherwise it is a peer's answer.
    pub is_test: bool,
}

impl Sample {
    /// There is one such in each round.
    fn is_lone(self) -> bool {
        self.in_flight == 1 || self.is_test
    }

    /// How many turns would have met a bearable delay.
    fn fitting(self, least: Duration) -> usize {
        (self.in_flight as u128 * bearable(least).as_nanos() / self.took.as_nanos().max(1)) as usize
    }
}

/// The longest delay that calls for no pause, if `least` is the shortest that the SA has had.
pub(super) fn bearable(least: Duration) -> Duration {
    BEARABLE_DELAY.max(somewhat_over(least))
}

fn somewhat_over(least: Duration) -> Duration {
    least + least / 4 + 2 * PROMPT_REPLY
}

/// An SA that is merely slow takes the same time over each query. A crowd's queue grows or shrinks.
fn is_steady(took: Duration, least: Duration) -> bool {
    took.abs_diff(least) <= least / 32 + PROMPT_REPLY / 2
}

/// When the port's next turn may begin. Each pause is from half to one and a half times the usual, so that hosts that
/// began together do not stay together.
pub(super) fn ends_at(evidence: &Evidence, port: Gid, now: Moment) -> Moment {
    let timing = evidence.arp_window(port, now).traffic.timing(now);
    if timing.pause.is_zero() {
        return Moment::PAST;
    }
    // The query for the last neighbour's path is behind IPoIB's copies, so its reply shows that they are gone.
    let awaits_path =
        |paths: PortTraffic| paths.queries().in_flight() != 0 && paths.timing(now).last_answered < timing.heard_at;
    if evidence.own.existing_traffic(port).is_some_and(awaits_path) {
        return timing.heard_at + 2 * SaTiming::LONGEST_PAUSE;
    }
    let share = 128 + (hash(&[port.guid(), timing.heard_at.0]) % 256) as u32;
    timing.heard_at + (timing.pause * share / 256).max(PROMPT_REPLY)
}

pub(super) fn on_sample(window: Window, sample: Sample, now: Moment) {
    let took = sample.took;
    window.traffic.change_timing(now, |timing| {
        let was_pausing = !timing.pause.is_zero();
        // The peer may have had the path, and not have asked the SA. Or else the SA is quick again, and may need pauses later.
        if took < PROMPT_REPLY && !sample.is_test && !was_pausing {
            timing.slow_in_a_row = timing.slow_in_a_row.min(MOST_SLOW_IN_A_ROW);
            return;
        }
        timing.slow_in_a_row = slow_rounds(timing, sample);
        if is_put_up_with(timing) {
            (timing.least, timing.pause) = (timing.quickest, Duration::ZERO);
            return;
        }
        if is_slow_and_unsteady(timing, took) {
            timing.window = timing.window.min(sample.in_flight.saturating_sub(1)).max(1);
        }
        if (was_pausing || took >= PROMPT_REPLY) && (timing.least.is_zero() || took < timing.least) {
            timing.least = took;
        }
        timing.pause = pause_after(timing, sample, is_in_crowd(timing, now)).min(SaTiming::LONGEST_PAUSE);
        if was_pausing || !timing.pause.is_zero() {
            timing.window = 1;
        } else if took > bearable(timing.least) {
            timing.window = timing.window.min(sample.fitting(timing.least)).max(1);
        }
    });
}

pub(super) fn end(window: Window, now: Moment) {
    window.traffic.change_timing(now, |timing| timing.pause = Duration::ZERO);
}

/// Whether these rules keep the window from growing, after an answer that took so long.
pub(super) fn holds_back(timing: &SaTiming, took: Duration) -> bool {
    !timing.pause.is_zero() || took >= PROMPT_REPLY && is_slow_and_unsteady(timing, took)
}

pub(super) fn is_put_up_with(timing: &SaTiming) -> bool {
    timing.slow_in_a_row > MOST_SLOW_IN_A_ROW
}

/// How many rounds have made us hold back since the last sign that this helps.
fn slow_rounds(timing: &SaTiming, sample: Sample) -> u64 {
    let (&SaTiming { least, pause, .. }, took) = (timing, sample.took);
    let is_draining = !is_put_up_with(timing) && took + took / 4 < least;
    if took <= TARGET_DELAY || is_draining || !pause.is_zero() && is_steady(took, least) {
        0
    } else {
        timing.slow_in_a_row + u64::from(sample.is_lone() && took > BEARABLE_DELAY && !is_steady(took, least))
    }
}

/// Where the SA has never been quick, each turn brings resends, and the least delay may itself be the queue of a crowd that
/// started earlier. So the window grows only while the delay is steady.
fn is_slow_and_unsteady(timing: &SaTiming, took: Duration) -> bool {
    timing.least > BEARABLE_DELAY && !is_steady(took, timing.least)
}

fn pause_after(timing: &SaTiming, sample: Sample, is_in_crowd: bool) -> Duration {
    let (&SaTiming { pause, least, .. }, took) = (timing, sample.took);
    if is_in_crowd && took > bearable(least).max(IPOIB_RESEND) {
        // Once IPoIB resends, the queue feeds itself. All hosts see that, and stand back until it has drained. It may
        // hold a query of each host's, and each neighbour is to cost two and their resends.
        (6 * took).max(if sample.is_lone() { 2 * pause } else { pause })
    } else if !pause.is_zero() && !sample.is_lone() {
        // Turns go one at a time in a pause, so this one began before it, and says nothing of its effect.
        pause
    } else if is_in_crowd && !pause.is_zero() {
        adjusted(pause, took, TARGET_DELAY.max(somewhat_over(least)))
    } else if sample.fitting(least) == 0 {
        (took - bearable(least)) / 2
    } else {
        // The host's own queue has drained. What is left of the pause keeps the window shut for a few more turns.
        pause.min(PROMPT_REPLY).saturating_sub(bearable(least).saturating_sub(took) / 16)
    }
}

/// A crowd's pause, moved towards the one that gives a delay of `target`.
fn adjusted(pause: Duration, took: Duration, target: Duration) -> Duration {
    let Some(room) = target.checked_sub(took) else {
        // Short pauses mean a small crowd, in which IPoIB's resends cannot run away.
        let gain = pause.div_duration_f64(4 * IPOIB_RESEND).min(1.0);
        return pause + (took - target).mul_f64(gain).min(pause) + PROMPT_REPLY / 10;
    };
    // A crowd that pauses sees the queue empty. An SA that is slow even then is slow for another reason.
    if target > IPOIB_RESEND + 2 * PROMPT_REPLY {
        return pause.saturating_sub(pause / 2 + room);
    }
    let pause = pause.min(LONGEST_STEADY_PAUSE);
    pause.saturating_sub(pause.mul_f64(room.div_duration_f64(target) / 4.0) + room / 8)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arp::rig::Rig;
    use crate::fixtures::{MS, START, gid};

    /// The pause in milliseconds after each of these lone samples, in which a negative time is a test's.
    fn pauses<const N: usize>(rig: &Rig, samples: [i32; N]) -> [u128; N] {
        samples.map(|ms| {
            on_sample(rig.window(), Sample { took: ms.unsigned_abs() * MS, in_flight: 1, is_test: ms < 0 }, START);
            rig.timing().pause.as_millis()
        })
    }

    /// The window after a sample among so many turns.
    fn window_after(rig: &Rig, ms: u32, in_flight: usize) -> usize {
        on_sample(rig.window(), Sample { took: ms * MS, in_flight, is_test: false }, START);
        rig.timing().window
    }

    #[test]
    fn an_sa_that_is_steadily_slow_needs_none() {
        assert_eq!(pauses(&Rig::new(), [600, -600, 700, 1]), [0; 4]);
    }

    #[test]
    fn a_crowds_queue_brings_a_long_one_which_doubles_until_the_queue_has_drained() {
        assert_eq!(pauses(&Rig::new().in_crowd(), [20, -200, 200, 45, 5]), [0, 1200, 2000, 800, 617]);
    }

    #[test]
    fn a_slight_queue_brings_a_short_one_which_soon_ends() {
        assert_eq!(pauses(&Rig::new().in_crowd(), [20, 90, 5, 5]), [0, 10, 2, 0]);
    }

    #[test]
    fn with_no_crowd_it_follows_the_last_delay_alone_and_ends_soon_after_a_stall() {
        assert_eq!(pauses(&Rig::new(), [20, -900, 200, 200, 20, 20, 20, 20]), [0, 415, 65, 65, 6, 3, 0, 0]);
    }

    #[test]
    fn late_answers_to_turns_from_before_it_do_not_lengthen_it() {
        let rig = Rig::new();
        assert_eq!(pauses(&rig, [20, 230]), [0, 80]);
        window_after(&rig, 230, 70);
        assert_eq!(rig.timing().pause, 80 * MS);
    }

    #[test]
    fn a_latecomers_window_shrinks_unless_the_delay_is_steady() {
        let windows = [1, 280, 300, 310, 330].map(|ms| window_after(&Rig::new().warmed(4, 300), ms, 4));
        assert_eq!(windows, [4, 3, 4, 4, 3]);
    }

    #[test]
    fn and_it_stands_back_as_soon_as_the_delay_grows() {
        let rig = Rig::new().warmed(4, 300).in_crowd();
        assert_eq!((window_after(&rig, 400, 4), rig.timing().pause), (1, 2000 * MS));
    }

    #[test]
    fn delay_that_pauses_do_not_cure_is_put_up_with_until_the_sa_is_quick_again() {
        let rig = Rig::new().warmed(1, 20).in_crowd();
        assert_eq!(pauses(&rig, [300; 12])[9..], [2000, 0, 0]);
        assert_eq!(pauses(&rig, [20, -200]), [0, 1200]);
    }

    #[test]
    fn a_steadily_slow_sa_still_gets_one_when_a_crowd_comes() {
        let rig = Rig::new();
        pauses(&rig, [100; 20]);
        assert_eq!(pauses(&rig.in_crowd(), [300]), [1800]);
    }

    #[test]
    fn one_ends_though_the_delay_stays_just_bearable() {
        let rig = Rig::new();
        assert_eq!((pauses(&rig, [20, 90]), pauses(&rig, [60; 20])[19]), ([0, 10], 0));
    }

    #[test]
    fn but_not_while_the_queue_is_draining() {
        let rig = Rig::new().warmed(1, 300).in_crowd();
        pauses(&rig, [400; 9]);
        assert!(pauses(&rig, [200, 400, 400, 400]).iter().all(|&pause| pause != 0));
    }

    #[test]
    fn the_next_turn_waits_for_the_last_neighbours_path() {
        let rig = Rig::new().warmed(1, 20).in_crowd();
        pauses(&rig, [-200]);
        let wait = || ends_at(&rig.host.evidence(), gid(1), START).since(START).as_millis();
        assert!((600..1800).contains(&wait()));
        let (paths, later) = (rig.host.evidence().window(gid(1), START), START + MS);
        paths.traffic.queries().claim(1, 1, START);
        paths.on_reply(START - MS, true, START);
        assert_eq!(wait(), 4000);
        paths.on_reply(later, true, later);
        assert!(wait() < 1800);
    }
}
