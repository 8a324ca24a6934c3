//! When a request that got no answer goes to the kernel, and with which timeout.

use std::time::Duration;

use tables::SaTiming;
use wire::Moment;

use super::answers::{IPOIB_TIMEOUT, size_window};
use super::interface::{ArpAction, ArpRequest};
use super::pause::{self, Sample};
use super::state::{ArpEngine, NeighbourId};
use crate::judge::Evidence;
use crate::server::LONGEST_HOLD;
use crate::timeout::Timeout;
use crate::window::{LONGEST_REPLY, PROMPT_REPLY};

/// The kernel takes whole milliseconds.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(1);
/// The kernel broadcasts three times, a second apart, and the peer's IPoIB has a second to answer the last.
const ALL_TRIES: Duration = Duration::from_secs(4);
/// With IPoIB's resends, the next answer may take so many times as long as the last. To give up then would let all that
/// wait for a turn loose on the SA.
const QUEUE_GROWTH: u32 = 8;

impl<W: Ord + Copy, H: Copy> ArpEngine<W, H> {
    /// Releases all who wait for this neighbour.
    pub(super) fn release(&mut self, id: &NeighbourId, timeout: impl Fn(&ArpRequest) -> Duration, now: Moment) {
        for (who, request) in self.take_wanted(id).into_iter().flat_map(|wanted| wanted.waiters) {
            self.held.remove(&who);
            self.progressed_at = now;
            self.actions.push_back(ArpAction::Release(who, timeout(&request)));
        }
    }

    /// The same for a neighbour that has not answered so far.
    pub(super) fn release_unanswered(&mut self, evidence: &Evidence, id: &NeighbourId, now: Moment) {
        let is_solicited = self.wanted.get(id).is_some_and(|wanted| wanted.is_solicited);
        let time_left = |request: &ArpRequest| time_left(evidence, request, is_solicited, now);
        self.release(id, time_left, now);
    }

    /// Ends the turns whose peers are not waiting for the SA. The kernel goes on asking for them. Returns when to look again.
    pub(super) fn expire_turns(&mut self, evidence: &Evidence, polled_at: Moment, now: Moment) -> Moment {
        let (mut next, mut ended) = (Moment::NEVER, Vec::new());
        for (id, turn) in &mut self.turns {
            let window = evidence.arp_window(turn.neighbour.link.port, now);
            let overtaken_at = window.lost_at(turn.began, PROMPT_REPLY.min(self.shortest.0 / 10), now);
            // One that nobody waits for counts only until the peer's IPoIB gives up.
            let unwanted_end = turn.began + IPOIB_TIMEOUT.latest_error(window.tick);
            let ends_at =
                overtaken_at.unwrap_or(if self.wanted.contains_key(id) { Moment::NEVER } else { unwanted_end });
            if polled_at >= ends_at {
                ended.push((*id, overtaken_at.is_some()));
            } else {
                next = next.min(ends_at);
                turn.lease = turn.lease.and_then(|lease| window.traffic.queries().renew(lease, now));
            }
        }
        for (id, was_overtaken) in ended {
            if let Some(turn) = self.end_turn(evidence, &id, now).filter(|_| was_overtaken) {
                // It counts as answered in the SA's own time, so that a window with room opens for dead peers too. Each
                // has taken two rounds, its own and the test's.
                let window = evidence.arp_window(turn.neighbour.link.port, now);
                let timing = window.traffic.timing(now);
                window.on_reply(Moment::PAST, window.traffic.queries().in_flight() != 0, now);
                let has_room = timing.pause.is_zero() && timing.recent <= pause::bearable(timing.least);
                for _ in (0..2).filter(|_| has_room || evidence.live_service(now).is_some()) {
                    size_window(window, Sample { took: timing.recent, in_flight: turn.in_flight, is_test: false }, now);
                }
            }
            self.release_unanswered(evidence, &id, now);
        }
        next
    }

    /// Releases the requests for whose whole timeout neither a neighbour nor the SA has answered.
    pub(super) fn give_up_in_silence(&mut self, evidence: &Evidence, now: Moment) {
        if now < self.next_review {
            return;
        }
        let (mut next, mut given_up) = (Moment::NEVER, Vec::new());
        for wanted in self.wanted.values() {
            for (&who, request) in &wanted.waiters {
                let deadline = deadline(evidence, request, self.queues.is_empty(), now);
                // Requests that began moments apart are dealt with together.
                if deadline <= now + request.timeout.negligible() / 2 {
                    given_up.push((who, time_left(evidence, request, wanted.is_solicited, now)));
                } else {
                    next = next.min(deadline);
                }
            }
        }
        self.next_review = next;
        for (who, timeout) in given_up {
            self.withdraw(who);
            self.actions.push_back(ArpAction::Release(who, timeout));
        }
    }
}

/// Waiting for a turn does not count towards a timeout. Only silence does. `is_last` if nobody waits for a turn.
fn deadline(evidence: &Evidence, request: &ArpRequest, is_last: bool, now: Moment) -> Moment {
    let port = request.neighbour.link.port;
    let window = evidence.arp_window(port, now);
    let SaTiming { heard_at, recent, pause, .. } = window.traffic.timing(now);
    let patience = if is_last && pause.is_zero() || evidence.live_service(now).is_some() { 0 } else { QUEUE_GROWTH };
    let next_due = (heard_at + (patience * recent).min(LONGEST_REPLY)).max(window.counts_silence_from(now));
    let silent_from = request.since.max(window.silent_since(now).unwrap_or(now)).max(next_due);
    match evidence.busy_services_window(port, now) {
        // The peer's query waits its turn at the peer's service, as queries do here.
        Some(served) => {
            served.counts_silence_from(now).clamp(silent_from, silent_from + LONGEST_HOLD)
                + request.timeout.max(Timeout::SHORTEST_AT_SERVICE).0
        }
        None => silent_from + request.timeout.0,
    }
}

fn time_left(evidence: &Evidence, request: &ArpRequest, is_solicited: bool, now: Moment) -> Duration {
    let (timing, timeout) =
        (evidence.arp_window(request.neighbour.link.port, now).traffic.timing(now), request.timeout.0);
    let left = if !timing.recent.is_zero() && timing.delay(now) < timeout / 10 {
        // A live peer needs little time, so a dead one's error need not be later than stock's.
        (request.since + timeout).since(now).max(ALL_TRIES.min(timeout * 3 / 4))
    } else {
        // Even when the time is up, a peer that needs no path must get its chance.
        let least = if is_solicited { Duration::ZERO } else { timeout / 8 };
        deadline(evidence, request, is_solicited, now).since(now).clamp(least, timeout)
    };
    left.max(SHORTEST_TIMEOUT)
}

#[cfg(test)]
mod tests {
    use crate::arp::rig::Rig;
    use crate::fixtures::{MS, START, gid};

    #[test]
    fn a_dead_peer_gives_up_its_turn_once_the_sa_has_answered_and_fails_when_stock_would() {
        let mut rig = Rig::new();
        rig.ask_all([10, 11]);
        rig.run_to(11);
        rig.answer_test(0);
        assert_eq!((&rig.released[..], &rig.solicited[..]), (&[(11, 10, 1989)][..], &[10, 11][..]));
        assert_eq!(rig.timing().window, 4);
        rig.run_to(2100);
        assert!(matches!(rig.released[1..], [(_, 11, _)]), "{:?}", rig.released);
    }

    #[test]
    fn in_silence_all_go_to_the_kernel_at_their_timeout_and_the_unasked_get_a_chance() {
        let mut rig = Rig::new();
        rig.ask_all([10, 11]);
        rig.run_to(5000);
        assert_eq!((&rig.released[..], rig.engine.is_idle()), (&[(2000, 10, 1), (2000, 11, 250)][..], true));
    }

    #[test]
    fn a_slow_sa_gets_eight_times_its_last_delay_first() {
        let mut rig = Rig::new().warmed(1, 300);
        rig.ask_all([10, 11]);
        rig.run_to(9000);
        assert_eq!(rig.released.iter().map(|&(at, ..)| at).collect::<Vec<_>>(), [4400, 4400]);

        let mut alone = Rig::new().warmed(1, 300);
        alone.ask(10);
        alone.run_to(9000);
        assert!(matches!(alone.released[..], [(2750, 10, _)]), "{:?}", alone.released);
    }

    #[test]
    fn a_stalls_delay_brings_no_pause_through_the_turns_that_a_test_has_overtaken() {
        let mut rig = Rig::new().warmed(20, 20);
        rig.ask_all(10..50);
        rig.run_to(850);
        rig.answer_test(0);
        rig.run_to(900);
        assert_eq!((rig.released.len(), rig.timing().pause.as_millis()), (20, 0));
    }

    #[test]
    fn waiting_for_a_turn_is_no_timeout() {
        let mut rig = Rig::new().warmed(1, 900);
        rig.ask_all(10..60);
        for round in 1..=8 {
            rig.run_to(round * 900);
            rig.answer(*rig.solicited.iter().find(|peer| rig.released.iter().all(|(_, who, _)| who != *peer)).unwrap());
        }
        assert_eq!(rig.released.iter().map(|&(.., timeout)| timeout).collect::<Vec<_>>(), [2000; 8]);
    }

    #[test]
    fn an_sa_that_is_always_too_slow_for_ipoib_counts_as_silent() {
        let mut rig = Rig::new();
        rig.ask_all([10, 11]);
        rig.run_to(1510);
        rig.answer_test(0);
        rig.run_to(20_000);
        assert_eq!(rig.released.iter().map(|&(at, ..)| at).collect::<Vec<_>>(), [2000, 2000]);
    }

    #[test]
    fn and_so_does_one_that_becomes_so_and_stays_so() {
        let mut rig = Rig::new().warmed(1, 20);
        rig.ask_all(10..20);
        for ms in (10..120_000).step_by(10) {
            rig.run_to(ms);
            if let Some(test) = rig.test_times().iter().position(|left| (1500..1510).contains(&(ms - left))) {
                rig.answer_test(test);
            }
        }
        assert_eq!(rig.released.len(), 10);
    }

    #[test]
    fn a_busy_service_puts_off_a_dead_peers_error_but_not_for_ever() {
        let mut rig = Rig::with_service();
        let served = rig.host.system().traffic(gid(1), START);
        served.queries().claim(1, 1, START);
        rig.ask(10);
        for ms in (0..9000).step_by(100) {
            rig.host.beat(START + ms * MS);
            served.change_timing(rig.now, |timing| timing.heard_at = rig.now);
            rig.run_to(ms + 100);
        }
        assert!(matches!(rig.released[..], [(6900..=7000, 10, _)]), "{:?}", rig.released);
    }

    #[test]
    fn a_stopped_process_has_not_met_silence() {
        let mut rig = Rig::new();
        rig.ask_all([10, 11]);
        rig.now = START + 5000 * MS;
        rig.run_to(6900);
        assert_eq!(rig.released, []);
    }
}
