//! The application's ids that wait for a turn at ARP. To the application their address is being resolved, though
//! the kernel has not been asked yet.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::sys::descriptor::FileId;
use drivers::ucma::KernelId;
use engine::arp::{ArpAdmission, ArpRequest};
use wire::{PortSpace, SockAddr, Target};

use crate::arp_driver::ArpDriver;
use crate::caches::Caches;
use crate::route_driver::Client;

/// A call of `rdma_resolve_addr`.
#[derive(Clone, Copy)]
pub struct AddressCall {
    /// The id's address in memory.
    pub address: usize,
    pub kernel: KernelId,
    /// What the id is bound to, or else what the call gives. It may be unset.
    pub source: SockAddr,
    pub is_bound: bool,
    pub destination: SockAddr,
    pub space: PortSpace,
}

#[derive(Clone, Copy)]
pub struct HeldAddress {
    call: AddressCall,
    request: ArpRequest,
    /// The host may close the channel, and its number may then be a file's.
    channel_file: FileId,
    /// With its port. It tells the id from a later one that has the same channel number and handle.
    bound_to: SockAddr,
}

/// All are by handle.
#[derive(Default)]
pub struct HeldAddresses {
    held: BTreeMap<u32, HeldAddress>,
    /// Those whose next event stands for an `ADDR_ERROR` with this status, each with its address in memory.
    failed: BTreeMap<u32, (usize, i32)>,
}

impl HeldAddresses {
    /// If the id is held, it is bound as the kernel would have bound it. Whatever the kernel would refuse is let
    /// through, so that the caller gets that error.
    pub fn start(
        &mut self,
        arp: &mut ArpDriver,
        caches: &Caches,
        (call, request): (AddressCall, ArpRequest),
        is_helper_fit: impl FnOnce() -> bool,
    ) -> ArpAdmission {
        let (kernel, mut identity) = (call.kernel, None);
        // An id that had this handle was closed behind our back.
        self.forget(arp, kernel.handle);
        // While an id is held, its channel is known to be open to the helper.
        let proven = self.held.values().next_back().filter(|id| id.call.kernel.channel == kernel.channel);
        let can_release = || {
            let checked = || FileId::of(kernel.channel).ok().filter(|_| is_helper_fit());
            let channel_file = proven.map(|id| id.channel_file).or_else(checked);
            identity = channel_file.and_then(|file| Some((file, bind(&call)?)));
            identity.is_some()
        };
        let target = Target::new(call.source, call.destination, call.space, 0);
        let admission = arp.request(caches, (Client::Id(kernel.handle), target), request, can_release);
        if let (ArpAdmission::Held, Some((channel_file, bound_to))) = (admission, identity) {
            log::debug!("address {}: waiting for a turn at ARP", call.destination);
            self.held.insert(kernel.handle, HeldAddress { call, request, channel_file, bound_to });
        }
        admission
    }

    /// Goes on with an id that was let go of in order to move, and is now `kernel`.
    pub fn take_back(
        &mut self,
        arp: &mut ArpDriver,
        caches: &Caches,
        (id, kernel): (HeldAddress, KernelId),
        is_helper_fit: impl FnOnce() -> bool,
    ) {
        let call = AddressCall { kernel, is_bound: true, ..id.call };
        if self.start(arp, caches, (call, id.request), is_helper_fit) == ArpAdmission::Go {
            self.hand_to_kernel(&call, id.request.timeout.0);
        }
    }

    pub fn release(&mut self, handle: u32, timeout: Duration) {
        let is_same = |id: &HeldAddress| {
            FileId::of(id.call.kernel.channel).is_ok_and(|file| file == id.channel_file)
                && id.call.kernel.source().is_ok_and(|source| source == id.bound_to)
        };
        if let Some(id) = self.held.remove(&handle).filter(is_same) {
            self.hand_to_kernel(&id.call, timeout);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// An id that a forked child has inherited may have the handle of one of the child's own.
    pub fn is_held(&self, address: usize, handle: u32) -> bool {
        self.held.get(&handle).is_some_and(|id| id.call.address == address)
    }

    /// Returns the id if it has yet to go to the kernel.
    pub fn let_go(&mut self, arp: &mut ArpDriver, address: usize, handle: u32) -> Option<HeldAddress> {
        self.is_held(address, handle).then(|| self.forget(arp, handle))?
    }

    /// Closing a channel destroys its ids in the kernel.
    pub fn let_go_of_channel(&mut self, arp: &mut ArpDriver, channel: RawFd) {
        for (handle, _) in self.held.extract_if(.., |_, id| id.call.kernel.channel == channel) {
            arp.withdraw(Client::Id(handle));
        }
    }

    /// The status of the `ADDR_ERROR` that this id's event stands for, if it does.
    pub fn take_failure(&mut self, address: usize, handle: u32) -> Option<i32> {
        self.failed.remove(&handle).filter(|&(owner, _)| owner == address).map(|(_, status)| status)
    }

    fn forget(&mut self, arp: &mut ArpDriver, handle: u32) -> Option<HeldAddress> {
        arp.withdraw(Client::Id(handle));
        self.failed.remove(&handle);
        self.held.remove(&handle)
    }

    /// The kernel refuses the address if its route has gone meanwhile, and then raises no event. The loopback address
    /// always raises one, which our `rdma_get_cm_event` rewrites.
    fn hand_to_kernel(&mut self, call: &AddressCall, timeout: Duration) {
        let resolve = |destination: &SockAddr| call.kernel.resolve_address(&SockAddr::default(), destination, timeout);
        let Err(error) = resolve(&call.destination) else { return };
        log::debug!("address {}: the kernel refuses it by now: {error}", call.destination);
        let loopback: IpAddr = if call.destination.family() == libc::AF_INET {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        };
        if resolve(&SocketAddr::new(loopback, 0).into()).is_ok() {
            self.failed.insert(call.kernel.handle, (call.address, -error.raw_os_error().unwrap_or(libc::EIO)));
        }
    }
}

/// Binds the id as its call would, and returns what it is then bound to. `None` where the kernel must judge the call.
fn bind(call: &AddressCall) -> Option<SockAddr> {
    let AddressCall { kernel, source, destination, .. } = *call;
    if call.is_bound {
        kernel.lacks_route().then_some(())?;
    } else if source.is_set() {
        kernel.bind(&source).ok()?;
    } else if destination.link_scope().is_some() {
        // Only the kernel's own binding also ties the id to the link.
        return kernel.source().ok().filter(|bound| !bound.is_set());
    } else if let Err(error) = kernel.bind(&destination.wildcard()) {
        // A call that failed has left the id bound, and librdmacm does not show that. One with a route is past this step.
        (error.raw_os_error() == Some(libc::EINVAL) && kernel.lacks_route()).then_some(())?;
    }
    kernel.source().ok().filter(|bound| !bound.is_set() || bound.family() == destination.family())
}
