//! InfiniBand's identifiers. Each keeps its bytes in network order, as on the wire.

use std::fmt;
use std::net::Ipv6Addr;

use zerocopy::network_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

macro_rules! wire_value {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable, Unaligned)]
        #[repr(transparent)]
        pub struct $name(pub $inner);
    };
}

wire_value! {
    /// A port's global identifier: a subnet prefix and a GUID.
    Gid([u8; 16])
}
wire_value! {
    /// A port's address within its subnet.
    Lid(U16)
}
wire_value! {
    /// A partition key. The top bit marks full membership.
    PKey(U16)
}
wire_value! {
    /// What a connection is addressed to on its peer. QoS policies may match on it.
    ServiceId(U64)
}

impl Gid {
    pub const ZERO: Self = Self([0; 16]);
    /// The default subnet prefix, which every SA accepts in place of its own.
    pub const LINK_LOCAL: u64 = 0xfe80 << 48;

    /// The part that names the port whatever prefix it is asked for under.
    #[inline]
    pub fn guid(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }

    pub fn is_multicast(self) -> bool {
        self.0[0] == 0xff
    }

    #[inline]
    pub fn prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// Whether an SA that is asked about `asked` may name the port by this GID.
    #[inline]
    pub fn answers_for(self, asked: Self) -> bool {
        self == asked || self.guid() == asked.guid() && asked.prefix() == Self::LINK_LOCAL
    }

    /// Omni-Path passes a LID of more than 16 bits in a GID of a special form.
    #[inline]
    pub fn omni_path_lid(self) -> Option<u32> {
        const SPECIAL_OUI: u64 = 0x00_066a;
        (self.guid() >> 40 == SPECIAL_OUI).then_some(self.guid() as u32)
    }

    #[inline]
    pub fn with_guid(self, guid: u64) -> Self {
        Self((u128::from_be_bytes(self.0) >> 64 << 64 | u128::from(guid)).to_be_bytes())
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(out)
    }
}

impl std::str::FromStr for Gid {
    type Err = std::net::AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(|address: Ipv6Addr| Self(address.octets()))
    }
}

impl Lid {
    pub fn get(self) -> u16 {
        self.0.get()
    }
}

impl PKey {
    const FULL_MEMBER: u16 = 0x8000;
    pub const DEFAULT: Self = Self::new(0xffff);

    pub const fn new(value: u16) -> Self {
        Self(U16::new(value))
    }

    /// The key as IPoIB and rdma_cm ask for it, even on a limited member.
    pub fn as_full(self) -> Self {
        Self::new(self.0.get() | Self::FULL_MEMBER)
    }

    pub fn is_full(self) -> bool {
        self == self.as_full()
    }

    pub fn same_partition(self, other: Self) -> bool {
        self.as_full() == other.as_full()
    }

    /// Whether this is a hole in a port's table.
    pub fn is_unused(self) -> bool {
        self.same_partition(Self::default())
    }
}

impl fmt::Display for PKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:#06x}", self.0.get())
    }
}

impl ServiceId {
    /// `None` unless it is in one of rdma_cm's port spaces.
    pub fn port(self) -> Option<u16> {
        matches!(self.0.get() >> 16, 0x0002 | 0x0100..=0x01ff).then_some(self.0.get() as u16)
    }

    /// The service that rdma_cm derives from an IP port.
    pub fn of_port(space: PortSpace, port: u16) -> Self {
        Self(U64::new(u64::from(space.0) << 16 | u64::from(port)))
    }
}

/// `enum rdma_port_space`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct PortSpace(pub u32);

impl PortSpace {
    pub const UNSET: Self = Self(0);
    pub const IPOIB: Self = Self(0x0002);
    pub const TCP: Self = Self(0x0106);
    pub const UDP: Self = Self(0x0111);
    pub const IB: Self = Self(0x013f);

    pub fn is_valid(self) -> bool {
        matches!(self, Self::IPOIB | Self::TCP | Self::UDP | Self::IB)
    }

    pub fn is_datagram(self) -> bool {
        matches!(self, Self::IPOIB | Self::UDP)
    }
}
