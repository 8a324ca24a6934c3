//! How long a peer has to answer a probe before the SA is asked as well.
//!
//! Too short a wait sends a job on loaded hosts to the SA. Too long a one holds up routes to peers that are down.

use std::time::Duration;

use wire::Moment;

use crate::timeout::Timeout;

/// The wait where nothing is known: a twentieth of the timeout, within these bounds.
const SHORTEST_WAIT: Duration = Duration::from_millis(2);
const USUAL_WAIT: Duration = Duration::from_millis(50);
/// No answer is waited or listened for beyond this.
pub const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// When all answers stop at once in the middle of a job, this host has probably stalled. Each answer so far has
/// saved a query's time, and adds this much patience.
const PATIENCE_PER_ANSWER: Duration = Duration::from_micros(100);
/// After so many probes in a row have been ignored, the SA is asked without waiting. One will do if none has been answered.
const MOST_IGNORED: u32 = 4;
/// After this long without a probe, all of this is forgotten.
const MEMORY: Duration = Duration::from_secs(1);

pub fn usual_wait(timeout: Timeout) -> Duration {
    (timeout.0 / 20).clamp(SHORTEST_WAIT, USUAL_WAIT)
}

#[derive(Default)]
pub struct ProbeTimer {
    /// The slowest answer of late.
    slowest: Duration,
    answers: u32,
    ignored_in_a_row: u32,
    /// Whether any probe has become overdue.
    has_waited_in_vain: bool,
    /// When the latest probe to be answered had left.
    last_answered: Moment,
    last_sent: Moment,
}

impl ProbeTimer {
    pub fn on_send(&mut self, now: Moment) {
        if now.since(self.last_sent) > MEMORY {
            *self = Self::default();
        }
        self.last_sent = now;
    }

    /// `took` includes making the probe's id, which shows how loaded this host is.
    pub fn on_answer(&mut self, left_at: Moment, took: Duration) {
        self.slowest = took.max(self.slowest - self.slowest / 16);
        (self.answers, self.ignored_in_a_row) = (self.answers.saturating_add(1), 0);
        self.last_answered = self.last_answered.max(left_at);
    }

    pub fn on_overdue(&mut self, left_at: Moment) {
        self.has_waited_in_vain = true;
        if !self.is_overtaken(left_at) {
            self.ignored_in_a_row += 1;
        }
    }

    /// `to_leave` is how long it took to make the probe's id.
    pub fn overdue_at(&self, left_at: Moment, to_leave: Duration, timeout: Timeout) -> Moment {
        let earned = if self.is_overtaken(left_at) { Duration::ZERO } else { PATIENCE_PER_ANSWER * self.answers };
        left_at + usual_wait(timeout).max(4 * self.slowest.max(to_leave)).max(earned).min(LONGEST_WAIT)
    }

    /// A job's dead peers would fill every slot, and asking a prompt SA costs little. So once one probe has had its
    /// whole wait in vain, the next get little time if others have overtaken them or the last was ignored.
    pub fn overdue_beside_prompt_sa(&self, left_at: Moment) -> Moment {
        let is_doubtful = self.has_waited_in_vain && (self.is_overtaken(left_at) || self.ignored_in_a_row != 0);
        if is_doubtful { left_at + SHORTEST_WAIT.max(2 * self.slowest) } else { Moment::NEVER }
    }

    pub fn are_probes_ignored(&self, now: Moment) -> bool {
        let most = if self.answers == 0 { 1 } else { MOST_IGNORED };
        self.ignored_in_a_row >= most && now.since(self.last_sent) <= MEMORY
    }

    /// A later probe has been answered, so this host is not what keeps this one.
    fn is_overtaken(&self, left_at: Moment) -> bool {
        self.last_answered > left_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{MS, SECOND, START};

    fn wait(timer: &ProbeTimer, left_at: Moment) -> Duration {
        timer.overdue_at(left_at, Duration::ZERO, Timeout::USUAL).since(left_at)
    }

    fn answered(count: usize, took: Duration) -> ProbeTimer {
        let mut timer = ProbeTimer::default();
        timer.on_send(START);
        for _ in 0..count {
            timer.on_answer(START, took);
        }
        timer
    }

    #[test]
    fn at_first_the_wait_is_a_twentieth_of_the_timeout_within_bounds() {
        let wait = |ms| ProbeTimer::default().overdue_at(START, Duration::ZERO, Timeout(ms * MS)).since(START);
        assert_eq!([10, 200, 20_000].map(wait), [2 * MS, 10 * MS, 50 * MS]);
    }

    #[test]
    fn a_slow_answer_or_a_loaded_host_lengthens_it_up_to_a_second() {
        assert_eq!([100, 400].map(|ms| wait(&answered(1, ms * MS), START)), [400 * MS, SECOND]);
        assert_eq!(ProbeTimer::default().overdue_at(START, 30 * MS, Timeout::USUAL), START + 120 * MS);
    }

    #[test]
    fn quick_answers_shorten_it_again() {
        let mut timer = answered(1, 160 * MS);
        timer.on_answer(START, MS);
        assert_eq!(wait(&timer, START), 600 * MS);
    }

    #[test]
    fn a_job_earns_patience_but_not_with_a_peer_that_others_have_overtaken() {
        let timer = answered(2000, MS);
        assert_eq!([wait(&timer, START), wait(&timer, START - MS)], [200 * MS, 50 * MS]);
    }

    #[test]
    fn four_ignored_in_a_row_end_the_waiting_until_one_is_answered() {
        let mut timer = answered(1, MS);
        timer.on_overdue(START - MS);
        for _ in 0..4 {
            assert!(!timer.are_probes_ignored(START));
            timer.on_overdue(START);
        }
        assert!(timer.are_probes_ignored(START + SECOND) && !timer.are_probes_ignored(START + SECOND + MS));
        timer.on_answer(START, MS);
        assert!(!timer.are_probes_ignored(START));
    }

    #[test]
    fn a_pause_of_over_a_second_forgets_it_all() {
        let after = |pause| {
            let mut timer = answered(1, 100 * MS);
            timer.on_send(START + pause);
            wait(&timer, START + pause)
        };
        assert_eq!([after(SECOND), after(SECOND + MS)], [400 * MS, 50 * MS]);
    }

    #[test]
    fn one_is_enough_if_none_has_been_answered() {
        let mut timer = answered(0, MS);
        timer.on_overdue(START);
        assert!(timer.are_probes_ignored(START));
    }
}
