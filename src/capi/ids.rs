//! The birth, migration and end of ids, which we must see to know whose they are.

use std::ffi::{c_int, c_void};

use super::abi::{CmId, EventChannel};
use super::stock::{stock, stock_or_fail};
use super::{RESOLVER, fail, guarded, notify, resolver};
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
        if result == 0 {
            guarded(|| resolver().map(|resolver| resolver.id_created((*id).addr(), channel.is_null())));
        }
        result
    }
}

/// # Safety
/// `id` is a live id.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_destroy_id(id: *mut CmId) -> c_int {
    notify(|resolver| resolver.id_ending(id.addr()));
    // SAFETY: the caller's promise.
    unsafe { (stock_or_fail!().rdma_destroy_id)(id) }
}

/// # Safety
/// `id` is a live id.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_destroy_ep(id: *mut CmId) {
    notify(|resolver| resolver.id_ending(id.addr()));
    if let Some(stock) = stock() {
        // SAFETY: the caller's promise.
        unsafe { (stock.rdma_destroy_ep)(id) }
    }
}

/// False if the id is held back and cannot be let go just now.
pub(super) fn release(id: *const CmId) -> bool {
    guarded(|| Some(RESOLVER.get()?.release(id.addr()))).unwrap_or(true)
}

/// # Safety
/// `id` is a live id, and `channel` is null or live.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_migrate_id(id: *mut CmId, channel: *mut EventChannel) -> c_int {
    if !release(id) {
        return fail(libc::EAGAIN);
    }
    // SAFETY: the caller's promise.
    let result = unsafe { (stock_or_fail!().rdma_migrate_id)(id, channel) };
    if result == 0 {
        notify(|resolver| resolver.id_migrated(id.addr(), channel.is_null()));
    }
    result
}

/// # Safety
/// `channel` is live.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_destroy_event_channel(channel: *mut EventChannel) {
    // SAFETY: the caller's promise.
    unsafe {
        notify(|resolver| resolver.channel_ending((*channel).fd));
        if let Some(stock) = stock() {
            (stock.rdma_destroy_event_channel)(channel);
        }
    }
}
