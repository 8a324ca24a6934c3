//! The caches together.

use std::io;

use drivers::clock;
use drivers::settings::Settings;
use engine::{Evidence, Need, Rules, Usable, Verdict};
use tables::counters::{Counter, Counters};
use wire::{Moment, PathKey};

use super::attachments::Attachments;
use super::counting::Counting;
use super::freshness::Freshness;
use super::hosts_file::HostsFile;
use super::locations::Locations;
use super::neighbours::Neighbours;
use super::path_tables::{PathTables, TableFiles};

pub struct Caches {
    pub settings: Settings,
    pub freshness: Freshness,
    pub locations: Locations,
    pub attachments: Attachments,
    pub neighbours: Neighbours,
    pub hosts: HostsFile,
    rules: Rules,
    counting: Counting,
    paths: PathTables,
}

impl Caches {
    pub fn new(settings: Settings) -> io::Result<Self> {
        Ok(Self {
            rules: settings.rules(),
            freshness: Freshness::default(),
            counting: Counting::new(settings.report_file.as_deref())?,
            locations: Locations::new(settings.ttl)?,
            attachments: Attachments::new(settings.ttl)?,
            neighbours: Neighbours::new(settings.ttl)?,
            paths: PathTables::default(),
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

    /// Maps the path tables, or looks whether their files have been replaced. True if the process has changed its user.
    pub fn attach_tables(&self, files: &mut TableFiles) -> bool {
        files.attach(&self.paths, &self.settings)
    }

    /// Puts empty private tables in their place, until they are next attached.
    pub fn detach_tables(&self, files: &mut TableFiles) {
        files.detach(&self.paths);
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
        if let Some(table) = self.paths.user() {
            table.note_change(clock::now());
        }
        self.freshness.note_port_change();
        self.count(Counter::Invalidations);
    }

    pub fn note_address_change(&self) {
        self.freshness.note_address_change();
        self.count(Counter::Invalidations);
    }

    pub fn count(&self, counter: Counter) {
        self.counting.add(counter, 1, self.paths.user());
    }

    #[inline(always)]
    pub fn count_hit(&self, hit: Counter) {
        if !self.counting.count_in_own_line(hit) {
            self.count_hit_without_line(hit);
        }
    }

    #[cold]
    fn count_hit_without_line(&self, hit: Counter) {
        self.counting.claim_line();
        self.count(hit);
    }

    /// This process's own.
    pub fn counters(&self) -> Counters<'_> {
        self.publish_hits();
        self.counting.own()
    }

    pub fn publish_hits(&self) {
        self.counting.publish(self.paths.user());
    }
}
