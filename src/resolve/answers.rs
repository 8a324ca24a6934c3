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

    #[inline(always)]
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
struct Key {
    words: [u64; KEY_WORDS],
    /// How many words the parts take, after the two that describe them.
    used: usize,
    lengths: u64,
}

impl Key {
    /// Stores whole words: reading a word that was stored in pieces would stall the CPU.
    #[inline(always)]
    fn add(&mut self, part: &[u8]) -> Option<()> {
        self.lengths = self.lengths << 8 | part.len() as u64;
        let (whole, rest) = part.as_chunks::<8>();
        for &word in whole {
            self.push(u64::from_ne_bytes(word))?;
        }
        let last = match (rest.first_chunk::<4>(), rest.last_chunk::<4>(), rest) {
            (Some(&first), Some(&last), _) => {
                u64::from(u32::from_ne_bytes(first)) << 32 | u64::from(u32::from_ne_bytes(last))
            }
            (_, _, []) => return Some(()),
            _ => u64::from(rest[0]) << 16 | u64::from(rest[rest.len() / 2]) << 8 | u64::from(rest[rest.len() - 1]),
        };
        self.push(last)
    }

    #[inline(always)]
    fn push(&mut self, word: u64) -> Option<()> {
        *self.words.get_mut(2 + self.used)? = word;
        self.used += 1;
        Some(())
    }

    /// `None` for a request that is too long to cache. The lengths come first, so that no key is a
    /// prefix of another.
    #[inline(always)]
    fn fill(&mut self, request: &Request) -> Option<&[u64]> {
        let (hints, namespace) = (&request.hints, Namespace::current());
        self.add(request.node.map_or(&[], CStr::to_bytes_with_nul))?;
        self.add(request.service.map_or(&[], CStr::to_bytes_with_nul))?;
        self.add(SockAddr::significant(hints.source))?;
        self.add(SockAddr::significant(hints.destination))?;
        self.add(hints.route)?;
        self.add(if namespace == Namespace::default() { &[] } else { namespace.0.as_bytes() })?;
        let flags = hints.flags & (flag::PASSIVE | flag::NUMERIC_HOST | flag::FAMILY);
        let shape = [hints.given, hints.source.is_empty(), hints.destination.is_empty()];
        let shape = shape.into_iter().fold(flags as u64, |bits, bit| bits << 1 | u64::from(bit));
        self.words[0] = self.lengths << 16 | shape << 8 | u64::from(u8::try_from(hints.family).ok()?);
        self.words[1] = u64::from(hints.qp_type as u32) << 32 | u64::from(hints.port_space.0);
        self.words.get(..2 + self.used)
    }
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
            assert!(keys.insert(Key::default().fill(&request).unwrap().to_vec()), "{node:?} {service:?}");
        }
    }
}
