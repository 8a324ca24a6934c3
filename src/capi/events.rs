//! What we learn from the application's events: the SA's replies, and failed connections.

use std::ffi::{c_int, c_void};

use super::abi::{CmEvent, CmId, EventChannel};
use super::stock::stock_or_fail;
use super::{RESOLVER, errno, notify};
use drivers::ucma::event;

/// # Safety
/// `channel` is live, and `event` is null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_get_cm_event(channel: *mut EventChannel, event: *mut *mut CmEvent) -> c_int {
    // SAFETY: the caller's promise. On success `*event` is a live event.
    unsafe {
        let result = (stock_or_fail!().rdma_get_cm_event)(channel, event);
        if result == 0 && !is_routine(&**event) {
            observe(&**event);
        }
        result
    }
}

/// A route that came from the cache, or is not ours, has nothing to teach us.
#[inline(always)]
fn is_routine(event: &CmEvent) -> bool {
    event.kind == event::ROUTE_RESOLVED && !is_waiting(event.id)
}

#[inline(always)]
fn is_waiting(id: *const CmId) -> bool {
    RESOLVER.get().is_some_and(|resolver| resolver.is_waiting(id.addr()))
}

/// An unacked event keeps its id alive.
unsafe fn observe(event: &CmEvent) {
    /// The peer's application refused, so the path did lead to it.
    const CONSUMER_REJECT: c_int = 28;
    let id = event.id;
    match event.kind {
        event::ROUTE_RESOLVED | event::ROUTE_ERROR if is_waiting(id) => {
            // SAFETY: the id is live, and so is its path if it has one.
            let path = unsafe { (*id).path.as_ref() }.filter(|_| event.kind == event::ROUTE_RESOLVED);
            notify(|resolver| resolver.route_ended(id.addr(), path.map(|path| path.record())));
        }
        event::REJECTED if event.status == CONSUMER_REJECT => {}
        event::REJECTED | event::UNREACHABLE | event::CONNECT_ERROR => {
            // SAFETY: the id is live.
            notify(|resolver| resolver.connection_failed(unsafe { (*id).ends }));
        }
        event::ADDR_CHANGE | event::DEVICE_REMOVAL => notify(|resolver| resolver.addresses_changed()),
        _ => {}
    }
}

/// A synchronous id fetches its event inside librdmacm, where we may not see it.
///
/// # Safety
/// `id` is a live id, and `parameters` is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_connect(id: *mut CmId, parameters: *mut c_void) -> c_int {
    // SAFETY: the caller's promise. After a failure no other thread has been given the id by an event.
    unsafe {
        let result = (stock_or_fail!().rdma_connect)(id, parameters);
        if result != 0 && !id.is_null() {
            match ((*id).event.as_ref(), errno()) {
                // The path's partition has left the port.
                (_, libc::ENOENT) => notify(|resolver| resolver.connection_failed((*id).ends)),
                (Some(event), _) if event.status != 0 => observe(event),
                _ => {}
            }
        }
        result
    }
}
