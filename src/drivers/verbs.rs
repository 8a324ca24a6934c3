//! Port events, from a verbs context of our own. Reading the application's would steal its events.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::time::Duration;
use std::{io, mem};

use once_cell::race::OnceBox;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::sys::descriptor::Mark;
use crate::sys::fork;
use crate::sys::library::{Library, functions};

/// A port hears of a change while the SM is still applying it, so the SA may give old answers for
/// a moment. Whoever drops paths on an event does so again after this long.
pub const SETTLE: Duration = Duration::from_millis(500);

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

/// One device's stream of events.
pub struct PortEvents {
    device: String,
    context: NonNull<Context>,
    commands: Mark,
    events: Mark,
}

// SAFETY: libibverbs lets any thread use a context.
unsafe impl Send for PortEvents {}

impl PortEvents {
    pub fn open(name: &str) -> io::Result<Self> {
        let verbs = verbs()?;
        let context = fork::excluded(|| {
            // SAFETY: the list is null or null-terminated, and its devices live until it is freed. An
            // opened device keeps itself alive.
            unsafe {
                let list = (verbs.ibv_get_device_list)(ptr::null_mut());
                if list.is_null() {
                    return Err(io::Error::last_os_error());
                }
                let device = (0..).map_while(|n| (*list.add(n)).as_ref()).find(|device| device.name() == name);
                let context = match device {
                    Some(device) => NonNull::new((verbs.ibv_open_device)(device)).ok_or_else(io::Error::last_os_error),
                    None => Err(Errno::NODEV.into()),
                };
                (verbs.ibv_free_device_list)(list);
                context
            }
        })?;
        // SAFETY: the context is open.
        let Context { command_fd, event_fd, .. } = *unsafe { context.as_ref() };
        let opened =
            Self { device: name.to_owned(), context, commands: Mark::new(command_fd)?, events: Mark::new(event_fd)? };
        fcntl_setfl(opened.events.get()?, OFlags::NONBLOCK)?;
        Ok(opened)
    }

    pub fn device(&self) -> &str {
        &self.device
    }

    pub fn fd(&self) -> RawFd {
        self.events.number()
    }

    /// The next port that went up or down or got a new LID, GID, pkey table or SM. An error means
    /// that no more events will come.
    pub fn next_changed_port(&self) -> io::Result<Option<u8>> {
        const DEVICE_FATAL: u32 = 8;
        loop {
            let mut event = AsyncEvent::new_zeroed();
            match rustix::io::read(self.events.get()?, event.as_mut_bytes()) {
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
                Ok(length) if length < size_of::<AsyncEvent>() || event.kind == DEVICE_FATAL => {
                    return Err(Errno::NODEV.into());
                }
                // 17 is CLIENT_REREGISTER, the only sign of an SM restart that mlx4 and mlx5 give.
                Ok(_) if matches!(event.kind, 9..=13 | 17 | 18) => return Ok(Some(event.port as u8)),
                Ok(_) => {}
            }
        }
    }

    /// Whether the port, typically a virtual function's, can send only with a GRH. sysfs does not say.
    pub fn port_needs_grh(&self, port: u8) -> io::Result<bool> {
        const FLAGS_OFFSET: usize = 47;
        let mut attributes = [0u64; 16];
        // SAFETY: the context is open, and the buffer is larger than any `struct ibv_port_attr`.
        match unsafe { (verbs()?.ibv_query_port)(self.context.as_ptr(), port, attributes.as_mut_ptr().cast()) } {
            0 => Ok(attributes.as_bytes()[FLAGS_OFFSET] & 1 != 0),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

impl Drop for PortEvents {
    fn drop(&mut self) {
        // libibverbs closes both numbers, so the host's reuse of either must be hidden from it.
        for (mark, offset) in
            [(&self.commands, mem::offset_of!(Context, command_fd)), (&self.events, mem::offset_of!(Context, event_fd))]
        {
            if mark.get().is_err() {
                // SAFETY: the field lies within the open context, which only we use.
                unsafe { self.context.byte_add(offset).cast::<c_int>().write(-1) };
            }
        }
        if let Ok(verbs) = verbs() {
            // SAFETY: the context is open and is not used again.
            fork::excluded(|| unsafe { (verbs.ibv_close_device)(self.context.as_ptr()) });
        }
    }
}
