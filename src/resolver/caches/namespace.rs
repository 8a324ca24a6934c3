//! Which namespaces the calling thread is in. A hit cannot ask the kernel, so `setns` and `unshare`
//! tell us when the answer may have changed.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use drivers::clock;

/// A label for a pair of network and mount namespaces: the first decides what an address means,
/// and the second which hosts file names come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Namespace(pub u64);

static ANY_THREAD_MOVED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CURRENT: Cell<Option<Namespace>> = const { Cell::new(None) };
}

impl Namespace {
    #[inline]
    pub fn current() -> Self {
        if ANY_THREAD_MOVED.load(SeqCst) { Self::of_this_thread() } else { Self::default() }
    }

    #[cold]
    fn of_this_thread() -> Self {
        let inode = |path: &str| rustix::fs::stat(path).ok().map(|stat| stat.st_ino);
        let identify = || Some(inode("/proc/thread-self/ns/net")? << 32 ^ inode("/proc/thread-self/ns/mnt")?);
        // Without /proc, each thread counts as being somewhere of its own.
        let current = CURRENT.get().unwrap_or_else(|| Self(identify().unwrap_or_else(|| clock::now().0)));
        CURRENT.set(Some(current));
        current
    }
}

/// Call just before and just after the calling thread may move.
pub fn forget_namespace() {
    ANY_THREAD_MOVED.store(true, SeqCst);
    CURRENT.set(None);
}
