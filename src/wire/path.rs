//! Path records, and the questions that they answer.

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use super::Attachment;
use super::{CheckedPath, Gid, Lid, PKey, PortSpace, ServiceId, SockAddr};

/// A PathRecord as the SA sends it. Codes that we do not know, such as Omni-Path's, pass through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct PathRecord {
    pub service: ServiceId,
    pub dgid: Gid,
    pub sgid: Gid,
    pub dlid: Lid,
    pub slid: Lid,
    pub flow_label_hop_limit: U32,
    pub traffic_class: u8,
    pub reversible_paths: u8,
    pub pkey: PKey,
    pub qos_class_sl: U16,
    pub mtu: u8,
    pub rate: u8,
    pub lifetime: u8,
    pub preference: u8,
    pub reserved: [u8; 6],
}

impl PathRecord {
    pub const REVERSIBLE: u8 = 0x80;
    /// The selector in the top bits of MTU, rate and lifetime that every answer carries.
    pub const EXACTLY: u8 = 0x80;
    const CODE: u8 = 0x3f;

    pub fn sl(&self) -> u8 {
        self.qos_class_sl.get() as u8 & 0xf
    }

    pub fn flow_label(&self) -> u32 {
        self.flow_label_hop_limit.get() >> 8 & 0xf_ffff
    }

    pub fn hop_limit(&self) -> u8 {
        self.flow_label_hop_limit.get() as u8
    }

    pub fn mtu_bytes(&self) -> Option<u32> {
        match self.mtu & Self::CODE {
            code @ 1..=6 => Some(128 << code),
            7 => Some(10_240),
            _ => None,
        }
    }

    pub fn rate_gbps(&self) -> Option<f64> {
        const FROM_CODE_2: [f64; 23] = [
            2.5, 10., 30., 5., 20., 40., 60., 80., 120., 14., 56., 112., 168., 25., 100., 200., 300., 28., 50., 400.,
            600., 800., 1200.,
        ];
        FROM_CODE_2.get(usize::from(self.rate & Self::CODE).checked_sub(2)?).copied()
    }

    pub fn lifetime_seconds(&self) -> f64 {
        4.096e-6 * 2f64.powi((self.lifetime & Self::CODE).into())
    }

    /// Only the fields that shape a connection, for comparing records from different sources.
    pub fn essentials(self) -> Self {
        Self {
            service: ServiceId::default(),
            reversible_paths: self.reversible_paths & Self::REVERSIBLE,
            qos_class_sl: u16::from(self.sl()).into(),
            mtu: self.mtu & Self::CODE,
            rate: self.rate & Self::CODE,
            lifetime: self.lifetime & Self::CODE,
            preference: 0,
            reserved: [0; 6],
            ..self
        }
    }
}

/// `struct ibv_path_data`: a record as it passes to and from the kernel, and as `ai_route`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PathData {
    pub flags: u32,
    /// Ignored by the kernel.
    pub reserved: u32,
    pub record: PathRecord,
}

impl PathData {
    /// GMP, primary, outbound and inbound-reverse: the only flags that rdma_cm accepts.
    pub const FOR_CONNECTIONS: u32 = 0x2b;

    pub fn new(path: CheckedPath) -> Self {
        Self { flags: Self::FOR_CONNECTIONS, reserved: 0, record: *path }
    }
}

/// The two ends of a path and the partition between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Endpoints {
    pub sgid: Gid,
    pub dgid: Gid,
    pub pkey: PKey,
}

impl Endpoints {
    /// Whether the peer is beyond an InfiniBand router. Such a route can need three records, and
    /// rdma_cm takes only one from user space, so it is left to the kernel.
    #[inline]
    pub fn is_routed(&self) -> bool {
        let (ours, theirs) = (self.sgid.prefix(), self.dgid.prefix());
        ours != theirs && ours != Gid::LINK_LOCAL && theirs != Gid::LINK_LOCAL
    }
}

/// How a query states its class of traffic. An absent field differs from a zero one: a QoS rule
/// never matches a query that omits the field that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Unstated,
    Qos(u16),
    Traffic(u8),
}

/// Everything in a path query that can change the SA's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathQuery {
    pub ends: Endpoints,
    pub service: Option<ServiceId>,
    pub class: Class,
}

impl PathQuery {
    /// The query that the kernel sends for an id with these addresses and this ToS.
    pub fn of_connection(
        ends: Endpoints,
        source: &SockAddr,
        destination: &SockAddr,
        space: PortSpace,
        tos: u8,
    ) -> Self {
        let class = match destination.family() {
            libc::AF_INET => Class::Qos(tos.into()),
            _ => Class::Traffic(source.traffic_class()),
        };
        Self { ends, service: Some(destination.service(space)), class }
    }

    /// The query for any service and class, which has the same answer only where QoS is off.
    pub fn general(ends: Endpoints) -> Self {
        Self { ends, service: None, class: Class::Unstated }
    }

    /// The record to send to the SA.
    pub fn template(&self) -> PathRecord {
        PathRecord {
            service: self.service.unwrap_or_default(),
            dgid: self.ends.dgid,
            sgid: self.ends.sgid,
            pkey: self.ends.pkey,
            reversible_paths: PathRecord::REVERSIBLE | 1,
            qos_class_sl: if let Class::Qos(class) = self.class { (class << 4).into() } else { U16::ZERO },
            traffic_class: if let Class::Traffic(class) = self.class { class } else { 0 },
            ..PathRecord::default()
        }
    }
}

/// A query, with the state of the local port when it was asked, in the form that tables store.
/// Once the port has another LID or SM, older entries are simply never found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PathKey {
    pub ends: Endpoints,
    has_service: u16,
    class_kind: u16,
    class: u16,
    service: ServiceId,
    pub attachment: Attachment,
}

impl PathKey {
    pub fn new(query: PathQuery, attachment: Attachment) -> Self {
        let (class_kind, class) = match query.class {
            Class::Unstated => (0, 0),
            Class::Qos(class) => (1, class),
            Class::Traffic(class) => (2, class.into()),
        };
        let (has_service, service) = (query.service.is_some().into(), query.service.unwrap_or_default());
        Self { ends: query.ends, has_service, class_kind, class, service, attachment }
    }

    pub fn query(&self) -> PathQuery {
        let class = match self.class_kind {
            1 => Class::Qos(self.class),
            2 => Class::Traffic(self.class as u8),
            _ => Class::Unstated,
        };
        PathQuery { ends: self.ends, service: (self.has_service != 0).then_some(self.service), class }
    }

    /// The key that serves every service and class where QoS is off. On Omni-Path the service picks
    /// the virtual fabric, so there it is this key itself.
    pub fn without_qos(self) -> Self {
        if self.attachment.technology().paths_depend_on_service() {
            return self;
        }
        Self::new(PathQuery::general(self.ends), self.attachment)
    }

    /// The key under which the service keeps this path. It outlives a change of SM.
    #[inline]
    pub fn without_sm(self) -> Self {
        Self { attachment: self.attachment.without_sm(), ..self }
    }

    /// What this key shares with those of other peers and services; the peer's GUID; and the service.
    #[inline(always)]
    pub fn split(&self) -> (Self, u64, u64) {
        let ends = Endpoints { dgid: self.ends.dgid.with_guid(0), ..self.ends };
        (
            Self { ends, service: ServiceId::default(), ..*self },
            self.ends.dgid.guid(),
            zerocopy::transmute!(self.service),
        )
    }

    pub fn join(shared: Self, guid: u64, service: u64) -> Self {
        let ends = Endpoints { dgid: shared.ends.dgid.with_guid(guid), ..shared.ends };
        Self { ends, service: zerocopy::transmute!(service), ..shared }
    }

    #[inline(always)]
    pub fn words(&self) -> [u64; 7] {
        zerocopy::transmute!(*self)
    }
}
