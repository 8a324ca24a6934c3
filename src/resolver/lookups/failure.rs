//! Why a lookup has no path.

use std::io;

use engine::RouteError;
use engine::addresses::AddressError;
use wire::PathFault;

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

impl From<AddressError> for Failure {
    fn from(error: AddressError) -> Self {
        match error {
            AddressError::Kernel(errno) => Self::of_address(io::Error::from_raw_os_error(errno)),
            AddressError::DeviceNotOpened => Self::Unavailable("the device was not opened in time"),
            AddressError::Broadcast => Self::Broadcast,
            AddressError::BeyondRouter => Self::Routed,
            AddressError::NoSa => Self::NoSa,
        }
    }
}
