//! The SA's management datagrams.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use crate::{Class, Gid, Lid, PKey, PathQuery, PathRecord};

pub const CLASS: u8 = 3;
pub const CLASS_VERSION: u8 = 2;
/// A request's size. Replies can be far longer.
const SIZE: usize = 256;

pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    pub const REPORT: u8 = 0x06;
    pub const GET_TABLE: u8 = 0x12;
    pub const RESPONSE: u8 = 0x80;
}

mod attribute {
    pub const CLASS_PORT_INFO: u16 = 0x01;
    pub const NOTICE: u16 = 0x02;
    pub const INFORM_INFO: u16 = 0x03;
    pub const SWITCH_INFO_RECORD: u16 = 0x14;
    pub const LINK_RECORD: u16 = 0x20;
    pub const PATH_RECORD: u16 = 0x35;
}

/// A PathRecord's component mask.
mod component {
    pub const SERVICE: u64 = 0b11;
    pub const DGID: u64 = 1 << 2;
    pub const SGID: u64 = 1 << 3;
    pub const TRAFFIC_CLASS: u64 = 1 << 10;
    pub const REVERSIBLE: u64 = 1 << 11;
    pub const PATH_COUNT: u64 = 1 << 12;
    pub const PKEY: u64 = 1 << 13;
    pub const QOS_CLASS: u64 = 1 << 14;
}

pub mod status {
    pub const BUSY: u16 = 0x0001;
    pub const REDIRECT: u16 = 0x0002;
    pub const NO_RESOURCES: u16 = 0x0100;
}

pub mod trap {
    pub const PORT_APPEARED: u16 = 64;
    pub const PORT_VANISHED: u16 = 65;
    pub const PATHS_INVALID: u16 = 68;
    pub const PATHS_RECOMPUTED: u16 = 69;
}

/// What every MAD starts with, and all that the kernel returns of one that timed out.
#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct MadHeader {
    base_version: u8,
    class: u8,
    class_version: u8,
    pub method: u8,
    pub status: U16,
    class_specific: U16,
    /// The kernel overwrites this half of the transaction ID.
    agent: U32,
    pub transaction: U32,
    attribute: U16,
    reserved: U16,
    modifier: U32,
}

impl MadHeader {
    pub fn parse(mad: &[u8]) -> Option<Self> {
        Self::read_from_prefix(mad).ok().map(|(header, _)| header).filter(|header| header.class == CLASS)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct SaHeader {
    common: MadHeader,
    rmpp: [u8; 12],
    sm_key: U64,
    /// The distance between records, in units of 8 bytes.
    stride: U16,
    reserved: U16,
    components: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct InformInfo {
    gid: Gid,
    lid_range: [U16; 2],
    reserved: U16,
    is_generic: u8,
    subscribe: u8,
    kind: U16,
    trap: U16,
    queue_pair_response_time: U32,
    producer: U32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaRequest {
    Path(PathQuery),
    /// One path from this port to every other in the partition, or in any.
    AllPaths(Gid, Option<PKey>),
    ClassPortInfo,
    Subscribe(u16),
    Unsubscribe(u16),
    /// The link that leaves this port.
    Link(Lid),
    Switch(Lid),
}

impl SaRequest {
    pub fn encode(&self, transaction: u32) -> Vec<u8> {
        use component::*;
        const FROM_THIS_PORT: u64 = SGID | REVERSIBLE | PATH_COUNT | PKEY;
        let mad = |method, attribute: u16, components: u64, record: &[u8]| {
            let common = MadHeader {
                base_version: 1,
                class: CLASS,
                class_version: CLASS_VERSION,
                method,
                transaction: transaction.into(),
                attribute: attribute.into(),
                ..MadHeader::new_zeroed()
            };
            let header = SaHeader { common, components: components.into(), ..SaHeader::new_zeroed() };
            let mut mad = [header.as_bytes(), record].concat();
            mad.resize(SIZE, 0);
            mad
        };
        match *self {
            Self::Path(query) => {
                let service = if query.service.is_some() { SERVICE } else { 0 };
                let class = match query.class {
                    Class::Unstated => 0,
                    Class::Qos(_) => QOS_CLASS,
                    Class::Traffic(_) => TRAFFIC_CLASS,
                };
                let components = FROM_THIS_PORT | DGID | service | class;
                mad(method::GET, attribute::PATH_RECORD, components, query.template().as_bytes())
            }
            Self::AllPaths(sgid, pkey) => {
                let query =
                    PathQuery::general(crate::Endpoints { sgid, dgid: Gid::ZERO, pkey: pkey.unwrap_or_default() });
                let components = if pkey.is_some() { FROM_THIS_PORT } else { FROM_THIS_PORT & !PKEY };
                mad(method::GET_TABLE, attribute::PATH_RECORD, components, query.template().as_bytes())
            }
            Self::ClassPortInfo => mad(method::GET, attribute::CLASS_PORT_INFO, 0, &[]),
            Self::Subscribe(trap) | Self::Unsubscribe(trap) => {
                let info = InformInfo {
                    lid_range: [U16::MAX_VALUE, U16::ZERO],
                    is_generic: 1,
                    subscribe: matches!(self, Self::Subscribe(_)).into(),
                    kind: U16::MAX_VALUE,
                    trap: trap.into(),
                    // Queue pair 1, and about two seconds to acknowledge a report.
                    queue_pair_response_time: (1 << 8 | 19).into(),
                    producer: 0xff_ffff.into(),
                    ..InformInfo::new_zeroed()
                };
                mad(method::SET, attribute::INFORM_INFO, 0, info.as_bytes())
            }
            Self::Link(lid) => mad(method::GET, attribute::LINK_RECORD, 1, lid.as_bytes()),
            Self::Switch(lid) => mad(method::GET, attribute::SWITCH_INFO_RECORD, 1, lid.as_bytes()),
        }
    }

    pub fn is_bulk(&self) -> bool {
        matches!(self, Self::AllPaths(..))
    }
}

/// A reply or report, reassembled.
#[derive(Debug)]
pub struct SaReply(pub Vec<u8>);

/// Where a redirect points.
pub struct Redirect {
    pub gid: Gid,
    pub sl: u8,
    pub lid: u16,
    pub pkey: PKey,
    pub queue_pair: u32,
    pub qkey: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Notice {
    pub trap: u16,
    /// The port that traps 64 and 65 are about.
    pub gid: Gid,
}

impl SaReply {
    fn data(&self, attribute: u16) -> Option<(SaHeader, &[u8])> {
        SaHeader::read_from_prefix(&self.0).ok().filter(|(header, _)| header.common.attribute.get() == attribute)
    }

    fn field<T: FromBytes>(&self, attribute: u16, offset: usize) -> Option<T> {
        T::read_from_prefix(self.data(attribute)?.1.get(offset..)?).ok().map(|(field, _)| field)
    }

    /// The answer to `Path`. Such a reply's length says nothing.
    pub fn path(&self) -> Option<PathRecord> {
        self.field(attribute::PATH_RECORD, 0)
    }

    /// The answer to `AllPaths`. An empty table has a stride of zero.
    pub fn paths(&self) -> impl Iterator<Item = PathRecord> {
        let table =
            self.data(attribute::PATH_RECORD).map(|(header, data)| (8 * usize::from(header.stride.get()), data));
        let records =
            table.filter(|&(stride, _)| stride != 0).into_iter().flat_map(|(stride, data)| data.chunks(stride));
        records.filter_map(|bytes| PathRecord::read_from_prefix(bytes).ok().map(|(record, _)| record))
    }

    pub fn qos_is_on(&self) -> Option<bool> {
        self.field(attribute::CLASS_PORT_INFO, 4).map(|capabilities: U32| capabilities.get() & 0x40 != 0)
    }

    pub fn far_end_of_link(&self) -> Option<Lid> {
        self.field(attribute::LINK_RECORD, 4)
    }

    /// The highest LID that the switch forwards, which bounds the subnet's size.
    pub fn top_lid(&self) -> Option<Lid> {
        self.field(attribute::SWITCH_INFO_RECORD, 10)
    }

    /// A redirect carries a ClassPortInfo, whatever attribute was asked for.
    pub fn redirect(&self) -> Option<Redirect> {
        let attribute = MadHeader::parse(&self.0)?.attribute.get();
        let word = |offset| self.field::<U32>(attribute, offset).map(U32::get);
        Some(Redirect {
            gid: self.field(attribute, 8)?,
            sl: (word(24)? >> 20) as u8 & 0xf,
            lid: (word(28)? >> 16) as u16,
            pkey: PKey::new(word(28)? as u16),
            queue_pair: word(32)? & 0xff_ffff,
            qkey: word(36)?,
        })
    }

    pub fn notice(&self) -> Option<Notice> {
        const GENERIC: u8 = 0x80;
        self.field(attribute::NOTICE, 0).filter(|kind: &u8| kind & GENERIC != 0)?;
        Some(Notice { trap: self.field::<U16>(attribute::NOTICE, 4)?.get(), gid: self.field(attribute::NOTICE, 16)? })
    }

    /// The response that stops the SA from sending this report again.
    pub fn acknowledgement(&self) -> Vec<u8> {
        let mut mad = self.0.clone();
        mad.resize(SIZE, 0);
        mad[std::mem::offset_of!(MadHeader, method)] |= method::RESPONSE;
        mad
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Endpoints, PortSpace, ServiceId};

    #[test]
    fn queries_have_the_kernels_masks() {
        let mask = |request: SaRequest| u64::from_be_bytes(request.encode(0)[48..56].try_into().unwrap());
        let query = |class| PathQuery {
            ends: Endpoints::default(),
            service: Some(ServiceId::of_port(PortSpace::TCP, 1)),
            class,
        };
        assert_eq!(mask(SaRequest::Path(query(Class::Qos(0)))), 0x780f);
        assert_eq!(mask(SaRequest::Path(query(Class::Traffic(0)))), 0x3c0f);
        assert_eq!(mask(SaRequest::AllPaths(Gid::ZERO, Some(PKey::DEFAULT))), 0x3808);
    }

    fn table(stride: u8, records: &[u8]) -> SaReply {
        let mut mad = SaRequest::AllPaths(Gid::ZERO, Some(PKey::DEFAULT)).encode(0)[..56].to_vec();
        mad[45] = stride;
        SaReply([&mad, records].concat())
    }

    #[test]
    fn an_empty_table_has_no_paths() {
        assert_eq!(table(0, &[]).paths().count(), 0);
        assert_eq!(table(0, &[0; 200]).paths().count(), 0);
    }

    /// An Omni-Path fabric manager's record: extended LIDs inside the GIDs, DLID 0, hop limit 1 and
    /// MTU code 7, in a MAD of 2,048 bytes with padded records.
    #[test]
    fn omni_path_records_pass_through_unharmed() {
        let record: Vec<u8> = [
            &[0x10, 0x00, 0x11, 0x75, 0, 0, 0, 1][..],
            &[0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0x00, 0x06, 0x6a, 0, 0x00, 0x01, 0xc0, 0x00],
            &[0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0x00, 0x06, 0x6a, 0, 0x00, 0x00, 0x00, 0x09],
            &[0, 0, 0, 9, 0, 0, 0, 1, 0, 0x80, 0x80, 0x01, 0, 2, 0x87, 0x90, 0x8e, 0, 0, 0, 0, 0, 0, 0],
            &[0xee; 8],
        ]
        .concat();
        let mut reply = table(9, &record.repeat(27));
        reply.0.resize(2048, 0);
        let paths: Vec<_> = reply.paths().collect();
        assert_eq!(paths.len(), 27);
        assert!(paths.iter().all(|path| path.as_bytes() == &record[..64]));
        assert_eq!((paths[0].mtu_bytes(), paths[0].dlid.get(), paths[0].hop_limit()), (Some(10240), 0, 1));
        assert_eq!(PathRecord { mtu: 0x86, ..paths[0] }.mtu_bytes(), Some(8192));
    }
}
