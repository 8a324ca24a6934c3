//! Memory mappings seen as atomic words, so that any process may write to them at any time.

use std::ffi::c_void;
use std::fs::File;
use std::sync::atomic::AtomicU64;
use std::{io, mem, ptr, slice};

use rustix::mm::{Advice, MapFlags, MremapFlags, ProtFlags, madvise, mmap, mmap_anonymous, mremap_fixed, munmap};

pub struct Region {
    start: *mut c_void,
    bytes: usize,
}

// SAFETY: the memory is reached only as atomic words.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Only relaxed loads are allowed on such words.
    Read,
    ReadWrite,
}

impl Region {
    /// Zeroed words, which a forked child finds zeroed again. Pages cost nothing until written.
    pub fn private(words: usize) -> io::Result<Self> {
        let bytes = words * size_of::<u64>();
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a fresh address, and the advice concerns only that mapping.
        unsafe {
            let region = Self { start: mmap_anonymous(ptr::null_mut(), bytes, protection, MapFlags::PRIVATE)?, bytes };
            madvise(region.start, bytes, Advice::LinuxWipeOnFork)?;
            // One entry should not cost a huge page. This fails only on kernels that have none.
            let _ = madvise(region.start, bytes, Advice::LinuxNoHugepage);
            Ok(region)
        }
    }

    /// The file must be at least this long and have its space reserved, or access raises `SIGBUS`.
    pub fn shared(file: &File, offset: u64, words: usize, access: Access) -> io::Result<Self> {
        let bytes = words * size_of::<u64>();
        let protection = match access {
            Access::Read => ProtFlags::READ,
            Access::ReadWrite => ProtFlags::READ | ProtFlags::WRITE,
        };
        // SAFETY: the kernel chooses a fresh address. A child makes its own state and never uses ours.
        unsafe {
            let region =
                Self { start: mmap(ptr::null_mut(), bytes, protection, MapFlags::SHARED, file, offset)?, bytes };
            // A child that drops its privileges must not be left able to write to root's table.
            madvise(region.start, bytes, Advice::LinuxDontFork)?;
            Ok(region)
        }
    }

    /// Moves `other`'s pages to this region's address in one step, so that readers need no lock.
    pub fn replace(&self, other: Self) -> io::Result<()> {
        assert_eq!(self.bytes, other.bytes);
        // SAFETY: both mappings are ours and equally long. Words change under their readers, as they
        // do when another process writes to them.
        unsafe { mremap_fixed(other.start, other.bytes, self.bytes, MremapFlags::MAYMOVE, self.start) }?;
        mem::forget(other);
        Ok(())
    }

    /// Lets go of the pages, and leaves zeros in their place.
    pub fn blank(&self) -> io::Result<()> {
        self.replace(Self::private(self.len())?)
    }

    pub fn leak(self) -> &'static [AtomicU64] {
        let region = mem::ManuallyDrop::new(self);
        // SAFETY: as in `deref`, and the mapping is never removed.
        unsafe { slice::from_raw_parts(region.start.cast(), region.len()) }
    }
}

impl std::ops::Deref for Region {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`. Any bits are a valid word.
        unsafe { slice::from_raw_parts(self.start.cast(), self.bytes / size_of::<u64>()) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.start, self.bytes) };
    }
}
