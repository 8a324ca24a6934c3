//! The user's and the service's path tables, and keeping up with their files.

use std::time::Duration;

use drivers::clock;
use drivers::table_file::{TableFile, TablePlace, Unusable};
use drivers::table_memory::MappedTable;
use once_cell::race::OnceBox;
use rustix::process::{Uid, geteuid};
use tables::{Kind, PathTable};
use wire::Moment;

use crate::caches::Caches;

/// How often misses look for a table that has appeared or been replaced.
const RECHECK: Duration = Duration::from_secs(1);

/// Neither is mapped before the first miss on a port with an SA.
#[derive(Default)]
pub struct Paths {
    user: OnceBox<MappedTable>,
    system: OnceBox<MappedTable>,
}

impl Paths {
    #[inline(always)]
    pub fn user(&self) -> Option<&PathTable> {
        self.user.get().map(|table| &**table)
    }

    #[inline(always)]
    pub fn system(&self) -> Option<&PathTable> {
        self.system.get().map(|table| &**table)
    }
}

/// When the files were last looked at, and by which user.
#[derive(Default)]
pub struct Files(Option<(Uid, Moment)>);

impl Files {
    pub fn follow_change_of_user(&mut self, caches: &Caches) {
        if self.0.is_some_and(|(known, _)| known != geteuid()) {
            self.attach(caches);
        }
    }

    pub fn attach(&mut self, caches: &Caches) {
        let (Caches { paths, settings, .. }, user, now) = (caches, geteuid(), clock::coarse());
        [paths.user(), paths.system()].into_iter().flatten().for_each(PathTable::catch_up);
        if self.0.is_some_and(|(known, at)| known == user && now < at + RECHECK) {
            return;
        }
        let is_new_user = self.0.replace((user, now)).is_none_or(|(known, _)| known != user);

        let place = TablePlace::user(&settings.table_dir);
        // A process that has dropped its privileges must let go of the table that it had.
        if let Err(cause) = place.open_or_create().and_then(|file| show(&paths.user, Kind::User, Some(file)))
            && (is_new_user || paths.user().is_none())
        {
            log::warn!("{}: {cause}; paths stay private to this process", place.path().display());
            let _ = show(&paths.user, Kind::User, None);
        }

        let place = TablePlace::system(&settings.service_dir);
        match place.open().and_then(|file| show(&paths.system, Kind::System, Some(file))) {
            Ok(()) | Err(Unusable::Missing) => {}
            Err(cause) => log::warn!("{}: {cause}; it is ignored", place.path().display()),
        }
    }
}

fn show(place: &OnceBox<MappedTable>, kind: Kind, file: Option<TableFile>) -> Result<(), Unusable> {
    match place.get() {
        None => MappedTable::new(kind, file).map(|table| drop(place.set(Box::new(table)))),
        Some(table) if file.as_ref().is_some_and(|file| Some(file.source.id) == table.file()) => Ok(()),
        Some(table) => table.turn_to(file),
    }
}
