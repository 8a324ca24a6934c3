//! Lookups: from a target to its GIDs by the address engine, and on to its path by the route engine.

mod driver;
mod failure;
mod progress;

pub use driver::{Lookups, Tools, fallbacks_for};
pub use failure::Failure;
pub use progress::{Found, Progress, Source};
