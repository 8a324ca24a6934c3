//! What a neighbour's answer, or its silence, says of the SA.
//!
//! An answer takes as long as the peer's path query did. But a peer that has the path answers at once, and one whose
//! query was lost answers a whole resend later. Neither time says how long the SA's queue is.

use std::net::IpAddr;
use std::time::Duration;

use wire::Moment;

use super::capacity;
use super::interface::Neighbour;
use super::pause::{self, Sample};
use super::state::{ArpEngine, Turn, id_of};
use crate::judge::Evidence;
use crate::timeout::Timeout;
use crate::window::{LARGEST, PROMPT_REPLY, Window};

/// What IPoIB allows its own path queries.
pub(super) const IPOIB_TIMEOUT: Timeout = Timeout(Duration::from_secs(1));

impl<W: Ord + Copy, H: Copy> ArpEngine<W, H> {
    /// The kernel has just learned this address, through us or not.
    pub fn learn(&mut self, evidence: &Evidence, ip: IpAddr, now: Moment) {
        let on_any_link = (ip, 0)..=(ip, u32::MAX);
        while let Some((&id, _)) = self.turns.range(on_any_link.clone()).next()
            && let Some(turn) = self.end_turn(evidence, &id, now)
        {
            self.take_answer(evidence, &turn, now);
        }
        while let Some((&id, _)) = self.wanted.range(on_any_link.clone()).next() {
            self.release(&id, |request| request.timeout.0, now);
        }
    }

    /// Nothing was sent for this turn: the kernel knows the neighbour after all, is asking for it already, or refused to.
    pub fn skip(&mut self, evidence: &Evidence, neighbour: &Neighbour, now: Moment) {
        let window = evidence.arp_window(neighbour.link.port, now);
        if let Some(turn) = self.end_turn(evidence, &id_of(neighbour), now)
            && window.traffic.queries().in_flight() == 0
        {
            window.on_abandoned(turn.began, now);
        }
        self.release_unanswered(evidence, &id_of(neighbour), now);
        self.dispatch(evidence, now);
    }

    fn take_answer(&mut self, evidence: &Evidence, turn: &Turn, now: Moment) {
        let link = turn.neighbour.link;
        let (window, took) = (evidence.arp_window(link.port, now), self.time_since(turn.began, now));
        window.on_reply(Moment::PAST, window.traffic.queries().in_flight() != 0, now);

        // Only the rules for pauses keep `least`, and they do not apply beside a service.
        let timing = window.traffic.timing(now);
        let least = if evidence.live_service(now).is_some() { timing.quickest } else { timing.least };
        let may_have_been_resent = !least.is_zero() && took >= least + pause::IPOIB_RESEND;
        let paths = evidence.own.existing_traffic(link.port).map(|paths| paths.timing(now));
        let are_paths_slow =
            paths.is_some_and(|paths| paths.heard_at > turn.began && paths.recent > pause::bearable(least));
        let is_sample = !may_have_been_resent || are_paths_slow;
        if is_sample {
            take_sample(evidence, window, Sample { took, in_flight: turn.in_flight, is_test: false }, now);
        }
        // It may have waited in a queue that is growing, if only by the peer's own resends. A test that leaves now will tell.
        let is_first_and_slow = least.is_zero() && took > pause::BEARABLE_DELAY;
        if is_first_and_slow {
            self.cancel_tests(evidence, |test| test.link.port == link.port, now);
        }
        let may_hold_back_in_vain =
            pause::holds_back(&window.traffic.timing(now), took) && capacity::wants_pair(evidence, link.port, now);
        if (is_first_and_slow || !is_sample || may_hold_back_in_vain) && !self.in_doubt.contains(&link) {
            self.in_doubt.push(link);
        }
    }

    /// How long something took that we have just heard of. Time in which this process was due to run and did not is left out.
    pub(super) fn time_since(&self, began: Moment, now: Moment) -> Duration {
        now.min(self.late_after(began)).since(began)
    }

    /// By when this process would have heard of something that began then, if it had run when it was due to.
    pub(super) fn late_after(&self, began: Moment) -> Moment {
        self.next_step.max(began) + PROMPT_REPLY / 2
    }
}

pub(super) fn take_sample(evidence: &Evidence, window: Window, sample: Sample, now: Moment) {
    capacity::forget_if_in_doubt(window, sample, now);
    if capacity::had_room(&window.traffic.timing(now), sample, now) {
        widen(window, sample, now);
        pause::end(window, now);
        return;
    }
    size_window(window, sample, now);
    // Where hosts run the service, it holds IPoIB's queries, so that none is resent.
    if evidence.live_service(now).is_none() {
        pause::on_sample(window, sample, now);
    }
}

pub(super) fn size_window(window: Window, sample: Sample, now: Moment) {
    if sample.took >= PROMPT_REPLY {
        window.on_sample(sample.took, sample.in_flight, IPOIB_TIMEOUT, now);
    } else {
        // It may not have involved the SA, so it must not become the measure of an empty queue.
        widen(window, sample, now);
    }
}

fn widen(window: Window, sample: Sample, now: Moment) {
    window.traffic.change_timing(now, |timing| {
        timing.window = LARGEST.min(timing.window + 1);
        timing.note_delay(sample.took);
    });
}

#[cfg(test)]
mod tests {
    use crate::arp::rig::Rig;
    use crate::fixtures::MS;

    /// The window after one of four turns is answered in this time, and whether the SA is then tested.
    fn after(ms: u32) -> (usize, bool) {
        let mut rig = Rig::new().warmed(4, 300);
        rig.ask_all(10..30);
        rig.run_to(ms);
        rig.answer(13);
        (rig.timing().window, !rig.tests.is_empty())
    }

    #[test]
    fn a_timely_answer_opens_the_window_and_one_that_is_a_resend_late_is_put_to_the_sa() {
        assert_eq!([1, 300, 404].map(after), [(5, false), (5, false), (4, true)]);
    }

    #[test]
    fn a_queue_shrinks_the_window() {
        let mut rig = Rig::new().warmed(8, 40);
        rig.ask_all(10..30);
        rig.run_to(79);
        rig.answer(10);
        assert_eq!(rig.timing().window, 1);
    }

    #[test]
    fn an_instant_answer_does_not_become_the_measure_of_an_empty_queue() {
        let mut rig = Rig::new().warmed(4, 300);
        rig.ask(10);
        rig.answer(10);
        assert_eq!((rig.timing().quickest, rig.timing().least), (300 * MS, 300 * MS));
    }

    #[test]
    fn time_in_which_the_process_did_not_run_is_not_the_sas() {
        let mut rig = Rig::new();
        rig.ask(10);
        rig.now = rig.now + 900 * MS;
        rig.answer(10);
        assert!(rig.timing().recent < 20 * MS);
    }

    #[test]
    fn after_a_slow_first_answer_the_next_turn_waits_for_a_new_test() {
        let mut rig = Rig::new();
        rig.ask_all(10..13);
        rig.run_to(800);
        rig.answer(10);
        rig.answer_test(0);
        assert_eq!((rig.solicited.len(), rig.test_times().last()), (1, Some(&800)));
        rig.run_to(1400);
        rig.answer_test(4);
        assert!(rig.solicited.len() > 1);
    }
}
