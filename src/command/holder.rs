//! Who holds an IP address. rdma_cm goes by the kernel's neighbour entry, which nothing may have confirmed for days.

use std::io;
use std::net::UdpSocket;
use std::time::Duration;

use drivers::network_state::{NeighbourState, NetworkState};
use engine::arp::Neighbour;
use wire::{Gid, Target};

use crate::fault::Fault;
use crate::truth;

/// The discard service, for which a host answers that nothing listens.
const UNUSED_PORT: u16 = 9;
const ANSWER_WAIT: Duration = Duration::from_millis(500);

/// The neighbour entry that a connection to a target goes by.
pub struct NeighbourEntry {
    neighbour: Neighbour,
    link_name: String,
    is_permanent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// The entry's port has just answered for the address, or the entry has just been made, or none is involved.
    Confirmed,
    /// An administrator has said who holds it, so nobody is asked.
    Permanent,
    /// Another port holds it, or none does.
    Other(Option<Gid>),
    Unconfirmed,
}

impl NeighbourEntry {
    /// `None` unless the kernel knows an IPoIB neighbour for it.
    pub fn of(target: &Target) -> Option<Self> {
        let mut network = NetworkState::open().ok()?;
        let link = network.route(&target.source, &target.destination).ok()?.link;
        let link = network.link(link).ok()??;
        let neighbour = Neighbour { ip: target.destination.ip()?, link: link.link };
        let state = network.neighbour(&neighbour).ok().filter(|state| state.is_known())?;
        Some(Self { neighbour, link_name: link.name, is_permanent: state == NeighbourState::Permanent })
    }

    /// Whether the port `gid` still holds the address. Only root can have the kernel ask again.
    pub fn check(&self, target: &Target, gid: Gid) -> Holder {
        if self.is_permanent {
            return Holder::Permanent;
        }
        if NetworkState::open().and_then(|mut network| network.forget(&self.neighbour)).is_ok() {
            let found = truth::endpoints(target).ok().map(|ends| ends.dgid);
            return if found == Some(gid) { Holder::Confirmed } else { Holder::Other(found) };
        }
        match knock(target).map_err(|error| error.kind()) {
            Ok(()) | Err(io::ErrorKind::ConnectionRefused) => Holder::Confirmed,
            Err(_) => Holder::Unconfirmed,
        }
    }

    /// Adds to the reason why there is no path to the entry's GID, if ARP could never mend that entry.
    pub fn blame(&self, fault: Fault) -> Fault {
        if !self.is_permanent {
            return fault;
        }
        let (ip, link) = (self.neighbour.ip, &self.link_name);
        Fault::new(
            format!("{}. Its GID comes from the permanent neighbour entry for {ip} on {link}", fault.cause),
            format!("{} If its adapter was replaced, run `ip neighbour del {ip} dev {link}`.", fault.remedy),
        )
    }
}

/// An empty datagram goes where the entry says, and a host that lacks the address gives no answer.
fn knock(target: &Target) -> io::Result<()> {
    let from = if target.source.is_set() { target.source.without_port() } else { target.destination.wildcard() };
    let (from, mut to) = from.to_std().zip(target.destination.to_std()).ok_or(io::ErrorKind::Unsupported)?;
    to.set_port(UNUSED_PORT);
    let socket = UdpSocket::bind(from)?;
    socket.set_read_timeout(Some(ANSWER_WAIT))?;
    socket.connect(to)?;
    socket.send(&[])?;
    socket.recv(&mut [0]).map(drop)
}
