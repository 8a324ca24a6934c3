//! The fabric as this host sees it: its values, its ports, and the kernel's interfaces to them.

mod address;
mod ids;
mod path;
pub mod port;
pub mod rtnetlink;
pub mod ucma;
pub mod verbs;

pub use address::{AF_IB, Ipv4SockAddr, SockAddr};
pub use ids::{Gid, Lid, PKey, PortSpace, ServiceId};
pub use path::{Class, Endpoints, PathData, PathKey, PathQuery, PathRecord};
