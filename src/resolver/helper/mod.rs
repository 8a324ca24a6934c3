//! The one thread that we start, and the state that it shares with callers' threads under one lock. It listens
//! for events, steps the engines, and ends when it has been idle for a while.
//!
//! It never calls `malloc`, which would give it an arena of 64 MB, and never enters librdmacm or the
//! dynamic loader, whose locks a `fork` or a constructor may hold.

mod duty;
mod lifecycle;
mod rounds;
mod work;

pub use work::{Background, Helper, Work};
