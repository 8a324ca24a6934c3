//! The kernel's path queries (`RDMA_NL_LS`). It asks us before the SA, and asks the SA itself if we
//! fail or are late.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkBuffer, NlasIterator};
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use zerocopy::{FromBytes, IntoBytes};

use crate::port::Port;
use crate::{nldev, rtnetlink};
use wire::{CheckedPath, Class, Endpoints, Moment, PKey, PathData, PathQuery, ServiceId};

const GROUP: u32 = 3;
const GROUP_MASK: u32 = 1 << (GROUP - 1);
const RESOLVE: u16 = 4 * 1024;
const SET_TIMEOUT: u16 = RESOLVE + 1;
const RESOLVE_ADDRESS: u16 = RESOLVE + 2;
const FAILED: u16 = 0x0100;

/// How long the kernel waits for a listener unless it is told otherwise.
pub const KERNELS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long we stay out of the group to let the kernel fail an address, and how long we are in it at least.
const ABSENCE: Duration = Duration::from_millis(20);
const PRESENCE: Duration = Duration::from_millis(200);

mod attribute {
    pub const PATH: u16 = 1;
    pub const TIMEOUT: u16 = 2;
    pub const SERVICE: u16 = 3;
    pub const DGID: u16 = 4;
    pub const SGID: u16 = 5;
    pub const TRAFFIC_CLASS: u16 = 6;
    pub const PKEY: u16 = 7;
    pub const QOS_CLASS: u16 = 8;
    pub const MANDATORY: u16 = 1 << 13;
}

#[derive(Debug)]
pub struct KernelQuery {
    kind: u16,
    sequence: u32,
    /// `None` if we do not understand it, and so must fail it.
    pub wanted: Option<Wanted>,
}

#[derive(Debug)]
pub struct Wanted {
    device: String,
    port: u8,
    one_way: bool,
    pub query: PathQuery,
}

impl KernelQuery {
    /// `None` for what is no request.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let buffer = NetlinkBuffer::new_checked(message).ok().filter(|buffer| buffer.flags() & NLM_F_REQUEST != 0)?;
        let wanted = (buffer.message_type() == RESOLVE).then(|| Wanted::parse(buffer.payload())).flatten();
        Some(Self { kind: buffer.message_type(), sequence: buffer.sequence_number(), wanted })
    }

    pub fn is_for(&self, port: &Port) -> bool {
        self.wanted.as_ref().is_some_and(|wanted| wanted.device == port.device && wanted.port == port.number)
    }
}

impl Wanted {
    fn parse(payload: &[u8]) -> Option<Self> {
        fn read<T: FromBytes>(value: &[u8]) -> Option<T> {
            T::read_from_bytes(value).ok()
        }
        let (header, attributes) = payload.split_first_chunk::<68>()?;
        let (mut sgid, mut dgid, mut pkey, mut service, mut class) = (None, None, None, None, Class::Unstated);
        for item in NlasIterator::new(attributes) {
            let item = item.ok()?;
            let value = item.value();
            match (item.kind() & !attribute::MANDATORY, class) {
                (attribute::SERVICE, _) => service = Some(ServiceId(read::<u64>(value)?.into())),
                (attribute::DGID, _) => dgid = read(value),
                (attribute::SGID, _) => sgid = read(value),
                (attribute::PKEY, _) => pkey = read(value).map(PKey::new),
                (attribute::TRAFFIC_CLASS, Class::Unstated) => class = Class::Traffic(read(value)?),
                (attribute::QOS_CLASS, Class::Unstated) => class = Class::Qos(read(value)?),
                _ if item.kind() & attribute::MANDATORY == 0 => {}
                _ => return None,
            }
        }
        let device = std::ffi::CStr::from_bytes_until_nul(&header[..64]).ok()?.to_str().ok()?.to_owned();
        let query = PathQuery { ends: Endpoints { sgid: sgid?, dgid: dgid?, pkey: pkey? }, service, class };
        Some(Self { device, port: header[64], one_way: header[65] == 1, query })
    }
}

/// The netlink port ids of the sockets that the kernel sends its path queries to. From Linux 6.12 any
/// user may open one, though only root can answer.
fn listening_sockets() -> Vec<u32> {
    let table = fs::read_to_string("/proc/net/netlink").unwrap_or_default();
    let listener = |line: &str| {
        let [_, protocol, id, groups] = *line.split_whitespace().collect::<Vec<_>>().first_chunk()?;
        let listens =
            protocol.parse() == Ok(libc::NETLINK_RDMA) && u32::from_str_radix(groups, 16).ok()? & GROUP_MASK != 0;
        id.parse().ok().filter(|_| listens)
    };
    table.lines().filter_map(listener).collect()
}

/// Whether the kernel waits for anyone before it asks the SA.
pub fn anyone_listens() -> bool {
    !listening_sockets().is_empty()
}

/// Who answers the kernel's path queries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GoBetween {
    Service,
    Ibacm,
}

impl GoBetween {
    pub fn find() -> Option<Self> {
        Self::among(&listening_sockets())
    }

    /// A process's first netlink socket has its pid for a port id. ibacm's may be systemd's, so for
    /// ibacm it is enough that it runs.
    fn among(sockets: &[u32]) -> Option<Self> {
        let is_roots = |process: &Path, program: &str| {
            let is_named = fs::read_to_string(process.join("comm")).is_ok_and(|name| name.trim_end() == program);
            is_named && fs::metadata(process).is_ok_and(|owner| owner.uid() == 0)
        };
        if sockets.iter().any(|id| is_roots(Path::new(&format!("/proc/{id}")), "rdmaresolve")) {
            return Some(Self::Service);
        }
        let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        (!sockets.is_empty() && processes.any(|process| is_roots(&process.path(), "ibacm"))).then_some(Self::Ibacm)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Service => "the service",
            Self::Ibacm => "ibacm",
        }
    }
}

#[derive(Default)]
pub struct Answerer {
    socket: Option<(OwnedFd, u32)>,
    announced: String,
    /// The kernel is waiting for someone to say where an address behind a gateway is.
    is_asked_for_address: bool,
    is_absent: bool,
    /// When we last left or joined the group.
    moved_at: Moment,
}

impl Answerer {
    /// Two answerers would race, so ibacm keeps the job for as long as it runs.
    pub fn listen_unless_taken(&mut self) {
        let outcome = if let Some(other) = GoBetween::among(&self.other_sockets()) {
            self.stop_listening();
            let name = if other == GoBetween::Service { "another rdmaresolve service" } else { other.name() };
            format!("{name} is running, so the kernel's path queries are left to it")
        } else if let Err(error) = self.listen() {
            format!("cannot answer the kernel's path queries: {error}")
        } else {
            "answering the kernel's path queries".to_owned()
        };
        if outcome != self.announced {
            log::info!("{outcome}");
            self.announced = outcome;
        }
    }

    fn other_sockets(&self) -> Vec<u32> {
        listening_sockets().into_iter().filter(|&id| self.socket.as_ref().is_none_or(|&(_, ours)| id != ours)).collect()
    }

    fn listen(&mut self) -> io::Result<()> {
        if self.socket.is_none() {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(netlink::RDMA))?;
            // This needs CAP_NET_ADMIN, as replying does. Without it we would only delay every query.
            sockopt::set_socket_recv_buffer_size_force(&socket, 8 << 20)?;
            net::bind(&socket, &SocketAddrNetlink::new(0, GROUP_MASK))?;
            let id = SocketAddrNetlink::try_from(net::getsockname(&socket)?)?.pid();
            (self.socket, self.is_absent) = (Some((socket, id)), false);
            self.set_kernels_timeout(engine::LONGEST_HOLD);
        }
        Ok(())
    }

    fn stop_listening(&mut self) {
        self.set_kernels_timeout(KERNELS_TIMEOUT);
        self.socket = None;
    }

    fn set_kernels_timeout(&self, timeout: Duration) {
        self.send(SET_TIMEOUT, NLM_F_REQUEST, 0, &[(attribute::TIMEOUT, (timeout.as_millis() as u32).as_bytes())]);
    }

    /// With no listener, the kernel fails an address behind an IP gateway at once. With one it waits out
    /// its timeout, and takes no refusal. So we leave the group for a moment and have it look again.
    /// Returns when to call this next.
    pub fn step_aside_for_gateways(&mut self, now: Moment) -> Moment {
        let due_at = self.moved_at + if self.is_absent { ABSENCE } else { PRESENCE };
        let Some((socket, id)) = self.socket.as_ref().filter(|_| self.is_absent || self.is_asked_for_address) else {
            return Moment::NEVER;
        };
        if now < due_at {
            return due_at;
        }
        // Another listener, such as ibarr, may know the answer.
        let leaves = !self.is_absent && self.other_sockets().is_empty();
        let moved = net::bind(socket, &SocketAddrNetlink::new(*id, if leaves { 0 } else { GROUP_MASK }));
        if let Err(error) =
            moved.map_err(io::Error::from).and_then(|()| if leaves { rtnetlink::stir_neighbours() } else { Ok(()) })
        {
            log::debug!("cannot let the kernel fail an address behind a gateway: {error}");
        }
        self.is_asked_for_address &= self.is_absent;
        (self.is_absent, self.moved_at) = (leaves, now);
        now + ABSENCE
    }

    pub fn fd(&self) -> Option<RawFd> {
        self.socket.as_ref().map(|(socket, _)| socket.as_raw_fd())
    }

    pub fn receive(&mut self) -> Vec<KernelQuery> {
        const MOST_PER_ROUND: usize = 1024;
        let (mut queries, mut message) = (Vec::new(), [0; 1024]);
        for (socket, _) in self.socket.iter().cycle().take(MOST_PER_ROUND) {
            match net::recvfrom(socket, &mut message, RecvFlags::empty()) {
                Ok((length, _, sender)) => {
                    let sender = sender.and_then(|sender| SocketAddrNetlink::try_from(sender).ok());
                    queries.extend(
                        KernelQuery::parse(&message[..length])
                            .filter(|_| sender.is_some_and(|sender| sender.pid() == 0)),
                    );
                }
                // The kernel asks the SA itself about what did not fit.
                Err(Errno::NOBUFS) => {}
                Err(_) => break,
            }
        }
        self.is_asked_for_address |= queries.extract_if(.., |query| query.kind == RESOLVE_ADDRESS).count() != 0;
        queries
    }

    pub fn reply(&self, query: &KernelQuery, record: Option<CheckedPath>) {
        const PRIMARY_OUTBOUND: u32 = 0x0a;
        let Some((record, wanted)) = record.zip(query.wanted.as_ref()) else {
            return self.send(query.kind, FAILED, query.sequence, &[]);
        };
        let flags = if wanted.one_way { PRIMARY_OUTBOUND } else { PathData::FOR_CONNECTIONS };
        let path = PathData { flags, ..PathData::new(record) };
        self.send(query.kind, 0, query.sequence, &[(attribute::PATH, path.as_bytes())]);
    }

    fn send(&self, kind: u16, flags: u16, sequence: u32, attributes: &[(u16, &[u8])]) {
        let Some((socket, _)) = &self.socket else { return };
        let message = nldev::message(kind, flags, sequence, &[], attributes);
        if let Err(error) = net::sendto(socket, &message, SendFlags::empty(), &SocketAddrNetlink::new(0, 0)) {
            log::debug!("cannot reply to the kernel: {error}");
        }
    }
}

impl Drop for Answerer {
    fn drop(&mut self) {
        self.stop_listening();
    }
}
