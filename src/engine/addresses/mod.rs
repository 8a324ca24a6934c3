//! From an address to its GIDs, in the same form as the route engine: requests and events in, actions out.

mod location;
mod lookups;
mod neighbours;
mod prefix;

pub use location::Location;
pub use lookups::{AddressAction, AddressEngine, AddressError, AddressEvent, Fallbacks, Finder, Found, LookupId};
pub use neighbours::{Neighbours, NetworkChange};
pub use prefix::Prefix;
