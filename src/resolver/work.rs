//! Everything that a miss may change, and the carrying out of the engine's actions.

use drivers::clock;
use drivers::couriers::Couriers;
use engine::{Action, Engine};
use wire::Target;

use crate::Resolver;
use crate::caches::Caches;
use crate::helper::Helper;
use crate::lookup::Tools;
use crate::lookups::Lookups;
use crate::paths::Files;
use crate::pending::PendingIds;
use crate::watch::Watch;

/// Who waits for a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Client {
    /// One of the application's ids, by its handle in the kernel.
    Id(u32),
    Lookup(u64),
}

pub type RouteEngine = Engine<Client, Target>;

pub struct Work {
    pub engine: RouteEngine,
    pub couriers: Couriers,
    pub ids: PendingIds,
    pub lookups: Lookups,
    pub helper: Helper,
    pub watch: Watch,
    pub files: Files,
}

impl Work {
    pub fn new(me: u64) -> Self {
        Self {
            engine: Engine::new(me),
            couriers: Couriers::default(),
            ids: PendingIds::default(),
            lookups: Lookups::default(),
            helper: Helper::default(),
            watch: Watch::default(),
            files: Files::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.engine.is_idle() && self.lookups.is_empty() && !self.ids.needs_helper()
    }

    /// Whether anyone waits for the helper. An id that carries its own query does not.
    pub fn is_relied_on(&self) -> bool {
        self.engine.is_waiting() || !self.lookups.is_empty() || self.ids.needs_helper()
    }

    pub fn lookups_with_tools<'a>(&'a mut self, caches: &'a Caches) -> (&'a mut Lookups, Tools<'a>) {
        let Self { engine, couriers, watch, files, helper, .. } = self;
        (&mut self.lookups, Tools { caches, engine, couriers, watch, files, namespace: helper.namespace })
    }

    /// Does what the engine has decided, and tells it the outcomes, until neither has more to say.
    pub fn act(&mut self, resolver: &Resolver) {
        let (caches, mut has_answered) = (&resolver.caches, false);
        let Some(evidence) = caches.evidence() else { return };
        loop {
            for (errand, outcome) in self.couriers.take_outcomes() {
                self.engine.report(&evidence, errand, outcome, clock::now());
            }
            let action = self.engine.next_action();
            has_answered |= matches!(action, Some(Action::Answer(..)));
            match action {
                None => break,
                Some(Action::Ask(errand, key, target)) => self.couriers.ask(errand, key.ends, &target),
                Some(Action::Probe(errand, key, path)) => self.couriers.probe(errand, key.ends, path),
                Some(Action::Cancel(errand)) => {
                    self.couriers.cancel(errand);
                    self.ids.stop_listening_for(errand);
                }
                Some(Action::Answer(Client::Id(handle), answer)) => self.ids.answer(caches, handle, answer),
                Some(Action::Answer(Client::Lookup(number), answer)) => self.lookups.answer(number, answer),
                Some(Action::Count(counter)) => caches.count(counter),
            }
        }
        if has_answered {
            resolver.progress.notify_all();
        }
        self.helper.wake_by(self.engine.due_at());
    }
}
