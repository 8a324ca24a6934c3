//! Runs the real engine and tables against a model of the kernel, the SA and the fabric.
//!
//! Time is simulated and all chance comes from one seed, so a run can be repeated exactly. Packets take
//! no time to travel, and a host's speed is an input.
#![forbid(unsafe_code)]

mod calls;
mod fabric;
pub mod grid;
pub mod job;
mod kernel;
mod library;
mod neighbours;
mod sa;
mod service;
mod speed;
pub mod start;
mod timeline;
pub mod week;
mod wiring;
mod world;

pub use fabric::{Fabric, Node};
pub use kernel::KernelKind;
pub use sa::{Guard, SaModel, SaTraits};
pub use speed::HostSpeed;
pub use timeline::{Incident, Rank};
pub use world::{Contender, IdLog, Setup, World};
