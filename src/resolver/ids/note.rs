//! What we know of one of the application's ids, kept in a word of padding in the id itself.
//!
//! librdmacm zeroes an id when it makes it. One that we did not see made may have any ToS, and is left to it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use zerocopy::{FromBytes, IntoBytes, transmute};

const OURS: u16 = u16::from_le_bytes(*b"rs");

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct IdState {
    mark: u16,
    pub tos: u8,
    flags: u8,
}

impl IdState {
    pub const SYNCHRONOUS: u8 = 1;
    /// Its route event is on its way, and we must see it.
    pub const WAITING: u8 = 2;
    /// Its program set a route of ours, and takes the id to be ready to connect.
    pub const PROMISED: u8 = 4;
    /// It has been held, and so may have had an event from a twin.
    pub const WAS_HELD: u8 = 8;
    /// It is synchronous, and the last error that it had was a twin's.
    pub const KEEPS_POSTED: u8 = 16;
    /// It has begun to resolve an address or to listen, so the kernel would refuse it another address.
    pub const PAST_BINDING: u8 = 32;
    /// It has waited for a turn at ARP, and its address event has not been fetched.
    pub const HELD_FOR_ARP: u8 = 64;

    #[inline(always)]
    pub fn is(self, flags: u8) -> bool {
        self.flags & flags != 0
    }
}

#[repr(transparent)]
pub struct IdNote(AtomicU32);

impl IdNote {
    pub fn begin(&self, is_synchronous: bool) {
        let flags = if is_synchronous { IdState::SYNCHRONOUS } else { 0 };
        self.0.store(transmute!(IdState { mark: OURS, tos: 0, flags }), Release);
    }

    #[inline(always)]
    pub fn get(&self) -> Option<IdState> {
        Some::<IdState>(transmute!(self.0.load(Acquire))).filter(|state| state.mark == OURS)
    }

    #[inline(always)]
    pub fn is(&self, flags: u8) -> bool {
        self.get().is_some_and(|state| state.is(flags))
    }

    pub fn set(&self, flags: u8, on: bool) {
        self.update(|state| state.flags = if on { state.flags | flags } else { state.flags & !flags });
    }

    pub fn set_tos(&self, tos: u8) {
        self.update(|state| state.tos = tos);
    }

    fn update(&self, change: impl Fn(&mut IdState)) {
        let _ = self.0.fetch_update(AcqRel, Acquire, |word| {
            let mut state: IdState = transmute!(word);
            change(&mut state);
            (state.mark == OURS).then(|| transmute!(state))
        });
    }
}
