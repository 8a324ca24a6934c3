//! The library's own heap.
//!
//! `malloc` would give the helper thread an arena of 64 MB, which a job's limits may not allow. And Rust
//! aborts when an allocation fails, where librdmacm would carry on. Here a small reserve lets the work
//! in hand finish, and from then on the library stands aside.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::time::Duration;

use drivers::sys::region::Region;
use drivers::sys::thread::nap;
use once_cell::race::OnceRef;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Blocks are powers of two, and are cut from chunks. Anything larger is a mapping of its own.
const SMALLEST: usize = 16;
const LARGEST: usize = 16 << 10;
const MOST_ALIGNMENT: usize = 128;
const CHUNK: usize = 64 << 10;
const CLASSES: usize = LARGEST.ilog2() as usize + 1;

/// It lies in a page that `fork` wipes. A child keeps every block, but finds no lock held and no list half changed.
struct Books<'a> {
    lock: &'a AtomicU64,
    /// The part of a chunk that has not been given out.
    next: &'a AtomicU64,
    end: &'a AtomicU64,
    /// For each size, a free block. Its first word is the next one's address.
    free: &'a [AtomicU64],
}

#[repr(align(128))]
struct Reserve([AtomicU8; 128 << 10]);
static RESERVE: Reserve = Reserve([const { AtomicU8::new(0) }; _]);
static RESERVE_USED: AtomicUsize = AtomicUsize::new(0);

/// Whether the system has ever refused us memory.
pub fn ran_out() -> bool {
    RESERVE_USED.load(Relaxed) != 0
}

/// Each byte is given out once.
fn from_reserve(size: usize) -> Option<u64> {
    let grow = |used: usize| Some(used + size.next_multiple_of(MOST_ALIGNMENT)).filter(|&end| end <= RESERVE.0.len());
    Some(RESERVE.0[RESERVE_USED.fetch_update(Relaxed, Relaxed, grow).ok()?..].as_ptr().expose_provenance() as u64)
}

impl Books<'_> {
    /// Holds the lock until it is dropped.
    fn open() -> Option<Self> {
        type Page = [AtomicU64; 3 + CLASSES];
        static PAGE: OnceRef<Page> = OnceRef::new();
        let page = PAGE
            .get_or_try_init(|| Region::private(3 + CLASSES).ok().and_then(|page| page.leak().first_chunk()).ok_or(()))
            .ok()?;
        // A real-time thread that spun would keep the holder off its CPU.
        for attempt in (0..).take_while(|_| page[0].swap(1, Acquire) != 0) {
            if attempt < 100 { std::hint::spin_loop() } else { nap(Duration::from_micros(20)) }
        }
        Some(Self { lock: &page[0], next: &page[1], end: &page[2], free: &page[3..] })
    }

    fn take(&self, size: usize) -> Option<u64> {
        let list = &self.free[size.ilog2() as usize];
        match list.load(Relaxed) {
            0 => self.cut(size),
            // SAFETY: a free block's first word was written by `dealloc`.
            block => Some(list.swap(unsafe { ptr::with_exposed_provenance::<u64>(block as usize).read() }, Relaxed)),
        }
    }

    fn cut(&self, size: usize) -> Option<u64> {
        let mut start = self.next.load(Relaxed).next_multiple_of(size.min(MOST_ALIGNMENT) as u64);
        if start + size as u64 > self.end.load(Relaxed) {
            start = map(CHUNK)?;
            self.end.store(start + CHUNK as u64, Relaxed);
        }
        self.next.store(start + size as u64, Relaxed);
        Some(start)
    }
}

impl Drop for Books<'_> {
    fn drop(&mut self) {
        self.lock.store(0, Release);
    }
}

fn map(size: usize) -> Option<u64> {
    // SAFETY: the kernel chooses a fresh address.
    let start = unsafe { mmap_anonymous(ptr::null_mut(), size, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
    start.ok().map(|start| start.expose_provenance() as u64)
}

fn block_size(layout: Layout) -> usize {
    match layout.pad_to_align().size() {
        size @ ..=LARGEST => size.max(SMALLEST).next_power_of_two(),
        size => size,
    }
}

struct OwnHeap;

#[global_allocator]
static ALLOCATOR: OwnHeap = OwnHeap;

// SAFETY: a block is an aligned part of a private mapping that is never unmapped, and is on a free list or
// in use but not both; or it is a whole mapping.
unsafe impl GlobalAlloc for OwnHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = block_size(layout);
        if layout.align() > MOST_ALIGNMENT {
            return ptr::null_mut();
        }
        let address = if size <= LARGEST { Books::open().and_then(|books| books.take(size)) } else { map(size) };
        ptr::with_exposed_provenance_mut(address.or_else(|| from_reserve(size)).unwrap_or(0) as usize)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is ours and unused, and has room for an aligned word. A large one is a whole
        // mapping, unless it is part of the reserve.
        unsafe {
            let size = block_size(layout);
            if size > LARGEST {
                let _ = (!RESERVE.0.as_ptr_range().contains(&block.cast_const().cast()))
                    .then(|| munmap(block.cast(), size));
            } else if let Some(books) = Books::open() {
                block
                    .cast::<u64>()
                    .write(books.free[size.ilog2() as usize].swap(block.expose_provenance() as u64, Relaxed));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Blocks of each class and beyond, each filled with a byte of its own.
    fn fill(round: u8) -> Vec<(*mut u8, Layout, u8)> {
        let sizes = (0..17).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]).filter(|&size| size > 0);
        let layouts =
            sizes.flat_map(|size| [1, 8, MOST_ALIGNMENT].map(|align| Layout::from_size_align(size, align).unwrap()));
        let block = |(n, layout): (usize, Layout)| {
            let byte = round.wrapping_add(n as u8);
            // SAFETY: the layout has a size, and a block is that long.
            unsafe {
                let block = OwnHeap.alloc(layout);
                assert!(!block.is_null() && block.addr().is_multiple_of(layout.align()), "{layout:?}");
                block.write_bytes(byte, layout.size());
                (block, layout, byte)
            }
        };
        layouts.enumerate().map(block).collect()
    }

    fn check_and_free(blocks: Vec<(*mut u8, Layout, u8)>) {
        for (block, layout, byte) in blocks {
            // SAFETY: `fill` made the block with this layout, and it is not used again.
            unsafe {
                assert!(
                    std::slice::from_raw_parts(block, layout.size()).iter().all(|&found| found == byte),
                    "{layout:?}"
                );
                OwnHeap.dealloc(block, layout);
            }
        }
    }

    #[test]
    fn blocks_are_aligned_and_never_overlap_between_threads() {
        std::thread::scope(|scope| {
            for thread in 0..4 {
                scope.spawn(move || (0..20).for_each(|round| check_and_free(fill(50 * thread + round))));
            }
        });
    }

    #[test]
    fn freed_blocks_are_used_again() {
        let addresses = (0..10_000)
            .map(|_| std::hint::black_box(Vec::<u8>::with_capacity(3000)))
            .map(|block| block.as_ptr().addr());
        assert!(addresses.collect::<std::collections::BTreeSet<_>>().len() < 100);
    }

    #[test]
    fn too_large_an_alignment_or_size_is_refused() {
        for (size, align) in [(256, 2 * MOST_ALIGNMENT), (1 << 62, 8)] {
            // SAFETY: the layout has a size.
            assert!(unsafe { OwnHeap.alloc(Layout::from_size_align(size, align).unwrap()) }.is_null());
        }
    }

    #[test]
    fn the_reserve_gives_each_byte_once_and_says_so() {
        let blocks: Vec<_> = std::iter::from_fn(|| from_reserve(1000)).collect();
        assert!(ran_out() && blocks.len() == 128 && blocks.windows(2).all(|pair| pair[1] == pair[0] + 1024));
    }
}
