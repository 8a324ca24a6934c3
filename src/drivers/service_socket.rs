//! What users may ask of the system table's writer. No request carries a path.

use std::io;
use std::path::{Path, PathBuf};

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use zerocopy::{FromBytes, IntoBytes};

use wire::{Attachment, Endpoints, PathKey, PathQuery};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceRequest {
    /// A connection between these ports failed. The service checks the path with the SA.
    Suspect(Endpoints),
    /// A program is asking for routes with a timeout of so many milliseconds.
    Hurry(u16),
    /// A connection is using this query's path from the table. With `true`, it waits for a new one.
    Recheck(PathQuery, bool),
    /// Drop every path. Only root may ask.
    Flush,
}

pub fn socket_path(service_dir: &Path) -> PathBuf {
    service_dir.join("socket")
}

impl ServiceRequest {
    const SUSPECT: u8 = b'r';
    const HURRY: u8 = b'h';
    const RECHECK: u8 = b'u';
    const FLUSH: u8 = b'f';

    /// Sends one datagram, and never waits.
    pub fn send(self, service_dir: &Path) -> io::Result<()> {
        let message = match self {
            Self::Suspect(ends) => [&[Self::SUSPECT], ends.as_bytes()].concat(),
            Self::Hurry(ms) => [&[Self::HURRY], ms.as_bytes()].concat(),
            Self::Recheck(query, is_awaited) => {
                [&[Self::RECHECK, is_awaited.into()], PathKey::new(query, Attachment::default()).as_bytes()].concat()
            }
            Self::Flush => vec![Self::FLUSH],
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        net::sendto(&socket, &message, SendFlags::NOSIGNAL, &SocketAddrUnix::new(socket_path(service_dir))?)?;
        Ok(())
    }

    pub fn parse(message: &[u8]) -> Option<Self> {
        match message {
            [Self::SUSPECT, ends @ ..] => Endpoints::read_from_bytes(ends).ok().map(Self::Suspect),
            [Self::HURRY, ms @ ..] => u16::read_from_bytes(ms).ok().map(Self::Hurry),
            [Self::RECHECK, is_awaited, key @ ..] => {
                PathKey::read_from_bytes(key).ok().map(|key| Self::Recheck(key.query(), *is_awaited != 0))
            }
            [Self::FLUSH] => Some(Self::Flush),
            _ => None,
        }
    }
}
