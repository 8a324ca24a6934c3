//! How long to wait between turns, where even one at a time is too many.
//!
//! With one query from each of 10,000 hosts, the SA's queue is 200 ms long. That does our own queries no harm, but
//! IPoIB then sends each of its own twice, which makes the queue longer still. So a host leaves a pause after each
//! turn, and lengthens it until the SA answers well before IPoIB resends. The constants were tuned in the simulator.

use std::time::Duration;

use tables::{PortTraffic, SaTiming, hash};
use wire::{Gid, Moment};

use crate::judge::Evidence;
use crate::window::{PROMPT_REPLY, Window};

pub(super) const IPOIB_RESEND: Duration = Duration::from_millis(100);
/// Pauses begin at this delay, which is safely less.
pub(super) const BEARABLE_DELAY: Duration = Duration::from_millis(70);
/// They then keep it to this, since hosts that are in a pause hear of a longer queue only late.
const TARGET_DELAY: Duration = Duration::from_millis(45);
/// An empty queue shortens a pause by the share that it is of this. So a long pause soon ends, and a crowd comes up
/// to the SA's limit slowly.
const SHORTENING_SCALE: Duration = Duration::from_secs(14);
/// A crowd's pauses shorten the queue within a few turns. Delay that outlasts so many is not ours to cure.
const MOST_SLOW_IN_A_ROW: u64 = 8;

/// One measure of how long the SA takes.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub took: Duration,
    pub in_flight: usize,
    /// Otherwise it is a peer's answer.
    pub is_test: bool,
}

/// The longest delay that calls for no pause, if `least` is the shortest that the SA has had.
pub(super) fn bearable(least: Duration) -> Duration {
    BEARABLE_DELAY.max(somewhat_over(least))
}

fn somewhat_over(least: Duration) -> Duration {
    least + least / 4 + 2 * PROMPT_REPLY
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
        |paths: PortTraffic| paths.queries().in_flight() != 0 && paths.timing(now).heard_at <= timing.heard_at;
    if evidence.own.existing_traffic(port).is_some_and(awaits_path) {
        return timing.heard_at + 2 * SaTiming::LONGEST_PAUSE;
    }
    let share = 128 + (hash(&[port.guid(), timing.heard_at.0]) % 256) as u32;
    timing.heard_at + (timing.pause * share / 256).max(PROMPT_REPLY)
}

pub(super) fn on_sample(window: Window, sample: Sample, now: Moment) {
    let Sample { took, in_flight, is_test } = sample;
    window.traffic.change_timing(now, |timing| {
        if timing.slow_in_a_row >= MOST_SLOW_IN_A_ROW {
            (timing.least, timing.pause) = (Duration::ZERO, Duration::ZERO);
        }
        let was_pausing = !timing.pause.is_zero();
        if (was_pausing || took >= PROMPT_REPLY) && (timing.least.is_zero() || took < timing.least) {
            timing.least = took;
        }
        let bearable = bearable(timing.least);
        // How many turns would have met a bearable delay.
        let fitting = (in_flight as u128 * bearable.as_nanos() / took.as_nanos().max(1)) as usize;
        timing.slow_in_a_row = if fitting == 0 { timing.slow_in_a_row + 1 } else { 0 };
        timing.pause = SaTiming::LONGEST_PAUSE.min(match fitting {
            // Turns go one at a time in a pause, so this one began before it, and says nothing of its effect.
            _ if was_pausing && in_flight > 1 && !is_test => timing.pause,
            _ if was_pausing => adjusted(timing.pause, took, TARGET_DELAY.max(somewhat_over(timing.least))),
            // A test follows a sudden delay, as when a job starts everywhere. It has then waited for one query
            // of each host's, and each neighbour is to cost two.
            0 if is_test && took > IPOIB_RESEND => 3 * took,
            0 => (took - bearable) / 2,
            _ => Duration::ZERO,
        });
        if was_pausing {
            timing.window = 1;
        } else if took > bearable {
            timing.window = timing.window.min(fitting).max(1);
        }
    });
}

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
    let share = pause.div_duration_f64(SHORTENING_SCALE) * room.div_duration_f64(target);
    pause.saturating_sub(pause.mul_f64(share) + room / 8)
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

    #[test]
    fn an_sa_that_is_steadily_slow_needs_none() {
        assert_eq!(pauses(&Rig::new(), [600, -600, 700, 1]), [0; 4]);
    }

    #[test]
    fn a_sudden_queue_brings_a_long_one_which_follows_the_queue() {
        assert_eq!(pauses(&Rig::new(), [20, -200, 145, 45, 5]), [0, 600, 701, 701, 664]);
    }

    #[test]
    fn a_slight_queue_brings_a_short_one_which_soon_ends() {
        assert_eq!(pauses(&Rig::new(), [20, 90, 5, 5]), [0, 10, 4, 0]);
    }

    #[test]
    fn late_answers_to_turns_from_before_it_do_not_lengthen_it() {
        let rig = Rig::new();
        assert_eq!(pauses(&rig, [20, 230]), [0, 80]);
        on_sample(rig.window(), Sample { took: 230 * MS, in_flight: 70, is_test: false }, START);
        assert_eq!(rig.timing().pause, 80 * MS);
    }

    #[test]
    fn delay_that_pauses_do_not_cure_is_put_up_with() {
        assert_eq!(pauses(&Rig::new().warmed(1, 20), [300; 9])[7..], [1534, 0]);
    }

    #[test]
    fn the_next_turn_waits_for_the_last_neighbours_path() {
        let rig = Rig::new().warmed(1, 20);
        pauses(&rig, [-200]);
        let wait = || ends_at(&rig.host.evidence(), gid(1), START).since(START).as_millis();
        assert!((300..900).contains(&wait()));
        rig.host.own.traffic(gid(1), START).queries().claim(1, 1, START);
        assert_eq!(wait(), 4000);
    }
}
