//! All that a hit reads. Any thread may read it without a lock.

mod all;
mod attachments;
mod cleared;
mod counting;
mod freshness;
mod hosts_file;
mod locations;
mod namespace;
mod neighbours;
mod path_tables;
mod ranges;

pub use all::Caches;
pub use attachments::VerbsPort;
pub use freshness::HELPER_IDLE_LIMIT;
pub use hosts_file::HostsFile;
pub use namespace::{Namespace, forget_namespace};
pub use neighbours::origin;
pub use path_tables::TableFiles;
