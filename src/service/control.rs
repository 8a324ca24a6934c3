//! The socket on which any user may report a failed connection, a short timeout or the use of a path.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg, sockopt};

use drivers::clock;
use drivers::service_socket::{ServiceRequest, socket_path};
use engine::Timeout;
use wire::{Endpoints, Moment, PathQuery};

/// For each user. A check costs the SA one query.
const MOST_PER_SECOND: u32 = 20;
/// A flood must not keep the service from its other work.
const MOST_PER_ROUND: usize = 256;

/// What the waiting requests come to.
#[derive(Default)]
pub struct Requests {
    pub flush: bool,
    pub suspects: Vec<Endpoints>,
    pub rechecks: Vec<(PathQuery, bool)>,
    pub shortest_timeout: Option<Timeout>,
}

pub struct Control {
    socket: UnixDatagram,
    spent: BTreeMap<u32, u32>,
    second_ends: Moment,
}

impl Control {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let path = socket_path(directory);
        let _ = fs::remove_file(&path);
        let socket = UnixDatagram::bind(&path)?;
        socket.set_nonblocking(true)?;
        sockopt::set_socket_passcred(&socket, true)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        Ok(Self { socket, spent: BTreeMap::new(), second_ends: Moment::PAST })
    }

    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn receive(&mut self) -> Requests {
        if clock::now() >= self.second_ends {
            self.spent.clear();
            self.second_ends = clock::now() + Duration::from_secs(1);
        }
        let received: Vec<_> = std::iter::from_fn(|| self.next()).take(MOST_PER_ROUND).flatten().collect();
        let mut requests = Requests::default();
        for (user, request) in received {
            match request {
                ServiceRequest::Flush => requests.flush |= user == 0,
                ServiceRequest::Hurry(ms) => {
                    let timeout = Timeout(Duration::from_millis(ms.into()));
                    requests.shortest_timeout =
                        Some(requests.shortest_timeout.map_or(timeout, |other| other.min(timeout)));
                }
                // The share of the SA bounds what these cost.
                ServiceRequest::Recheck(query, is_awaited) => requests.rechecks.push((query, is_awaited)),
                ServiceRequest::Suspect(ends) => {
                    let spent = self.spent.entry(user).or_default();
                    *spent += 1;
                    if *spent <= MOST_PER_SECOND {
                        requests.suspects.push(ends);
                    }
                }
            }
        }
        requests
    }

    /// `Some(None)` for a datagram that makes no sense.
    fn next(&self) -> Option<Option<(u32, ServiceRequest)>> {
        let (mut message, mut space) = ([0; 64], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))]);
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let received =
            recvmsg(&self.socket, &mut [IoSliceMut::new(&mut message)], &mut ancillary, RecvFlags::empty()).ok()?;
        let user = ancillary.drain().find_map(|item| match item {
            RecvAncillaryMessage::ScmCredentials(sender) => Some(sender.uid.as_raw()),
            _ => None,
        });
        Some(user.zip(ServiceRequest::parse(&message[..received.bytes])))
    }
}
