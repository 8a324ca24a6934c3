//! Starting, replacing and stopping the thread.

use std::io;
use std::time::Duration;

use drivers::clock;

use super::rounds;
use super::work::{Background, Work};
use crate::caches::Namespace;
use crate::ids::HelperFitness;

impl Work {
    /// On success, a helper is on duty and no event is overdue.
    pub fn keep_watching(&mut self) -> io::Result<()> {
        // The kernel compares credentials by identity, and after a `setuid` no two threads share theirs.
        if self.state.duty.fitness == HelperFitness::Outdated && !self.state.is_relied_on() {
            self.relieve_helper();
        }
        if !self.state.duty.is_taken() {
            self.start_helper().inspect_err(|error| log::warn!("cannot start the helper thread: {error}"))?;
        }
        let caches = self.background.caches;
        if caches.freshness.watched(clock::coarse()).is_none() {
            self.state.watch.check(caches);
        }
        Ok(())
    }

    /// The new thread has the caller's namespaces, descriptors and credentials.
    fn start_helper(&mut self) -> io::Result<()> {
        let (background, namespace) = (self.background, Namespace::current());
        if std::mem::replace(&mut self.state.duty.namespace, namespace) != namespace {
            self.state.watch.network.stop(background.caches);
        }
        self.state.duty.start(move |generation| rounds::run(background, generation))?;
        self.state.routes.open_channel();
        Ok(())
    }
}

impl Background {
    /// Returns once the kernel no longer counts the thread.
    pub fn stop(self) {
        let mut work = self.have_addresses_released();
        let (_wakeup, thread) = (work.relieve_helper(), work.state.duty.take_thread());
        work.state.watch.network.stop(self.caches);
        work.let_go_of_fabric();
        drop(work);
        if let Some(thread) = thread {
            thread.join();
        }
    }

    /// The thread has the credentials of the ids' channels, which the caller may lack.
    fn have_addresses_released(self) -> Work {
        const LONGEST_WAIT: Duration = Duration::from_secs(1);
        let mut work = self.lock();
        if work.state.addresses.is_empty() {
            return work;
        }
        work.state.duty.is_ending = true;
        work.wake_helper();
        drop(work);
        self.wait_while(clock::now() + LONGEST_WAIT, |state| !state.addresses.is_empty())
    }

    /// Starts a helper if any id needs one.
    pub fn resume(self) {
        let mut work = self.lock();
        if work.state.ids.needs_helper() {
            let _ = work.keep_watching();
        }
    }
}
