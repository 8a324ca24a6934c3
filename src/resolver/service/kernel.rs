//! The kernel's path queries (`RDMA_NL_LS`). It asks us before the SA, and asks the SA itself if we
//! fail or are late.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use netlink_packet_core::{NLM_F_REQUEST, NetlinkBuffer, NlasIterator};
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use zerocopy::{FromBytes, IntoBytes};

use drivers::port::Port;
use wire::{Class, Endpoints, PKey, PathData, PathQuery, PathRecord, ServiceId};

const GROUP: u32 = 4;
const RESOLVE: u16 = 4 * 1024;
const SET_TIMEOUT: u16 = RESOLVE + 1;
const FAILED: u16 = 0x0100;

/// How long the kernel waits for us. It is what every query on the host loses if we hang.
const TIMEOUT_MS: u32 = 250;
const KERNELS_TIMEOUT_MS: u32 = 2000;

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
pub struct Query {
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

impl Query {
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

/// A process that answers the kernel's path queries, by its netlink port id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Listener(u32);

impl Listener {
    /// A process's first netlink socket has its pid for a port id. ibacm's may be systemd's, so it is
    /// ibacm unless it is seen to be ours.
    pub fn is_our_service(self) -> bool {
        fs::read_to_string(format!("/proc/{}/comm", self.0)).is_ok_and(|name| name.trim_end() == "rdmaresolve")
    }
}

pub fn listeners() -> Vec<Listener> {
    let table = fs::read_to_string("/proc/net/netlink").unwrap_or_default();
    let listener = |line: &str| {
        let [_, protocol, id, groups] = *line.split_whitespace().collect::<Vec<_>>().first_chunk()?;
        let listens = protocol.parse() == Ok(libc::NETLINK_RDMA) && u32::from_str_radix(groups, 16).ok()? & GROUP != 0;
        id.parse().ok().filter(|_| listens).map(Listener)
    };
    table.lines().filter_map(listener).collect()
}

#[derive(Default)]
pub struct Kernel {
    socket: Option<(OwnedFd, u32)>,
    announced: String,
}

impl Kernel {
    /// Two answerers would race, so ibacm keeps the job for as long as it runs.
    pub fn listen_unless_taken(&mut self) {
        let ours = self.socket.as_ref().map(|&(_, id)| Listener(id));
        let outcome = if let Some(other) = listeners().into_iter().find(|&listener| Some(listener) != ours) {
            self.stop_listening();
            let name = if other.is_our_service() { "another rdmaresolve service" } else { "ibacm" };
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

    fn listen(&mut self) -> io::Result<()> {
        if self.socket.is_none() {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(netlink::RDMA))?;
            // This needs CAP_NET_ADMIN, as replying does. Without it we would only delay every query.
            sockopt::set_socket_recv_buffer_size_force(&socket, 8 << 20)?;
            net::bind(&socket, &SocketAddrNetlink::new(0, GROUP))?;
            let id = SocketAddrNetlink::try_from(net::getsockname(&socket)?)?.pid();
            self.socket = Some((socket, id));
            self.set_timeout(TIMEOUT_MS);
        }
        Ok(())
    }

    fn stop_listening(&mut self) {
        self.set_timeout(KERNELS_TIMEOUT_MS);
        self.socket = None;
    }

    fn set_timeout(&self, milliseconds: u32) {
        self.send(SET_TIMEOUT, NLM_F_REQUEST, 0, Some((attribute::TIMEOUT, milliseconds.as_bytes())));
    }

    pub fn fd(&self) -> Option<RawFd> {
        self.socket.as_ref().map(|(socket, _)| socket.as_raw_fd())
    }

    pub fn receive(&self) -> Vec<Query> {
        const MOST_PER_ROUND: usize = 1024;
        let (mut queries, mut message) = (Vec::new(), [0; 1024]);
        for (socket, _) in self.socket.iter().cycle().take(MOST_PER_ROUND) {
            match net::recvfrom(socket, &mut message, RecvFlags::empty()) {
                Ok((length, _, sender)) => {
                    let sender = sender.and_then(|sender| SocketAddrNetlink::try_from(sender).ok());
                    queries.extend(
                        Query::parse(&message[..length]).filter(|_| sender.is_some_and(|sender| sender.pid() == 0)),
                    );
                }
                // The kernel asks the SA itself about what did not fit.
                Err(Errno::NOBUFS) => {}
                Err(_) => break,
            }
        }
        queries
    }

    pub fn reply(&self, query: &Query, record: Option<PathRecord>) {
        const PRIMARY_OUTBOUND: u32 = 0x0a;
        let Some((record, wanted)) = record.zip(query.wanted.as_ref()) else {
            return self.send(query.kind, FAILED, query.sequence, None);
        };
        let flags = if wanted.one_way { PRIMARY_OUTBOUND } else { PathData::FOR_CONNECTIONS };
        let path = PathData { flags, ..PathData::new(record) };
        self.send(query.kind, 0, query.sequence, Some((attribute::PATH, path.as_bytes())));
    }

    /// The attribute's length must be a multiple of four.
    fn send(&self, kind: u16, flags: u16, sequence: u32, attribute: Option<(u16, &[u8])>) {
        const HEADER: usize = 16;
        let Some((socket, _)) = &self.socket else { return };
        let mut message = vec![0; HEADER];
        if let Some((kind, value)) = attribute {
            message.extend([[4 + value.len() as u16, kind].as_bytes(), value].concat());
        }
        let length = message.len() as u32;
        let mut header = NetlinkBuffer::new(&mut message);
        header.set_length(length);
        header.set_message_type(kind);
        header.set_flags(flags);
        header.set_sequence_number(sequence);
        if let Err(error) = net::sendto(socket, &message, SendFlags::empty(), &SocketAddrNetlink::new(0, 0)) {
            log::debug!("cannot reply to the kernel: {error}");
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.stop_listening();
    }
}
