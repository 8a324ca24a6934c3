//! `rdma_resolve_route`, and the calls through which an application sets a route itself.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use super::abi::{CmId, bytes};
use super::events::{rdma_get_cm_event, release_kept_event};
use super::stock::{Stock, stock_or_fail};
use super::{RESOLVER, caught, error_number, fail, guarded, notify, resolver};
use drivers::ucma::{OPTION_PATH, OPTION_TOS};
use engine::Timeout;
use resolver::{Cached, Connection, IdState, RouteMark, VerbsPort};
use wire::{Gid, SockAddr, cm_event};

pub const DEFAULT_TIMEOUT_MS: c_int = Timeout::USUAL.0.as_millis() as c_int;

/// # Safety
/// `id` is a live id.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_resolve_route(id: *mut CmId, timeout_ms: c_int) -> c_int {
    let stock = stock_or_fail!();
    // SAFETY: the caller's promise.
    unsafe {
        match start_route::<false>(stock, id, timeout_ms) {
            None => (stock.rdma_resolve_route)(id, timeout_ms),
            Some(Ok(state)) if state.is(IdState::SYNCHRONOUS) => complete(stock, id),
            Some(Ok(_)) => 0,
            Some(Err(errno)) => fail(errno),
        }
    }
}

/// `Ok` if the id will get one route event, and `None` if it is not ours. Its state is from before that,
/// since another thread may destroy an asynchronous id once the event is queued.
///
/// Each caller has its own copy, by the constant. A shared one would keep the hit out of line.
#[inline(always)]
unsafe fn start_route<const IS_PROMISED: bool>(
    stock: &Stock,
    id: *const CmId,
    timeout_ms: c_int,
) -> Option<Result<IdState, c_int>> {
    let timeout = Timeout(Duration::from_millis(u64::try_from(timeout_ms).ok().filter(|&ms| ms > 0)?));
    // SAFETY: the caller's promise. A miss reads the id again, which spares the hit a copy.
    unsafe {
        let (existing, state) = (RESOLVER.get()?, id.as_ref()?.note.get()?);
        let errno = match caught(|| Some(existing.routes().try_cache(&connection(stock, id)?, state)))? {
            Cached::Injected(result) => error_number(result),
            Cached::NotOurs => return None,
            Cached::Miss => guarded(|| {
                resolver()?.routes().resolve(&connection(stock, id)?, timeout, IS_PROMISED).map(error_number)
            })?,
        };
        Some(if errno == 0 { Ok(state) } else { Err(errno) })
    }
}

/// `None` unless the id has a resolved address and no route.
#[inline(always)]
unsafe fn connection<'a>(stock: &Stock, id: *const CmId) -> Option<Connection<'a>> {
    // SAFETY: the id is live, and librdmacm keeps its context and device for as long as it is.
    unsafe {
        let public = id.as_ref().filter(|id| id.ends.dgid != Gid::ZERO && id.path_count == 0)?;
        let context = public.verbs.as_ref()?;
        Some(Connection {
            address: id.addr(),
            note: &public.note,
            port: VerbsPort { context, device: context.device.as_ref()?, number: public.port },
            ends: public.ends,
            source: SockAddr::read(&public.source)?,
            destination: SockAddr::read(&public.destination)?,
            space: public.port_space,
            kernel: stock.kernel_id(id)?,
        })
    }
}

/// Waits for a synchronous id's event, as librdmacm does. On a non-blocking channel this fails with
/// `EAGAIN`, which rsockets take for "pending".
pub unsafe fn complete(stock: &Stock, id: *mut CmId) -> c_int {
    // SAFETY: the id is live, and only its caller uses a synchronous one. Its event is null or unacked.
    unsafe {
        release_kept_event(stock, id);
        if rdma_get_cm_event((*id).channel, &raw mut (*id).event) != 0 {
            return -1;
        }
        match ((*(*id).event).kind, (*(*id).event).status) {
            (_, 0) => 0,
            (cm_event::REJECTED, _) => fail(libc::ECONNREFUSED),
            (_, status) => fail(status.saturating_abs()),
        }
    }
}

/// Notes the ToS, which has no getter, and replaces a route of ours with today's.
///
/// # Safety
/// `id` is a live id, and `value` is null or has `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_set_option(
    id: *mut CmId,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: usize,
) -> c_int {
    let stock = stock_or_fail!();
    // SAFETY: the caller's promise. A ToS is read only after the kernel has read it.
    unsafe {
        if (level, name) == OPTION_PATH {
            match offer_path(stock, id, bytes(value.cast(), length).unwrap_or_default()) {
                Some(0) => return 0,
                Some(errno) => return fail(errno),
                None => {}
            }
        }
        if (level, name) == OPTION_TOS
            && id.as_ref().is_some_and(|id| id.note.is(IdState::WAITING))
            && let Some(kernel) = stock.kernel_id(id)
        {
            notify(|resolver| resolver.routes().tos_changing(kernel.handle));
        }
        let result = (stock.rdma_set_option)(id, level, name, value, length);
        if result == 0 && (level, name) == OPTION_TOS {
            (*id).note.set_tos(value.cast::<u8>().read());
        }
        result
    }
}

/// `None` if the path is the application's own, and goes to the kernel as it is.
unsafe fn offer_path(stock: &Stock, id: *const CmId, path: &[u8]) -> Option<c_int> {
    // SAFETY: the caller's promise.
    unsafe {
        if RouteMark::on(path).is_none() {
            let handle =
                stock.kernel_id(id.as_ref().is_some_and(|id| id.note.is(IdState::WAITING)).then_some(id)?)?.handle;
            return guarded(|| RESOLVER.get()?.routes().refuses_another_route(handle).then_some(libc::EINVAL));
        }
        id.as_ref()?;
        // It may be old, or for another ToS. Either way exactly one route event follows.
        Some(match start_route::<true>(stock, id, DEFAULT_TIMEOUT_MS) {
            Some(started) => started.err().unwrap_or(0),
            None => {
                (*id).note.set(IdState::PROMISED, true);
                error_number(stock.kernel_id(id)?.resolve_route(Timeout::USUAL.0))
            }
        })
    }
}

/// Ignores a route of ours, so that the rsocket resolves its own when it connects. Where librdmacm
/// binds its calls internally, we would not see the route again.
///
/// # Safety
/// `value` is null or has `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rsetsockopt(
    socket: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: u32,
) -> c_int {
    const RDMA_ROUTE: (c_int, c_int) = (0x10000, 4);
    // SAFETY: the caller's promise.
    unsafe {
        if (level, name) == RDMA_ROUTE && bytes(value.cast(), length as usize).and_then(RouteMark::on).is_some() {
            return 0;
        }
        (stock_or_fail!().rsetsockopt)(socket, level, name, value, length)
    }
}
