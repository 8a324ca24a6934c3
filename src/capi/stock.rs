//! The real librdmacm.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::num::NonZero;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use once_cell::race::{OnceBox, OnceNonZeroUsize};
use rustix::pipe::{PipeFlags, pipe_with};

use super::abi::{AddrInfo, CmEvent, CmId, EventChannel};
use super::guarded;
use drivers::port::Port;
use drivers::sys::library::{Library, functions};
use drivers::sys::{fork, loaded};
use drivers::ucma;
use drivers::verbs::Context;
use resolver::flag;
use wire::{PortSpace, SockAddr};

functions! {
    pub struct Stock {
        rdma_getaddrinfo(*const c_char, *const c_char, *const AddrInfo, *mut *mut AddrInfo) -> c_int;
        rdma_create_id(*mut EventChannel, *mut *mut CmId, *mut c_void, PortSpace) -> c_int;
        rdma_destroy_id(*mut CmId) -> c_int;
        rdma_migrate_id(*mut CmId, *mut EventChannel) -> c_int;
        rdma_destroy_event_channel(*mut EventChannel);
        rdma_set_option(*mut CmId, c_int, c_int, *mut c_void, usize) -> c_int;
        rdma_bind_addr(*mut CmId, *const SockAddr) -> c_int;
        rdma_resolve_addr(*mut CmId, *mut u8, *mut u8, c_int) -> c_int;
        rdma_resolve_route(*mut CmId, c_int) -> c_int;
        rdma_listen(*mut CmId, c_int) -> c_int;
        rdma_connect(*mut CmId, *mut c_void) -> c_int;
        rdma_get_cm_event(*mut EventChannel, *mut *mut CmEvent) -> c_int;
        rdma_ack_cm_event(*mut CmEvent) -> c_int;
        rdma_create_qp(*mut CmId, *mut c_void, *mut c_void) -> c_int;
        rdma_create_ep(*mut *mut CmId, *mut AddrInfo, *mut c_void, *mut c_void) -> c_int;
        rdma_destroy_ep(*mut CmId);
        rdma_get_devices(*mut c_int) -> *mut c_void;
        rsocket(c_int, c_int, c_int) -> c_int;
        rsetsockopt(c_int, c_int, c_int, *const c_void, u32) -> c_int;
    }
}

static STOCK: OnceBox<Stock> = OnceBox::new();

/// `None` only if librdmacm is not installed.
#[inline(always)]
pub fn stock() -> Option<&'static Stock> {
    match STOCK.get() {
        None => guarded(|| STOCK.get_or_try_init(|| fork::excluded(find).map(Box::new).ok_or(())).ok()),
        found => found,
    }
}

fn find() -> Option<Stock> {
    // Under `run --dlopen` the usual name belongs to a stand-in. The loader is not asked whether that is so, since it
    // would search every directory of its path.
    const BEHIND_STAND_IN: &CStr = c"librdmacm-stock.so.1";
    let name = if loaded::has_file(BEHIND_STAND_IN) { BEHIND_STAND_IN } else { c"librdmacm.so.1" };
    // Opening the library keeps it loaded, and reaches one that a plugin loaded with RTLD_LOCAL.
    let opened = Library::open(name);
    Stock::find(Library::NEXT).or_else(|| Stock::find(opened?))
}

/// Gives the real library, or fails the calling export.
macro_rules! stock_or_fail {
    () => {
        match $crate::stock::stock() {
            Some(stock) => stock,
            None => return $crate::fail(libc::ENODEV),
        }
    };
}
pub(super) use stock_or_fail;

/// librdmacm opens a device's context when an id is first bound to it, and keeps it.
pub fn lend_context(port: &Port) -> Option<RawFd> {
    let (stock, mut id) = (stock()?, ptr::null_mut());
    let address = SockAddr::ib(port.gids().next()?, port.pkeys().next()?);
    // SAFETY: the id is live from its creation to its end, and so is its context once it is bound.
    fork::excluded(|| unsafe {
        ((stock.rdma_create_id)(ptr::null_mut(), &mut id, ptr::null_mut(), PortSpace::IB) == 0).then_some(())?;
        let context = ((stock.rdma_bind_addr)(id, &address) == 0).then(|| (*id).verbs.as_ref()).flatten();
        let is_this_device =
            |context: &&Context| context.device.as_ref().is_some_and(|device| device.name() == port.device);
        let fd = context.filter(is_this_device).map(Context::command_fd);
        (stock.rdma_destroy_id)(id);
        fd
    })
}

thread_local! {
    /// Set while we have librdmacm start up. It then makes an id to test the kernel, which is not the application's.
    pub static IS_STARTING_UP: Cell<bool> = const { Cell::new(false) };
}

impl Stock {
    /// Whether librdmacm has found a device. Once it has, it never fails on that account again.
    pub fn is_ready(&self) -> bool {
        static READY: AtomicBool = AtomicBool::new(false);
        if !READY.load(Relaxed) {
            // A passive request with no address does nothing but initialise the library.
            let (hints, mut list) = (AddrInfo { flags: flag::PASSIVE, ..AddrInfo::EMPTY }, ptr::null_mut());
            IS_STARTING_UP.set(true);
            // SAFETY: the arguments are valid.
            let result = unsafe { (self.rdma_getaddrinfo)(ptr::null(), ptr::null(), &hints, &mut list) };
            IS_STARTING_UP.set(false);
            if result != 0 {
                return false;
            }
            // SAFETY: the list is ours to free.
            unsafe { super::list::free(list) };
            READY.store(true, Relaxed);
        }
        true
    }

    /// The kernel's name for an application's id.
    ///
    /// # Safety
    /// `id` must be a live id that this library made.
    #[inline(always)]
    pub unsafe fn kernel_id(&self, id: *const CmId) -> Option<ucma::KernelId> {
        static OFFSET: OnceNonZeroUsize = OnceNonZeroUsize::new();
        let offset = match OFFSET.get() {
            None => guarded(|| OFFSET.get_or_try_init(|| self.handle_offset().and_then(NonZero::new).ok_or(())).ok())?,
            Some(offset) => offset,
        };
        // SAFETY: the library itself reads a handle at this offset from every id.
        Some(unsafe {
            ucma::KernelId { channel: (*(*id).channel).fd, handle: id.byte_add(offset.get()).cast::<u32>().read() }
        })
    }

    /// The handle lies in a private part of the id, whose layout varies between releases. So we
    /// measure: `rdma_set_option` gets a dummy id in which each word holds its own offset and whose
    /// channel is a pipe, and the command that comes out shows which word it took.
    fn handle_offset(&self) -> Option<usize> {
        #[repr(C, align(16))]
        struct Dummy([u32; 1024]);

        let (output, input) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        let (mut dummy, mut channel) =
            (Dummy(std::array::from_fn(|n| 4 * n as u32)), EventChannel { fd: input.as_raw_fd() });
        let id = (&raw mut dummy).cast::<CmId>();
        // SAFETY: the dummy is larger than any id. The call reads only its channel and its handle.
        unsafe {
            id.write_bytes(0, 1);
            (*id).channel = &mut channel;
            (self.rdma_set_option)(id, 0, 0, ptr::null_mut(), 0);
        }
        let mut command = [0; 64];
        let length = rustix::io::read(&output, &mut command).ok()?;
        let offset = ucma::KernelId::handle_in_set_option(&command[..length])? as usize;
        (size_of::<CmId>()..size_of::<Dummy>()).contains(&offset).then_some(offset)
    }
}
