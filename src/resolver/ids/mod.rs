//! The application's ids whose address or route event is on its way.

mod addresses;
mod connection;
mod ending;
mod leaving;
mod note;
mod starting;
mod waiting;

pub use addresses::{AddressCall, HeldAddress, HeldAddresses};
pub use connection::Connection;
pub use note::{IdNote, IdState};
pub use starting::HelperFitness;
pub use waiting::{Ids, WaitingId, WaitingIds};
