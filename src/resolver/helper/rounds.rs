//! The thread's loop.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use drivers::clock;
use drivers::sys::descriptor::wait;
use wire::Moment;

use super::work::{Background, State, Work};
use crate::caches::HELPER_IDLE_LIMIT;
use crate::lookups::Tools;

/// How often it checks for events and publishes counts when nothing wakes it.
const TICK: Duration = Duration::from_millis(250);

pub fn run(background: Background, generation: u64) {
    let now = clock::now();
    let mut rounds = Rounds { generation, next_tick: now + TICK, last_used: now };
    let _ = catch_unwind(AssertUnwindSafe(|| {
        let mut ready = Vec::new();
        loop {
            let Some((fds, until)) = rounds.run_one(&mut background.lock(), &ready) else { break };
            ready = wait(&fds, until.since(clock::now()));
        }
    }));
    let _ = catch_unwind(AssertUnwindSafe(|| {
        let mut work = background.lock();
        if work.state.duty.is_held_by(generation) {
            work.relieve_helper();
        }
    }));
}

/// What the thread remembers between rounds.
struct Rounds {
    generation: u64,
    next_tick: Moment,
    last_used: Moment,
}

impl Rounds {
    /// Does all that is due. Returns what to wait for next, or `None` when the thread should end.
    fn run_one(&mut self, work: &mut Work, ready: &[RawFd]) -> Option<(Vec<RawFd>, Moment)> {
        if !work.state.duty.is_held_by(self.generation) {
            return None;
        }
        let (began, is_ready) = (clock::now(), |fd: RawFd| ready.contains(&fd));
        let is_tick = began >= self.next_tick;
        let was_woken = work.state.duty.fd().is_some_and(is_ready);
        work.state.duty.begin_round(is_tick || was_woken).ok()?;
        if is_tick || work.state.watch.fds().any(is_ready) {
            work.state.watch.check(work.background.caches);
        }
        if is_tick && !self.tick(work, began) {
            work.relieve_helper();
            work.let_go_of_fabric();
            return None;
        }
        if !work.state.is_idle()
            || work.state.routes.private_ids().fd().into_iter().chain(work.state.arp.fds()).any(is_ready)
        {
            advance(work, ready);
        }

        let due_at = if work.state.lookups.has_work() { began } else { self.next_tick.min(work.state.due_at()) };
        let holds_any = work.state.holds_any();
        let State { routes, arp, lookups, watch, duty, .. } = &mut *work.state;
        let wakes_at = duty.end_round(due_at, holds_any, began);
        let private = routes.private_ids().fd().into_iter().chain(arp.fds());
        Some((duty.fd().into_iter().chain(watch.fds()).chain(private).chain(lookups.fds()).collect(), wakes_at))
    }

    /// False if the thread has been idle for long enough.
    fn tick(&mut self, work: &mut Work, now: Moment) -> bool {
        let caches = work.background.caches;
        self.next_tick = now + TICK;
        caches.publish_hits();
        if work.state.files.is_for_another_user() {
            work.attach_tables();
        }
        work.ids().retry_turned_away();
        if work.state.is_idle() {
            work.state.arp.abandon(caches);
        }
        if caches.freshness.take_used() || !work.state.is_idle() {
            self.last_used = now;
        }
        now.since(self.last_used) < HELPER_IDLE_LIMIT
    }
}

/// Whatever has come is taken before the route engine looks at the time.
fn advance(work: &mut Work, ready: &[RawFd]) {
    let caches = work.background.caches;
    if work.state.duty.is_ending {
        work.state.arp.abandon(caches);
    }
    work.state.arp.step(caches, ready);
    work.act();
    let State { routes, arp, lookups, watch, files, duty, .. } = &mut *work.state;
    let (polled_at, needs_poll) = (clock::now(), !lookups.is_empty() || routes.private_ids().needs_poll(ready));
    let events = if needs_poll { routes.poll() } else { Ok(Vec::new()) };
    lookups.advance(&mut Tools { caches, routes, arp, watch, files, namespace: duty.namespace }, events);
    work.ids().collect_replies();
    work.act();
    work.state.routes.step(caches, polled_at);
    work.act();
    work.background.notify_waiters();
    work.state.routes.private_ids_mut().destroy_unused();
}
