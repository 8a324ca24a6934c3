//! Surviving `fork`: a child starts with fresh state, and never inherits a lock that we took in
//! another library.

use std::marker::PhantomData;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::time::Duration;

use once_cell::race::OnceRef;

use super::descriptor::Descriptor;
use super::region::Region;
use crate::clock;

/// A value that each process makes for itself. A child never touches its parent's, whose locks may
/// be held by threads that no longer exist.
pub struct PerProcess<T> {
    /// Holds the current value's address, in a page that `fork` wipes.
    current: OnceRef<'static, AtomicU64>,
    /// Chains every value made, so that leak checkers, which skip that page, see them as reachable.
    made: AtomicPtr<Made<T>>,
    shared: PhantomData<T>,
}

struct Made<T> {
    value: T,
    earlier: AtomicPtr<Self>,
}

impl<T: Sync> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "only statics hold one")]
    pub const fn new() -> Self {
        Self { current: OnceRef::new(), made: AtomicPtr::new(ptr::null_mut()), shared: PhantomData }
    }

    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        let node = ptr::with_exposed_provenance::<Made<T>>(self.current.get()?.load(Acquire) as usize);
        // SAFETY: the word is zero or the address of a node that `get_or_make` leaked.
        unsafe { node.as_ref() }.map(|node| &node.value)
    }

    /// Racing threads may each run `make`, and one value wins. Nobody waits, so a `fork` in the
    /// middle strands nothing.
    pub fn get_or_make(&self, make: impl FnOnce() -> Option<T>) -> Option<&'static T> {
        if let Some(value) = self.get() {
            return Some(value);
        }
        let current = self.current.get_or_try_init(|| Region::private(1).map(|page| &page.leak()[0])).ok()?;
        let node = Box::into_raw(Box::new(Made { value: make()?, earlier: AtomicPtr::default() }));
        let won = current.compare_exchange(0, node.expose_provenance() as u64, AcqRel, Acquire).is_ok();
        // SAFETY: `node` came from `Box::into_raw`, and nobody else has seen it unless it won.
        unsafe {
            if won {
                (*node).earlier.store(self.made.swap(node, Relaxed), Relaxed);
            } else {
                drop(Box::from_raw(node));
            }
        }
        self.get()
    }
}

/// Has `spawn` use `execvp`, which like a shell runs a script that has no `#!` line. `posix_spawn` does not.
pub fn with_execvp(command: &mut Command) -> &mut Command {
    // SAFETY: the hook does nothing.
    unsafe { command.pre_exec(|| Ok(())) }
}

/// The tokens of the descriptors that a child is to close. Zero marks a free place.
static NOT_FOR_CHILDREN: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// While it lives, a forked child closes the descriptor at once. Make it inside [`excluded`].
pub struct ClosedInChild(Option<&'static AtomicU64>);

impl ClosedInChild {
    pub fn new(descriptor: &Descriptor) -> Self {
        let token = descriptor.token();
        Self(NOT_FOR_CHILDREN.iter().find(|place| place.compare_exchange(0, token, Relaxed, Relaxed).is_ok()))
    }
}

impl Drop for ClosedInChild {
    fn drop(&mut self) {
        self.0.inspect(|place| place.store(0, Relaxed));
    }
}

static GATE: AtomicBool = AtomicBool::new(false);

/// Runs `call` while no thread forks. For the rare calls into libibverbs and the dynamic loader,
/// whose locks a child would find held.
pub fn excluded<T>(call: impl FnOnce() -> T) -> T {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    struct Reopen;
    impl Drop for Reopen {
        fn drop(&mut self) {
            open_gate();
        }
    }

    if !REGISTERED.swap(true, AcqRel) {
        // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(close_gate), Some(open_gate), Some(enter_child)) };
    }
    close_gate();
    let _reopen = Reopen;
    call()
}

/// Gives up after a while: the holder may be the thread that a forking signal handler interrupted,
/// or be waiting for a lock that an earlier fork handler took.
extern "C" fn close_gate() {
    let deadline = clock::now() + Duration::from_secs(2);
    while GATE.swap(true, Acquire) && clock::now() < deadline {
        super::thread::nap(Duration::from_micros(100));
    }
}

extern "C" fn enter_child() {
    let tokens = NOT_FOR_CHILDREN.iter().map(|place| place.swap(0, Relaxed));
    tokens.filter(|&token| token != 0).for_each(Descriptor::close_inherited);
    open_gate();
}

extern "C" fn open_gate() {
    GATE.store(false, Release);
}
