//! Taking an id out of our hands and the engine's: its event has been fetched, or it is being destroyed or moved.

use std::os::fd::RawFd;

use engine::Outcome;

use super::waiting::{Ids, Wait, WaitingId};
use crate::route_driver::Client;

impl Ids<'_> {
    /// The engine hears the outcome only if the id carried a query of its. A twin is left to the caller.
    pub fn end_wait(&mut self, handle: u32, outcome: Outcome) -> Option<WaitingId> {
        let id = self.waiting.remove(handle)?;
        match id.wait {
            Wait::Asking(query) => self.routes.report(self.caches, query, outcome),
            Wait::Held | Wait::TurnedAway | Wait::Posted { .. } => self.routes.withdraw(Client::Id(handle)),
        }
        Some(id)
    }

    /// Returns the id if it has yet to get its event.
    pub fn let_go(&mut self, address: usize, handle: u32, is_synchronous: bool) -> Option<WaitingId> {
        if !self.waiting.has(address, handle) {
            return None;
        }
        let id = self.end_wait(handle, Outcome::Abandoned)?;
        match id.wait {
            // Another thread has the twin's event, and is about to tell us.
            Wait::Posted { twin: Some(twin), status } if twin.destroy_and_count() != 0 => {
                if !is_synchronous {
                    self.waiting.insert(WaitingId { wait: Wait::Posted { twin: None, status }, ..id });
                }
                None
            }
            _ => Some(id),
        }
    }

    /// Closing a channel destroys its ids in the kernel, twins included.
    pub fn let_go_of_channel(&mut self, channel: RawFd) {
        let on_channel = self.waiting.all.values().filter(|id| id.kernel.channel == channel);
        for handle in on_channel.map(|id| id.kernel.handle).collect::<Vec<_>>() {
            self.end_wait(handle, Outcome::Abandoned);
        }
    }
}
