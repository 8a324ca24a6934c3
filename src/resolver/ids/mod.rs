//! The application's ids whose route event is on its way.

mod connection;
mod ending;
mod leaving;
mod note;
mod starting;
mod waiting;

pub use connection::Connection;
pub use note::{IdNote, IdState};
pub use starting::HelperFitness;
pub use waiting::{Ids, WaitingId, WaitingIds};
