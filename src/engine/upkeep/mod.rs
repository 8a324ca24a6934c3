//! How the service keeps one port's table: what it surveys and fetches, and how long each path lasts.
//!
//! | File | Decides |
//! |---|---|
//! | `keys` | Under which key a query's answer is kept |
//! | `lifetimes`, `usual_path` | How long a path lasts |
//! | `surveying`, `survey` | Whether old paths still hold |
//! | `fetching` | When to fetch all paths, and what to keep of them |
//! | `guessing` | What is taken from a map |
//! | `promise` | Whether `qos_ports` is right |
//! | `voiding` | What a trap or a flush drops |
//! | `pacing` | How often every node together may do these things |
//! | `requests` | Which of the above a reply from the SA is for |

mod fetching;
mod guessing;
mod keys;
mod lifetimes;
mod pacing;
mod promise;
mod requests;
#[cfg(test)]
pub(crate) mod rig;
mod state;
mod survey;
mod surveying;
mod usual_path;
mod voiding;

pub use guessing::GivenMap;
pub use pacing::{MOST_SPARE_QUERIES, PATH_COST, Pacer, QUERY_COST};
pub use state::{PortFacts, Upkeep};
pub(crate) use usual_path::UsualPath;
pub use voiding::TRAPS;
