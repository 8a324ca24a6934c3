//! Carries out the route engine's queries and probes on private ids, and hands its answers on.

use std::io;
use std::time::Duration;

use drivers::clock;
use drivers::kernel_queries::{self, KERNELS_TIMEOUT};
use drivers::private_ids::PrivateIds;
use drivers::service_socket::ServiceRequest;
use drivers::ucma::KernelEvent;
use engine::addresses::LookupId;
use engine::{
    Action, Admission, Evidence, Outcome, RouteEngine, RouteError, RouteRequest, Timeout, TransactionId, Usable,
};
use wire::{Moment, PathKey, Target};

use crate::caches::Caches;

/// How often to look, while requests are held, whether anyone listens to the kernel's queries.
const LISTENER_CHECK: Duration = Duration::from_secs(1);

/// Who waits for a path or a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Client {
    /// One of the application's ids, by its handle in the kernel.
    Id(u32),
    Lookup(LookupId),
}

/// What the engine has decided that concerns a client.
pub enum Notice {
    Answer(Client, Result<Usable, RouteError>),
    /// The held id with this handle is to carry the query.
    AskItself(u32, TransactionId),
    /// If an application's id carries this query, its reply need no longer be read.
    Cancelled(TransactionId),
}

/// A request, with all that is needed to make it again.
#[derive(Clone, Copy)]
pub struct Route {
    /// The caller's own, before any sharing.
    pub key: PathKey,
    pub target: Target,
    pub request: RouteRequest,
}

pub struct RouteDriver {
    engine: RouteEngine<Client, Target>,
    private_ids: PrivateIds,
    listeners_checked_at: Moment,
}

/// Processes in different pid namespaces may share a table, so the pid alone would not tell them apart.
pub fn process_tag() -> u64 {
    clock::now().0 << 22 ^ u64::from(std::process::id())
}

pub fn hurry_service(caches: &Caches, timeout: Timeout) {
    let _ = ServiceRequest::Hurry(timeout.0.as_millis() as u16).send(&caches.settings.service_dir);
}

impl RouteDriver {
    pub fn new() -> Self {
        Self {
            engine: RouteEngine::new(process_tag()),
            private_ids: PrivateIds::default(),
            listeners_checked_at: Moment::PAST,
        }
    }

    pub fn engine(&self) -> &RouteEngine<Client, Target> {
        &self.engine
    }

    pub fn private_ids(&self) -> &PrivateIds {
        &self.private_ids
    }

    pub fn private_ids_mut(&mut self) -> &mut PrivateIds {
        &mut self.private_ids
    }

    /// The channel has the calling thread's credentials.
    pub fn open_channel(&mut self) {
        self.private_ids.open_channel();
    }

    pub fn request(
        &mut self,
        evidence: &Evidence,
        client: Client,
        route: Route,
        can_finish: impl FnOnce(&PrivateIds) -> bool,
        now: Moment,
    ) -> Admission {
        let can_finish = || can_finish(&self.private_ids);
        self.engine.request(
            evidence,
            (client, route.target),
            (route.key, evidence.shared_key(&route.key)),
            route.request,
            can_finish,
            now,
        )
    }

    pub fn withdraw(&mut self, client: Client) {
        self.engine.withdraw(client);
    }

    pub fn report(&mut self, caches: &Caches, transaction: TransactionId, outcome: Outcome) {
        if let Some(evidence) = caches.evidence() {
            self.engine.report(&evidence, transaction, outcome, clock::now());
        }
    }

    /// Takes what has come on the channel. Returns the events of ids that lookups made, as `PrivateIds::poll` does.
    pub fn poll(&mut self) -> io::Result<Vec<KernelEvent>> {
        if self.private_ids.fd().is_none() {
            self.private_ids.open_channel();
        }
        self.private_ids.poll()
    }

    pub fn step(&mut self, caches: &Caches, polled_at: Moment) {
        let (Some(evidence), now) = (caches.evidence(), clock::now()) else { return };
        if self.engine.holds_any() && now.since(self.listeners_checked_at) > LISTENER_CHECK {
            self.listeners_checked_at = now;
            // ibacm, or a service that has hung, sits on a query until the kernel stops waiting for it.
            let is_in_the_way = evidence.live_service(now).is_none() && kernel_queries::anyone_listens();
            let kernels_wait = if evidence.system.is_some() { engine::LONGEST_HOLD } else { KERNELS_TIMEOUT };
            self.engine.set_listener_delay(if is_in_the_way { kernels_wait } else { Duration::ZERO });
        }
        self.engine.step(&evidence, polled_at, clock::now());
    }

    /// Does what the engine has decided, and tells it the outcomes, until there is something for a client.
    pub fn next_notice(&mut self, caches: &Caches) -> Option<Notice> {
        loop {
            for (transaction, outcome) in self.private_ids.take_outcomes() {
                self.report(caches, transaction, outcome);
            }
            match self.engine.next_action()? {
                Action::Ask(query, key, target) => self.private_ids.ask(query, key.ends, &target),
                Action::Probe(probe, key, path) => self.private_ids.probe(probe, key.ends, path),
                Action::AskItself(query, Client::Id(handle)) => return Some(Notice::AskItself(handle, query)),
                Action::AskItself(query, Client::Lookup(_)) => self.report(caches, query, Outcome::Abandoned),
                Action::Hurry(timeout) => hurry_service(caches, timeout),
                Action::Recheck(query, is_awaited) => {
                    let _ = ServiceRequest::Recheck(query, is_awaited).send(&caches.settings.service_dir);
                }
                Action::Count(counter) => caches.count(counter),
                Action::Answer(client, answer) => return Some(Notice::Answer(client, answer)),
                Action::Cancel(transaction) => {
                    self.private_ids.cancel(transaction);
                    return Some(Notice::Cancelled(transaction));
                }
            }
        }
    }

    /// Gives up every request, and closes the channel. Returns who was waiting.
    pub fn abandon(&mut self, caches: &Caches) -> impl Iterator<Item = Client> + use<> {
        self.private_ids = PrivateIds::default();
        caches.evidence().map(|evidence| self.engine.abandon(&evidence, clock::now())).into_iter().flatten()
    }
}
