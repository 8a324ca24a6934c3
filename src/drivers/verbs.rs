//! Port events, from a stream of our own. Reading the application's would steal its events.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};

use engine::port_events::{Effect, effect_of};
use once_cell::race::OnceBox;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::sys::descriptor::Descriptor;
use crate::sys::fork::{self, ClosedInChild};
use crate::sys::library::{Library, functions};

/// Where `struct ibv_port_attr` keeps its flags.
const PORT_FLAGS_OFFSET: usize = 47;

/// The start of `struct ibv_device`.
#[repr(C)]
pub struct Device {
    operations: [*const c_void; 2],
    node_type: c_int,
    transport: c_int,
    name: [u8; 64],
}

impl Device {
    pub fn name(&self) -> &str {
        CStr::from_bytes_until_nul(&self.name).ok().and_then(|name| name.to_str().ok()).unwrap_or_default()
    }
}

/// The start of `struct ibv_context`.
#[repr(C)]
pub struct Context {
    pub device: *const Device,
    operations: [*const c_void; 32],
    command_fd: c_int,
    event_fd: c_int,
}

functions! {
    struct Verbs {
        ibv_get_device_list(*mut c_int) -> *mut *const Device;
        ibv_free_device_list(*mut *const Device);
        ibv_open_device(*const Device) -> *mut Context;
        ibv_close_device(*mut Context) -> c_int;
        ibv_query_port(*mut Context, u8, *mut c_char) -> c_int;
    }
}

static VERBS: OnceBox<Option<Verbs>> = OnceBox::new();

/// Finds libibverbs, once. [`PortEvents::open`] then stays out of the dynamic loader.
pub fn load() {
    VERBS.get_or_init(|| {
        let opened = fork::excluded(|| Library::open(c"libibverbs.so.1"));
        Box::new(Verbs::find(Library::GLOBAL).or_else(|| Verbs::find(opened?)))
    });
}

fn verbs() -> io::Result<&'static Verbs> {
    load();
    VERBS.get().and_then(Option::as_ref).ok_or_else(|| io::Error::other("libibverbs.so.1 is not installed"))
}

/// `struct ib_uverbs_async_event_desc`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct AsyncEvent {
    port: u64,
    kind: u32,
    reserved: u32,
}

impl Context {
    pub fn command_fd(&self) -> RawFd {
        self.command_fd
    }
}

/// One device's stream of events.
pub struct PortEvents {
    events: Descriptor,
    /// `None` for a second stream of librdmacm's.
    context: Option<OwnContext>,
}

/// Keeps a context of our own alive in the kernel. A child's copy would do so too, and use up a job's limit.
struct OwnContext {
    _command: Descriptor,
    _not_inherited: [ClosedInChild; 2],
}

/// `struct ib_uverbs_ioctl_hdr` with one attribute.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Invocation {
    length: u16,
    object: u16,
    method: u16,
    attributes: u16,
    reserved: u64,
    driver: u32,
    more_reserved: u32,
    attribute: [u16; 4],
    value: i64,
}

impl PortEvents {
    /// Takes no context, and so nothing of a job's `hca_handle` limit. It needs Linux 5.6.
    pub fn beside(command_fd: RawFd) -> io::Result<Self> {
        const INVOKE: libc::c_ulong = 0xc018_1b01;
        const ASYNC_EVENT_OBJECT: u16 = 16;
        // The kernel insists on its driver's number, which libibverbs keeps to itself.
        for driver in 0..64 {
            let length = size_of::<Invocation>() as u16;
            let mut call =
                Invocation { length, object: ASYNC_EVENT_OBJECT, attributes: 1, driver, ..Invocation::new_zeroed() };
            // SAFETY: the argument is as long as it says, and holds no address. On success it holds a new descriptor.
            let fd = unsafe {
                if libc::syscall(libc::SYS_ioctl, command_fd, INVOKE, &raw mut call) != 0 {
                    match io::Error::last_os_error() {
                        error if error.kind() == io::ErrorKind::InvalidInput => continue,
                        error => return Err(error),
                    }
                }
                OwnedFd::from_raw_fd(call.value as RawFd)
            };
            return Self::new(Descriptor::new(fd)?, None);
        }
        Err(Errno::NOTSUP.into())
    }

    /// Opens a context of our own. Only its descriptors are kept, so closing it needs neither libibverbs nor `free`.
    pub fn open(name: &str) -> io::Result<Self> {
        with_context(name, |_, context| {
            // SAFETY: the context is open.
            let Context { command_fd, event_fd, .. } = *unsafe { context.as_ref() };
            let (events, command) = (Descriptor::copy_of(event_fd)?, Descriptor::copy_of(command_fd)?);
            let not_inherited = [&events, &command].map(ClosedInChild::new);
            Self::new(events, Some(OwnContext { _command: command, _not_inherited: not_inherited }))
        })
    }

    fn new(events: Descriptor, context: Option<OwnContext>) -> io::Result<Self> {
        fcntl_setfl(events.get()?, OFlags::NONBLOCK)?;
        Ok(Self { events, context })
    }

    pub fn has_own_context(&self) -> bool {
        self.context.is_some()
    }

    pub fn fd(&self) -> RawFd {
        self.events.number()
    }

    /// The next port that went up or down or got a new LID, GID, pkey table or SM. An error means
    /// that no more events will come.
    pub fn next_changed_port(&self) -> io::Result<Option<u8>> {
        loop {
            let mut event = AsyncEvent::new_zeroed();
            match rustix::io::read(self.events.get()?, event.as_mut_bytes()) {
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
                Ok(length) if length < size_of::<AsyncEvent>() => return Err(Errno::NODEV.into()),
                Ok(_) => match effect_of(event.kind) {
                    Effect::None => {}
                    Effect::PortChanged => return Ok(Some(event.port as u8)),
                    Effect::DeviceLost => return Err(Errno::NODEV.into()),
                },
            }
        }
    }
}

/// Whether the port, typically a virtual function's, can send only with a GRH. sysfs does not say.
pub fn port_needs_grh(device: &str, port: u8) -> io::Result<bool> {
    let mut attributes = [0u64; 16];
    with_context(device, |verbs, context| {
        // SAFETY: the context is open, and the buffer is larger than any `struct ibv_port_attr`.
        match unsafe { (verbs.ibv_query_port)(context.as_ptr(), port, attributes.as_mut_ptr().cast()) } {
            0 => Ok(attributes.as_bytes()[PORT_FLAGS_OFFSET] & 1 != 0),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    })
}

fn with_context<T>(name: &str, work: impl FnOnce(&Verbs, NonNull<Context>) -> io::Result<T>) -> io::Result<T> {
    let verbs = verbs()?;
    // SAFETY: the list is null or null-terminated, and its devices live until it is freed. An opened device
    // keeps itself alive, and its context is not used once it is closed.
    fork::excluded(|| unsafe {
        let list = NonNull::new((verbs.ibv_get_device_list)(ptr::null_mut())).ok_or_else(io::Error::last_os_error)?;
        let device = (0..).map_while(|n| list.add(n).read().as_ref()).find(|device| device.name() == name);
        let opened = match device {
            Some(device) => NonNull::new((verbs.ibv_open_device)(device)).ok_or_else(io::Error::last_os_error),
            None => Err(Errno::NODEV.into()),
        };
        (verbs.ibv_free_device_list)(list.as_ptr());
        let context = opened?;
        let result = work(verbs, context);
        (verbs.ibv_close_device)(context.as_ptr());
        result
    })
}

#[cfg(feature = "layout")]
pub(crate) fn layout() -> Vec<String> {
    let device = crate::layout!("struct ibv_device", Device, start, name = "name");
    let context = crate::layout!(
        "struct ibv_context",
        Context,
        start,
        device = "device",
        command_fd = "cmd_fd",
        event_fd = "async_fd"
    );
    [&device[..], &context, &[format!("offsetof(struct ibv_port_attr, flags) == {PORT_FLAGS_OFFSET}")]].concat()
}

#[cfg(feature = "layout")]
pub(crate) fn kernel_layout() -> Vec<String> {
    let event =
        crate::layout!("struct ib_uverbs_async_event_desc", AsyncEvent, whole, port = "element", kind = "event_type");
    let call = crate::layout!(
        "struct { struct ib_uverbs_ioctl_hdr h; struct ib_uverbs_attr a; }",
        Invocation,
        whole,
        object = "h.object_id",
        method = "h.method_id",
        attributes = "h.num_attrs",
        driver = "h.driver_id",
        attribute = "a",
        value = "a.data"
    );
    [&event[..], &call].concat()
}
