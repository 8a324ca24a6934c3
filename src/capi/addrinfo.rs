//! `rdma_getaddrinfo` and `rdma_freeaddrinfo`.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;
use std::ptr;

use super::abi::{AddrInfo, CmId, bytes};
use super::list::List;
use super::stock::{stock, stock_or_fail};
use super::{RESOLVER, caught, fail, guarded, list, notify, resolver, set_errno};
use drivers::clock;
use drivers::sys::nss;
use resolver::{Hints, Request, Resolver, flag};
use wire::{Moment, PathData, PathRecord};

/// # Safety
/// As for librdmacm's: each argument is null or valid, and `result` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const AddrInfo,
    result: *mut *mut AddrInfo,
) -> c_int {
    let answered = caught(|| {
        let (resolver, now) = (RESOLVER.get()?, clock::coarse());
        // SAFETY: the caller's promise.
        unsafe {
            let result = result.as_mut()?;
            // Each arm is compiled for its own form of call, which saves a tenth of our work.
            let list = match (node.is_null(), service.is_null()) {
                (false, _) => hit(resolver, now, read_request(node, service, hints)?),
                (true, true) => hit(resolver, now, read_request(ptr::null(), ptr::null(), hints)?),
                (true, false) => hit(resolver, now, read_request(ptr::null(), service, hints)?),
            };
            *result = deliver(resolver, list?);
        }
        Some(0)
    });
    // SAFETY: the caller's promise.
    answered.unwrap_or_else(|| unsafe { miss(node, service, hints, result) })
}

#[inline(always)]
fn hit(resolver: &'static Resolver, now: Moment, request: Request) -> Option<List> {
    resolver.getaddrinfo().cached(
        &request,
        now,
        #[inline(always)]
        |answer| list::build(answer),
    )
}

/// Reads the arguments again, which leaves the hit free to keep them in registers.
#[inline(never)]
unsafe fn miss(
    node: *const c_char,
    service: *const c_char,
    hints: *const AddrInfo,
    result: *mut *mut AddrInfo,
) -> c_int {
    // SAFETY: these are `rdma_getaddrinfo`'s arguments.
    unsafe {
        // librdmacm is asking for ibacm's path to an id that we passed on. Failing sends it to the kernel.
        if hints.as_ref().is_some_and(is_from_resolve_route) && RESOLVER.get().is_some() {
            return fail(libc::ENODATA);
        }
        let Some((request, place)) = read_request(node, service, hints).zip(result.as_mut()) else {
            return fail(libc::EINVAL);
        };
        resolve(&request, place).unwrap_or_else(|| (stock_or_fail!().rdma_getaddrinfo)(node, service, hints, result))
    }
}

/// Its hints have a private flag, and point into the id.
fn is_from_resolve_route(hints: &AddrInfo) -> bool {
    let gap = offset_of!(CmId, destination) - offset_of!(CmId, source);
    hints.flags == flag::ROUTE_ONLY && hints.destination == hints.source.wrapping_add(gap)
}

/// `None` leaves the call to librdmacm: it has no device, or knows `RAI_SA`, or we failed.
fn resolve(request: &Request, result: &mut *mut AddrInfo) -> Option<c_int> {
    if request.has(flag::SA | flag::ROUTE_ONLY) || !request.has_sound_hints() {
        return None;
    }
    let (resolver, known) = guarded(|| {
        let resolver = resolver().filter(|_| stock().is_some_and(|stock| stock.is_ready()))?;
        Some((resolver, resolver.getaddrinfo().known_name(request)))
    })?;
    let named = known.map(Ok).or_else(|| {
        let asked_at = clock::now();
        let found = nss::look_up(request.node, request.service, request.nss_hints());
        guarded(|| Some(resolver.getaddrinfo().name_after(request, found, asked_at)))
    })?;
    match named {
        Ok((name, named_by)) => {
            let answer = guarded(|| Some(resolver.getaddrinfo().complete(request, name, named_by)))?;
            let list = caught(|| Some(list::build(&answer).map(|list| deliver(resolver, list))))?;
            Some(list.map(|list| *result = list).map_or_else(|| fail(libc::ENOMEM), |()| 0))
        }
        Err(error) => {
            notify(|_| log::debug!("getaddrinfo {request}: {error}"));
            set_errno(error.errno);
            Some(error.code)
        }
    }
}

#[inline(always)]
fn deliver(resolver: &Resolver, list: List) -> *mut AddrInfo {
    if resolver.settings().af_ib_first { list::with_af_ib_first(list) } else { list.give_away() }
}

/// Reads only the hints that librdmacm would: callers leave the others dangling.
///
/// # Safety
/// Each argument is null or valid for `'a`.
#[inline(always)]
pub(super) unsafe fn read_request<'a>(
    node: *const c_char,
    service: *const c_char,
    hints: *const AddrInfo,
) -> Option<Request<'a>> {
    // SAFETY: the caller's promise, which covers the buffers that the hints point to.
    unsafe {
        let text = |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text));
        let mut request = Request { node: text(node), service: text(service), hints: Hints::default() };
        let Some(given) = hints.as_ref() else { return (!request.is_hints_only()).then_some(request) };
        let AddrInfo { flags, family, qp_type, port_space, .. } = *given;
        request.hints = Hints { given: true, flags, family, qp_type, port_space, ..Hints::default() };
        if request.is_hints_only() || !request.has(flag::PASSIVE) {
            request.hints.source = bytes(given.source, given.source_length as usize)?;
        }
        if request.is_hints_only() {
            request.hints.destination = bytes(given.destination, given.destination_length as usize)?;
            let has_route = [size_of::<PathRecord>(), size_of::<PathData>()].contains(&given.route_length);
            if has_route && given.destination_length == 0 {
                let route = bytes(given.route, given.route_length).unwrap_or_default();
                request.hints.route = &route[route.len().saturating_sub(size_of::<PathRecord>())..];
            }
        }
        Some(request)
    }
}

/// # Safety
/// `list` is null, or a list of `malloc` blocks from us, from librdmacm or from the application.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_freeaddrinfo(list: *mut AddrInfo) {
    // SAFETY: the caller's promise.
    unsafe { list::free(list) }
}
