//! What drivers and the ARP engine say to each other.

use std::net::IpAddr;
use std::time::Duration;

use wire::{Endpoints, Gid, Moment, PKey};

use crate::routes::TransactionId;
use crate::timeout::Timeout;

/// An IPoIB interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub port: Gid,
    pub pkey: PKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub ip: IpAddr,
    pub link: Link,
}

/// Two of the kernel's running counts. Another host's ARP request adds one to each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PacketCounts {
    /// Lookups in the ARP table, on all links. A program's questions about neighbours count too.
    pub arp_lookups: u64,
    /// Packets of any kind on one link.
    pub received: u64,
}

/// A caller needs a neighbour that the kernel does not know.
#[derive(Clone, Copy, Debug)]
pub struct ArpRequest {
    pub neighbour: Neighbour,
    pub timeout: Timeout,
    /// When it was first made. It keeps that if its id moves to another channel.
    pub since: Moment,
    /// Whether its caller has another way to the peer, and so wants to hear soon that none answers.
    pub has_fallback: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArpAdmission {
    /// The caller is to ask the kernel now.
    Go,
    /// An [`ArpAction::Release`] follows, unless the request is withdrawn first.
    Held,
}

/// `W` names a waiting request, and `H` is whatever the driver needs in order to solicit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArpAction<W, H> {
    /// Have the kernel ask for this neighbour, or else call [`skip`](super::ArpEngine::skip).
    Solicit(Neighbour, H),
    /// This request is to go to the kernel, with this timeout.
    Release(W, Duration),
    /// Ask the SA once for the path between these ends.
    TestSa(TransactionId, Endpoints),
    Cancel(TransactionId),
    /// Read this link's counts, and call [`hear`](super::ArpEngine::hear).
    CountPackets(Link),
    /// Tell the service that a caller has this timeout.
    Hurry(Timeout),
}
