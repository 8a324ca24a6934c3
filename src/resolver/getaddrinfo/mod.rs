//! `rdma_getaddrinfo`: name to address, address to GIDs, GIDs to path.

mod answers;
mod flow;
mod key;
mod names;
mod request;

pub use answers::{Answer, AnswerFields, AnswerHead, Answers, RouteMark};
pub use flow::Getaddrinfo;
pub use request::{Hints, Name, Request, flag, qp_type};
