//! Finished answers, by the request that got them. A hit is one look-up here.

use std::ffi::c_int;
use std::io;
use std::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute, transmute_mut};

use crate::{Name, Request, key};
use drivers::table_memory::private_table;
use tables::Table;
use wire::Moment;
use wire::{Gid, Ipv4SockAddr, PathRecord, PortSpace, SockAddr};

const WORDS: usize = size_of::<Answer>() / 8;

/// After `until`, or in another epoch, only an answer's name can still be of use.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Validity {
    pub until: Moment,
    pub epoch: u64,
}

/// What a hit needs of an [`Answer`] whose addresses are IPv4. With every size fixed, it takes no loop
/// and half the copying.
pub struct PlainAnswer {
    pub(crate) validity: Validity,
    pub qp_type: c_int,
    pub port_space: PortSpace,
    /// Unset for a request by hints.
    pub address: Ipv4SockAddr,
    /// Unset if there is no route, and only then.
    pub source: Ipv4SockAddr,
    pub route: PathRecord,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Answer {
    pub(crate) validity: Validity,
    pub name: Name,
    /// The source that the kernel would choose, if there is a route and the caller is an IP one.
    pub source: SockAddr,
    /// All zeros if there is none.
    pub(crate) route: PathRecord,
}

impl Answer {
    pub fn without_route(name: Name) -> Self {
        Self { name, ..Self::default() }
    }

    #[inline]
    pub fn route(&self) -> Option<&PathRecord> {
        (self.route.dgid != Gid::ZERO).then_some(&self.route)
    }
}

pub struct Answers(Table<'static, { key::WORDS }, WORDS>);

impl Answers {
    pub fn new() -> io::Result<Self> {
        private_table(&[1 << 6, 1 << 8, 1 << 10, 1 << 12, 1 << 14]).map(Self)
    }

    #[inline(always)]
    pub fn get<'a>(&self, request: &Request, room: &'a mut Answer) -> Option<&'a Answer> {
        let words: &mut [u64; WORDS] = transmute_mut!(room);
        self.0.get_with(key::any(request, &mut [0; key::WORDS])?, |value| value.copy_to(words))?;
        Some(room)
    }

    /// `None` also for a request or an answer that is not plain.
    #[inline(always)]
    pub fn get_plain(&self, request: &Request) -> Option<PlainAnswer> {
        let (validity, address, kind, source, route) = self.0.get_with(&key::plain(request)?, |value| {
            (
                value.words::<2>(offset_of!(Answer, validity) / 8),
                value.words::<1>(offset_of!(Answer, name.address) / 8),
                value.words::<1>(offset_of!(Answer, name.qp_type) / 8),
                value.words::<1>(offset_of!(Answer, source) / 8),
                value.words::<8>(offset_of!(Answer, route) / 8),
            )
        })?;
        const { assert!(offset_of!(Name, port_space) == offset_of!(Name, qp_type) + 4) };
        let [qp_type, port_space]: [u32; 2] = transmute!(kind);
        let answer = PlainAnswer {
            validity: transmute!(validity),
            qp_type: qp_type as c_int,
            port_space: PortSpace(port_space),
            address: Ipv4SockAddr::from_first_word(address[0])?,
            source: Ipv4SockAddr::from_first_word(source[0])?,
            route: transmute!(route),
        };
        (answer.source.is_set() == (answer.route.dgid != Gid::ZERO)).then_some(answer)
    }

    pub fn put(&self, request: &Request, answer: Answer) {
        if let Some(key) = key::any(request, &mut [0; key::WORDS]) {
            self.0.put(key, &transmute!(answer));
        }
    }
}
