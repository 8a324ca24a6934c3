//! The fabric's values and messages: GIDs, paths, addresses, the SA's MADs and ibacm's protocol.
#![forbid(unsafe_code)]

pub mod acm;
mod address;
mod checked_path;
pub mod cm_event;
mod ids;
pub mod mad;
mod moment;
mod path;
mod port;
mod port_range;
mod qos_ports;
mod target;

pub use address::{AF_IB, SockAddr, ip_words};
pub use checked_path::{CheckedPath, PathFault};
pub use ids::{Gid, Lid, PKey, PortSpace, ServiceId};
pub use moment::Moment;
pub use path::{Class, Endpoints, PathData, PathKey, PathQuery, PathRecord};
pub use port::{Attachment, Subnet, Technology};
pub use port_range::PortRange;
pub use qos_ports::QosPorts;
pub use target::Target;
