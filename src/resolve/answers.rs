//! Finished answers, by the request that got them. A hit is one look-up here.

use std::ffi::CStr;
use std::io;

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::namespace::Namespace;
use super::{Name, Request, flag};
use crate::cache::Private;
use crate::clock::Moment;
use crate::fabric::{PathData, PathRecord, SockAddr};

const KEY_WORDS: usize = 21;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Answer {
    /// After this, or in another epoch, only `name` can still be of use.
    pub(super) good_until: Moment,
    pub(super) epoch: u64,
    pub name: Name,
    /// The source that the kernel would choose, if there is a route and the caller is an IP one.
    pub source: SockAddr,
    pub(super) route: PathData,
}

impl Answer {
    pub fn without_route(name: Name) -> Self {
        Self { name, ..Self::default() }
    }

    #[inline]
    pub fn route(&self) -> Option<&PathRecord> {
        (self.route.flags != 0).then_some(&self.route.record)
    }
}

pub struct Answers(Private<KEY_WORDS, 25, { 1 << 14 }>);

impl Answers {
    pub fn new() -> io::Result<Self> {
        Private::new().map(Self)
    }

    #[inline]
    pub fn get(&self, request: &Request) -> Option<Answer> {
        let mut key = Key::default();
        self.0.table().get(key.fill(request)?).map(|words| transmute!(words))
    }

    pub fn put(&self, request: &Request, answer: Answer) {
        if let Some(key) = Key::default().fill(request) {
            self.0.table().put(key, &transmute!(answer));
        }
    }
}

#[derive(Default)]
struct Key([u64; KEY_WORDS]);

impl Key {
    /// `None` for a request that is too long to cache. The lengths come first, so that no key is a
    /// prefix of another.
    #[inline]
    fn fill(&mut self, request: &Request) -> Option<&[u64]> {
        let hints = &request.hints;
        let namespace = Namespace::current();
        let parts = [
            request.node.map_or(&[][..], CStr::to_bytes_with_nul),
            request.service.map_or(&[][..], CStr::to_bytes_with_nul),
            SockAddr::significant(hints.source),
            SockAddr::significant(hints.destination),
            hints.route,
            if namespace == Namespace::default() { &[] } else { namespace.0.as_bytes() },
        ];
        let (mut end, mut lengths) = (2, 0);
        for part in parts {
            if !part.is_empty() {
                let words = part.len().div_ceil(size_of::<u64>());
                self.0.get_mut(end..end + words)?.as_mut_bytes()[..part.len()].copy_from_slice(part);
                end += words;
            }
            lengths = lengths << 8 | part.len() as u64;
        }
        let flags = hints.flags & (flag::PASSIVE | flag::NUMERIC_HOST | flag::FAMILY);
        let shape = [hints.given, hints.source.is_empty(), hints.destination.is_empty()];
        let shape = shape.into_iter().fold(flags as u64, |bits, bit| bits << 1 | u64::from(bit));
        self.0[0] = lengths << 16 | shape << 8 | u64::from(u8::try_from(hints.family).ok()?);
        self.0[1] = u64::from(hints.qp_type as u32) << 32 | u64::from(hints.port_space.0);
        Some(&self.0[..end])
    }
}
