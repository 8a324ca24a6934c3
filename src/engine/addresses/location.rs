//! Where an address leads.

use wire::{Attachment, Endpoints, Moment, PathKey, SockAddr, Target};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// In the form that a table stores. The default leads to no port with an SA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Location {
    pub ends: Endpoints,
    /// Set if the kernel could not resolve the address, so that the peer is reached by its GID.
    pub(super) by_gid: u16,
    pub(super) padding: u32,
    pub(super) attachment: Attachment,
    pub source: SockAddr,
    /// A change from then on may be missing from it.
    pub asked_at: Moment,
}

impl Location {
    /// The connection to have the kernel ask the SA about.
    pub fn to_ask(&self, target: &Target) -> Target {
        if self.by_gid == 0 {
            Target::new(self.source, target.destination, target.space, target.tos)
        } else {
            target.by_gid(self.ends)
        }
    }

    /// `None` if we give no route for this address.
    pub fn key(&self, target: &Target) -> Option<PathKey> {
        let asked = self.to_ask(target);
        let attachment = self.attachment.get().filter(|_| !self.ends.is_routed())?;
        Some(PathKey::new(asked.query(self.ends, &asked.source), attachment))
    }

    pub fn has_sa(&self) -> bool {
        self.attachment.get().is_some()
    }

    /// Whether the kernel could not resolve the address, so that only a connection by GID reaches the peer.
    pub fn is_by_gid(&self) -> bool {
        self.by_gid != 0
    }

    pub fn is_local(&self) -> bool {
        self.ends.sgid == self.ends.dgid
    }

    /// Unset if the source is a GID.
    pub fn ip_source(&self) -> SockAddr {
        if self.source.ip().is_some() { self.source } else { SockAddr::default() }
    }
}
