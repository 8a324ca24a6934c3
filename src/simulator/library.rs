//! One process with the library: what `resolver::routes` and the helper thread do with the engine.

use std::time::Duration;

use engine::{Action, Engine, ErrandId, Evidence, Need, Outcome, Plea, Rules, Usable, Verdict};
use tables::PathTable;
use wire::{Moment, PathKey};

pub struct Process {
    engine: Engine<usize, ()>,
    ports_changed: Moment,
    has_port_event: bool,
    /// What has come for it and waits to be read.
    inbox: Vec<(ErrandId, Outcome)>,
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

pub enum Start {
    Hit(Usable),
    OwnQuery(ErrandId),
    Held,
}

impl Process {
    pub fn new(me: u64) -> Self {
        let (ports_changed, has_port_event, inbox, is_stopped, is_dead) = Default::default();
        Self {
            engine: Engine::new(me),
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

    pub fn resolve(&mut self, view: View, id: usize, key: PathKey, timeout: Duration) -> Start {
        self.take_port_event(view);
        view.user.catch_up();
        let (evidence, now) = (self.evidence(view), view.now);
        let offered = match evidence.judge(&key, Need::Connection, now, now) {
            Verdict::Use(usable) => return Start::Hit(usable),
            Verdict::Probe(_) => None,
            _ => self.engine.offer_own_query(&evidence, key, timeout, now),
        };
        offered.map(Start::OwnQuery).unwrap_or_else(|| {
            self.engine.wait(
                &evidence,
                id,
                key,
                (),
                Plea { need: Need::Connection, since: now, timeout, is_urgent: true },
                now,
            );
            Start::Held
        })
    }

    pub fn deliver(&mut self, errand: ErrandId, outcome: Outcome) {
        self.inbox.push((errand, outcome));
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
        self.inbox.drain(..).for_each(|(errand, outcome)| self.engine.report(&evidence, errand, outcome, view.now));
        self.engine.step(&evidence, view.now);
    }

    pub fn next_action(&mut self) -> Option<Action<usize, ()>> {
        self.engine.next_action()
    }

    pub fn due_at(&self) -> Moment {
        self.engine.due_at()
    }
}
