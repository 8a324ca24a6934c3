//! All that a hit reads.

use std::io;

use drivers::clock;
use drivers::settings::Settings;
use engine::{Evidence, Need, Rules, Usable, Verdict};
use tables::Kind;
use tables::counters::Counter;
use wire::{Moment, PathKey};

use crate::answers::Answers;
use crate::attachments::Attachments;
use crate::freshness::Freshness;
use crate::locations::Locations;
use crate::names::HostsFile;
use crate::paths::Paths;
use crate::tally::{Hit, Tally};

pub struct Caches {
    pub settings: Settings,
    rules: Rules,
    pub freshness: Freshness,
    pub tally: Tally,
    pub answers: Answers,
    pub locations: Locations,
    pub attachments: Attachments,
    pub paths: Paths,
    pub hosts: HostsFile,
}

impl Caches {
    pub fn new(settings: Settings) -> io::Result<Self> {
        Ok(Self {
            rules: settings.rules(),
            freshness: Freshness::default(),
            tally: Tally::new(settings.report_file.as_deref())?,
            answers: Answers::new()?,
            locations: Locations::new(settings.ttl)?,
            attachments: Attachments::new(settings.ttl)?,
            paths: Paths::default(),
            hosts: HostsFile::new(&settings),
            settings,
        })
    }

    /// `None` before the first miss on a port with an SA.
    #[inline(always)]
    pub fn evidence(&self) -> Option<Evidence<'_>> {
        let (own, system) = (self.paths.user()?, self.paths.system());
        Some(Evidence { own, system, rules: &self.rules, ports_changed: self.freshness.ports_changed() })
    }

    /// The path, if it can be used with no further ado.
    #[inline(always)]
    pub fn usable_path(&self, key: &PathKey, need: Need, now: Moment) -> Option<Usable> {
        let (watched_until, evidence) = (self.freshness.watched(now)?, self.evidence()?);
        match evidence.judge(&evidence.shared_key(key), need, now, now) {
            Verdict::Use(usable) => Some(Usable { expires: usable.expires.min(watched_until), ..usable }),
            _ => None,
        }
    }

    pub fn note_port_change(&self) {
        self.paths.user().inspect(|table| table.note_change(clock::now()));
        self.freshness.note_port_change();
        self.count(Counter::Invalidations);
    }

    pub fn note_address_change(&self) {
        self.freshness.note_address_change();
        self.count(Counter::Invalidations);
    }

    pub fn count(&self, counter: Counter) {
        self.tally.add(counter, 1, self.paths.user());
    }

    #[inline(always)]
    pub fn count_hit(&self, hit: Hit) {
        if !self.tally.count_in_own_line(hit) {
            self.count_hit_without_line(hit);
        }
    }

    #[inline(always)]
    pub fn count_route_hit(&self, path: &Usable) {
        self.count_hit(Hit::Route);
        if path.table == Some(Kind::System) {
            self.count_hit(Hit::Served);
        }
    }

    #[cold]
    fn count_hit_without_line(&self, hit: Hit) {
        self.tally.claim_line();
        self.count(hit.counter());
    }

    pub fn publish_hits(&self) {
        self.tally.publish(self.paths.user());
    }
}
