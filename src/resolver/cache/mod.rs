//! The one table type, and the path tables that processes share through it.

mod claims;
pub mod counters;
pub mod files;
mod paths;
pub mod requests;
mod table;

// `table` takes its atomics and `ATTEMPTS` from here so that the loom test can supply its own.
use std::sync::atomic;

pub use claims::Claim;
pub use paths::{Entry, Kind, PathTable};
pub use table::Table;

use drivers::sys::region::Region;

/// How often to retry around another writer. A live one is soon done; a dead one never is.
const ATTEMPTS: usize = 64;

/// A table in this process's own memory.
pub struct Private<const KEY: usize, const VALUE: usize, const SLOTS: usize>(Region);

impl<const KEY: usize, const VALUE: usize, const SLOTS: usize> Private<KEY, VALUE, SLOTS> {
    pub fn new() -> std::io::Result<Self> {
        Region::private(Table::<KEY, VALUE>::words(SLOTS)).map(Self)
    }

    #[inline(always)]
    pub fn table(&self) -> Table<'_, KEY, VALUE> {
        Table::new(&self.0, SLOTS)
    }
}
