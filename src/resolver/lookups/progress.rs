//! What a lookup reports to those who wait for it.

use std::io;
use std::sync::{Arc, OnceLock};

use drivers::clock;
use engine::{RouteError, Usable};
use tables::Kind;
use wire::{CheckedPath, Moment, PathFault};

use crate::Location;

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

impl Source {
    pub(crate) fn of(path: &Usable) -> Self {
        path.table.map_or(Self::Sa, Self::Table)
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
        Self { record: path.record, source: Source::of(&path), seen_at: path.seen_at, expires: path.expires }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("no neighbour answers for this address")]
    NoNeighbour,
    #[error("the source address is not this host's")]
    ForeignSource,
    #[error("the kernel cannot reach this address through an RDMA device: {0}")]
    Unreachable(io::Error),
    #[error("the address leads to no active InfiniBand or Omni-Path port in its partition")]
    NoSa,
    #[error("it is a broadcast or multicast address, which has no path")]
    Broadcast,
    #[error("the peer is beyond an InfiniBand router, so its route is left to the kernel")]
    Routed,
    #[error("the SA does not answer")]
    SaSilent,
    #[error("the SA has no path to this peer")]
    NoPath,
    #[error("the path query could not be sent: {0}")]
    NotSent(io::Error),
    #[error("the path that we read makes no sense, so programs get their route from librdmacm: {0}")]
    Unreadable(PathFault),
    #[error("{0}")]
    Unavailable(&'static str),
}

impl Failure {
    pub fn of_address(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::TimedOut => Self::NoNeighbour,
            io::ErrorKind::AddrNotAvailable => Self::ForeignSource,
            _ => Self::Unreachable(error),
        }
    }

    /// The kernel reports every refusal by the SA as `EINVAL`.
    pub fn of_route(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::TimedOut => Self::SaSilent,
            io::ErrorKind::InvalidInput => Self::NoPath,
            _ => Self::NotSent(error),
        }
    }
}

impl From<RouteError> for Failure {
    fn from(error: RouteError) -> Self {
        match error {
            RouteError::NoPath => Self::NoPath,
            RouteError::Unreadable(fault) => Self::Unreadable(fault),
            RouteError::Silent => Self::SaSilent,
            RouteError::NotSent(errno) => Self::NotSent(io::Error::from_raw_os_error(errno)),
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
pub struct Ticket {
    located: OnceLock<Located>,
    outcome: OnceLock<Result<Found, Failure>>,
}

impl Ticket {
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
