//! The events that end cached entries early: a local port's, and rtnetlink's. The engine says what each voids.

mod devices;
mod events;
mod network;

pub use devices::WantedDevice;
pub use events::Watch;
