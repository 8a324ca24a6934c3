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
        let next = survey_at
            .min(self.fetch_at.unwrap_or(Moment::NEVER))
            .min(self.read_qos_at)
            .min(self.next_promise_check_at());
        if self.to_send.is_empty() { next } else { Moment::PAST }
    }

    /// The next request to send.
    pub fn take_due(&mut self, table: &PathTable, now: Moment) -> Option<SaRequest> {
        if matches!(self.surveying, Surveying::Due(at) if now >= at) {
            self.begin_survey(now);
        }
        // A survey that is under way has just read it, and would take the reply for its own.
        if now >= self.read_qos_at {
            match self.surveying {
                Surveying::Due(_) => self.read_qos(),
                Surveying::Running(_) => self.read_qos_at = self.pacer.next_qos_reading_at(now),
            }
        }
        if now >= self.next_promise_check_at() {
            self.begin_promise_check(table, now);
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
        // With a full table there is no other query to show how the SA is doing.
        if result.is_ok() && matches!(request, SaRequest::ClassPortInfo | SaRequest::Path(_)) {
            table.traffic(self.port.gid, now).change_timing(now, |timing| timing.recent = now.since(asked_at));
        }
        match request {
            SaRequest::Path(query) if self.is_promise_check(&query) => {
                let reply = (!is_unanswered).then(|| result.ok().and_then(|reply| reply.path()));
                self.take_promise_check(table, reply, now);
            }
            SaRequest::ClassPortInfo | SaRequest::Path(_) if is_unanswered => self.postpone_survey(now),
            SaRequest::ClassPortInfo => {
                let qos = match result.ok().and_then(|reply| reply.qos_is_on()) {
                    None => Qos::Unknown,
                    Some(true) => Qos::On,
                    Some(false) => Qos::Off,
                };
                self.take_qos(table, qos, now);
                // A survey may have begun while an earlier reading was out, and then gets two replies.
                if !matches!(&self.surveying, Surveying::Running(survey) if survey.awaits_sample()) {
                    self.continue_survey(table, now);
                }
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
