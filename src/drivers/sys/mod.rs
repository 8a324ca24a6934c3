//! Safe faces for the parts of the system that a guest library must handle with care.
//!
//! Descriptors are used through `rustix`, whose raw system calls are no cancellation points and
//! pass by librspreload.
#![allow(unsafe_code)]

pub mod descriptor;
pub mod environment;
pub mod fork;
pub mod library;
pub mod loaded;
pub mod nss;
pub mod region;
pub mod thread;
