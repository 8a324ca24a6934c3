//! Counting: for this process, for its user, and for `rdmaresolve run --report`.
//!
//! An atomic addition would be a large part of a hit. So each thread counts its hits with plain
//! stores in a cache line of its own, and they reach the other counters on the helper's tick and at exit.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Resolver;
use crate::cache::counters::{self, Counter, Counters};
use drivers::sys::region::{Access, Region};
use drivers::sys::thread;

const LINE_BITS: u32 = 9;
/// The owner, its two counts, and how much of each has been passed on. CPUs fetch lines in pairs.
type Line = [AtomicU64; 16];
const OWNER: usize = 0;
const COUNTED: usize = 1;
const PUBLISHED: usize = 3;

#[derive(Clone, Copy)]
pub enum Hit {
    Addrinfo,
    Route,
}

impl Hit {
    fn counter(self) -> Counter {
        [Counter::AddrinfoHits, Counter::RouteHits][self as usize]
    }
}

pub struct Tally {
    lines: Region,
    own: Region,
    report: Option<Region>,
}

impl Tally {
    pub fn new(report_file: Option<&Path>) -> io::Result<Self> {
        let report = report_file.and_then(|path| {
            let file = File::options().read(true).write(true).open(path).ok()?;
            (file.metadata().ok()?.len() == counters::BYTES as u64).then_some(())?;
            Region::shared(&file, counters::WORDS, Access::ReadWrite).ok()
        });
        Ok(Self { lines: Region::private(16 << LINE_BITS)?, own: Region::private(counters::WORDS)?, report })
    }

    #[inline(always)]
    fn lines(&self) -> &[Line] {
        self.lines.as_chunks().0
    }
}

impl Resolver {
    #[inline(always)]
    pub(super) fn count_hit(&self, hit: Hit) {
        let me = thread::current();
        let line = &self.tally.lines()[(me.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - LINE_BITS)) as usize];
        if line[OWNER].load(Relaxed) == me {
            let count = &line[COUNTED + hit as usize];
            count.store(count.load(Relaxed) + 1, Relaxed);
        } else {
            self.count_hit_without_line(hit, line, me);
        }
    }

    #[cold]
    fn count_hit_without_line(&self, hit: Hit, line: &Line, me: u64) {
        if line[OWNER].load(Relaxed) == 0 {
            let _ = line[OWNER].compare_exchange(0, me, Relaxed, Relaxed);
        }
        self.count(hit.counter());
    }

    pub fn publish_hits(&self) {
        for line in self.tally.lines().iter().filter(|line| line[OWNER].load(Relaxed) != 0) {
            for hit in [Hit::Addrinfo, Hit::Route] {
                let counted = line[COUNTED + hit as usize].load(Relaxed);
                let published = line[PUBLISHED + hit as usize].fetch_max(counted, Relaxed);
                self.add(hit.counter(), counted.saturating_sub(published));
            }
        }
    }

    pub(super) fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    fn add(&self, counter: Counter, amount: u64) {
        let (own, report) = (Counters::new(&self.tally.own), self.tally.report.as_deref().map(Counters::new));
        for counters in [Some(own), self.paths.user().map(|table| table.counters()), report].into_iter().flatten() {
            counters.add(counter, amount);
        }
    }

    /// This process's own.
    pub fn counters(&self) -> Counters<'_> {
        self.publish_hits();
        Counters::new(&self.tally.own)
    }
}
