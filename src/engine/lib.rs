//! Every decision about a path: use it, confirm it, wait, ask, resend, fail, learn or void.
//!
//! The engine takes the time and events, and returns actions. It does no I/O and reads no clock, so
//! the library, the service and the simulator all run this same code.
#![forbid(unsafe_code)]

mod connections;
mod errands;
mod flow;
mod judge;
pub mod keeper;
mod routes;
pub mod sa_client;
mod server;
mod wants;

pub use connections::{Lesson, lesson_of};
pub use errands::{ErrandId, Outcome};
pub use judge::{Evidence, Need, Rules, Usable, Verdict};
pub use routes::{Action, Engine, RouteError};
pub use server::{LONGEST_HOLD, Order, Server};
pub use wants::Plea;
