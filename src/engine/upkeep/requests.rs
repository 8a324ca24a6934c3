//! The upkeep's requests to the SA: when each is due, and which part of it takes the reply.

use tables::PathTable;
use wire::Moment;
use wire::mad::{SaReply, SaRequest};

use super::state::{Qos, Surveying, Topology, Upkeep};
use crate::sa_client::SaError;

impl Upkeep {
    pub fn next_due(&self) -> Moment {
        let survey_at = match self.surveying {
            Surveying::Due(at) => at,
            Surveying::Running(_) => Moment::NEVER,
        };
        if self.to_send.is_empty() { survey_at.min(self.fetch_at.unwrap_or(Moment::NEVER)) } else { Moment::PAST }
    }

    /// The next request to send.
    pub fn take_due(&mut self, table: &PathTable, now: Moment) -> Option<SaRequest> {
        if matches!(self.surveying, Surveying::Due(at) if now >= at) {
            self.begin_survey(now);
        }
        if self.fetch_at.is_some_and(|at| now >= at) {
            self.fetch(table, now);
        }
        self.to_send.pop_front()
    }

    /// Takes the outcome of one of our requests. True if many paths may have become usable.
    pub fn hear(
        &mut self,
        table: &PathTable,
        request: SaRequest,
        asked_at: Moment,
        result: Result<SaReply, SaError>,
        now: Moment,
    ) -> bool {
        let is_unanswered = matches!(result, Err(SaError::Silent | SaError::Busy));
        match request {
            SaRequest::ClassPortInfo | SaRequest::Path(_) if is_unanswered => self.postpone_survey(now),
            SaRequest::ClassPortInfo => {
                // With a full table there is no other query to tell `stats` how the SA is doing.
                table.traffic(self.port.gid, now).change_timing(now, |timing| timing.recent = now.since(asked_at));
                let qos = match result.ok().and_then(|reply| reply.qos_is_on()) {
                    None => Qos::Unknown,
                    Some(true) => Qos::On,
                    Some(false) => Qos::Off,
                };
                self.take_qos(table, qos, now);
                self.continue_survey(table, now);
            }
            SaRequest::Path(query) => {
                let agrees = self.take_sample(table, query, asked_at, result.ok().and_then(|reply| reply.path()), now);
                self.continue_survey(table, now);
                return agrees;
            }
            SaRequest::AllPaths(..) => {
                if let Some(awaited) = &mut self.awaited_tables {
                    awaited.count = awaited.count.saturating_sub(1);
                }
                match result {
                    Ok(reply) => self.take_table(table, &reply, asked_at, now),
                    Err(error) => {
                        log::warn!("{}: cannot fetch all paths, so they are cached on demand: {error}", self.port.name)
                    }
                }
                return true;
            }
            SaRequest::Link(_) => {
                self.topology = if is_unanswered { Topology::Withheld } else { Topology::Told };
                match result.ok().and_then(|reply| reply.far_end_of_link()) {
                    Some(switch) => self.to_send.push_back(SaRequest::Switch(switch)),
                    None => self.take_size(None, now),
                }
            }
            SaRequest::Switch(_) => {
                let top = result.ok().and_then(|reply| reply.top_lid());
                self.take_size(top, now);
                if top.is_some() {
                    self.subscribe_if_small();
                }
            }
            SaRequest::Subscribe(_) | SaRequest::Unsubscribe(_) => {}
        }
        false
    }
}
