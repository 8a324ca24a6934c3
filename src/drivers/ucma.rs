//! The kernel's rdma_cm commands (`rdma_user_cm.h`), sent directly. librdmacm has locks that a
//! `fork` can strand, so the helper thread never enters it.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::sys::descriptor::Descriptor;
use wire::{CheckedPath, Endpoints, PKey, PathData, PathRecord, PortSpace, SockAddr, Target};

pub const DEVICE: &str = "/dev/infiniband/rdma_cm";

/// An option's level and name.
pub const OPTION_TOS: (c_int, c_int) = (0, 0);
pub const OPTION_PATH: (c_int, c_int) = (1, 1);

#[derive(Clone, Copy)]
enum Opcode {
    CreateId = 0,
    DestroyId = 1,
    ResolveRoute = 4,
    Connect = 6,
    GetEvent = 12,
    SetOption = 14,
    Query = 19,
    Bind = 20,
    ResolveAddr = 21,
}

#[derive(Clone, Copy)]
enum Topic {
    Addresses = 0,
    Path = 1,
    Gids = 2,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Addresses {
    node_guid: u64,
    port: [u8; 2],
    pkey: PKey,
    lengths: [u16; 2],
    source: [u8; 128],
    destination: [u8; 128],
    device_index: [u32; 2],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct PathReply {
    count: [u32; 2],
    first: PathData,
    /// Kernels before September 2026 copy a record only if there is room to spare after it, and count it
    /// all the same. librdmacm gives room for six.
    others: [PathData; 5],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct KernelEvent {
    user: u64,
    pub handle: u32,
    pub kind: u32,
    pub status: i32,
    parameters: [u32; 79],
}

impl KernelEvent {
    /// What went wrong, for an event that was not the one awaited.
    pub fn error(&self) -> io::Error {
        io::Error::from_raw_os_error(if self.status == 0 { libc::ENODEV } else { self.status.saturating_abs() })
    }
}

/// Room for a command.
const SHORT: usize = 32;
const LONG: usize = 288;
/// The size of `struct rdma_ucm_conn_param`.
const CONNECT_PARAMETERS: usize = 272;

/// Sends a command whose fields hold no address other than of memory that outlives this call.
#[inline(always)]
fn send<const ROOM: usize>(channel: RawFd, command: Opcode, fields: &[&[u8]], reply_length: usize) -> io::Result<()> {
    let mut message = [0; ROOM];
    let mut length = 8;
    for field in fields {
        message[length..][..field.len()].copy_from_slice(field);
        length += field.len();
    }
    message[..4].copy_from_slice((command as u32).as_bytes());
    message[4..8].copy_from_slice([length as u16 - 8, reply_length as u16].as_bytes());
    // SAFETY: the kernel reads `length` bytes, and follows only the addresses that this module put in
    // them, with their true lengths. `rustix` would tell the compiler that a write changes no memory.
    match unsafe { libc::syscall(libc::SYS_write, channel, message.as_ptr(), length) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Sends a command that has the address of its reply between `before` and `after`.
fn ask<R: FromBytes + IntoBytes>(channel: RawFd, command: Opcode, before: &[u8], after: &[u8]) -> io::Result<R> {
    let mut reply = R::new_zeroed();
    let address = reply.as_mut_bytes().as_mut_ptr().expose_provenance() as u64;
    send::<SHORT>(channel, command, &[before, address.as_bytes(), after], size_of::<R>())?;
    Ok(reply)
}

/// An id in the kernel: the application's or our own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelId {
    pub channel: RawFd,
    pub handle: u32,
}

impl KernelId {
    /// librdmacm takes an event's `user` for the address of its id.
    pub fn create(channel: RawFd, space: PortSpace, user: u64) -> io::Result<Self> {
        const QP_TYPE_RC: u16 = 2;
        let kind = [space.0 as u16, QP_TYPE_RC.to_le(), 0, 0];
        ask(channel, Opcode::CreateId, user.as_bytes(), kind.as_bytes()).map(|handle| Self { channel, handle })
    }

    /// The id that a captured `SET_OPTION` command is about.
    pub fn handle_in_set_option(message: &[u8]) -> Option<u32> {
        let [command, _, _, _, handle, ..] = <[u32; 8]>::read_from_bytes(message).ok()?;
        (command == Opcode::SetOption as u32).then_some(handle)
    }

    pub fn set_tos(self, tos: u8) -> io::Result<()> {
        self.set_option(OPTION_TOS, &[tos])
    }

    /// Gives the id its route. The kernel queues `ROUTE_RESOLVED` before this returns.
    #[inline(always)]
    pub fn set_path(self, path: &CheckedPath) -> io::Result<()> {
        self.set_option(OPTION_PATH, PathData::new(*path).as_bytes())
    }

    #[inline(always)]
    fn set_option(self, (level, name): (c_int, c_int), value: &[u8]) -> io::Result<()> {
        let address = value.as_ptr().expose_provenance() as u64;
        let rest = [self.handle, level as u32, name as u32, value.len() as u32];
        send::<SHORT>(self.channel, Opcode::SetOption, &[address.as_bytes(), rest.as_bytes()], 0)
    }

    pub fn bind(self, address: &SockAddr) -> io::Result<()> {
        let length = [address.bytes().len() as u16, 0];
        send::<LONG>(self.channel, Opcode::Bind, &[self.handle.as_bytes(), length.as_bytes(), &storage(address)], 0)
    }

    pub fn resolve_address(self, source: &SockAddr, destination: &SockAddr, timeout: Duration) -> io::Result<()> {
        let head = [self.handle, timeout.as_millis() as u32];
        let lengths = [source.bytes().len() as u16, destination.bytes().len() as u16, 0, 0];
        let fields = [head.as_bytes(), lengths.as_bytes(), &storage(source), &storage(destination)];
        send::<LONG>(self.channel, Opcode::ResolveAddr, &fields, 0)
    }

    /// Sets the target's ToS, and starts to resolve its address.
    pub fn resolve(self, target: &Target, timeout: Duration) -> io::Result<()> {
        if target.tos != 0 {
            self.set_tos(target.tos)?;
        }
        self.resolve_address(&target.source, &target.destination, timeout)
    }

    /// Sends a request with no queue pair and no data.
    pub fn connect(self) -> io::Result<()> {
        let mut parameters = [0; CONNECT_PARAMETERS];
        // The last byte says that they are valid.
        parameters[CONNECT_PARAMETERS - 1] = 1;
        send::<LONG>(self.channel, Opcode::Connect, &[&parameters, [self.handle, 0].as_bytes()], 0)
    }

    /// Has the kernel query the SA. `EAGAIN` means that it knows no SM just now; no event follows then.
    pub fn resolve_route(self, timeout: Duration) -> io::Result<()> {
        send::<SHORT>(self.channel, Opcode::ResolveRoute, &[[self.handle, timeout.as_millis() as u32].as_bytes()], 0)
    }

    fn query<R: FromBytes + IntoBytes>(self, query: Topic) -> io::Result<R> {
        ask(self.channel, Opcode::Query, &[], [self.handle, query as u32].as_bytes())
    }

    /// The source address that the kernel chose.
    pub fn source(self) -> io::Result<SockAddr> {
        Ok(SockAddr::read(&self.query::<Addresses>(Topic::Addresses)?.source).unwrap_or_default())
    }

    pub fn endpoints(self) -> io::Result<Endpoints> {
        let reply: Addresses = self.query(Topic::Gids)?;
        let gid = |bytes: &[u8]| SockAddr::read(bytes).and_then(|address| address.gid()).unwrap_or_default();
        Ok(Endpoints { sgid: gid(&reply.source), dgid: gid(&reply.destination), pkey: reply.pkey })
    }

    /// Unchecked. `ENODATA` if the id has no route yet.
    pub fn path(self) -> io::Result<PathRecord> {
        let reply: PathReply = self.query(Topic::Path)?;
        if reply.count[0] == 0 { Err(Errno::NODATA.into()) } else { Ok(reply.first.record) }
    }

    /// The kernel answers only on the id's own channel, so another rdma_cm channel does not pass.
    pub fn lacks_route(self) -> bool {
        self.path().is_err_and(|error| error.raw_os_error() == Some(libc::ENODATA))
    }

    pub fn destroy(self) {
        self.destroy_and_count();
    }

    /// How many of its events had been fetched.
    pub fn destroy_and_count(self) -> u32 {
        ask(self.channel, Opcode::DestroyId, &[], [self.handle, 0].as_bytes()).unwrap_or(0)
    }
}

fn storage(address: &SockAddr) -> [u8; 128] {
    let mut storage = <[u8; 128]>::new_zeroed();
    storage[..size_of::<SockAddr>()].copy_from_slice(address.as_bytes());
    storage
}

/// An event channel of our own. Closing it destroys its ids.
pub struct Channel(Descriptor);

impl Channel {
    pub fn open() -> io::Result<Self> {
        let fd = rustix::fs::open(DEVICE, OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
        Descriptor::new(fd).map(Self)
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.0
    }

    /// Whether this thread has the very credentials that the channel was opened with. The kernel
    /// compares them by identity, so any `setuid` since then makes a difference.
    pub fn is_usable(&self) -> bool {
        let Ok(fd) = self.0.get() else { return false };
        let nobody = KernelId { channel: fd.as_raw_fd(), handle: u32::MAX };
        nobody.source().is_err_and(|error| error.raw_os_error() != Some(libc::EACCES))
    }

    pub fn create_id(&self, space: PortSpace) -> io::Result<KernelId> {
        // Older kernels hold back the events of an id whose user value is zero.
        KernelId::create(self.0.get()?.as_raw_fd(), space, 1)
    }

    /// Fetches events until none is queued. Use it up while the channel lives.
    pub fn events(&self) -> io::Result<impl Iterator<Item = io::Result<KernelEvent>> + use<>> {
        let fd = self.0.get()?.as_raw_fd();
        let fetched = std::iter::repeat_with(move || ask(fd, Opcode::GetEvent, &[], &[]));
        Ok(fetched.take_while(|event| !event.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)))
    }
}

#[cfg(feature = "layout")]
pub(crate) fn layout() -> Vec<String> {
    let addresses = crate::layout!(
        "struct rdma_ucm_query_addr_resp",
        Addresses,
        whole,
        pkey = "pkey",
        source = "src_addr",
        destination = "dst_addr"
    );
    let event = crate::layout!(
        "struct rdma_ucm_event_resp",
        KernelEvent,
        whole,
        handle = "id",
        kind = "event",
        status = "status"
    );
    let opcodes = [
        (Opcode::CreateId, "CREATE_ID"),
        (Opcode::DestroyId, "DESTROY_ID"),
        (Opcode::ResolveRoute, "RESOLVE_ROUTE"),
        (Opcode::Connect, "CONNECT"),
        (Opcode::GetEvent, "GET_EVENT"),
        (Opcode::SetOption, "SET_OPTION"),
        (Opcode::Query, "QUERY"),
        (Opcode::Bind, "BIND"),
        (Opcode::ResolveAddr, "RESOLVE_ADDR"),
    ];
    let others = [
        format!("offsetof(struct rdma_ucm_query_path_resp, path_data) == {}", std::mem::offset_of!(PathReply, first)),
        format!("offsetof(struct rdma_ucm_connect, id) == {CONNECT_PARAMETERS}"),
        format!("offsetof(struct rdma_ucm_conn_param, valid) == {CONNECT_PARAMETERS} - 1"),
    ];
    [
        &addresses[..],
        &event,
        &others,
        &opcodes.map(|(ours, theirs)| format!("RDMA_USER_CM_CMD_{theirs} == {}", ours as u32)),
    ]
    .concat()
}
