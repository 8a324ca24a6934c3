//! All I/O: the kernel's interfaces, rdma-core's libraries, ibacm and files. Nothing here decides.

pub mod clock;
pub mod hosts_file;
pub mod ibacm;
pub mod logging;
pub mod port;
pub mod rtnetlink;
pub mod settings;
pub mod sys;
pub mod text_file;
pub mod ucma;
pub mod verbs;
