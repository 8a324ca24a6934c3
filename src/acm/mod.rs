//! What a site that runs ibacm already has: its hosts file, and the daemon itself.

pub mod client;
pub mod hosts;
pub mod message;
