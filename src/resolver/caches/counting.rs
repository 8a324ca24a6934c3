//! Counting: for this process, for its user, and for `rdmaresolve run --report`.
//!
//! An atomic addition would be a large part of a hit. So each thread counts its hits with plain
//! stores in a cache line of its own, and they reach the other counters on the helper's tick and at exit.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use drivers::sys::region::{Access, Region};
use drivers::sys::thread;
use tables::PathTable;
use tables::counters::{self, Counter, Counters};

const LINE_BITS: u32 = 9;
/// The owner, its counts, and how much of each has been passed on. CPUs fetch lines in pairs.
type Line = [AtomicU64; 16];
const OWNER: usize = 0;
const COUNTED: usize = 1;
const PUBLISHED: usize = 4;

/// The counters that hits add to, in the order in which a line has them.
const HITS: [Counter; 3] = [Counter::AddrinfoHits, Counter::RouteHits, Counter::ServiceTableHits];

pub struct Counting {
    lines: Region,
    own: [AtomicU64; counters::WORDS],
    report: Option<Region>,
}

impl Counting {
    pub fn new(report_file: Option<&Path>) -> io::Result<Self> {
        let report = report_file.and_then(|path| {
            let file = File::options().read(true).write(true).open(path).ok()?;
            (file.metadata().ok()?.len() >= counters::BYTES as u64).then_some(())?;
            Region::shared(&file, 0, counters::WORDS, Access::ReadWrite).ok()
        });
        Ok(Self { lines: Region::private(16 << LINE_BITS)?, own: Default::default(), report })
    }

    #[inline(always)]
    fn lines(&self) -> &[Line] {
        self.lines.as_chunks().0
    }

    #[inline(always)]
    fn line_of(&self, thread: u64) -> &Line {
        &self.lines()[(thread.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - LINE_BITS)) as usize]
    }

    /// False if this thread has no line, or hits do not add to this counter.
    #[inline(always)]
    pub fn count_in_own_line(&self, counter: Counter) -> bool {
        let Some(hit) = HITS.iter().position(|&hit| hit == counter) else { return false };
        let me = thread::current();
        let line = self.line_of(me);
        let (is_ours, count) = (line[OWNER].load(Relaxed) == me, &line[COUNTED + hit]);
        if is_ours {
            count.store(count.load(Relaxed) + 1, Relaxed);
        }
        is_ours
    }

    pub fn claim_line(&self) {
        let owner = &self.line_of(thread::current())[OWNER];
        if owner.load(Relaxed) == 0 {
            let _ = owner.compare_exchange(0, thread::current(), Relaxed, Relaxed);
        }
    }

    pub fn publish(&self, table: Option<&PathTable>) {
        for line in self.lines().iter().filter(|line| line[OWNER].load(Relaxed) != 0) {
            for (hit, counter) in HITS.into_iter().enumerate() {
                let counted = line[COUNTED + hit].load(Relaxed);
                let published = line[PUBLISHED + hit].fetch_max(counted, Relaxed);
                self.add(counter, counted.saturating_sub(published), table);
            }
        }
    }

    pub fn add(&self, counter: Counter, amount: u64, table: Option<&PathTable>) {
        let report = self.report.as_deref().map(Counters::new);
        for counters in [Some(self.own()), table.map(PathTable::counters), report].into_iter().flatten() {
            counters.add(counter, amount);
        }
    }

    pub fn own(&self) -> Counters<'_> {
        Counters::new(&self.own)
    }
}
