//! A route as librdmacm itself resolves and reads it, for the command to compare ours with.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::time::Duration;
use std::{io, ptr};

use wire::{Gid, Lid, PKey, PathRecord, PortSpace, SockAddr, Target};

use crate::sys::library::{Library, functions};
use crate::ucma::OPTION_TOS;

/// Where `struct rdma_cm_id` keeps `route.path_rec`.
pub const PATH_OFFSET: usize = 328;

functions! {
    struct Functions {
        rdma_create_id(*mut c_void, *mut *mut c_void, *mut c_void, PortSpace) -> c_int;
        rdma_destroy_id(*mut c_void) -> c_int;
        rdma_set_option(*mut c_void, c_int, c_int, *const u8, usize) -> c_int;
        rdma_resolve_addr(*mut c_void, *const SockAddr, *const SockAddr, c_int) -> c_int;
        rdma_resolve_route(*mut c_void, c_int) -> c_int;
    }
}

/// The step that failed.
#[derive(Debug)]
pub enum StockError {
    Unavailable(io::Error),
    Address(io::Error),
    Route(io::Error),
}

/// Blocks for up to `timeout` for the address, and as long again for the route.
pub fn resolve(target: &Target, timeout: Duration) -> Result<PathRecord, StockError> {
    let library = Library::open(c"librdmacm.so.1").and_then(Functions::find);
    let library = library.ok_or_else(|| StockError::Unavailable(io::Error::other("it is not installed")))?;
    let check = |result: c_int| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    let (mut id, timeout) = (ptr::null_mut(), timeout.as_millis() as c_int);
    let source = if target.source.is_set() { &raw const target.source } else { ptr::null() };

    // SAFETY: the id is live from its creation to its end. Each address is as long as its family needs, and
    // the id's path is null or valid.
    unsafe {
        check((library.rdma_create_id)(ptr::null_mut(), &mut id, ptr::null_mut(), target.private_space()))
            .map_err(StockError::Unavailable)?;
        let resolve = || {
            check((library.rdma_set_option)(id, OPTION_TOS.0, OPTION_TOS.1, &target.tos, 1))
                .and_then(|()| check((library.rdma_resolve_addr)(id, source, &target.destination, timeout)))
                .map_err(StockError::Address)?;
            check((library.rdma_resolve_route)(id, timeout)).map_err(StockError::Route)?;
            let path = id.byte_add(PATH_OFFSET).cast::<*const SaPath>().read().as_ref();
            path.map(SaPath::record).ok_or_else(|| StockError::Route(io::Error::from_raw_os_error(libc::ENODATA)))
        };
        let result = resolve();
        (library.rdma_destroy_id)(id);
        result
    }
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

#[cfg(feature = "layout")]
pub(crate) fn layout() -> Vec<String> {
    let path = crate::layout!(
        "struct ibv_sa_path_rec",
        SaPath,
        whole,
        dgid = "dgid",
        sgid = "sgid",
        dlid = "dlid",
        slid = "slid",
        flow_label = "flow_label",
        hop_limit = "hop_limit",
        traffic_class = "traffic_class",
        reversible = "reversible",
        pkey = "pkey",
        sl = "sl",
        mtu = "mtu_selector",
        rate = "rate_selector",
        lifetime = "packet_life_time_selector"
    );
    [&path[..], &[format!("offsetof(struct rdma_cm_id, route.path_rec) == {PATH_OFFSET}")]].concat()
}
