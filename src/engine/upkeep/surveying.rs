//! Running surveys: reading the QoS bit, drawing samples from the table, and acting on what they show.

use std::time::Duration;

use tables::counters::Counter;
use tables::{Entry, PathTable};
use wire::mad::SaRequest;
use wire::{CheckedPath, Lid, Moment, PKey, PathKey, PathQuery, PathRecord};

use super::guessing::Guesses;
use super::state::{Qos, Surveying, Upkeep};
use super::survey::{Finding, SAMPLES, Survey};
use crate::store;

/// After a survey that the SA did not answer. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

impl Upkeep {
    /// Someone needs a path that the table lacks, so the first survey does not wait its turn.
    pub fn note_miss(&mut self, key: &PathKey, now: Moment) {
        self.sources.insert(key.ends.sgid);
        if self.qos == Qos::NotAsked && self.unanswered_surveys == 0 && matches!(self.surveying, Surveying::Due(_)) {
            self.surveying = Surveying::Due(now);
        }
    }

    pub(super) fn begin_survey(&mut self, now: Moment) {
        let partitions = self.port.partitions.iter().map(|(pkey, _)| pkey.as_full()).collect();
        self.surveying = Surveying::Running(Survey::new(partitions, now));
        self.read_qos();
    }

    pub(super) fn read_qos(&mut self) {
        self.read_qos_at = Moment::NEVER;
        self.to_send.push_back(SaRequest::ClassPortInfo);
    }

    pub(super) fn postpone_survey(&mut self, now: Moment) {
        log::warn!("{}: the SA does not answer our survey", self.port.name);
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.unanswered_surveys)).min(LONGEST_PAUSE);
        self.unanswered_surveys += 1;
        self.surveying = Surveying::Due(now + pause.mul_f64(0.5 + self.pacer.random.f64() / 2.0));
    }

    pub(super) fn take_qos(&mut self, table: &PathTable, qos: Qos, now: Moment) {
        let (was_general, before) = (self.is_general(), self.qos);
        (self.qos, self.unanswered_surveys) = (qos, 0);
        self.read_qos_at = self.pacer.next_qos_reading_at(now);
        // The table that an earlier service left may be from when QoS was off.
        let has_changed_keys = was_general && (before == Qos::Off) != (qos == Qos::Off);
        if has_changed_keys || before == Qos::NotAsked && !self.is_general() {
            self.flush(table, now);
        }
        match self.port.qos_ports.filter(|_| self.is_general()) {
            _ if qos == before => {}
            _ if self.is_general() && qos == Qos::Off => {
                log::info!("{}: QoS is off: paths last while samples agree with them", self.port.name)
            }
            Some(ports) => log::info!("{}: QoS is on: all ports but {ports} share their paths", self.port.name),
            None => log::info!(
                "{}: paths depend on the service (QoS): caching on demand for ttl. Each port number costs a query for each \
                 peer, where `qos_ports` would let one table serve all that the policy does not name",
                self.port.name
            ),
        }
        self.store_guesses(table, now);
        // When every host starts at once, the samples that a job waits for go first.
        if self.guesses != Guesses::AwaitSurvey {
            self.ask_for_size();
        }
        self.plan_fetch(now);
    }

    fn ask_for_size(&mut self) {
        if !std::mem::replace(&mut self.has_asked_for_size, true) {
            self.to_send.push_back(SaRequest::Link(Lid((self.port.subnet.lid as u16).into())));
        }
    }

    /// Asks for the next sample, or ends the survey.
    pub(super) fn continue_survey(&mut self, table: &PathTable, now: Moment) {
        let mut survey = match std::mem::replace(&mut self.surveying, Surveying::Due(now)) {
            Surveying::Running(survey) => survey,
            due => return self.surveying = due,
        };
        let mut random = self.pacer.random.fork();
        let sample =
            if self.is_general() { survey.next_sample(|pkey| self.draw(table, pkey, random.usize(..))) } else { None };
        if let Some(key) = sample {
            self.to_send.push_back(SaRequest::Path(key.query()));
            table.counters().add(Counter::SaQueries, 1);
            self.surveying = Surveying::Running(survey);
        } else {
            let requests = 1 + SAMPLES * self.usual_paths.len().max(1);
            self.surveying = Surveying::Due(self.pacer.next_survey_at(requests, survey.began).max(now));
            if self.guesses == Guesses::AwaitSurvey {
                self.give_up_guesses(now);
            }
            self.ask_for_size();
        }
    }

    /// A sample speaks for the others only if it is as old as what we know of them: a path from before the
    /// last sample, or else the oldest. A later one would agree even if all the rest were stale.
    fn draw(&self, table: &PathTable, pkey: PKey, start: usize) -> Option<(PathKey, Entry)> {
        let paths = || self.sampled_paths(table, pkey, start);
        let sampled_at = table.sampled_at(&paths().next()?.0);
        let old = paths().find(|(_, entry)| entry.asked_at <= sampled_at);
        old.or_else(|| paths().min_by_key(|(_, entry)| entry.asked_at))
    }

    /// `fresh` is `None` if the SA has no path. True if the sample renews its partition's paths.
    pub(super) fn take_sample(
        &mut self,
        table: &PathTable,
        query: PathQuery,
        asked_at: Moment,
        fresh: Option<PathRecord>,
        now: Moment,
    ) -> bool {
        let (Some(key), Surveying::Running(survey)) = (self.key(query), &mut self.surveying) else { return false };
        let fresh = match fresh.map(|record| CheckedPath::new(record, &key)).transpose() {
            Ok(fresh) => fresh,
            Err(fault) => {
                table.counters().add(store::refuse(&key, fault), 1);
                return false;
            }
        };
        let (finding, began) = (survey.compare(fresh.map(|path| *path)), survey.began);
        match finding {
            Finding::TableDiffers => {
                log::info!("{}: a sample differs from the table: dropping its paths", self.port.name);
                // Each wrong guess is counted as it is replaced.
                self.store(table, &key, fresh, asked_at, now);
                self.give_up_guesses(now);
                self.flush(table, now);
            }
            Finding::PartitionAgrees => {
                if table.sampled_at(&key) <= table.port_doubted_at(&key.ends) {
                    log::info!("{}: a sample agrees with the paths of partition {}", self.port.name, key.ends.pkey);
                }
                table.note_sample(&key, began);
                self.note_survey_agrees();
            }
            Finding::Nothing => {}
        }
        self.store(table, &key, fresh, asked_at, now);
        finding == Finding::PartitionAgrees
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{START, key};
    use crate::upkeep::rig::{Rig, Sa, is_sample, is_survey, when};

    /// Its table has come, and no other will.
    fn without_more_tables() -> Rig {
        let mut rig = Rig::settled(Sa::new());
        rig.sa.drops = SaRequest::is_bulk;
        rig
    }

    #[test]
    fn surveys_of_two_samples_keep_a_table_beyond_service_ttl() {
        let mut rig = without_more_tables();
        let sent = rig.run_to(1000);
        let surveys = when(&sent, is_survey);
        assert!(surveys.windows(2).all(|pair| (180..=225).contains(&(pair[1] - pair[0]))), "{surveys:?}");
        assert!(surveys.len() >= 4 && when(&sent, is_sample).len() == 2 * surveys.len() && rig.serves(9));
    }

    #[test]
    fn a_changed_fabric_or_qos_ends_the_table_at_the_next_survey() {
        let changes: [fn(&mut Sa); 2] =
            [|sa| sa.paths.iter_mut().for_each(|path| path.mtu = 0x84), |sa| sa.qos_is_on = true];
        for change in changes {
            let mut rig = without_more_tables();
            change(&mut rig.sa);
            rig.run_to(226);
            assert!((2..10).filter(|&peer| rig.serves(peer)).count() <= 1);
        }
    }

    #[test]
    fn an_unanswered_survey_is_tried_again_at_doubling_pauses_of_up_to_half_a_minute() {
        let surveys = when(&Rig::new(Sa { drops: |_| true, ..Sa::new() }).run_to(300), is_survey);
        let pauses: Vec<_> = surveys.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert!(pauses[0] <= 1 && (4..=8).contains(&pauses[3]), "{pauses:?}");
        assert!(pauses[5..].iter().all(|pause| (15..=30).contains(pause)), "{pauses:?}");
    }

    #[test]
    fn a_miss_brings_only_the_first_survey_forward() {
        let is_hastened = |mut rig: Rig| {
            rig.upkeep.surveying = Surveying::Due(Moment::NEVER);
            rig.upkeep.note_miss(&key(9), START);
            rig.upkeep.next_due() == START
        };
        let unanswered = Rig::settled(Sa { drops: |_| true, ..Sa::new() });
        assert_eq!([Rig::new(Sa::new()), Rig::settled(Sa::new()), unanswered].map(is_hastened), [true, false, false]);
    }

    #[test]
    fn a_path_that_is_newer_than_the_rest_is_never_the_sample() {
        let mut rig = without_more_tables();
        rig.run_to(230);
        for peer in 3..10 {
            let key = crate::fixtures::served_key(peer);
            rig.upkeep.store(&rig.host.own, &key, Some(crate::fixtures::path(peer)), rig.now, rig.now);
        }
        let drawn = |start| rig.upkeep.draw(&rig.host.own, PKey::DEFAULT, start).unwrap().0.ends.dgid.guid();
        assert!((0..2000).step_by(97).all(|start| drawn(start) == 2));
    }

    #[test]
    fn only_the_sample_that_renews_a_partition_is_news() {
        let mut rig = without_more_tables();
        rig.upkeep.begin_survey(rig.now);
        let mut news = Vec::new();
        while let Some(request) = rig.upkeep.take_due(&rig.host.own, rig.now) {
            news.push(rig.upkeep.hear(&rig.host.own, request, rig.now, rig.sa.answer(request), rig.now));
        }
        assert_eq!(news, [false, false, true]);
    }
}
