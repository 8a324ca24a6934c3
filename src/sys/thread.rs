//! Threads, signals and cancellation.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, ptr};

use rustix::process::{Pid, getpid};

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

/// Defers `pthread_cancel` while it lives. A cancellation inside `catch_unwind` aborts the process.
pub struct NoCancel(c_int);

impl NoCancel {
    pub fn begin() -> Self {
        const PTHREAD_CANCEL_DISABLE: c_int = 1;
        let mut previous = 0;
        // SAFETY: `previous` is writable.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous) };
        Self(previous)
    }
}

impl Drop for NoCancel {
    fn drop(&mut self) {
        // SAFETY: restores a state that the same call returned. Deferred cancellation does not act here.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}

/// Starts a thread that never takes one of the host's signals.
pub fn spawn_unsignalled<T: Send + 'static>(
    name: &str,
    run: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // The stack is generous because the last thread of a process runs its exit handlers.
    with_signals_blocked(|| std::thread::Builder::new().name(name.into()).stack_size(1 << 20).spawn(run))
}

/// Runs a write that may raise `SIGPIPE` or `SIGXFSZ` without either reaching the host.
pub fn write_unsignalled(write: impl FnOnce() -> rustix::io::Result<usize>) {
    let _no_cancel = NoCancel::begin();
    with_signals_blocked(|| {
        let raised = match write() {
            Err(rustix::io::Errno::PIPE) => libc::SIGPIPE,
            Err(rustix::io::Errno::FBIG) => libc::SIGXFSZ,
            _ => return,
        };
        let mut set = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set, and a zero timeout never waits.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            libc::sigaddset(set.as_mut_ptr(), raised);
            libc::sigtimedwait(set.as_ptr(), ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
    });
}

fn with_signals_blocked<T>(call: impl FnOnce() -> T) -> T {
    struct Restore(MaybeUninit<libc::sigset_t>);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the set was filled in below.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, self.0.as_ptr(), ptr::null_mut()) };
        }
    }

    let (mut all, mut previous) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises one set and `pthread_sigmask` the other.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), previous.as_mut_ptr());
    }
    let _restore = Restore(previous);
    call()
}

/// Whether the kernel still counts this thread. It does for a moment after `pthread_join` returns.
pub fn exists(thread: Pid) -> bool {
    // SAFETY: signal 0 only tests for existence.
    unsafe { libc::syscall(libc::SYS_tgkill, getpid().as_raw_pid(), thread.as_raw_pid(), 0) == 0 }
}

/// Sleeps at most this long. It is no cancellation point, and is safe in a signal handler.
pub fn nap(span: Duration) {
    if let Ok(span) = span.try_into() {
        let _ = rustix::thread::nanosleep(&span);
    }
}

/// The CPU that this thread is running on, read without a system call.
#[inline]
pub fn cpu() -> usize {
    // SAFETY: no preconditions.
    unsafe { libc::sched_getcpu() as usize }
}
