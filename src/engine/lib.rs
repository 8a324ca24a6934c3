//! Every decision about an address or a path: use it, confirm it, wait, ask, resend, fail, store or void.
//!
//! The engine takes the time and events, and returns actions. It does no I/O and reads no clock, so
//! the library, the service and the simulator all run this same code. docs/design.md defines its words.
#![forbid(unsafe_code)]

pub mod addresses;
pub mod arp;
mod connections;
mod early_probes;
#[cfg(test)]
mod fixtures;
pub mod held_id;
mod hurry;
mod ipoib_paths;
mod judge;
pub mod map;
pub mod port_events;
mod prefetched;
mod probe_timer;
mod rechecks;
mod routes;
pub mod sa_client;
mod server;
mod store;
mod timeout;
mod unicast_arp;
pub mod upkeep;
mod window;

pub use connections::{Lesson, lesson_of};
pub use judge::{Evidence, Need, Rules, Usable, Verdict};
pub use probe_timer::usual_wait as usual_probe_wait;
pub use routes::{Action, Admission, Caller, Outcome, RouteEngine, RouteError, RouteRequest, TransactionId};
pub use server::{LONGEST_HOLD, Order, Server};
pub use timeout::Timeout;
