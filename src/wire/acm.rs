//! ibacm's client protocol.

use std::net::{IpAddr, SocketAddr};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{PathRecord, SockAddr};

const VERSION: u8 = 1;
const RESOLVE: u8 = 1;
const ENDPOINT_QUERY: u8 = 3;
const ACK: u8 = 0x80;

const SOURCE: u32 = 1;
const DESTINATION: u32 = 2;

const NAME: u16 = 1;
const IPV4: u16 = 2;
const IPV6: u16 = 3;
const PATH: u16 = 0x10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AcmHeader {
    version: u8,
    opcode: u8,
    status: u8,
    data: [u8; 3],
    /// In host order for `RESOLVE`, and big-endian otherwise.
    length: u16,
    transaction: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AcmEntry {
    flags: u32,
    kind: u16,
    reserved: u16,
    value: [u8; 64],
}

impl AcmEntry {
    fn new(flags: u32, kind: u16, value: &[u8]) -> Self {
        let mut entry = Self { flags, kind, ..Self::new_zeroed() };
        entry.value[..value.len()].copy_from_slice(value);
        entry
    }

    fn address(flags: u32, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self::new(flags, IPV4, &ip.octets()),
            IpAddr::V6(ip) => Self::new(flags, IPV6, &ip.octets()),
        }
    }

    /// `None` for a name that ibacm has no room for.
    fn host(flags: u32, text: &str) -> Option<Self> {
        let name = || (text.len() < 64).then(|| Self::new(flags, NAME, text.as_bytes()));
        text.parse().ok().map(|ip| Self::address(flags, ip)).or_else(name)
    }
}

fn resolve(entries: &[AcmEntry]) -> Vec<u8> {
    let length = (size_of::<AcmHeader>() + size_of_val(entries)) as u16;
    let header = AcmHeader { version: VERSION, opcode: RESOLVE, length, ..AcmHeader::new_zeroed() };
    [header.as_bytes(), entries.as_bytes()].concat()
}

pub fn resolve_address(source: Option<IpAddr>, destination: IpAddr) -> Vec<u8> {
    let source = source.map(|ip| AcmEntry::address(SOURCE, ip));
    resolve(&source.into_iter().chain([AcmEntry::address(DESTINATION, destination)]).collect::<Vec<_>>())
}

/// ibacm resolves a name only from a source that names one of its endpoints.
pub fn resolve_name(source: &str, name: &str) -> Option<Vec<u8>> {
    Some(resolve(&[AcmEntry::host(SOURCE, source)?, AcmEntry::host(DESTINATION, name)?]))
}

pub fn first_endpoint() -> Vec<u8> {
    let length = (size_of::<AcmHeader>() as u16).to_be();
    AcmHeader { version: VERSION, opcode: ENDPOINT_QUERY, data: [1, 0, 0], length, ..AcmHeader::new_zeroed() }
        .as_bytes()
        .into()
}

/// Whether `bytes` hold a whole reply yet.
pub fn is_complete(bytes: &[u8]) -> bool {
    AcmHeader::read_from_prefix(bytes).is_ok_and(|(header, _)| {
        let length = if header.opcode & !ACK == RESOLVE { header.length } else { u16::from_be(header.length) };
        bytes.len() >= length.into()
    })
}

/// Replies from ibacm's provider lack the ACK bit.
fn body(reply: &[u8], opcode: u8) -> Option<&[u8]> {
    let (header, body) = AcmHeader::read_from_prefix(reply).ok()?;
    (header.version == VERSION && header.opcode & !ACK == opcode && header.status == 0).then_some(body)
}

pub struct Resolved {
    pub record: PathRecord,
    /// Set if ibacm chose the source.
    pub source: SockAddr,
}

pub fn parse_resolved(reply: &[u8]) -> Option<Resolved> {
    let entries = body(reply, RESOLVE)?
        .chunks_exact(size_of::<AcmEntry>())
        .flat_map(|bytes| AcmEntry::read_from_bytes(bytes).ok());
    let (mut record, mut source) = (None, None::<IpAddr>);
    for entry in entries {
        match entry.kind {
            PATH => record = record.or(Some(zerocopy::transmute!(entry.value))),
            IPV4 if entry.flags & SOURCE != 0 => source = entry.value.first_chunk::<4>().map(|&ip| ip.into()),
            IPV6 if entry.flags & SOURCE != 0 => source = entry.value.first_chunk::<16>().map(|&ip| ip.into()),
            _ => {}
        }
    }
    // ibacm reports the SA's BUSY as success, with the request echoed. No real path lacks an MTU.
    let record = record.filter(|record: &PathRecord| record.mtu_bytes().is_some())?;
    Some(Resolved { record, source: source.map(|ip| SocketAddr::new(ip, 0).into()).unwrap_or_default() })
}

/// The endpoint's first name or address. ibacm lists an address with its prefix length.
pub fn parse_endpoint(reply: &[u8]) -> Option<String> {
    const ADDRESSES_AT: usize = 80;
    let address = body(reply, ENDPOINT_QUERY)?.get(ADDRESSES_AT..ADDRESSES_AT + 64)?;
    Some(std::ffi::CStr::from_bytes_until_nul(address).ok()?.to_str().ok()?.split('/').next()?.to_owned())
}
