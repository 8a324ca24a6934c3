//! Threads, signals and cancellation.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::time::Duration;
use std::{io, ptr};

use rustix::process::getpid;
use rustix::thread::gettid;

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

/// A thread that never takes one of the host's signals. Dropping this detaches it.
///
/// It is not std's, whose start-up takes the dynamic loader's lock: a library's constructor, which
/// holds that lock, may be waiting for the thread.
pub struct Thread(libc::pthread_t);

impl Thread {
    /// `run` must not panic.
    pub fn spawn<F: FnOnce() + Send + 'static>(name: &'static CStr, run: F) -> io::Result<Self> {
        extern "C" fn start<F: FnOnce()>(task: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` gave up this box to us.
            let (name, run) = *unsafe { Box::from_raw(task.cast::<(&CStr, F)>()) };
            let _ = rustix::thread::set_name(name);
            run();
            ptr::without_provenance_mut(gettid().as_raw_pid() as usize)
        }

        let (task, mut thread) = (Box::into_raw(Box::new((name, run))), 0);
        // SAFETY: the new thread takes the box if there is one. Otherwise it is still ours.
        with_signals_blocked(|| unsafe {
            let errno = libc::pthread_create(&mut thread, ptr::null(), start::<F>, task.cast());
            if errno != 0 {
                drop(Box::from_raw(task));
                return Err(io::Error::from_raw_os_error(errno));
            }
            Ok(Self(thread))
        })
    }

    /// Returns once the kernel no longer counts the thread, which is a moment after `pthread_join` does.
    pub fn join(self) {
        let (thread, mut id) = (ManuallyDrop::new(self).0, ptr::null_mut());
        // SAFETY: the thread is neither joined nor detached yet. Signal 0 only tests for existence.
        unsafe {
            libc::pthread_join(thread, &mut id);
            for _ in (0..1000).take_while(|_| libc::syscall(libc::SYS_tgkill, getpid().as_raw_pid(), id.addr(), 0) == 0)
            {
                nap(Duration::from_micros(100));
            }
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: the thread is neither joined nor detached yet.
        unsafe { libc::pthread_detach(self.0) };
    }
}

/// Whether the calling thread can keep others off its CPU for good.
pub fn is_real_time() -> bool {
    // SAFETY: no preconditions.
    matches!(unsafe { libc::sched_getscheduler(0) } & !libc::SCHED_RESET_ON_FORK, libc::SCHED_FIFO | libc::SCHED_RR)
}

/// Whether the process was told to ignore this signal, as by `nohup`.
pub fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only reads, and all zeros is a valid `sigaction`.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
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

pub fn with_signals_blocked<T>(call: impl FnOnce() -> T) -> T {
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

/// A non-zero number that no other live thread has.
#[inline(always)]
pub fn current() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI keeps the thread pointer in the first word of this segment. Reading it spares a hit a call.
    unsafe {
        let pointer;
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
        pointer
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: no preconditions.
    unsafe {
        libc::pthread_self() as u64
    }
}
