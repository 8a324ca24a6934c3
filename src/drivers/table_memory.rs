//! The memory behind a table: a file's or the process's own, mapped a level at a time.
//!
//! Under `mlockall` every mapped page is resident, so nothing is mapped before it is needed.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tables::{Kind, PathTable, Shape, Space, Table};
use wire::Moment;

use crate::clock;
use crate::sys::descriptor::FileId;
use crate::sys::region::Region;
use crate::table_file::{TableFile, TableSource, Unusable};

/// How soon to try again for a level that there was no room for.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Mappings {
    /// `None` for private memory.
    source: Option<TableSource>,
    /// Each keeps its address for good, so that readers need no lock.
    regions: Vec<&'static Region>,
    /// How many of them show the source. The rest are blank.
    shown: usize,
    retry_at: Moment,
}

impl Mappings {
    fn show_next(&mut self, region: Region) -> io::Result<()> {
        match self.regions.get(self.shown) {
            Some(place) => place.replace(region)?,
            None => self.regions.push(Box::leak(Box::new(region))),
        }
        self.shown += 1;
        Ok(())
    }
}

#[derive(Default)]
struct Memory(Mutex<Mappings>);

impl Memory {
    fn lock(&self) -> MutexGuard<'_, Mappings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Space for Memory {
    fn level(&self, number: usize, words: usize) -> Option<&[AtomicU64]> {
        let mut mappings = self.lock();
        if number == mappings.shown && clock::coarse() >= mappings.retry_at {
            let region =
                mappings.source.as_ref().map_or_else(|| Ok(Region::private(words)?), |source| source.map(number));
            if let Err(cause) = region.and_then(|region| Ok(mappings.show_next(region)?)) {
                log::debug!("a table cannot grow, so its oldest entries make way: {cause}");
                mappings.retry_at = clock::coarse() + RETRY;
            }
        }
        mappings.regions[..mappings.shown].get(number).map(|region| &region[..])
    }
}

/// A table in this process's own memory, which is never given back.
pub fn private_table<const KEY: usize, const VALUE: usize>(
    capacities: &'static [usize],
) -> io::Result<Table<'static, KEY, VALUE>> {
    Table::new(Box::leak(Box::<Memory>::default()), Shape { header: 0, capacities })
        .ok_or(io::ErrorKind::OutOfMemory.into())
}

/// A path table that can turn to another file without disturbing its readers.
pub struct MappedTable {
    table: PathTable,
    memory: &'static Memory,
}

impl MappedTable {
    /// Without a file, it is empty and only this process sees it.
    pub fn new(kind: Kind, file: Option<TableFile>) -> Result<Self, Unusable> {
        let (region, source) = first_level(kind, file)?;
        let memory: &Memory = Box::leak(Box::new(Memory(Mutex::new(Mappings { source, ..Mappings::default() }))));
        memory.lock().show_next(region)?;
        let table = PathTable::new(memory, kind).ok_or(Unusable::WrongSize)?;
        table.catch_up();
        Ok(Self { table, memory })
    }

    pub fn file(&self) -> Option<FileId> {
        self.memory.lock().source.as_ref().map(|source| source.id)
    }

    /// No other thread may be storing a path meanwhile.
    pub fn turn_to(&self, file: Option<TableFile>) -> Result<(), Unusable> {
        let (region, source) = first_level(self.kind, file)?;
        let mut mappings = self.memory.lock();
        self.table.start_over();
        mappings.regions[1..mappings.shown].iter().try_for_each(|region| region.blank())?;
        (mappings.source, mappings.shown, mappings.retry_at) = (source, 0, Moment::PAST);
        mappings.show_next(region)?;
        drop(mappings);
        self.table.catch_up();
        Ok(())
    }
}

fn first_level(kind: Kind, file: Option<TableFile>) -> Result<(Region, Option<TableSource>), Unusable> {
    match file {
        Some(file) => Ok((file.map(0)?, Some(file.source))),
        None => Ok((Region::private(kind.levels().next().unwrap_or(0))?, None)),
    }
}

impl std::ops::Deref for MappedTable {
    type Target = PathTable;

    #[inline(always)]
    fn deref(&self) -> &PathTable {
        &self.table
    }
}
