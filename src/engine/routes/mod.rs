//! From a request for a route to its one answer.
//!
//! A driver calls [`RouteEngine::request`] for each route that it could not take from the tables,
//! [`RouteEngine::report`] for what becomes of each query and probe, and [`RouteEngine::step`] when that is due.
//! After each call it carries out every [`Action`].
//!
//! | File | Decides |
//! |---|---|
//! | `admission` | Whether a request is a hit, the id's own query, or held |
//! | `review` | When a held request is answered or fails, and which queue its path waits in |
//! | `dispatch` | Which query or probe is sent next |
//! | `sending` | Whether a held id carries its query itself |
//! | `replies` | What a reply changes |
//! | `overdue` | When to give up on a query or probe |
//! | `stepping` | When the engine next needs to run |
//!
//! `interface`, `state`, `pending` and `transactions` hold the types that those work on.

mod admission;
mod dispatch;
mod interface;
mod overdue;
mod pending;
mod replies;
mod review;
#[cfg(test)]
mod rig;
mod sending;
mod state;
mod stepping;
mod transactions;

pub(crate) use dispatch::RESERVATION;
pub use interface::{Action, Admission, Caller, Outcome, RouteError, RouteRequest, TransactionId};
pub use state::RouteEngine;
pub(crate) use stepping::SLOW_POLL;
pub(crate) use transactions::Purpose;
