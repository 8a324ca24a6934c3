//! Threads, signals and cancellation.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::num::NonZero;
use std::time::Duration;
use std::{io, ptr};

use once_cell::race::OnceNonZeroUsize;
use rustix::process::{getpid, getpriority_process, setpriority_process};
use rustix::thread::gettid;

use super::library::Library;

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
pub struct Thread {
    handle: libc::pthread_t,
    /// False if it had to inherit a scheduling class, in which it may starve or be starved.
    pub is_ordinary: bool,
}

/// What glibc takes from each thread's stack, mostly for the host's thread-local variables.
static STACK_OVERHEAD: OnceNonZeroUsize = OnceNonZeroUsize::new();

impl Thread {
    /// Enters the dynamic loader, so that [`Thread::spawn`] need not.
    pub fn prepare() {
        STACK_OVERHEAD.get_or_init(|| {
            // SAFETY: the declaration is glibc's, and the attributes are initialised.
            let least = unsafe {
                let find = || {
                    Library::GLOBAL.function::<unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize>(
                        c"__pthread_get_minstack",
                    )
                };
                super::fork::excluded(find).map(|least| with_attributes(|attributes| least(attributes)))
            };
            NonZero::<usize>::MIN.saturating_add(least.unwrap_or(1 << 20))
        });
    }

    /// The thread has a small stack and the ordinary scheduling class, and may run on any CPU, whatever
    /// the caller has. `run` must not panic.
    pub fn spawn<F: FnOnce() + Send + 'static>(name: &'static CStr, run: F) -> io::Result<Self> {
        const STACK: usize = 128 << 10;

        extern "C" fn start<F: FnOnce()>(task: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` gave up this box to us.
            let (name, run) = *unsafe { Box::from_raw(task.cast::<(&CStr, F)>()) };
            let _ = rustix::thread::set_name(name);
            let _ = getpriority_process(Some(getpid())).and_then(|nice| setpriority_process(Some(gettid()), nice));
            run();
            ptr::without_provenance_mut(gettid().as_raw_pid() as usize)
        }

        let (task, mut handle) = (Box::into_raw(Box::new((name, run))), 0);
        let stack = STACK + STACK_OVERHEAD.get().map_or(1 << 20, NonZero::get).next_multiple_of(64 << 10);
        // SAFETY: the attributes are initialised, and the other arguments are as long as stated. Zeros
        // are an ordinary priority. The new thread takes the box if there is one.
        let mut create = |attributes: *mut libc::pthread_attr_t, is_ordinary| unsafe {
            libc::pthread_attr_setstacksize(attributes, stack);
            if is_ordinary {
                let every_cpu = [u8::MAX; size_of::<libc::cpu_set_t>()];
                libc::pthread_attr_setaffinity_np(attributes, every_cpu.len(), every_cpu.as_ptr().cast());
                libc::pthread_attr_setinheritsched(attributes, libc::PTHREAD_EXPLICIT_SCHED);
                libc::pthread_attr_setschedpolicy(attributes, libc::SCHED_OTHER);
                libc::pthread_attr_setschedparam(attributes, &std::mem::zeroed());
            }
            match libc::pthread_create(&mut handle, attributes, start::<F>, task.cast()) {
                0 => Ok(Self { handle, is_ordinary }),
                errno => Err(io::Error::from_raw_os_error(errno)),
            }
        };
        let mut attempt =
            |is_ordinary| with_signals_blocked(|| with_attributes(|attributes| create(attributes, is_ordinary)));
        // SAFETY: with no thread to take the box, it is still ours.
        attempt(true).or_else(|_| attempt(false)).inspect_err(|_| drop(unsafe { Box::from_raw(task) }))
    }

    /// Returns once the kernel no longer counts the thread, which is a moment after `pthread_join` does.
    pub fn join(self) {
        let (thread, mut id) = (ManuallyDrop::new(self).handle, ptr::null_mut());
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
        unsafe { libc::pthread_detach(self.handle) };
    }
}

fn with_attributes<T>(work: impl FnOnce(*mut libc::pthread_attr_t) -> T) -> T {
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: the first call initialises them, which cannot fail on Linux, and the last frees what they hold.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        let result = work(attributes.as_mut_ptr());
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        result
    }
}

/// Whether the calling thread can keep others off its CPU for good.
pub fn is_real_time() -> bool {
    // SAFETY: no preconditions.
    let class = unsafe { libc::sched_getscheduler(0) };
    matches!(class & !libc::SCHED_RESET_ON_FORK, libc::SCHED_FIFO | libc::SCHED_RR | libc::SCHED_DEADLINE)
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
