//! The calls after which librdmacm may open a device. Until then we listen to ports on a verbs context of our own, and a
//! job's limit may allow only one.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::stock::{IS_STARTING_UP, stock, stock_or_fail};
use super::{RESOLVER, guarded, resolver, set_errno};

/// False if this call is to pass through.
#[inline(always)]
pub fn make_way() -> bool {
    RESOLVER.get().is_some_and(|resolver| resolver.lookups().shares_devices())
        || guarded(|| resolver().filter(|_| !IS_STARTING_UP.get()).map(|resolver| resolver.lookups().share_devices()))
            .is_some()
}

/// # Safety
/// `count` is null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_get_devices(count: *mut c_int) -> *mut c_void {
    let Some(stock) = stock() else {
        set_errno(libc::ENODEV);
        return ptr::null_mut();
    };
    make_way();
    // SAFETY: the caller's promise.
    unsafe { (stock.rdma_get_devices)(count) }
}

/// Where librdmacm binds its calls internally, we do not see an rsocket's id made.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    let stock = stock_or_fail!();
    make_way();
    // SAFETY: it takes no pointer.
    unsafe { (stock.rsocket)(domain, kind, protocol) }
}
