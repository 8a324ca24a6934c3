//! The user's and the service's path tables, and keeping up with their files.

use std::time::Duration;

use drivers::clock;
use drivers::settings::Settings;
use drivers::table_file::{TableFile, TablePlace, Unusable};
use drivers::table_memory::MappedTable;
use once_cell::race::OnceBox;
use rustix::process::{Uid, geteuid};
use tables::{Kind, PathTable};
use wire::Moment;

/// How often misses look for a table that has appeared or been replaced.
const RECHECK: Duration = Duration::from_secs(1);

/// Neither is mapped before the first miss on a port with an SA.
#[derive(Default)]
pub struct PathTables {
    user: OnceBox<MappedTable>,
    system: OnceBox<MappedTable>,
}

impl PathTables {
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
pub struct TableFiles(Option<(Uid, Moment)>);

impl TableFiles {
    pub fn is_for_another_user(&self) -> bool {
        self.0.is_some_and(|(known, _)| known != geteuid())
    }

    pub(super) fn detach(&mut self, paths: &PathTables) {
        self.0 = None;
        for table in [&paths.user, &paths.system].into_iter().filter_map(OnceBox::get) {
            let _ = table.turn_to(None);
        }
    }

    /// True if the process has changed its user since the last call.
    pub(super) fn attach(&mut self, paths: &PathTables, settings: &Settings) -> bool {
        let (user, now) = (geteuid(), clock::coarse());
        [paths.user(), paths.system()].into_iter().flatten().for_each(PathTable::catch_up);
        if self.0.is_some_and(|(known, at)| known == user && now < at + RECHECK) {
            return false;
        }
        let earlier_user = self.0.replace((user, now)).map(|(known, _)| known);
        let is_new_user = earlier_user != Some(user);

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
        is_new_user && earlier_user.is_some()
    }
}

fn show(place: &OnceBox<MappedTable>, kind: Kind, file: Option<TableFile>) -> Result<(), Unusable> {
    match place.get() {
        None => MappedTable::new(kind, file).map(|table| drop(place.set(Box::new(table)))),
        Some(table) if file.as_ref().is_some_and(|file| Some(file.source.id) == table.file()) => Ok(()),
        Some(table) => table.turn_to(file),
    }
}
