//! The shared tables, opened for inspection.

use std::collections::BTreeMap;

use drivers::clock;
use drivers::settings::Settings;
use drivers::table_file::{TablePlace, Unusable};
use drivers::table_memory::MappedTable;
use engine::{Evidence, Rules};
use tables::{Kind, PathTable};
use wire::{Moment, PathKey, PathRecord};

use crate::complain;

pub struct Tables {
    pub user: Option<MappedTable>,
    /// `None` also when the service has stopped, or its last heartbeat has run out.
    pub system: Option<MappedTable>,
    /// Whether a table exists but could not be used.
    pub any_unusable: bool,
    rules: Rules,
}

/// A path that has neither expired nor been voided.
pub struct LivePath {
    pub key: PathKey,
    pub record: PathRecord,
    pub asked_at: Moment,
    pub expires: Moment,
}

pub fn is_valid(system: &PathTable) -> bool {
    clock::now() < system.heartbeat().until
}

pub fn is_keeping_up(system: &PathTable) -> bool {
    system.heartbeat().is_live(clock::now())
}

impl Tables {
    pub fn open(settings: &Settings) -> Self {
        let mut any_unusable = false;
        let mut open = |place: TablePlace| match place.map() {
            Ok(table) => Some(table),
            Err(Unusable::Missing) => None,
            Err(cause) => {
                complain(format_args!("cannot use {}: {cause}; see `rdmaresolve doctor`", place.path().display()));
                any_unusable = true;
                None
            }
        };
        let user = open(TablePlace::user(&settings.table_dir));
        let system = open(TablePlace::system(&settings.service_dir)).filter(|table| is_valid(table));
        Self { user, system, any_unusable, rules: settings.rules() }
    }

    pub fn each(&self) -> impl Iterator<Item = &PathTable> {
        self.user.iter().chain(&self.system).map(|table| &**table)
    }

    pub fn live_paths<'a>(&'a self, table: &'a PathTable) -> impl Iterator<Item = LivePath> {
        let system = self.system.as_deref().filter(|_| table.kind == Kind::User);
        let (evidence, now) =
            (Evidence { own: table, system, rules: &self.rules, ports_changed: Moment::PAST }, clock::now());
        table.entries().filter_map(move |(key, entry)| {
            let expires = evidence.own_entry_expires(&key).filter(|&expires| now < expires)?;
            Some(LivePath { key, record: *entry.record?, asked_at: entry.asked_at, expires })
        })
    }
}

/// For root, a copy of each user's table. Whatever a user does to its own is no fault of this host's.
pub fn of_all_users(settings: &Settings) -> BTreeMap<u32, (TablePlace, PathTable)> {
    let copy = |(user, place): (u32, TablePlace)| match place.open().and_then(|file| file.copy()) {
        Ok(table) => Some((user, (place, table))),
        Err(Unusable::Missing) => None,
        Err(cause) => {
            complain(format_args!("skipped {}: {cause}", place.path().display()));
            None
        }
    };
    TablePlace::of_all_users(&settings.table_dir).into_iter().filter_map(copy).collect()
}

pub fn label(kind: Kind) -> &'static str {
    match kind {
        Kind::User => "user",
        Kind::System => "system",
    }
}
