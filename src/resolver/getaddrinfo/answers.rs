//! Finished answers, by the request that got them. A hit is one look-up here, and a copy.

use std::ffi::c_int;
use std::io;
use std::mem::offset_of;
use std::sync::atomic::AtomicU64;

use drivers::table_memory::private_table;
use tables::{Reading, Table};
use wire::{CheckedPath, Moment, PathData, PortSpace, SockAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute, transmute_ref};

use super::key;
use super::request::{Name, Request, flag};

const WORDS: usize = size_of::<Answer>() / 8;

/// Marks a route as ours, in a word that the kernel ignores and that survives copying. A program may
/// come back with it long after it went stale.
#[derive(Clone, Copy)]
pub struct RouteMark {
    /// Whether we also filled in the source address.
    pub source_added: bool,
}

impl RouteMark {
    const WORD: u32 = u32::from_le_bytes(*b"\0rsv");

    pub fn on(route: &[u8]) -> Option<Self> {
        let word = PathData::read_from_bytes(route).ok()?.reserved;
        (word & !1 == Self::WORD).then_some(Self { source_added: word & 1 != 0 })
    }

    pub fn apply(self, route: PathData) -> PathData {
        PathData { reserved: Self::WORD | u32::from(self.source_added), ..route }
    }
}

/// After `until`, or in another epoch, only an answer's name can still be of use.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Validity {
    pub until: Moment,
    pub epoch: u64,
}

/// The start of `struct rdma_addrinfo`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AnswerHead {
    pub flags: c_int,
    pub family: c_int,
    pub qp_type: c_int,
    pub port_space: PortSpace,
    pub source_length: u32,
    pub destination_length: u32,
}

/// A result as its caller will see it.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Answer {
    pub(super) validity: Validity,
    head: AnswerHead,
    /// All zeros if there is none.
    route: PathData,
    source: SockAddr,
    destination: SockAddr,
    name: Name,
}

impl Answer {
    /// A route comes with the source that the kernel would choose, which is set for an IP caller.
    pub fn new(request: &Request, name: Name, route: Option<(CheckedPath, SockAddr)>) -> Self {
        let (hints, named, chosen) =
            (&request.hints, name.address, route.map(|(_, source)| source).unwrap_or_default());
        let (flags, family, source, destination) = if request.is_hints_only() {
            (hints.flags, hints.family, hints.source, hints.destination)
        } else if request.has(flag::PASSIVE) {
            (flag::PASSIVE, named.family(), named.bytes(), &[][..])
        } else {
            (0, named.family(), hints.source, named.bytes())
        };
        let mark = RouteMark { source_added: source.is_empty() && chosen.is_set() };
        let source = if mark.source_added { chosen.bytes() } else { source };
        let [source_length, destination_length] = [source, destination].map(|bytes| bytes.len() as u32);
        Self {
            validity: Validity::default(),
            head: AnswerHead {
                flags,
                family,
                qp_type: name.qp_type,
                port_space: name.port_space,
                source_length,
                destination_length,
            },
            route: route.map(|(record, _)| mark.apply(PathData::new(record))).unwrap_or_default(),
            source: SockAddr::read(source).unwrap_or_default(),
            destination: SockAddr::read(destination).unwrap_or_default(),
            name,
        }
    }
}

/// An [`Answer`], read a field at a time. A hit copies each from the table straight into its result.
pub trait AnswerFields: Copy {
    fn words_at<const N: usize>(self, offset: usize) -> [u64; N];

    #[inline(always)]
    fn validity(self) -> Validity {
        transmute!(self.words_at::<2>(offset_of!(Answer, validity)))
    }

    #[inline(always)]
    fn head(self) -> AnswerHead {
        transmute!(self.words_at::<3>(offset_of!(Answer, head)))
    }

    #[inline(always)]
    fn has_route(self) -> bool {
        self.words_at(offset_of!(Answer, route)) != [0]
    }

    #[inline(always)]
    fn route(self) -> PathData {
        transmute!(self.words_at::<9>(offset_of!(Answer, route)))
    }

    /// The start of the source address, or else of the destination.
    #[inline(always)]
    fn address<const N: usize>(self, is_source: bool) -> [u64; N] {
        self.words_at(if is_source { offset_of!(Answer, source) } else { offset_of!(Answer, destination) })
    }
}

impl AnswerFields for Reading<'_> {
    #[inline(always)]
    fn words_at<const N: usize>(self, offset: usize) -> [u64; N] {
        self.words(offset / 8)
    }
}

impl AnswerFields for &Answer {
    fn words_at<const N: usize>(self, offset: usize) -> [u64; N] {
        let words: &[u64; WORDS] = transmute_ref!(self);
        std::array::from_fn(|n| words[offset / 8 + n])
    }
}

pub struct Answers {
    table: Table<'static, { key::WORDS }, WORDS>,
    /// A wait for a route has run out, so no caller waits before this.
    pub(super) no_waits_until: AtomicU64,
    /// The host had no port with an SA, and sysfs need not be read again before this.
    pub(super) no_sa_until: AtomicU64,
}

impl Answers {
    pub fn new() -> io::Result<Self> {
        let table = private_table(&[1 << 6, 1 << 8, 1 << 10, 1 << 12, 1 << 14])?;
        Ok(Self { table, no_waits_until: AtomicU64::new(0), no_sa_until: AtomicU64::new(0) })
    }

    #[inline(always)]
    pub fn read(&self, request: &Request) -> Option<Reading<'static>> {
        key::with(
            request,
            #[inline(always)]
            |head, rest| self.table.read(head, rest),
        )
    }

    pub fn name(&self, request: &Request) -> Option<Name> {
        let answer: Answer = transmute!(key::with(request, |head, rest| self.table.get(&[head, rest].concat()))?);
        Some(answer.name)
    }

    pub fn put(&self, request: &Request, answer: Answer) {
        if let Some(key) = key::with(request, |head, rest| Some([head, rest].concat())) {
            self.table.put(&key, &transmute!(answer));
        }
    }
}
