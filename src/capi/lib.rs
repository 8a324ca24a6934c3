//! The C face of the library: the librdmacm calls that we take over or must see, and our own.
//!
//! Cancelling a thread unwinds through these functions. So a call that can block, in librdmacm or
//! in getaddrinfo(3), is made outside [`guarded`] and with nothing to drop on the stack.
#![allow(unsafe_code)]

mod abi;
mod address;
mod addrinfo;
mod bypass;
mod devices;
mod endpoint;
mod events;
mod ids;
mod list;
mod memory;
mod namespaces;
mod own;
mod route;
mod stock;

use std::ffi::c_int;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use drivers::logging;
use drivers::settings::Settings;
use drivers::sys::fork::PerProcess;
use drivers::sys::thread::NoCancel;
use resolver::Resolver;

static RESOLVER: PerProcess<Resolver> = PerProcess::new();

/// Runs our part of a call that makes no system call but a raw one. `None`, also for a panic, means
/// that the caller carries on as stock would.
#[inline(always)]
fn caught<T>(work: impl FnOnce() -> Option<T>) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).ok().flatten()
}

/// The same for any other work, which may pass cancellation points and clobber `errno`.
#[inline(never)]
fn guarded<T>(work: impl FnOnce() -> Option<T>) -> Option<T> {
    let (_no_cancel, saved) = (NoCancel::begin(), errno());
    let result = caught(work);
    set_errno(saved);
    result
}

/// Tells the resolver of something, if there is one yet.
fn notify(tell: impl FnOnce(&'static Resolver)) {
    guarded(|| RESOLVER.get().map(tell));
}

/// This process's resolver, made on first use. `None` if every call is to pass through.
fn resolver() -> Option<&'static Resolver> {
    static DISABLED: AtomicBool = AtomicBool::new(false);
    if DISABLED.load(Relaxed) || memory::ran_out() {
        return None;
    }
    let resolver = RESOLVER.get_or_make(start);
    if resolver.is_none() {
        DISABLED.store(true, Relaxed);
    }
    resolver
}

fn start() -> Option<Resolver> {
    static HOOKED: AtomicBool = AtomicBool::new(false);
    if !HOOKED.swap(true, Relaxed) {
        // The default hook writes to the host's stderr.
        panic::set_hook(Box::new(|panic| log::error!("internal error, so librdmacm answers: {panic}")));
        // SAFETY: the handler is a plain function, and the library is never unloaded.
        unsafe { libc::atexit(publish_hits) };
    }
    let (settings, problems) = Settings::load();
    logging::start(&settings.log, log::LevelFilter::Debug);
    problems.iter().for_each(|problem| log::warn!("{problem}"));
    if settings.disable {
        log::debug!("disabled: every call passes to librdmacm");
        return None;
    }
    Resolver::new(settings, stock::lend_context)
        .inspect_err(|error| log::error!("cannot start, so librdmacm answers: {error}"))
        .ok()
}

extern "C" fn publish_hits() {
    notify(|resolver| resolver.publish_hits());
}

fn errno() -> c_int {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() }
}

fn set_errno(value: c_int) {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = value };
}

/// librdmacm's way to fail.
fn fail(errno: c_int) -> c_int {
    set_errno(errno);
    -1
}

/// Zero, or the error number. Unlike an `io::Error`, it needs no dropping.
#[inline(always)]
fn error_number(result: io::Result<()>) -> c_int {
    match result {
        Ok(()) => 0,
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_yields_to_stock_and_keeps_errno() {
        set_errno(libc::EDOM);
        let result: Option<()> = guarded(|| {
            set_errno(libc::EIO);
            panic!("a fault of ours")
        });
        assert_eq!((result, errno()), (None, libc::EDOM));
    }
}
