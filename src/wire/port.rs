//! What kind of port it is, and how it belongs to its subnet.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::PKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Technology {
    InfiniBand,
    OmniPath,
    Roce,
    Iwarp,
    /// usNIC, EFA and whatever else rdma_cm does not route.
    Other,
}

impl Technology {
    /// RoCE also accepts an injected path, but would then skip deriving its MTU, SL and class.
    pub fn has_sa(self) -> bool {
        matches!(self, Self::InfiniBand | Self::OmniPath)
    }

    pub fn paths_depend_on_service(self) -> bool {
        self == Self::OmniPath
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "InfiniBand",
            Self::OmniPath => "Omni-Path",
            Self::Roce => "RoCE",
            Self::Iwarp => "iWARP",
            Self::Other => "other",
        }
    }
}

/// How an active port with an SA belongs to its subnet and to one partition, in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Attachment(u64);

impl Attachment {
    const OMNI_PATH: u64 = 1 << 63;
    const NO_PROBES: u64 = 1 << 62;

    /// Omni-Path's LIDs have 24 bits.
    pub fn new(technology: Technology, subnet: Subnet, membership: PKey) -> Self {
        let lids = u64::from(subnet.lid & 0xff_ffff) | u64::from(subnet.sm_lid & 0xff_ffff) << 24;
        let omni_path = if technology == Technology::OmniPath { Self::OMNI_PATH } else { 0 };
        Self(lids | u64::from(subnet.lmc) << 48 | u64::from(membership.is_full()) << 56 | omni_path)
    }

    /// For an adapter that probes would harm. The SA then confirms each path.
    pub fn without_probes(self) -> Self {
        Self(self.0 | Self::NO_PROBES)
    }

    pub fn may_probe(self) -> bool {
        self.0 & Self::NO_PROBES == 0
    }

    pub(crate) fn without_sm(self) -> Self {
        Self(self.0 & !(0xff_ffff << 24))
    }

    pub fn technology(self) -> Technology {
        if self.0 & Self::OMNI_PATH == 0 { Technology::InfiniBand } else { Technology::OmniPath }
    }

    /// The default stands for a port that gets no routes from us.
    pub fn get(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }
}

/// What the SM has told an active port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    pub lid: u32,
    pub lmc: u8,
    pub sm_lid: u32,
}
