//! librdmacm's public structures (`rdma_cma.h`).

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::{ptr, slice};

use drivers::verbs::Context;
use wire::{Endpoints, Gid, Lid, PKey, PathRecord, PortSpace};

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
    pub path: *const SaPath,
    pub path_count: c_int,
    padding: c_int,
    pub port_space: PortSpace,
    pub port: u8,
    pub event: *mut CmEvent,
    queues: [*mut c_void; 6],
    qp_type: c_int,
}

const _: () = assert!(size_of::<AddrInfo>() == 96 && size_of::<CmId>() == 416 && size_of::<SaPath>() == 64);
const _: () = assert!(offset_of!(SaPath, pkey) == 54 && offset_of!(CmId, port_space) == 344);

/// The start of `struct rdma_cm_event`.
#[repr(C)]
pub struct CmEvent {
    pub id: *mut CmId,
    listener: *mut CmId,
    pub kind: u32,
    pub status: c_int,
}

/// `struct ibv_sa_path_rec`: librdmacm's unpacked form of a record.
#[repr(C)]
pub struct SaPath {
    dgid: Gid,
    sgid: Gid,
    dlid: Lid,
    slid: Lid,
    raw_traffic: c_int,
    flow_label: u32,
    hop_limit: u8,
    traffic_class: u8,
    reversible: c_int,
    paths: u8,
    padding: u8,
    pkey: PKey,
    sl: u8,
    /// Each after its selector.
    mtu: [u8; 2],
    rate: [u8; 2],
    lifetime: [u8; 2],
    preference: u8,
}

impl SaPath {
    pub fn record(&self) -> PathRecord {
        PathRecord {
            dgid: self.dgid,
            sgid: self.sgid,
            dlid: self.dlid,
            slid: self.slid,
            flow_label_hop_limit: (u32::from_be(self.flow_label) << 8 | u32::from(self.hop_limit)).into(),
            traffic_class: self.traffic_class,
            reversible_paths: if self.reversible == 0 { 0 } else { PathRecord::REVERSIBLE },
            pkey: self.pkey,
            qos_class_sl: u16::from(self.sl).into(),
            mtu: PathRecord::EXACTLY | self.mtu[1],
            rate: PathRecord::EXACTLY | self.rate[1],
            lifetime: PathRecord::EXACTLY | self.lifetime[1],
            ..PathRecord::default()
        }
    }
}
