//! Finished answers, by the request that got them. A hit is one look-up here.

use std::ffi::CStr;
use std::io;

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute, transmute_mut};

use super::namespace::Namespace;
use super::{Name, Request, flag};
use crate::cache::Private;
use crate::clock::Moment;
use crate::fabric::{Gid, PathRecord, SockAddr};

const KEY_WORDS: usize = 14;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Answer {
    /// After this, or in another epoch, only `name` can still be of use.
    pub(super) good_until: Moment,
    pub(super) epoch: u64,
    pub name: Name,
    /// The source that the kernel would choose, if there is a route and the caller is an IP one.
    pub source: SockAddr,
    /// All zeros if there is none.
    pub(super) route: PathRecord,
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

pub struct Answers(Private<KEY_WORDS, 24, { 1 << 14 }>);

impl Answers {
    pub fn new() -> io::Result<Self> {
        Private::new().map(Self)
    }

    #[inline(always)]
    pub fn get<'a>(&self, request: &Request, room: &'a mut Answer) -> Option<&'a Answer> {
        self.0.table().get_into(key(request, &mut [0; KEY_WORDS])?, transmute_mut!(room)).then_some(room)
    }

    pub fn put(&self, request: &Request, answer: Answer) {
        if let Some(key) = key(request, &mut [0; KEY_WORDS]) {
            self.0.table().put(key, &transmute!(answer));
        }
    }
}

/// `None` for a request that is too long, or too odd, to cache. The first word has each part's length, so that
/// no key is a prefix of another.
#[inline(always)]
fn key<'a>(request: &Request, words: &'a mut [u64; KEY_WORDS]) -> Option<&'a [u64]> {
    let (hints, namespace) = (&request.hints, Namespace::current());
    let (first, second) = if request.is_hints_only() {
        (SockAddr::significant(hints.destination), hints.route)
    } else {
        (
            request.node.map_or(&[][..], CStr::to_bytes_with_nul),
            request.service.map_or(&[][..], CStr::to_bytes_with_nul),
        )
    };
    let mut end = append(words, 1, first)?;
    end = append(words, end, second)?;
    let mut shape = (first.len() << 8 | second.len()) as u64;
    if !hints.source.is_empty() {
        let source = SockAddr::significant(hints.source);
        end = append(words, end, source)?;
        shape |= (source.len() as u64 + 1) << 16;
    }
    if namespace != Namespace::default() {
        end = append(words, end, namespace.0.as_bytes())?;
        shape |= 1 << 24;
    }
    let flags = (hints.flags & (flag::PASSIVE | flag::NUMERIC_HOST | flag::FAMILY)) as u64;
    shape |= u64::from(hints.given) << 25 | u64::from(request.is_hints_only()) << 26 | flags << 28;
    let [family, qp_type] = [hints.family, hints.qp_type].map(|value| u64::from(value as u32));
    let space = u64::from(hints.port_space.0);
    if (family | qp_type) >> 8 | space >> 16 != 0 {
        return None;
    }
    words[0] = space << 48 | qp_type << 40 | family << 32 | shape;
    words.get(..end)
}

/// Returns where the part ends. It stores whole words, since reading one that was stored in pieces
/// stalls the CPU. The last may repeat bytes, but holds every one that is left.
#[inline(always)]
fn append(words: &mut [u64; KEY_WORDS], mut at: usize, part: &[u8]) -> Option<usize> {
    let last = if let Some(&last) = part.last_chunk::<8>() {
        let mut rest = part;
        while let Some((&word, after @ [_, ..])) = rest.split_first_chunk::<8>() {
            *words.get_mut(at)? = u64::from_ne_bytes(word);
            (at, rest) = (at + 1, after);
        }
        u64::from_ne_bytes(last)
    } else if let (Some(&first), Some(&last)) = (part.first_chunk::<4>(), part.last_chunk::<4>()) {
        u64::from(u32::from_ne_bytes(first)) << 32 | u64::from(u32::from_ne_bytes(last))
    } else if part.is_empty() {
        return Some(at);
    } else {
        part.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))
    };
    *words.get_mut(at)? = last;
    Some(at + 1)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::ffi::CString;

    use super::*;
    use crate::resolve::Hints;

    #[test]
    fn every_byte_of_a_name_and_its_place_count() {
        let mut texts = vec![None, Some(CString::default())];
        for length in 1..20 {
            texts.extend(
                (0..=length)
                    .map(|odd| CString::new(Vec::from_iter((0..length).map(|n| b'a' + u8::from(n == odd)))).ok()),
            );
        }
        let mut keys = BTreeSet::new();
        for (node, service) in texts.iter().flat_map(|node| texts.iter().map(move |service| (node, service))) {
            let request = Request { node: node.as_deref(), service: service.as_deref(), hints: Hints::default() };
            assert!(keys.insert(key(&request, &mut [0; KEY_WORDS]).unwrap().to_vec()), "{node:?} {service:?}");
        }
    }
}
