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
//! | `ids` | The application's ids that wait for their route |
//! | `lookups` | Carries out the address engine's actions |
//! | `helper` | The lock around those four, and the thread that keeps them going |
//! | `route_calls`, `lookup_calls` | What an application's thread does to get a route, or a lookup |
//! | `getaddrinfo` | `rdma_getaddrinfo` |
//! | `process` | The [`Resolver`], which owns it all |
#![forbid(unsafe_code)]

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

pub use caches::{VerbsPort, forget_namespace};
pub use getaddrinfo::{Answer, AnswerFields, AnswerHead, Getaddrinfo, Hints, Name, Request, RouteMark, flag, qp_type};
pub use ids::{Connection, IdNote, IdState, WaitingId};
pub use lookup_calls::LookupCalls;
pub use lookups::{Failure, Found, Progress, Source};
pub use process::Resolver;
pub use route_calls::{Cached, RouteCalls};
