//! All I/O: the kernel's interfaces, rdma-core's libraries, ibacm and files. Nothing here decides.

pub mod arp_requests;
pub mod clock;
pub mod hosts_file;
pub mod ibacm;
pub mod kernel_queries;
#[cfg(feature = "layout")]
pub mod layout;
pub mod librdmacm;
pub mod logging;
pub mod map_file;
mod netlink_filter;
pub mod network_state;
pub mod nldev;
pub mod port;
pub mod private_ids;
pub mod rtnetlink;
pub mod sa_session;
pub mod service_socket;
pub mod settings;
pub mod sys;
pub mod table_file;
pub mod table_memory;
pub mod text_file;
pub mod ucma;
mod umad;
pub mod verbs;
