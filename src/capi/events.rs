//! The application's events: our posted errors, the SA's replies, and how connections end.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use drivers::clock;
use drivers::sys::thread::nap;
use engine::{Lesson, Timeout, lesson_of};
use resolver::{IdState, qp_type};
use wire::{Moment, cm_event};

use super::abi::{CmEvent, CmId, EventChannel};
use super::address::observe_address;
use super::stock::{Stock, stock_or_fail};
use super::{RESOLVER, errno, guarded, notify};

const CONNECT_RETRIES: u32 = 100;
const CONNECT_PAUSE: Duration = Duration::from_millis(5);

/// # Safety
/// `channel` is live, and `event` is null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_get_cm_event(channel: *mut EventChannel, event: *mut *mut CmEvent) -> c_int {
    let stock = stock_or_fail!();
    // SAFETY: the caller's promise. On success `*event` is a live event, which keeps its id alive.
    unsafe {
        let result = (stock.rdma_get_cm_event)(channel, event);
        if result == 0 {
            match (**event).kind {
                cm_event::ADDR_RESOLVED..=cm_event::ROUTE_ERROR if (*(**event).id).note.is(IdState::WAITING) => {
                    end_wait(stock, *event)
                }
                cm_event::ADDR_RESOLVED | cm_event::ADDR_ERROR => observe_address(stock, *event),
                cm_event::ROUTE_RESOLVED | cm_event::ROUTE_ERROR => {}
                _ => observe(&**event),
            }
        }
        result
    }
}

/// The event, which only this thread has yet, is for an id that awaits its route.
unsafe fn end_wait(stock: &Stock, event: *mut CmEvent) {
    // SAFETY: the caller's promise. A twin's event keeps the id alive only until we have said that it came,
    // unless we are to see it acknowledged; but then the id is synchronous, and has no other thread.
    unsafe {
        let (id, CmEvent { kind, status, .. }) = ((*event).id, *event);
        let Some(kernel) = stock.kernel_id(id) else { return };
        if kind == cm_event::ROUTE_RESOLVED || kind == cm_event::ROUTE_ERROR {
            let path = (*id).path.as_ref().filter(|_| kind == cm_event::ROUTE_RESOLVED).map(|path| path.record());
            notify(|resolver| resolver.routes().ended(kernel.handle, path.ok_or(status)));
        } else {
            let to_acknowledge = (!(*id).note.is(IdState::SYNCHRONOUS)).then_some(event.addr());
            let Some(status) = guarded(|| RESOLVER.get()?.routes().take_posted(kernel.handle, to_acknowledge)) else {
                return;
            };
            ((*event).kind, (*event).status) = (cm_event::ROUTE_ERROR, status);
            (*id).note.set(IdState::KEEPS_POSTED, to_acknowledge.is_none());
        }
        (*id).note.set(IdState::WAITING | IdState::PROMISED, false);
    }
}

/// # Safety
/// `event` is null, or has been fetched and not yet acknowledged.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_ack_cm_event(event: *mut CmEvent) -> c_int {
    // SAFETY: the caller's promise. An event is the start of a `malloc` block, which librdmacm would free likewise.
    unsafe {
        let may_be_posted = event.as_ref().is_some_and(|event| event.kind == cm_event::ROUTE_ERROR);
        if may_be_posted && guarded(|| Some(RESOLVER.get()?.routes().acknowledge(event.addr()))) == Some(true) {
            libc::free(event.cast());
            return 0;
        }
        (stock_or_fail!().rdma_ack_cm_event)(event)
    }
}

/// Lets go of the event that a live, synchronous id keeps. librdmacm must not count a twin's.
pub unsafe fn release_kept_event(stock: &Stock, id: *mut CmId) {
    // SAFETY: only its caller uses a synchronous id. Its event is null, or an unacknowledged `malloc` block.
    unsafe {
        let event = std::ptr::replace(&raw mut (*id).event, std::ptr::null_mut());
        match event.as_ref() {
            Some(kept) if kept.kind == cm_event::ROUTE_ERROR && (*id).note.is(IdState::KEEPS_POSTED) => {
                (*id).note.set(IdState::KEEPS_POSTED, false);
                libc::free(event.cast());
            }
            Some(_) => drop((stock.rdma_ack_cm_event)(event)),
            None => {}
        }
    }
}

/// The event is live.
unsafe fn observe(event: &CmEvent) {
    if matches!(event.kind, cm_event::ADDR_CHANGE | cm_event::DEVICE_REMOVAL) {
        return notify(|resolver| resolver.addresses_changed());
    }
    // SAFETY: an event keeps its id alive.
    unsafe {
        if let Some(lesson) = lesson_of(event.kind, event.status, (*event.id).qp_type == qp_type::UD) {
            learn(lesson, &*event.id);
        }
    }
}

/// The event may have been fetched long after it came, so a peer counts as seen when the request left.
unsafe fn learn(lesson: Lesson, id: &CmId) {
    let (now, stamp) = (clock::coarse(), id.connecting_since.load(Relaxed));
    // An id that was accepted has made no request.
    if stamp != 0 {
        let began = now - Duration::from_millis(stamp_of(now).wrapping_sub(stamp).into());
        // SAFETY: a live id's path is null or valid.
        let path = unsafe { id.path.as_ref() }.map(|path| path.record());
        notify(|resolver| resolver.routes().learn(lesson, id.ends, path, began));
    }
}

fn stamp_of(moment: Moment) -> u32 {
    (moment.0 / 1_000_000) as u32 | 1
}

/// A synchronous id fetches its event inside librdmacm, where we may not see it.
///
/// # Safety
/// `id` is a live id, and `parameters` is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_connect(id: *mut CmId, parameters: *mut c_void) -> c_int {
    let stock = stock_or_fail!();
    // SAFETY: the caller's promise. After a failure no other thread has been given the id by an event.
    unsafe {
        if id.is_null() || RESOLVER.get().is_none() {
            return (stock.rdma_connect)(id, parameters);
        }
        let is_promised = (*id).note.is(IdState::PROMISED);
        if is_promised && let Some(kernel) = stock.kernel_id(id) {
            let (is_synchronous, timeout) = ((*id).note.is(IdState::SYNCHRONOUS), Timeout::USUAL);
            // Its ROUTE_ERROR reports the failure, and whoever fetches that may have destroyed the id.
            if guarded(|| Some(RESOLVER.get()?.routes().await_route(kernel, timeout))) == Some(false) && !is_synchronous
            {
                return 0;
            }
        }
        (*id).connecting_since.store(stamp_of(clock::coarse()), Relaxed);
        let mut result = (stock.rdma_connect)(id, parameters);
        // The kernel shows the SA's reply a moment before it lets the id connect.
        for _ in 0..if is_promised { CONNECT_RETRIES } else { 0 } {
            if result == 0 || errno() != libc::EINVAL {
                break;
            }
            nap(CONNECT_PAUSE);
            result = (stock.rdma_connect)(id, parameters);
        }
        if result != 0 {
            match ((*id).event.as_ref(), errno()) {
                // The path's partition has left the port.
                (_, libc::ENOENT) => learn(Lesson::Blamed, &*id),
                (Some(event), _) if event.status != 0 => observe(event),
                _ => {}
            }
        }
        result
    }
}
