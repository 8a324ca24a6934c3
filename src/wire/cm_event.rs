//! Values of `enum rdma_cm_event_type`.

pub const ADDR_RESOLVED: u32 = 0;
pub const ADDR_ERROR: u32 = 1;
pub const ROUTE_RESOLVED: u32 = 2;
pub const ROUTE_ERROR: u32 = 3;
pub const CONNECT_RESPONSE: u32 = 5;
pub const CONNECT_ERROR: u32 = 6;
pub const UNREACHABLE: u32 = 7;
pub const REJECTED: u32 = 8;
pub const ESTABLISHED: u32 = 9;
pub const DEVICE_REMOVAL: u32 = 11;
pub const ADDR_CHANGE: u32 = 14;
