//! What a lookup reports to those who wait for it.

use std::io;
use std::sync::{Arc, OnceLock};

use super::{Found, Location, Source};
use drivers::clock;
use wire::Moment;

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
    #[error("the SA does not answer")]
    SaSilent,
    #[error("the SA has no path to this peer")]
    NoPath,
    #[error("the path query could not be sent: {0}")]
    NotSent(io::Error),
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
    pub(super) fn failed(failure: Failure) -> Arc<Self> {
        Arc::new(Self { outcome: Err(failure).into(), ..Self::default() })
    }

    pub(super) fn locate(&self, location: Location, source: Source) {
        let _ = self.located.set(Located { location, source, at: clock::now() });
    }

    pub(super) fn end(&self, outcome: Result<Found, Failure>) {
        let _ = self.outcome.set(outcome);
    }

    pub fn located(&self) -> Option<&Located> {
        self.located.get()
    }

    pub fn outcome(&self) -> Option<&Result<Found, Failure>> {
        self.outcome.get()
    }
}
