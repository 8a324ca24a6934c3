//! `rdma_create_ep`. Programs keep a result and reconnect with it much later, and librdmacm would
//! use its route unchecked. So our part of a result is worked out afresh.

use std::ffi::{c_int, c_void};
use std::ptr;

use zerocopy::IntoBytes;

use super::abi::{AddrInfo, CmId, QP_TYPE_OFFSET, bytes};
use super::address::rdma_resolve_addr;
use super::addrinfo::read_request;
use super::devices::make_way;
use super::ids::{rdma_create_id, rdma_destroy_ep};
use super::list::List;
use super::route::{DEFAULT_TIMEOUT_MS, rdma_resolve_route};
use super::stock::{Stock, stock_or_fail};
use super::{errno, fail, guarded, list, resolver};
use engine::Timeout;
use resolver::{Request, RouteMark, flag, qp_type};
use wire::PathData;

/// # Safety
/// As for librdmacm's: `info` is a valid entry, `id` is writable, and the others are null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_create_ep(
    id: *mut *mut CmId,
    info: *mut AddrInfo,
    pd: *mut c_void,
    qp: *mut c_void,
) -> c_int {
    let stock = stock_or_fail!();
    make_way();
    // SAFETY: the caller's promise. librdmacm keeps no pointer into the entry, so a copy will do.
    unsafe {
        let Some(mut entry) = info.as_ref().and_then(|info| without_our_part(info)) else {
            return (stock.rdma_create_ep)(id, info, pd, qp);
        };
        if let Some(by_gid) = without_arp(&entry) {
            let (result, cause) = (rdma_create_ep(id, by_gid, pd, qp), errno());
            list::free(by_gid);
            return if result == 0 { 0 } else { fail(cause) };
        }
        let usual_type = if entry.port_space.is_datagram() { qp_type::UD } else { qp_type::RC };
        if entry.qp_type == usual_type && entry.connect_length == 0 && !entry.destination.is_null() {
            return assemble(stock, id, &entry, pd, qp);
        }
        // Only librdmacm can make such an id, so it gets the route that we would give an id now.
        let mut route = current_route(&entry);
        if let Some(route) = &mut route {
            (entry.route, entry.route_length) = (route.as_mut_bytes().as_mut_ptr(), size_of::<PathData>());
        }
        (stock.rdma_create_ep)(id, &mut entry, pd, qp)
    }
}

/// The entry as stock would have made it. `None` if it is a listener's or has a route of its own.
unsafe fn without_our_part(info: &AddrInfo) -> Option<AddrInfo> {
    // A route of ours can outlive the resolver that gave it.
    if info.flags & flag::PASSIVE != 0 || info.route_length == 0 && guarded(resolver).is_none() {
        return None;
    }
    let mut entry = AddrInfo { route: ptr::null_mut(), route_length: 0, ..*info };
    // SAFETY: the entry is valid.
    if info.route_length != 0 && RouteMark::on(unsafe { bytes(info.route, info.route_length) }?)?.source_added {
        (entry.source, entry.source_length) = (ptr::null_mut(), 0);
    }
    Some(entry)
}

/// Makes the endpoint from public calls, so that its route comes through us even where librdmacm
/// binds its calls internally.
unsafe fn assemble(stock: &Stock, result: *mut *mut CmId, entry: &AddrInfo, pd: *mut c_void, qp: *mut c_void) -> c_int {
    let mut id = ptr::null_mut();
    let source = if entry.source_length == 0 { ptr::null_mut() } else { entry.source };
    // SAFETY: the arguments are `rdma_create_ep`'s, and `id` is live from its creation on.
    unsafe {
        if rdma_create_id(ptr::null_mut(), &mut id, ptr::null_mut(), entry.port_space) != 0 {
            return -1;
        }
        let made = rdma_resolve_addr(id, source, entry.destination, DEFAULT_TIMEOUT_MS) == 0
            && rdma_resolve_route(id, DEFAULT_TIMEOUT_MS) == 0
            && (qp.is_null() || {
                qp.byte_add(QP_TYPE_OFFSET).cast::<c_int>().write(entry.qp_type);
                (stock.rdma_create_qp)(id, pd, qp) == 0
            });
        if !made {
            let cause = errno();
            rdma_destroy_ep(id);
            return fail(cause);
        }
        *result = id;
        0
    }
}

/// The entry is valid.
unsafe fn request_of(entry: &AddrInfo) -> Option<Request<'_>> {
    // SAFETY: the caller's promise. The request points to the entry's members, and not to this copy.
    unsafe { read_request(ptr::null(), ptr::null(), &AddrInfo { flags: 0, ..*entry }) }
}

/// For a peer that answers no ARP, the entry that librdmacm would have had from ibacm. The caller frees it.
unsafe fn without_arp(entry: &AddrInfo) -> Option<*mut AddrInfo> {
    // SAFETY: the entry is valid.
    guarded(|| unsafe {
        let (path, source) =
            resolver()?.getaddrinfo().route_without_arp(&request_of(entry).filter(|_| entry.connect_length == 0)?)?;
        list::af_ib_entry(entry, source, PathData::new(path)).map(List::give_away)
    })
}

unsafe fn current_route(entry: &AddrInfo) -> Option<PathData> {
    // SAFETY: the entry is valid.
    let request = unsafe { request_of(entry) }?;
    guarded(|| resolver()?.getaddrinfo().confirmed_route(&request, Timeout::USUAL.0).map(PathData::new))
}
