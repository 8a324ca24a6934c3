//! librdmacm's public structures (`rdma_cma.h`).

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::AtomicU32;
use std::{ptr, slice};

use drivers::librdmacm::SaPath;
use drivers::verbs::Context;
use resolver::IdNote;
use wire::{Endpoints, PortSpace};

/// `struct rdma_addrinfo`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AddrInfo {
    pub flags: c_int,
    pub family: c_int,
    pub qp_type: c_int,
    pub port_space: PortSpace,
    pub source_length: u32,
    pub destination_length: u32,
    pub source: *mut u8,
    pub destination: *mut u8,
    pub source_name: *mut c_char,
    pub destination_name: *mut c_char,
    pub route_length: usize,
    pub route: *mut u8,
    pub connect_length: usize,
    pub connect: *mut u8,
    pub next: *mut Self,
}

impl AddrInfo {
    pub const EMPTY: Self = Self {
        flags: 0,
        family: 0,
        qp_type: 0,
        port_space: PortSpace::UNSET,
        source_length: 0,
        destination_length: 0,
        source: ptr::null_mut(),
        destination: ptr::null_mut(),
        source_name: ptr::null_mut(),
        destination_name: ptr::null_mut(),
        route_length: 0,
        route: ptr::null_mut(),
        connect_length: 0,
        connect: ptr::null_mut(),
        next: ptr::null_mut(),
    };
}

/// A C buffer. `None` for a null pointer with a length.
///
/// # Safety
/// Unless null or of no length, `start` must point to `length` bytes that live for `'a`.
#[inline]
pub unsafe fn bytes<'a>(start: *const u8, length: usize) -> Option<&'a [u8]> {
    match length {
        0 => Some(&[]),
        // SAFETY: the caller's promise.
        _ => (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, length) }),
    }
}

/// `struct rdma_event_channel`.
#[repr(C)]
pub struct EventChannel {
    pub fd: c_int,
}

/// `struct rdma_cm_id`.
#[repr(C)]
pub struct CmId {
    pub verbs: *const Context,
    pub channel: *mut EventChannel,
    context: *mut c_void,
    qp: *mut c_void,
    pub source: [u8; 128],
    pub destination: [u8; 128],
    pub ends: Endpoints,
    /// In librdmacm's padding: when `rdma_connect` was called, in milliseconds.
    pub connecting_since: AtomicU32,
    pub path: *const SaPath,
    pub path_count: c_int,
    /// In librdmacm's padding.
    pub note: IdNote,
    pub port_space: PortSpace,
    pub port: u8,
    pub event: *mut CmEvent,
    queues: [*mut c_void; 6],
    pub qp_type: c_int,
}

/// Where `struct ibv_qp_init_attr` keeps `qp_type`.
pub const QP_TYPE_OFFSET: usize = 52;

/// The start of `struct rdma_cm_event`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CmEvent {
    pub id: *mut CmId,
    listener: *mut CmId,
    pub kind: u32,
    pub status: c_int,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_structures_are_those_of_the_installed_headers() {
        let mut facts = drivers::layout::of_drivers();
        facts.extend(drivers::layout!(
            "struct rdma_addrinfo",
            AddrInfo,
            whole,
            flags = "ai_flags",
            family = "ai_family",
            qp_type = "ai_qp_type",
            port_space = "ai_port_space",
            source_length = "ai_src_len",
            destination_length = "ai_dst_len",
            source = "ai_src_addr",
            destination = "ai_dst_addr",
            source_name = "ai_src_canonname",
            destination_name = "ai_dst_canonname",
            route_length = "ai_route_len",
            route = "ai_route",
            connect_length = "ai_connect_len",
            connect = "ai_connect",
            next = "ai_next"
        ));
        facts.extend(drivers::layout!(
            "struct rdma_cm_id",
            CmId,
            whole,
            verbs = "verbs",
            channel = "channel",
            source = "route.addr.src_addr",
            destination = "route.addr.dst_addr",
            ends.sgid = "route.addr.addr.ibaddr.sgid",
            ends.dgid = "route.addr.addr.ibaddr.dgid",
            ends.pkey = "route.addr.addr.ibaddr.pkey",
            path = "route.path_rec",
            path_count = "route.num_paths",
            port_space = "ps",
            port = "port_num",
            event = "event",
            qp_type = "qp_type"
        ));
        facts.extend(drivers::layout!(
            "struct rdma_cm_event",
            CmEvent,
            start,
            id = "id",
            kind = "event",
            status = "status"
        ));
        facts.extend(drivers::layout!("struct rdma_event_channel", EventChannel, whole, fd = "fd"));
        facts.push(format!("offsetof(struct ibv_qp_init_attr, qp_type) == {QP_TYPE_OFFSET}"));
        // Our two words must lie where librdmacm has no member.
        let padding = |before: &str, at: usize| {
            format!("offsetof(struct rdma_cm_id, {before}) + sizeof(((struct rdma_cm_id *)0)->{before}) <= {at}")
        };
        facts.push(padding("route.addr.addr.ibaddr.pkey", std::mem::offset_of!(CmId, connecting_since)));
        facts.push(padding("route.num_paths", std::mem::offset_of!(CmId, note)));
        drivers::layout::check(&["rdma/rdma_cma.h", "infiniband/ib.h", "infiniband/umad.h"], &facts);
        drivers::layout::check(&["rdma/rdma_user_cm.h", "rdma/rdma_user_ioctl_cmds.h"], &drivers::layout::of_kernel());
    }
}
