//! What processes share through memory, as plain atomic words: paths, sightings of peers, and who
//! is asking what. Any contents are safe to read, and no reader or writer waits for another.
#![forbid(unsafe_code)]

pub mod counters;
mod entry;
mod paths;
mod sightings;
mod slots;
mod space;
mod table;
mod told;
mod traffic;

// `table` takes its atomics and `ATTEMPTS` from here so that the loom test can supply its own.
use std::sync::atomic;

pub use entry::{Entry, Lifetime, Origin};
pub use paths::{Heartbeat, Kind, PathTable, VERSION};
pub use sightings::Sighting;
pub use slots::{Claim, Lease, Slots};
pub use space::Heap;
pub use table::{Reading, Shape, Space, Table, hash};
pub use traffic::{PortTraffic, SaTiming};

/// How often to retry around another writer. A live one is soon done; a dead one never is.
const ATTEMPTS: usize = 64;
