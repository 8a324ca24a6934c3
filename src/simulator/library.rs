//! One process with the library: what `resolver::route_calls` and the helper thread do with the engine.

use std::time::Duration;

use engine::{Action, Admission, Caller, Evidence, Outcome, RouteEngine, RouteRequest, Rules, Timeout, TransactionId};
use tables::PathTable;
use wire::{Moment, PathKey};

pub struct Process {
    engine: RouteEngine<usize, ()>,
    ports_changed: Moment,
    has_port_event: bool,
    /// What has come for it and waits to be read.
    inbox: Vec<(TransactionId, Outcome)>,
    pub is_stopped: bool,
    pub is_dead: bool,
    pub wakes_at: Moment,
}

/// What a process sees of its host.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub user: &'a PathTable,
    pub system: Option<&'a PathTable>,
    pub rules: &'a Rules,
    pub now: Moment,
}

impl Process {
    pub fn new(me: u64) -> Self {
        let (ports_changed, has_port_event, inbox, is_stopped, is_dead) = Default::default();
        Self {
            engine: RouteEngine::new(me),
            ports_changed,
            has_port_event,
            inbox,
            is_stopped,
            is_dead,
            wakes_at: Moment::NEVER,
        }
    }

    pub fn is_running(&self) -> bool {
        !self.is_stopped && !self.is_dead
    }

    fn evidence<'a>(&self, view: View<'a>) -> Evidence<'a> {
        Evidence { own: view.user, system: view.system, rules: view.rules, ports_changed: self.ports_changed }
    }

    pub fn request(&mut self, view: View, id: usize, key: PathKey, timeout: Duration) -> Admission {
        self.take_port_event(view);
        view.user.catch_up();
        let request = RouteRequest::new(Caller::Id, Timeout(timeout), view.now);
        self.engine.request(&self.evidence(view), (id, ()), key, request, || true, view.now)
    }

    pub fn deliver(&mut self, transaction: TransactionId, outcome: Outcome) {
        self.inbox.push((transaction, outcome));
    }

    pub fn deliver_port_event(&mut self) {
        self.has_port_event = true;
    }

    fn take_port_event(&mut self, view: View) {
        if std::mem::take(&mut self.has_port_event) {
            view.user.note_change(view.now);
            self.ports_changed = view.now;
        }
    }

    /// One round of the helper thread.
    pub fn advance(&mut self, view: View) {
        self.take_port_event(view);
        let evidence = self.evidence(view);
        self.inbox
            .drain(..)
            .for_each(|(transaction, outcome)| self.engine.report(&evidence, transaction, outcome, view.now));
        self.engine.step(&evidence, view.now, view.now);
    }

    pub fn next_action(&mut self) -> Option<Action<usize, ()>> {
        self.engine.next_action()
    }

    pub fn due_at(&self) -> Moment {
        self.engine.due_at()
    }
}
