//! The shared tables, opened for inspection.

use drivers::clock;
use drivers::settings::Settings;
use resolver::cache::files::{Location, Unusable};
use resolver::cache::{Kind, PathTable};

use crate::complain;

pub struct Tables {
    pub user: Option<PathTable>,
    /// `None` also when the service has stopped vouching for it.
    pub system: Option<PathTable>,
    /// Whether a table exists but could not be used.
    pub any_unusable: bool,
}

pub fn is_vouched_for(system: &PathTable) -> bool {
    clock::now() < system.vouched_until()
}

impl Tables {
    pub fn open(settings: &Settings) -> Self {
        let mut any_unusable = false;
        let mut open = |location: Location| match location.map() {
            Ok(table) => Some(table),
            Err(Unusable::Missing) => None,
            Err(cause) => {
                complain(format_args!("cannot use {}: {cause}; see `rdmaresolve doctor`", location.path().display()));
                any_unusable = true;
                None
            }
        };
        let user = open(Location::user(&settings.table_dir));
        let system = open(Location::system(&settings.service_dir)).filter(is_vouched_for);
        Self { user, system, any_unusable }
    }

    pub fn each(&self) -> impl Iterator<Item = (Kind, &PathTable)> {
        [(Kind::User, &self.user), (Kind::System, &self.system)]
            .into_iter()
            .filter_map(|(kind, table)| Some((kind, table.as_ref()?)))
    }
}

pub fn label(kind: Kind) -> &'static str {
    match kind {
        Kind::User => "user",
        Kind::System => "system",
    }
}
