//! Counting: for this process, for its user, and for `rdmaresolve run --report`.

use std::fs::File;
use std::io;
use std::path::Path;

use super::Resolver;
use crate::cache::counters::{self, Counter, Counters};
use crate::sys::region::{Access, Region};

pub struct Tally {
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
        Ok(Self { own: Region::private(counters::WORDS)?, report })
    }
}

impl Resolver {
    #[inline]
    pub(super) fn count(&self, counter: Counter) {
        let cpu = crate::sys::thread::cpu();
        self.counters().add_on(cpu, counter, 1);
        if let Some(table) = self.paths.user() {
            table.counters().add_on(cpu, counter, 1);
        }
        if let Some(report) = &self.tally.report {
            Counters::new(report).add_on(cpu, counter, 1);
        }
    }

    /// This process's own.
    #[inline]
    pub fn counters(&self) -> Counters<'_> {
        Counters::new(&self.tally.own)
    }
}
