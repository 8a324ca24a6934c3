//! `setns` and `unshare`. They change what names and addresses mean, and some fail outright in a
//! process with a second thread.

use std::ffi::c_int;

use super::{RESOLVER, errno, notify, set_errno};
use resolver::{Resolver, forget_namespace};

// Both go straight to the kernel, as the C library's do. Programs call them between `fork` and
// `exec`, where looking up the next definition could hang.

#[unsafe(no_mangle)]
pub extern "C" fn setns(fd: c_int, kind: c_int) -> c_int {
    // SAFETY: both arguments are plain integers.
    moving(|| unsafe { libc::syscall(libc::SYS_setns, fd, kind) } as c_int)
}

#[unsafe(no_mangle)]
pub extern "C" fn unshare(flags: c_int) -> c_int {
    // SAFETY: the argument is a plain integer.
    moving(|| unsafe { libc::syscall(libc::SYS_unshare, flags) } as c_int)
}

fn moving(call: impl FnOnce() -> c_int) -> c_int {
    if RESOLVER.get().is_some_and(|resolver| !resolver.is_this_process()) {
        return call();
    }
    forget_namespace();
    notify(Resolver::stop_helper);
    let (result, cause) = (call(), errno());
    forget_namespace();
    // A new namespace may have the label of one that has ended.
    notify(|resolver| resolver.addresses_changed());
    notify(Resolver::resume_helper);
    set_errno(cause);
    result
}
