//! When the kernel may ask for a neighbour that it does not know, by ARP or by IPv6's neighbour discovery.
//!
//! A peer needs a path from the SA in order to answer, and its IPoIB resends that query every 100 ms. So a job that
//! asks for all of its neighbours at once floods the SA just as its routes would. Here they take turns.
//!
//! The engine never answers a request. It only holds it, and then *releases* it to the kernel, which resolves the
//! address or fails as it would have at the start. It does so under an idle SA too: if the answer comes while the kernel
//! is queueing a caller's own request, the kernel notices it only when that request times out.
//!
//! | File | Decides |
//! |---|---|
//! | `turns` | Whether a request is held, and which neighbour is solicited next |
//! | `answers` | What a neighbour's answer, or its silence, says of the SA |
//! | `sa_test` | When the SA is asked something, to tell a dead peer from a slow SA |
//! | `crowd` | Whether many other hosts are asking for neighbours too |
//! | `capacity` | How many turns a slow SA can take, where no crowd is heard |
//! | `pause` | How long to wait between turns, where even one at a time is too many |
//! | `release` | When a request that got no answer goes to the kernel, and with which timeout |
//! | `stepping` | When the engine next needs to run |
//!
//! `interface` and `state` hold the types that those work on. `address_range` tells which neighbours the kernel does not know,
//! and `bulk` when to read them all at once.

mod address_range;
mod answers;
mod bulk;
mod capacity;
mod crowd;
mod interface;
mod pause;
mod release;
#[cfg(test)]
pub(crate) mod rig;
mod sa_test;
mod state;
mod stepping;
mod turns;

pub use address_range::{AddressRange, InRange};
pub use bulk::bulk_read_due;
pub use interface::{ArpAction, ArpAdmission, ArpRequest, Link, Neighbour, PacketCounts};
pub use state::ArpEngine;
