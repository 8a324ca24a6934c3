//! What an application's thread does for `rdma_resolve_addr`, and for the later calls on an id that waits for its turn.

use drivers::clock;
use drivers::sys::thread::is_real_time;
use drivers::ucma::KernelId;
use engine::Timeout;
use engine::arp::{ArpAdmission, ArpRequest};
use tables::counters::Counter;
use wire::SockAddr;

use crate::helper::Background;
use crate::ids::{AddressCall, HeldAddress};

#[derive(Clone, Copy)]
pub struct AddressCalls(Background);

impl AddressCalls {
    #[inline(always)]
    pub(crate) fn new(background: Background) -> Self {
        Self(background)
    }

    /// The hit: the address is known to need no turn.
    #[inline(always)]
    pub fn is_cleared(self, source: &SockAddr, destination: &SockAddr) -> bool {
        self.0.caches.neighbours.is_cleared(&self.0.caches.freshness, source, destination)
    }

    /// True if the id is held, and will get its one event. Otherwise the call is for librdmacm. `before_holding` runs
    /// before any event can be queued.
    pub fn hold(self, call: AddressCall, timeout: Timeout, before_holding: impl FnOnce()) -> bool {
        let caches = self.0.caches;
        let Some(neighbour) = caches.neighbours.unknown(&caches.freshness, &call.source, &call.destination) else {
            return false;
        };
        // A real-time thread that polls its channel could starve the helper.
        if is_real_time() {
            return false;
        }
        let mut work = self.0.lock_after_loading();
        work.attach_tables();
        caches.count(Counter::NeighbourMisses);
        let request = ArpRequest { neighbour, timeout, since: clock::now(), has_fallback: false };
        let is_held = work.keep_watching().is_ok() && work.start_address(call, request) == ArpAdmission::Held;
        if is_held {
            before_holding();
        }
        work.act();
        is_held
    }

    pub fn is_held(self, address: usize, handle: u32) -> bool {
        self.0.lock().addresses().0.is_held(address, handle)
    }

    /// An id that was held has had its event. Returns the status of the `ADDR_ERROR` that this stands for, if it does.
    pub fn take_failure(self, address: usize, handle: u32) -> Option<i32> {
        self.0.lock().addresses().0.take_failure(address, handle)
    }

    /// Call before an id is destroyed or moves to another channel. Nothing of ours touches it afterwards.
    pub fn let_go(self, address: usize, handle: u32) -> Option<HeldAddress> {
        let mut work = self.0.lock();
        let (addresses, arp) = work.addresses();
        addresses.let_go(arp, address, handle)
    }

    /// Goes on with an id that was let go of in order to move, and is now `kernel`.
    pub fn take_back(self, id: HeldAddress, kernel: KernelId) {
        let mut work = self.0.lock_after_loading();
        // Without a helper, the id goes to the kernel at once.
        let _ = work.keep_watching();
        work.take_back_address(id, kernel);
    }
}
