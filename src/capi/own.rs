//! The calls in `include/rdmaresolve.h`, which is generated from this file.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;
use std::{ptr, slice};

use super::addrinfo::read_request;
use super::stock::stock;
use super::{fail, guarded, resolver};
use drivers::clock;
use tables::counters::Counter;

/// What this process has done since it started or was forked. Later releases only add fields at the end.
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct rdmaresolve_counters {
    /// rdma_getaddrinfo calls answered from the cache.
    pub addrinfo_hits: u64,
    /// rdma_getaddrinfo calls that needed a lookup.
    pub addrinfo_misses: u64,
    /// Routes answered from the cache.
    pub route_hits: u64,
    /// Routes that were not in the cache.
    pub route_misses: u64,
    /// Missed routes that shared another's query.
    pub coalesced: u64,
    /// Path queries sent towards the SA. The service or ibacm may have answered them.
    pub sa_queries: u64,
    /// Calls that returned without a route after route_wait.
    pub waits_expired: u64,
    /// Events that ended cached entries early.
    pub invalidations: u64,
    /// Probes that asked a peer to confirm its path.
    pub probes: u64,
    /// Probes that met silence, so that the SA was asked.
    pub probes_unanswered: u64,
    /// Paths that a probe doubted and the SA then changed or refused.
    pub probes_caught: u64,
    /// Routes given past their ttl because the SA was silent or behind.
    pub grace_routes: u64,
    /// Addresses that took a turn at ARP, since the kernel did not know their neighbour.
    pub neighbour_misses: u64,
}

/// The library's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn rdmaresolve_version() -> *const c_char {
    const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "\0");
    CStr::from_bytes_with_nul(VERSION.as_bytes()).unwrap_or_default().as_ptr()
}

/// Looks up the routes to `count` peers at once, for RC connections to the port `service`.
///
/// It resolves each name, then waits at most `timeout_ms` for the routes. With 0 it only starts the
/// lookups, of which a few thousand can be queued. Returns how many routes are ready as it returns; a peer that is
/// unknown, dead or not on InfiniBand is not counted. On failure it returns -1 and sets errno:
/// EINVAL for a bad argument, or ENOSYS if the library is disabled.
///
/// # Safety
/// `nodes` points to `count` strings, and `service` is a string or NULL. No pointer is kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdmaresolve_prefetch(
    nodes: *const *const c_char,
    count: usize,
    service: *const c_char,
    timeout_ms: c_int,
) -> c_int {
    let nodes = match count {
        0 => &[],
        _ if nodes.is_null() || c_int::try_from(count).is_err() => return fail(libc::EINVAL),
        // SAFETY: the caller's promise.
        _ => unsafe { slice::from_raw_parts(nodes, count) },
    };
    let (Ok(timeout_ms), false) = (u64::try_from(timeout_ms), nodes.contains(&ptr::null())) else {
        return fail(libc::EINVAL);
    };
    let ready = guarded(|| {
        let resolver = resolver()?;
        // This also has libibverbs load its providers here, and not on the helper thread.
        if !stock().is_some_and(|stock| stock.is_ready()) {
            return Some(0);
        }
        // SAFETY: the caller's promise.
        let requests = nodes.iter().filter_map(|&node| unsafe { read_request(node, service, ptr::null()) });
        let targets: Vec<_> =
            requests.filter_map(|request| request.target(&resolver.getaddrinfo().name(&request).ok()?.0)).collect();
        let (deadline, mut ready) = (clock::now() + Duration::from_millis(timeout_ms), 0);
        let lapsed =
            resolver.lookups().prefetch(targets.into_iter().map(|target| ((), target)), deadline, |(), progress| {
                ready += c_int::from(matches!(progress.outcome(), Some(Ok(_))))
            });
        Some(ready - lapsed.len() as c_int)
    });
    ready.unwrap_or_else(|| fail(libc::ENOSYS))
}

/// Drops what this process has cached, and the paths that it shares with its user's other processes.
/// The service's paths stay.
#[unsafe(no_mangle)]
pub extern "C" fn rdmaresolve_flush() {
    guarded(|| resolver().map(|resolver| resolver.flush()));
}

/// Fills in `counters`. Pass `sizeof *counters` as `size`.
///
/// Returns 0, or -1 with errno set: EINVAL for NULL, or ENOSYS if the library is disabled.
///
/// # Safety
/// `counters` points to `size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdmaresolve_get_counters(counters: *mut rdmaresolve_counters, size: usize) -> c_int {
    if counters.is_null() {
        return fail(libc::EINVAL);
    }
    let Some(resolver) = guarded(resolver) else { return fail(libc::ENOSYS) };
    let total = |counter| resolver.counters().total(counter);
    let now = rdmaresolve_counters {
        addrinfo_hits: total(Counter::AddrinfoHits),
        addrinfo_misses: total(Counter::AddrinfoMisses),
        route_hits: total(Counter::RouteHits),
        route_misses: total(Counter::RouteMisses),
        coalesced: total(Counter::Coalesced),
        sa_queries: total(Counter::SaQueries),
        waits_expired: total(Counter::WaitsExpired),
        invalidations: total(Counter::Invalidations),
        probes: total(Counter::Probes),
        probes_unanswered: total(Counter::ProbesUnanswered),
        probes_caught: total(Counter::ProbesCaught),
        grace_routes: total(Counter::GraceRoutes),
        neighbour_misses: total(Counter::NeighbourMisses),
    };
    // SAFETY: the caller's promise. A caller built against a later header gets zeros for the rest.
    unsafe {
        counters.cast::<u8>().write_bytes(0, size);
        counters.cast::<u8>().copy_from((&raw const now).cast(), size.min(size_of_val(&now)));
    }
    0
}
