//! The birth, migration and end of ids, which we must see to know whose they are.

use std::ffi::{c_int, c_void};

use super::abi::{CmId, EventChannel};
use super::devices::make_way;
use super::events::release_kept_event;
use super::stock::{Stock, stock, stock_or_fail};
use super::{RESOLVER, guarded, notify};
use drivers::ucma::KernelId;
use resolver::{HeldAddress, IdState, WaitingId};
use wire::PortSpace;

/// # Safety
/// `channel` is null or live, and `id` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_create_id(
    channel: *mut EventChannel,
    id: *mut *mut CmId,
    context: *mut c_void,
    space: PortSpace,
) -> c_int {
    // SAFETY: the caller's promise. On success `*id` is set.
    unsafe {
        let result = (stock_or_fail!().rdma_create_id)(channel, id, context, space);
        if result == 0 && make_way() {
            (**id).note.begin(channel.is_null());
        }
        result
    }
}

/// # Safety
/// `id` is a live id.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_destroy_id(id: *mut CmId) -> c_int {
    let stock = stock_or_fail!();
    // SAFETY: the caller's promise.
    unsafe {
        let_go(stock, id);
        (stock.rdma_destroy_id)(id)
    }
}

/// # Safety
/// `id` is a live id.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_destroy_ep(id: *mut CmId) {
    if let Some(stock) = stock() {
        // SAFETY: the caller's promise.
        unsafe {
            let_go(stock, id);
            (stock.rdma_destroy_ep)(id)
        }
    }
}

/// What an id was waiting for when we let go of it.
#[allow(clippy::large_enum_variant, reason = "it lives on the stack, which a cancelled thread unwinds with no drops")]
enum Pending {
    Address(HeldAddress),
    Route(WaitingId),
}

/// Takes a live id out of our hands.
unsafe fn let_go(stock: &Stock, id: *const CmId) -> Option<Pending> {
    const KNOWN_TO_US: u8 = IdState::WAITING | IdState::WAS_HELD | IdState::HELD_FOR_ARP;
    // SAFETY: the caller's promise.
    let (state, KernelId { handle, .. }) =
        unsafe { (id.as_ref()?.note.get().filter(|state| state.is(KNOWN_TO_US))?, stock.kernel_id(id)?) };
    guarded(|| {
        if state.is(IdState::HELD_FOR_ARP) {
            RESOLVER.get()?.addresses().let_go(id.addr(), handle).map(Pending::Address)
        } else {
            RESOLVER.get()?.routes().let_go(id.addr(), handle, state.is(IdState::SYNCHRONOUS)).map(Pending::Route)
        }
    })
}

/// # Safety
/// `id` is a live id, and `channel` is null or live.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_migrate_id(id: *mut CmId, channel: *mut EventChannel) -> c_int {
    let stock = stock_or_fail!();
    // SAFETY: the caller's promise. An id that is ours to end has no event yet, so no other thread can end it.
    unsafe {
        let pending = let_go(stock, id);
        let was_synchronous = (*id).note.is(IdState::SYNCHRONOUS);
        if was_synchronous && !channel.is_null() {
            release_kept_event(stock, id);
        }
        // Its event may be fetched from the new channel before the call returns.
        (*id).note.set(IdState::SYNCHRONOUS, channel.is_null());
        let result = (stock.rdma_migrate_id)(id, channel);
        if result != 0 {
            (*id).note.set(IdState::SYNCHRONOUS, was_synchronous);
        }
        notify(|resolver| match pending {
            Some(Pending::Address(held)) => {
                stock.kernel_id(id).into_iter().for_each(|kernel| resolver.addresses().take_back(held, kernel))
            }
            Some(Pending::Route(waiting)) if waiting.is_ours_to_end() => {
                stock.kernel_id(id).into_iter().for_each(|kernel| resolver.routes().take_back(waiting, kernel))
            }
            _ => {}
        });
        result
    }
}

/// # Safety
/// `channel` is live.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_destroy_event_channel(channel: *mut EventChannel) {
    // SAFETY: the caller's promise.
    unsafe {
        notify(|resolver| resolver.routes().channel_ending((*channel).fd));
        if let Some(stock) = stock() {
            (stock.rdma_destroy_event_channel)(channel);
        }
    }
}
