//! What processes share through memory, as plain atomic words: paths, sightings of peers, and who
//! is asking what. Any contents are safe to read, and no reader or writer waits for another.
#![forbid(unsafe_code)]

mod board;
pub mod counters;
mod entry;
mod paths;
mod sightings;
mod space;
mod table;

// `table` takes its atomics and `ATTEMPTS` from here so that the loom test can supply its own.
use std::sync::atomic;

pub use board::{Bench, Board, Pace, Seat, Turn};
pub use entry::{Entry, Term};
pub use paths::{Kind, PathTable, VERSION, Vouch};
pub use sightings::Sighting;
pub use space::Heap;
pub use table::{Reading, Shape, Space, Table, hash};

/// How often to retry around another writer. A live one is soon done; a dead one never is.
const ATTEMPTS: usize = 64;
