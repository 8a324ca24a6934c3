//! The resolver of one process, and the service.

pub mod cache;
pub mod resolve;
pub mod sa;
pub mod service;
