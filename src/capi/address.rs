//! `rdma_resolve_addr`.

use std::ffi::c_int;
use std::time::Duration;

use engine::Timeout;
use resolver::{AddressCall, IdState};
use wire::{SockAddr, cm_event};

use super::abi::{CmEvent, CmId, bytes};
use super::route::complete;
use super::stock::{Stock, stock_or_fail};
use super::{RESOLVER, caught, fail, guarded, resolver};

/// # Safety
/// `id` is a live id, `destination` is a socket address, and `source` is one or null.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut CmId,
    source: *mut u8,
    destination: *mut u8,
    timeout_ms: c_int,
) -> c_int {
    let stock = stock_or_fail!();
    // SAFETY: the caller's promise. Another thread may destroy an asynchronous id once its event is queued, so the
    // id is touched after that only if the call has failed or the id is synchronous.
    unsafe {
        let Some(state) = id.as_ref().and_then(|id| id.note.get()) else {
            return (stock.rdma_resolve_addr)(id, source, destination, timeout_ms);
        };
        if state.is(IdState::PAST_BINDING) {
            // The kernel refuses it, unless it has yet to hear of the first call.
            return match is_held(stock, id, state) {
                true => fail(libc::EINVAL),
                false => (stock.rdma_resolve_addr)(id, source, destination, timeout_ms),
            };
        }
        (*id).note.set(IdState::PAST_BINDING, true);
        if hold(stock, id, source, destination, timeout_ms) == Some(true) {
            return if state.is(IdState::SYNCHRONOUS) { complete(stock, id) } else { 0 };
        }
        let result = (stock.rdma_resolve_addr)(id, source, destination, timeout_ms);
        // A synchronous id that was only interrupted, or must not block, is still being resolved.
        if result != 0 && !matches!(super::errno(), libc::EAGAIN | libc::EINTR) {
            (*id).note.set(IdState::PAST_BINDING, false);
        }
        result
    }
}

/// # Safety
/// `id` is a live id.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_listen(id: *mut CmId, backlog: c_int) -> c_int {
    let stock = stock_or_fail!();
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(state) = id.as_ref().and_then(|id| id.note.get()) {
            if is_held(stock, id, state) {
                return fail(libc::EINVAL);
            }
            (*id).note.set(IdState::PAST_BINDING, true);
        }
        (stock.rdma_listen)(id, backlog)
    }
}

/// The id is live.
unsafe fn is_held(stock: &Stock, id: *const CmId, state: IdState) -> bool {
    // SAFETY: the caller's promise.
    let handle = || unsafe { stock.kernel_id(id) }.map(|kernel| kernel.handle);
    state.is(IdState::HELD_FOR_ARP)
        && guarded(|| Some(RESOLVER.get()?.addresses().is_held(id.addr(), handle()?))) == Some(true)
}

/// The arguments are `rdma_resolve_addr`'s.
#[inline(always)]
unsafe fn hold(
    stock: &Stock,
    id: *mut CmId,
    source: *const u8,
    destination: *const u8,
    timeout_ms: c_int,
) -> Option<bool> {
    let timeout = Timeout(Duration::from_millis(u64::try_from(timeout_ms).ok().filter(|&ms| ms > 0)?));
    // SAFETY: the caller's promise. librdmacm too copies the destination into the id.
    unsafe {
        let (bound, to) = (SockAddr::read(&(*id).source), read_address(destination)?);
        let given = if source.is_null() { SockAddr::default() } else { read_address(source)? };
        let from = bound.unwrap_or(given);
        if caught(|| Some(RESOLVER.get()?.addresses().is_cleared(&from, &to)))? {
            return Some(false);
        }
        let (kernel, space) = (stock.kernel_id(id)?, (*id).port_space);
        let call =
            AddressCall { address: id.addr(), kernel, source: from, is_bound: bound.is_some(), destination: to, space };
        let before_holding = || {
            (*id).note.set(IdState::HELD_FOR_ARP, true);
            (&raw mut (*id).destination).cast::<u8>().copy_from(destination, to.bytes().len());
        };
        guarded(|| Some(resolver()?.addresses().hold(call, timeout, before_holding)))
    }
}

/// `None` for null, and for a family that rdma_cm does not take.
#[inline(always)]
unsafe fn read_address(address: *const u8) -> Option<SockAddr> {
    // SAFETY: the caller gives null, or a socket address that is as long as its family needs.
    unsafe {
        let family = (!address.is_null()).then(|| address.cast::<u16>().read_unaligned())?;
        SockAddr::read(bytes(address, SockAddr::length_in(family.into()))?)
    }
}

/// Takes an `ADDR_RESOLVED` or `ADDR_ERROR`, which only this thread has yet, and which keeps its id alive.
#[inline(always)]
pub unsafe fn observe_address(stock: &Stock, event: *mut CmEvent) {
    // SAFETY: the caller's promise.
    unsafe {
        let id = (*event).id;
        if (*id).note.is(IdState::HELD_FOR_ARP) {
            (*id).note.set(IdState::HELD_FOR_ARP, false);
            if let Some(status) =
                guarded(|| RESOLVER.get()?.addresses().take_failure(id.addr(), stock.kernel_id(id)?.handle))
            {
                ((*event).kind, (*event).status) = (cm_event::ADDR_ERROR, status);
                return;
            }
        }
        if (*event).kind == cm_event::ADDR_ERROR {
            (*id).note.set(IdState::PAST_BINDING, false);
        }
    }
}
