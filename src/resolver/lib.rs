//! The engine's driver in a program that uses librdmacm.
//!
//! A hit reads the caches, without a lock or a system call. A miss takes the one lock, which it shares with the
//! helper thread. Each module imports only from those above it:
//!
//! | Module | Job |
//! |---|---|
//! | `caches` | All that a hit reads |
//! | `watch` | The events that void cached entries |
//! | `route_driver` | Carries out the route engine's queries and probes |
//! | `arp_driver` | Carries out the ARP engine's turns |
//! | `ids` | The application's ids that wait for their address or route |
//! | `lookups` | Carries out the address engine's actions |
//! | `helper` | The lock around those five, and the thread that keeps them going |
//! | `address_calls`, `route_calls`, `lookup_calls` | What an application's thread does to get an address, a route or a lookup |
//! | `getaddrinfo` | `rdma_getaddrinfo` |
//! | `process` | The [`Resolver`], which owns it all |
#![forbid(unsafe_code)]

mod address_calls;
mod arp_driver;
mod caches;
mod getaddrinfo;
mod helper;
mod ids;
mod lookup_calls;
mod lookups;
mod process;
mod route_calls;
mod route_driver;
mod watch;

pub use address_calls::AddressCalls;
pub use caches::{VerbsPort, forget_namespace};
pub use getaddrinfo::{Answer, AnswerFields, AnswerHead, Getaddrinfo, Hints, Name, Request, RouteMark, flag, qp_type};
pub use ids::{AddressCall, Connection, HeldAddress, IdNote, IdState, WaitingId};
pub use lookup_calls::LookupCalls;
pub use lookups::{Failure, Found, Progress, Source};
pub use process::Resolver;
pub use route_calls::{Cached, RouteCalls};
