//! Runs the real engine and tables against a model of the kernel, the SA and the fabric.
//!
//! Time is simulated and all chance comes from one seed, so a run can be repeated exactly. Hosts take
//! no time to compute, and packets next to none to travel.
#![forbid(unsafe_code)]

mod fabric;
pub mod grid;
pub mod job;
mod kernel;
mod library;
mod sa;
mod service;
mod timeline;
pub mod week;
mod wiring;
mod world;

pub use fabric::{Fabric, Node};
pub use kernel::KernelKind;
pub use sa::{Guard, SaModel, SaTraits};
pub use timeline::{Incident, Rank};
pub use world::{Contender, IdLog, Setup, World};
