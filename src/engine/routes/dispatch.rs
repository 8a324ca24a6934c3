//! Which query or probe is sent next.

use std::time::Duration;

use tables::{Claim, PortTraffic, Slots};
use wire::{Gid, Moment};

use super::pending::{Queue, id_of};
use super::state::RouteEngine;
use super::stepping::SLOW_POLL;
use super::transactions::Purpose;
use crate::judge::Evidence;

/// A process renews its reservation each time that it polls, so this allows it to miss two polls.
pub const RESERVATION: Duration = SLOW_POLL.saturating_mul(3);

/// What came of trying to send the next transaction of a queue.
enum Attempt {
    /// Or the path turned out to need none.
    Sent,
    WindowFull,
    /// Every path in the queue is being asked about.
    NoneLeft,
}

impl<W: Ord + Copy, H: Copy> RouteEngine<W, H> {
    /// Starts as many transactions as the windows have room for.
    pub(super) fn dispatch(&mut self, evidence: &Evidence, now: Moment) {
        let mut blocked_port = None;
        self.has_reservation = false;
        for (port, queue, length) in self.pending.queues() {
            if queue == Queue::Urgent {
                evidence.own.traffic(port, now).change_timing(now, |timing| timing.backlog = length as u64);
            }
            if blocked_port != Some(port) && !self.dispatch_queue(evidence, port, queue, now) && queue == Queue::Urgent
            {
                blocked_port = Some(port);
            }
        }
    }

    /// False if the window was full before the queue's end.
    fn dispatch_queue(&mut self, evidence: &Evidence, port: Gid, queue: Queue, now: Moment) -> bool {
        let window = evidence.window(port, now);
        let (slots, size) = match queue {
            // One at a time is enough to learn that they are answered again.
            Queue::Probe if self.probe_timer.are_probes_ignored(now) => (window.traffic.probes(), 1),
            Queue::Probe => (window.traffic.probes(), PortTraffic::PROBE_SLOTS),
            Queue::Urgent | Queue::Background => (window.traffic.queries(), window.size(now)),
        };
        // The places of the paths that have not been tried yet.
        let mut untried = 0..u64::MAX;
        loop {
            let is_reserved = slots.is_reserved_for_another(self.process, now, RESERVATION);
            match self.send_next(evidence, (port, queue), slots, size - usize::from(is_reserved), &mut untried, now) {
                Attempt::Sent => slots.end_reservation(self.process),
                Attempt::NoneLeft => {
                    slots.end_reservation(self.process);
                    return true;
                }
                Attempt::WindowFull => {
                    // A process that needs one path goes before one that needs many. But a reserved slot that
                    // is already free stays with its process, or all could take it from each other for ever.
                    let goes_first = self.pending.len() == 1 && slots.in_flight() >= size;
                    if queue != Queue::Background && (!is_reserved || goes_first) {
                        slots.reserve(self.process, now);
                        self.has_reservation = true;
                    }
                    return false;
                }
            }
        }
    }

    /// The newest path takes turns with the oldest, so that a lone request never waits behind a whole job.
    fn send_next(
        &mut self,
        evidence: &Evidence,
        (port, queue): (Gid, Queue),
        slots: Slots,
        size: usize,
        untried: &mut std::ops::Range<u64>,
        now: Moment,
    ) -> Attempt {
        while let Some(path) = self.pending.take_place(port, queue, untried, self.takes_newest) {
            let purpose = path.queues.probe.filter(|_| queue == Queue::Probe).map_or(Purpose::Query, Purpose::Probe);
            let (id, place) = (id_of(&path.key), path.arrival);
            match slots.claim(purpose.question(&path.key), size, now) {
                Claim::AlreadyAsked => self.pending.note_asked(port, queue, place),
                Claim::WindowFull => return Attempt::WindowFull,
                Claim::Granted { lease, in_flight } => {
                    if self.send(evidence, &id, queue, (lease, in_flight), now) {
                        self.pending.note_asked(port, queue, place);
                        self.takes_newest = !self.takes_newest;
                    } else {
                        slots.release(lease);
                    }
                    return Attempt::Sent;
                }
            }
        }
        Attempt::NoneLeft
    }

    /// Sends one query beyond the window to each port's SA that has been silent for too long. Returns when to
    /// look again.
    pub(super) fn test_silent_sas(&mut self, evidence: &Evidence, now: Moment) -> Moment {
        let (mut next, timeout) = (Moment::NEVER, self.shortest_timeout(now));
        for (port, queue, _) in self.pending.queues().into_iter().filter(|&(_, queue, _)| queue != Queue::Probe) {
            let window = evidence.window(port, now);
            if window.take_test_turn(timeout, now) {
                self.send_test(evidence, port, queue, now);
            }
            next = next.min(window.next_test_at(timeout, now));
        }
        next
    }

    /// Another path's query tests the SA as well as a copy does, and is not wasted if the SA is merely slow.
    fn send_test(&mut self, evidence: &Evidence, port: Gid, queue: Queue, now: Moment) {
        let (slots, all) = (evidence.own.traffic(port, now).queries(), PortTraffic::QUERY_SLOTS);
        if matches!(self.send_next(evidence, (port, queue), slots, all, &mut (0..u64::MAX), now), Attempt::NoneLeft)
            && let Some(id) = self.pending.oldest_in(port, queue)
            && let Claim::Granted { lease, in_flight } = slots.claim(tables::hash(&[self.process ^ now.0]), all, now)
            && !self.send(evidence, &id, queue, (lease, in_flight), now)
        {
            slots.release(lease);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::MS;
    use crate::judge::Need;
    use crate::routes::rig::{Rig, peers, times};
    use crate::routes::{Caller, Outcome};
    use crate::timeout::Timeout;

    #[test]
    fn the_window_starts_at_one_and_doubles_with_each_round() {
        let mut rig = Rig::new();
        rig.ask_all(10..40);
        let mut answered = 0;
        let rounds = [20, 40, 60, 80].map(|ms| {
            rig.run_to(ms);
            let round = answered..rig.queries.len();
            answered = round.end;
            round.clone().for_each(|nth| rig.reply(nth));
            round.len()
        });
        assert_eq!(rounds, [1, 2, 4, 8]);
    }

    #[test]
    fn the_newest_path_takes_turns_with_the_oldest() {
        let mut rig = Rig::new();
        rig.ask_all(10..20);
        rig.run_to(20);
        rig.reply(0);
        rig.run_to(40);
        rig.reply(1);
        assert_eq!(peers(&rig.queries), [10, 19, 11, 18, 12]);
    }

    #[test]
    fn a_hint_waits_for_every_connection_and_a_probe_for_no_query() {
        let mut rig = Rig::new().knowing([7]);
        rig.ask(10);
        rig.ask_as(Caller::Lookup(Need::Hint), 9, true);
        rig.ask_all([11, 12, 7]);
        rig.run_to(20);
        (0..2).for_each(|nth| rig.reply(nth));
        assert_eq!((peers(&rig.queries)[3], times(&rig.probes)), (9, vec![0]));
    }

    #[test]
    fn no_more_than_32_probes_are_in_flight() {
        let mut rig = Rig::new().knowing(10..50);
        rig.ask_all(10..50);
        rig.run_to(20);
        assert_eq!(rig.probes.len(), 32);
    }

    #[test]
    fn a_path_that_another_process_is_asking_for_is_not_asked_again() {
        let mut first = Rig::new().warmed(8, 20);
        let mut second = first.sibling();
        first.ask(9);
        second.ask_all([9, 8]);
        first.run_to(20);
        first.reply(0);
        second.stall_to(20);
        second.run_to(20);
        assert_eq!((peers(&second.queries), second.answers), (vec![8], vec![(20, 1, Ok(9))]));
    }

    #[test]
    fn a_process_that_needs_one_path_gets_the_next_free_slot() {
        let mut bulk = Rig::new();
        let mut lone = bulk.sibling();
        bulk.ask_all(10..20);
        bulk.run_to(20);
        lone.stall_to(20);
        lone.ask(9);
        bulk.reply(0);
        lone.run_to(25);
        assert_eq!((bulk.queries.len(), peers(&lone.queries)), (2, vec![9]));
    }

    #[test]
    fn a_reserved_slot_that_is_free_is_not_taken_away() {
        let mut first = Rig::new();
        let mut second = first.sibling();
        first.window().traffic.queries().reserve(tables::hash(&[2]), first.now);
        first.ask(8);
        second.ask(9);
        assert_eq!((peers(&first.queries), peers(&second.queries)), (vec![], vec![9]));
    }

    #[test]
    fn a_silent_sa_is_tried_as_often_as_the_kernel_would_for_one_id() {
        let mut rig = Rig::new();
        rig.timeout = Timeout(500 * MS);
        rig.ask_all([8, 9]);
        rig.run_to(200);
        assert_eq!((times(&rig.queries), peers(&rig.queries)), (vec![0, 56, 112, 168], vec![8, 9, 8, 8]));
    }

    #[test]
    fn a_path_is_asked_for_once_another_process_has_given_it_up() {
        let mut first = Rig::new().warmed(8, 20);
        let mut second = first.sibling();
        first.ask(9);
        second.ask(9);
        first.report(first.queries[0].id, Outcome::Abandoned);
        drop(first.engine.abandon(&first.host.evidence(), first.now));
        second.run_to(1);
        assert_eq!(peers(&second.queries), [9]);
    }
}
