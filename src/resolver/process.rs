//! The resolver of one process.

use std::io;

use drivers::settings::Settings;
use tables::counters::Counters;

use crate::address_calls::AddressCalls;
use crate::caches::Caches;
use crate::getaddrinfo::{Answers, Getaddrinfo};
use crate::helper::{Background, Helper};
use crate::lookup_calls::{LendContext, LookupCalls};
use crate::route_calls::RouteCalls;

pub struct Resolver {
    caches: Caches,
    answers: Answers,
    helper: Helper,
    lend_context: LendContext,
    process: u32,
}

impl Resolver {
    /// Maps empty tables. It opens no device and starts no thread.
    pub fn new(settings: Settings, lend_context: LendContext) -> io::Result<Self> {
        let (caches, answers) = (Caches::new(settings)?, Answers::new()?);
        Ok(Self { caches, answers, helper: Helper::new(), lend_context, process: std::process::id() })
    }

    #[inline(always)]
    pub fn getaddrinfo(&'static self) -> Getaddrinfo {
        Getaddrinfo::new(&self.caches, &self.answers, self.lookups())
    }

    #[inline(always)]
    pub fn addresses(&'static self) -> AddressCalls {
        AddressCalls::new(self.background())
    }

    #[inline(always)]
    pub fn routes(&'static self) -> RouteCalls {
        RouteCalls::new(self.background())
    }

    #[inline(always)]
    pub fn lookups(&'static self) -> LookupCalls {
        LookupCalls::new(self.background(), &self.lend_context)
    }

    #[inline(always)]
    pub fn settings(&self) -> &Settings {
        &self.caches.settings
    }

    /// This process's own.
    pub fn counters(&self) -> Counters<'_> {
        self.caches.counters()
    }

    pub fn publish_hits(&self) {
        self.caches.publish_hits();
    }

    /// False in a `vfork` child, which sees its parent's resolver.
    pub fn is_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// Drops all that this process and its user's table hold.
    pub fn flush(&'static self) {
        let mut work = self.background().lock();
        work.attach_tables();
        self.caches.note_port_change();
        work.let_go_of_fabric();
    }

    pub fn addresses_changed(&self) {
        self.caches.note_address_change();
    }

    /// Returns once the kernel no longer counts our thread: entering a user or mount namespace fails
    /// in a process that has more than one.
    pub fn stop_helper(&'static self) {
        self.background().stop();
    }

    /// Ids that the kernel turned away while the helper was stopping still need one.
    pub fn resume_helper(&'static self) {
        self.background().resume();
    }

    #[inline(always)]
    fn background(&'static self) -> Background {
        Background::new(&self.caches, &self.helper)
    }
}
