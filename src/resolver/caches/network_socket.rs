//! The socket on which we ask the kernel about routes and neighbours.
//!
//! Opening one costs as much as the questions do. So one is kept open while neighbours are being asked for.

use std::io;
use std::sync::{Mutex, PoisonError};

use drivers::network_state::NetworkState;

use super::namespace::Namespace;

#[derive(Default)]
pub struct NetworkSocket(Mutex<Option<(Namespace, NetworkState)>>);

impl NetworkSocket {
    pub fn keep_open(&self) {
        self.set(NetworkState::open().ok().map(|network| (Namespace::current(), network)));
    }

    pub fn close(&self) {
        self.set(None);
    }

    /// It never waits for another thread, but opens a socket of its own.
    pub fn ask<T>(&self, questions: impl FnOnce(&mut NetworkState) -> T) -> io::Result<T> {
        match self.0.try_lock().as_deref_mut() {
            Ok(Some((namespace, network))) if *namespace == Namespace::current() => Ok(questions(network)),
            _ => Ok(questions(&mut NetworkState::open()?)),
        }
    }

    fn set(&self, socket: Option<(Namespace, NetworkState)>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = socket;
    }
}
