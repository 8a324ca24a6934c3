//! Whether a request is held, and which neighbour is solicited next.

use std::collections::BTreeMap;
use std::time::Duration;

use tables::{Claim, Lease, hash};
use wire::{Gid, Moment, ip_words};

use super::interface::{ArpAction, ArpAdmission, ArpRequest, Neighbour};
use super::pause;
use super::state::{ArpEngine, Turn, Wanted, id_of};
use crate::judge::Evidence;
use crate::routes::RESERVATION;
use crate::window::{LARGEST, PROMPT_REPLY};

/// A process none of whose requests has ended for this long reserves the next turn. Until then it leaves the turns to
/// whoever frees one, who needs no time to notice. The processes of a job mostly want the same neighbours.
const STARVED: Duration = Duration::from_millis(100);
/// A window of up to this size has not shown that the SA has room, so it waits for the result of a test.
const UNPROVEN_WINDOW: usize = 2;
/// Once so many neighbours are wanted and answers are prompt, the next answer begins turns for all new ones together.
const BURST: usize = 5;

impl<W: Ord + Copy, H: Copy> ArpEngine<W, H> {
    /// `can_release` says whether the driver could hand the request to the kernel later. It is called only if it matters.
    pub fn request(
        &mut self,
        evidence: &Evidence,
        (who, how): (W, H),
        request: ArpRequest,
        can_release: impl FnOnce() -> bool,
        now: Moment,
    ) -> ArpAdmission {
        let ArpRequest { neighbour, timeout, since, .. } = request;
        let (id, port) = (id_of(&neighbour), neighbour.link.port);
        let window = evidence.arp_window(port, now);
        window.forget_if_idle(now);
        self.shortest = if self.is_idle() { timeout } else { self.shortest.min(timeout) };
        self.step_by(now + self.poll_interval());
        self.hurry_service(evidence, now);
        // All held requests may be released at once, when the process has no memory left to give.
        if !can_release() || self.actions.try_reserve(2 * self.held.len()).is_err() {
            return ArpAdmission::Go;
        }
        self.count += 1;
        let wanted = self.wanted.entry(id).or_insert_with(|| {
            let is_solicited = self.turns.contains_key(&id);
            if !is_solicited {
                self.queues.entry(port).or_default().insert(self.count, id);
            }
            Wanted { neighbour, how, waiters: BTreeMap::new(), place: self.count, is_solicited }
        });
        wanted.waiters.insert(who, request);
        self.held.insert(who, id);
        self.next_review = self.next_review.min(since + timeout.0);
        self.step_by(now + self.poll_interval());
        let recent = window.traffic.timing(now).recent;
        if self.wanted.len() < BURST || recent.is_zero() || recent > 2 * PROMPT_REPLY {
            self.dispatch(evidence, now);
        }
        ArpAdmission::Held
    }

    /// Begins as many turns as the windows have room for.
    pub(super) fn dispatch(&mut self, evidence: &Evidence, now: Moment) {
        for port in self.queues.keys().copied().collect::<Vec<_>>() {
            while self.begin_next(evidence, port, now) {}
        }
    }

    /// How many turns the port may have now.
    fn room(&self, evidence: &Evidence, port: Gid, now: Moment) -> usize {
        let window = evidence.arp_window(port, now);
        let is_reserved = |slots: tables::Slots| slots.is_reserved_for_another(self.process, now, RESERVATION);
        // With a map, a peer takes its path from its own service, so the SA sees nothing of a turn.
        let has_map = evidence.live_service(now).is_some_and(|system| system.heartbeat().uses_map);
        // Without one, its query passes that service's window, which tells a resend from a queue. This host's stands for it.
        let served =
            evidence.busy_services_window(port, now).filter(|served| served.traffic.queries().in_flight() != 0);
        let size = if has_map { LARGEST } else { window.size(now).max(served.map_or(0, |served| served.size(now))) };
        let awaits_test = size <= UNPROVEN_WINDOW && window.traffic.probes().in_flight() != 0;
        if awaits_test || now < pause::ends_at(evidence, port, now) {
            return 0;
        }
        // Paths that ids wait for go first. One turn goes on beside them, so that no address waits behind a whole job.
        let do_paths_wait = evidence.own.existing_traffic(port).is_some_and(|paths| {
            let silence = paths.timing(now).silence(now);
            let is_held_up =
                paths.queries().in_flight() != 0 && silence > 2 * pause::bearable(window.traffic.timing(now).least);
            is_held_up || is_reserved(paths.queries())
        });
        let size = if do_paths_wait { 1 } else { size };
        size - usize::from(is_reserved(window.traffic.queries()))
    }

    /// The newest neighbour takes turns with the oldest, as paths do. False if none could begin.
    fn begin_next(&mut self, evidence: &Evidence, port: Gid, now: Moment) -> bool {
        let Some(queue) = self.queues.get(&port) else { return false };
        let (window, room) = (evidence.arp_window(port, now), self.room(evidence, port, now));
        let (slots, mut untried) = (window.traffic.queries(), queue.values());
        while let Some(id) = if self.takes_newest { untried.next_back() } else { untried.next() } {
            let Some(wanted) = self.wanted.get_mut(id) else { continue };
            let Wanted { neighbour, how, place, .. } = *wanted;
            if wanted.is_solicited {
                if slots.is_asked(question(&neighbour)) {
                    continue;
                }
                // Another process's turn for it has ended with no answer, and ours would fare no better.
                self.release_unanswered(evidence, &id_of(&neighbour), now);
                return true;
            }
            let claim = slots.claim(question(&neighbour), room, now);
            wanted.is_solicited = !matches!(claim, Claim::WindowFull);
            match claim {
                Claim::AlreadyAsked => {}
                Claim::WindowFull => {
                    // A process that needs one neighbour goes before one that needs many, but takes no turn that is free.
                    let goes_first = self.wanted.len() == 1 && slots.in_flight() >= window.size(now);
                    let is_next = now.since(self.progressed_at) > STARVED
                        && !slots.is_reserved_for_another(self.process, now, RESERVATION);
                    if goes_first || is_next {
                        slots.reserve(self.process, now);
                    }
                    return false;
                }
                Claim::Granted { lease, in_flight } => {
                    self.takes_newest = !self.takes_newest;
                    self.leave_queue(port, place);
                    self.actions.push_back(ArpAction::Solicit(neighbour, how));
                    self.begin_turn(evidence, neighbour, (lease, in_flight), now);
                    return true;
                }
            }
        }
        slots.end_reservation(self.process);
        false
    }

    fn begin_turn(&mut self, evidence: &Evidence, neighbour: Neighbour, slot: (Lease, usize), now: Moment) {
        // An earlier turn for it is still here only if its lease has lapsed.
        self.end_turn(evidence, &id_of(&neighbour), now);
        let window = evidence.arp_window(neighbour.link.port, now);
        window.traffic.queries().end_reservation(self.process);
        window.on_send(now);
        self.turns.insert(id_of(&neighbour), Turn { neighbour, began: now, lease: Some(slot.0), in_flight: slot.1 });
    }
}

/// What a turn's slot is claimed for.
fn question(neighbour: &Neighbour) -> u64 {
    let [high, low] = ip_words(neighbour.ip);
    hash(&[high, low, neighbour.link.index.into()])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arp::rig::{Rig, neighbour};
    use crate::fixtures::{START, gid};
    use crate::timeout::Timeout;

    #[test]
    fn the_window_starts_at_one_and_the_newest_takes_turns_with_the_oldest() {
        let mut rig = Rig::new();
        rig.ask_all(10..20);
        assert_eq!(rig.solicited, [10]);
        rig.run_to(9);
        rig.engine.learn(&rig.host.evidence(), neighbour(10).ip, rig.now);
        rig.window().traffic.change_timing(rig.now, |timing| timing.recent *= 3);
        rig.step();
        assert_eq!((&rig.solicited[..], &rig.released[..]), (&[10, 19, 11][..], &[(9, 10, 2000)][..]));
    }

    #[test]
    fn the_window_is_wide_open_while_the_service_uses_a_map() {
        let mut rig = Rig::with_service();
        rig.host.system().set_heartbeat(tables::Heartbeat { uses_map: true, ..rig.host.system().heartbeat() });
        rig.ask_all(10..210);
        assert_eq!(rig.solicited.len(), LARGEST);
    }

    #[test]
    fn and_as_wide_as_a_busy_services() {
        let mut rig = Rig::with_service();
        let served = rig.host.system().traffic(gid(1), rig.now);
        served.change_timing(rig.now, |timing| timing.window = 7);
        rig.ask_all(10..20);
        assert_eq!(rig.solicited.len(), 1);
        served.queries().claim(1, 1, rig.now);
        rig.step();
        assert_eq!(rig.solicited.len(), 7);
    }

    #[test]
    fn a_users_processes_ask_for_a_neighbour_once() {
        let mut first = Rig::new().warmed(4, 30);
        let mut second = first.sibling();
        first.ask(10);
        second.ask_all([10, 11]);
        second.answer(10);
        assert_eq!((first.solicited, second.solicited, second.released), (vec![10], vec![11], vec![(0, 10, 2000)]));
    }

    #[test]
    fn however_prompt_answers_are_no_caller_goes_before_its_neighbour_has_answered() {
        let mut rig = Rig::new().warmed(2, 1);
        assert_eq!([10, 11, 12].map(|peer| rig.ask(peer)), [ArpAdmission::Held; 3]);
        assert_eq!(rig.sibling().ask(10), ArpAdmission::Held);
        rig.answer(10);
        assert_eq!((rig.solicited, rig.released), (vec![10, 11, 12], vec![(0, 10, 2000)]));
    }

    #[test]
    fn a_burst_is_solicited_together_only_while_answers_are_prompt() {
        for (answer_ms, at_once) in [(1, 4), (30, 10)] {
            let mut rig = Rig::new().warmed(16, answer_ms);
            rig.ask_all(10..20);
            assert_eq!(rig.solicited.len(), at_once);
            rig.answer(10);
            assert_eq!(rig.solicited.len(), 10);
        }
    }

    #[test]
    fn a_caller_that_could_not_be_released_goes_at_once() {
        let mut rig = Rig::new();
        let request =
            ArpRequest { neighbour: neighbour(9), timeout: Timeout::USUAL, since: START, has_fallback: false };
        assert_eq!(rig.engine.request(&rig.host.evidence(), (9, 9), request, || false, START), ArpAdmission::Go);
        assert!(rig.engine.is_idle());
    }

    #[test]
    fn while_paths_wait_for_their_window_only_one_turn_goes_beside_them() {
        let mut rig = Rig::new().warmed(8, 30);
        rig.host.own.traffic(gid(1), START).queries().reserve(7, START);
        rig.ask_all(10..20);
        assert_eq!(rig.solicited.len(), 1);
        rig.run_to(45);
        assert_eq!(rig.solicited.len(), 8);
    }

    #[test]
    fn a_lone_request_gets_the_next_turn_of_another_processs_job() {
        let mut job = Rig::new().warmed(1, 30);
        let mut lone = job.sibling();
        job.ask_all(10..50);
        lone.ask(9);
        job.engine.skip(&job.host.evidence(), &neighbour(10), START);
        job.act();
        lone.run_to(3);
        assert_eq!((job.solicited, lone.solicited), (vec![10], vec![9]));
    }

    #[test]
    fn a_withdrawn_request_takes_no_turn_and_an_abandoned_one_is_released() {
        let mut rig = Rig::new();
        rig.ask_all(10..13);
        rig.engine.withdraw(12);
        rig.engine.abandon(&rig.host.evidence(), START);
        rig.act();
        assert_eq!((&rig.released[..], rig.engine.is_idle()), (&[(0, 10, 2000), (0, 11, 2000)][..], true));
        assert_eq!(rig.window().traffic.queries().in_flight(), 0);
    }

    #[test]
    fn the_service_hears_of_a_short_timeout_for_as_long_as_a_turn_lasts() {
        let hurries = |mut rig: Rig, timeout_ms| {
            rig.timeout = crate::Timeout(timeout_ms * crate::fixtures::MS);
            rig.ask(9);
            rig.run_to(150);
            rig.hurries
        };
        // IPoIB's own timeout counts as a short one.
        assert_eq!([500, 2000].map(|ms| hurries(Rig::with_service(), ms)), [[0, 60, 120]; 2]);
        assert!(hurries(Rig::new(), 500).is_empty());
    }

    #[test]
    fn a_neighbour_whose_turn_in_another_process_went_unanswered_gets_no_second() {
        let mut first = Rig::new().warmed(8, 30);
        let mut second = first.sibling();
        first.ask(9);
        second.ask(9);
        first.engine.abandon(&first.host.evidence(), first.now);
        second.run_to(10);
        assert_eq!((second.solicited.len(), second.released.len()), (0, 1));
    }
}
