//! Cached address and route resolution for librdmacm programs.
//!
//! The product is the C library and the `rdmaresolve` command. This Rust interface exists for the
//! command and the tests, and is not stable. docs/design.md explains how the parts fit.

pub mod acm;
pub mod cache;
mod capi;
pub mod clock;
pub mod fabric;
pub mod logging;
pub mod resolve;
pub mod sa;
pub mod service;
pub mod settings;
pub mod sys;
pub mod text_file;
