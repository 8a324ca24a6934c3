//! What a lookup reports to those who wait for it.

use std::sync::{Arc, OnceLock};

use drivers::clock;
use engine::Usable;
use engine::addresses::{Finder, Location};
use tables::Kind;
use wire::{CheckedPath, Moment};

use super::failure::Failure;

/// Who answered one step of a lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Caller,
    Cache,
    HostsFile,
    Getaddrinfo,
    Kernel,
    Ibacm,
    Table(Kind),
    Sa,
}

impl From<Finder> for Source {
    fn from(finder: Finder) -> Self {
        match finder {
            Finder::Kernel => Self::Kernel,
            Finder::HostsFile => Self::HostsFile,
            Finder::Ibacm => Self::Ibacm,
        }
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Self::Caller => "caller",
            Self::Cache => "cache",
            Self::HostsFile => "ACM hosts file",
            Self::Getaddrinfo => "getaddrinfo",
            Self::Kernel => "kernel",
            Self::Ibacm => "ibacm",
            Self::Table(kind) => kind.name(),
            Self::Sa => "SA",
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub record: CheckedPath,
    pub source: Source,
    /// When the peer was last known to be there.
    pub seen_at: Moment,
    pub(crate) expires: Moment,
}

impl From<Usable> for Found {
    fn from(path: Usable) -> Self {
        Self {
            record: path.record,
            source: path.table.map_or(Source::Sa, Source::Table),
            seen_at: path.seen_at,
            expires: path.expires,
        }
    }
}

pub struct Located {
    pub location: Location,
    pub source: Source,
    pub at: Moment,
}

/// A lookup's results, as they come.
#[derive(Default)]
pub struct Progress {
    located: OnceLock<Located>,
    outcome: OnceLock<Result<Found, Failure>>,
}

impl Progress {
    pub(crate) fn failed(failure: Failure) -> Arc<Self> {
        Arc::new(Self { outcome: Err(failure).into(), ..Self::default() })
    }

    pub(crate) fn locate(&self, location: Location, source: Source) {
        let _ = self.located.set(Located { location, source, at: clock::now() });
    }

    pub(crate) fn end(&self, outcome: Result<Found, Failure>) {
        let _ = self.outcome.set(outcome);
    }

    pub fn located(&self) -> Option<&Located> {
        self.located.get()
    }

    pub fn outcome(&self) -> Option<&Result<Found, Failure>> {
        self.outcome.get()
    }
}
