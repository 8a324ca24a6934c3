//! Bringing an id's request to the engine, and doing as it says.

use std::io;

use drivers::clock;
use drivers::private_ids::PrivateIds;
use drivers::sys::descriptor::FileId;
use drivers::ucma::KernelId;
use engine::held_id::Ending;
use engine::{Admission, Caller, Evidence, Outcome, TransactionId};

use super::connection::Connection;
use super::note::IdState;
use super::waiting::{Ids, Wait, WaitingId};
use crate::route_driver::{Client, Route};

/// Whether the helper can be counted on to finish an id.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum HelperFitness {
    /// There is none, or it has a scheduling class in which it may starve.
    #[default]
    Unfit,
    Fit,
    /// The process has changed its credentials, so the kernel lets the helper use none of the caller's ids.
    Outdated,
}

impl HelperFitness {
    /// If the calling thread may use both an id and the helper's channel, so may the helper.
    pub fn serves_caller(&mut self, helpers: &PrivateIds) -> bool {
        if *self == Self::Fit && !helpers.channel_is_usable() {
            *self = Self::Outdated;
        }
        *self == Self::Fit
    }
}

impl Ids<'_> {
    /// Sees to it that the id gets exactly one event, without waiting. `None` leaves it to librdmacm.
    pub fn start(
        &mut self,
        connection: &Connection,
        route: Route,
        helper: &mut HelperFitness,
    ) -> Option<io::Result<()>> {
        let (evidence, kernel) = (self.caches.evidence()?, connection.kernel);
        // While an id is held, its channel is known to be open to the helper.
        let proven = self.waiting.held_channel(kernel.channel);
        let channel_file = proven.or_else(|| FileId::of(kernel.channel).ok())?;
        let id = WaitingId {
            address: connection.address,
            kernel,
            channel_file,
            route,
            wait: Wait::Held,
            has_new_tos: false,
        };
        // An id that had this handle was closed behind our back.
        self.end_wait(kernel.handle, Outcome::Abandoned);

        let promised = if route.request.caller == Caller::PromisedId { IdState::PROMISED } else { 0 };
        // Once its event is queued, another thread may fetch that and destroy the id. So the note comes first.
        Some(match self.admit(&evidence, &id, proven.is_some(), helper, route.request.since) {
            Admission::Hit(usable) => connection.set_path(&usable),
            Admission::Held => {
                log::debug!("route to {}: asking the SA or the peer", route.target.destination);
                connection.note.set(IdState::WAITING | IdState::WAS_HELD | promised, true);
                self.waiting.insert(id);
                Ok(())
            }
            Admission::OwnQuery(query) => {
                log::debug!("route to {}: asking the SA", route.target.destination);
                connection.note.set(IdState::WAITING | promised, true);
                self.waiting.insert(WaitingId { wait: Wait::Asking(query), ..id });
                let asked = kernel.resolve_route(route.request.timeout.0);
                if asked.is_err() {
                    self.end_wait(kernel.handle, Outcome::Abandoned);
                    connection.note.set(IdState::WAITING | IdState::PROMISED, false);
                }
                asked
            }
        })
    }

    /// A held id's turn has come, and it is to carry its own query.
    pub fn ask_itself(&mut self, handle: u32, query: TransactionId) {
        let Some(id) = self.waiting.remove(handle).filter(|id| id.checked().is_some()) else {
            return self.routes.report(self.caches, query, Outcome::Abandoned);
        };
        let timeout = id.route.request.timeout.0;
        match (!id.has_new_tos).then(|| id.kernel.resolve_route(timeout)) {
            Some(Ok(())) => self.waiting.insert(WaitingId { wait: Wait::Asking(query), ..id }),
            // The kernel knows no SM for now, which is the SA's silence like any other.
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                self.routes.report(self.caches, query, Outcome::Lost);
                self.admit_again(id, &mut HelperFitness::Fit);
            }
            Some(Err(_)) | None => {
                self.routes.report(self.caches, query, Outcome::Abandoned);
                if id.kernel.lacks_route() {
                    self.finish(id, Ending::AskItself(timeout));
                }
            }
        }
    }

    /// Goes on with an id that was let go of in order to move, and is now `kernel`.
    pub fn take_back(&mut self, id: WaitingId, kernel: KernelId, helper: &mut HelperFitness) {
        let Ok(channel_file) = FileId::of(kernel.channel) else { return };
        // We would not have heard of a new ToS meanwhile.
        let id = WaitingId { kernel, channel_file, has_new_tos: true, ..id };
        match id.wait {
            Wait::Asking(_) => {}
            Wait::Posted { status, .. } => self.finish(id, Ending::PostError(status)),
            Wait::TurnedAway => self.finish(id, Ending::AskItself(id.route.request.timeout.0)),
            Wait::Held => self.admit_again(id, helper),
        }
    }

    fn admit_again(&mut self, id: WaitingId, helper: &mut HelperFitness) {
        let Some(evidence) = self.caches.evidence() else { return };
        match self.admit(&evidence, &id, false, helper, clock::now()) {
            Admission::Hit(usable) => self.finish(id, Ending::SetPath(usable.record)),
            Admission::Held => self.waiting.insert(id),
            // Its ToS may have changed meanwhile, so we do not learn from its query.
            Admission::OwnQuery(query) => {
                self.routes.report(self.caches, query, Outcome::Abandoned);
                self.finish(id, Ending::AskItself(id.route.request.timeout.0));
            }
        }
    }

    fn admit(
        &mut self,
        evidence: &Evidence,
        id: &WaitingId,
        is_proven: bool,
        helper: &mut HelperFitness,
        now: wire::Moment,
    ) -> Admission {
        self.routes.request(
            evidence,
            Client::Id(id.kernel.handle),
            id.route,
            |private_ids| (is_proven || helper.serves_caller(private_ids)) && id.kernel.lacks_route(),
            now,
        )
    }
}
