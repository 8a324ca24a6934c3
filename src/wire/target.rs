//! A connection that someone may want to make.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{AF_IB, Endpoints, PathQuery, PortSpace, SockAddr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    /// Unset to leave the choice to the kernel.
    pub source: SockAddr,
    pub destination: SockAddr,
    pub space: PortSpace,
    pub tos: u8,
    padding: [u8; 3],
}

impl Target {
    pub fn new(source: SockAddr, destination: SockAddr, space: PortSpace, tos: u8) -> Self {
        Self { source: source.without_port(), destination, space, tos, padding: [0; 3] }
    }

    /// A connection between these ports, to no service in particular.
    pub fn of_gids(ends: Endpoints) -> Self {
        Self::new(SockAddr::ib(ends.sgid, ends.pkey), SockAddr::ib(ends.dgid, ends.pkey), PortSpace::IB, 0)
    }

    /// The same connection, to a peer that is known only by its GID.
    pub fn by_gid(&self, ends: Endpoints) -> Self {
        let destination = SockAddr::ib(ends.dgid, ends.pkey).with_service(self.destination.service(self.space));
        Self::new(SockAddr::ib(ends.sgid, ends.pkey), destination, PortSpace::IB, 0)
    }

    /// The port space for an id of our own. An `AF_IB` address carries its whole service ID, and `PS_IB` takes any.
    pub fn private_space(&self) -> PortSpace {
        if self.destination.family() == AF_IB { PortSpace::IB } else { self.space }
    }

    /// The query that the kernel sends once it has found these ends and this source.
    pub fn query(&self, ends: Endpoints, source: &SockAddr) -> PathQuery {
        PathQuery::of_connection(ends, source, &self.destination, self.space, self.tos)
    }

    pub fn words(&self) -> [u64; 13] {
        zerocopy::transmute!(*self)
    }
}
