//! Rust aborts when an allocation fails, where librdmacm would carry on. A small reserve lets the
//! work in hand finish, and from then on the library stands aside.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const RESERVE: usize = 4 << 20;

struct WithReserve {
    /// Untouched, and so costing nothing, until `malloc` fails.
    reserve: UnsafeCell<[u8; RESERVE]>,
    used: AtomicUsize,
}

// SAFETY: `used` hands out each byte of the reserve once.
unsafe impl Sync for WithReserve {}

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve { reserve: UnsafeCell::new([0; RESERVE]), used: AtomicUsize::new(0) };

/// Whether `malloc` has ever failed us.
pub fn ran_out() -> bool {
    ALLOCATOR.used.load(Relaxed) != 0
}

// SAFETY: a block comes from the system allocator and returns to it, or is an aligned part of the
// reserve that is never used again.
unsafe impl GlobalAlloc for WithReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises about `layout` are passed on.
        let block = unsafe { System.alloc(layout) };
        if !block.is_null() {
            return block;
        }
        let room = layout.size() + layout.align();
        match self.used.fetch_update(Relaxed, Relaxed, |used| (room <= RESERVE - used).then(|| used + room)) {
            Ok(offset) => {
                let start = self.reserve.get().cast::<u8>().wrapping_add(offset);
                start.wrapping_add(start.align_offset(layout.align()))
            }
            Err(_) => block,
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if block.addr().wrapping_sub(self.reserve.get().addr()) >= RESERVE {
            // SAFETY: outside the reserve, the block came from `System.alloc`.
            unsafe { System.dealloc(block, layout) };
        }
    }
}
