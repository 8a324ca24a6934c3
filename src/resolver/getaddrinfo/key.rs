//! A request as a table key. The first word has each part's length, so no key is a prefix of another.
//!
//! Keys are built from whole words, since reading one that was stored in pieces stalls the CPU.

use std::ffi::CStr;

use wire::SockAddr;

use super::request::Request;
use crate::caches::Namespace;

pub const WORDS: usize = HEAD + MOST_REST;
/// All of a request for a short name from any source. Its size is fixed, so it takes no loop.
const HEAD: usize = 6;
const MOST_REST: usize = 11;

/// Calls `take` with the key's two parts. `None` for a request that is too long to cache.
#[inline(always)]
pub fn with<T>(request: &Request, take: impl FnOnce(&[u64; HEAD], &[u64]) -> Option<T>) -> Option<T> {
    let ((node, service), hints, namespace) = (parts(request), &request.hints, Namespace::current());
    let form = usize::from(hints.given) | usize::from(request.is_hints_only()) << 1;
    let mut lengths = form | node.len() << 8 | service.len() << 16 | hints.destination.len().min(1 << 16) << 24;
    let (mut room, mut rest): (_, &[u64]) = (None, &[]);
    if node.len() > 16 || service.len() > 8 || !hints.source.is_empty() || namespace != Namespace::default() {
        let (room, mut end) = (room.insert([0; MOST_REST]), 0);
        // The head has the first and last words of the node, and the last of the service.
        end = append(room, end, node.get(8..node.len().saturating_sub(1)).unwrap_or_default())?;
        end = append(room, end, &service[..service.len().saturating_sub(1)])?;
        if !hints.source.is_empty() {
            let source = SockAddr::significant(hints.source);
            lengths |= hints.source.len().min(1 << 16) << 44;
            end = append(room, end, &source[..source.len().saturating_sub(1)])?;
            (*room.get_mut(end)?, end) = (last_word(source), end + 1);
        }
        if namespace != Namespace::default() {
            (*room.get_mut(end)?, end, lengths) = (namespace.0, end + 1, lengths | 4);
        }
        rest = room.get(..end)?;
    }
    let (flags, kind) = (pair(hints.flags as u32, hints.family as u32), pair(hints.qp_type as u32, hints.port_space.0));
    take(&[lengths as u64, flags, kind, last_word(service), first_word(node), last_word(node)], rest)
}

/// The node and the service, or the hints that stand for them.
#[inline(always)]
fn parts<'a>(request: &Request<'a>) -> (&'a [u8], &'a [u8]) {
    if request.is_hints_only() {
        return (SockAddr::significant(request.hints.destination), request.hints.route);
    }
    let text = |text: Option<&'a CStr>| text.map_or(&[][..], CStr::to_bytes_with_nul);
    (text(request.node), text(request.service))
}

#[inline(always)]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// Adds a part's whole words. Returns where they end.
#[inline(always)]
fn append(words: &mut [u64; MOST_REST], mut at: usize, mut part: &[u8]) -> Option<usize> {
    while let Some((&bytes, rest)) = part.split_first_chunk() {
        (*words.get_mut(at)?, at, part) = (u64::from_ne_bytes(bytes), at + 1, rest);
    }
    Some(at)
}

#[inline(always)]
fn first_word(part: &[u8]) -> u64 {
    part.first_chunk().copied().map_or(0, u64::from_ne_bytes)
}

/// Holds each of the part's last eight bytes, and some twice if it has fewer.
#[inline(always)]
fn last_word(part: &[u8]) -> u64 {
    if let Some(&last) = part.last_chunk() {
        u64::from_ne_bytes(last)
    } else if let (Some(&first), Some(&last)) = (part.first_chunk(), part.last_chunk()) {
        pair(u32::from_ne_bytes(first), u32::from_ne_bytes(last))
    } else {
        part.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::ffi::CString;

    use super::*;
    use crate::getaddrinfo::Hints;

    #[test]
    fn every_byte_of_a_name_and_its_place_count() {
        let mut texts = vec![None, Some(CString::default())];
        for length in 1..36 {
            texts.extend(
                (0..=length)
                    .map(|odd| CString::new(Vec::from_iter((0..length).map(|n| b'a' + u8::from(n == odd)))).ok()),
            );
        }
        let mut keys = BTreeSet::new();
        for (node, service) in texts.iter().flat_map(|node| texts[..60].iter().map(move |service| (node, service))) {
            let request = Request { node: node.as_deref(), service: service.as_deref(), hints: Hints::default() };
            assert!(
                keys.insert(with(&request, |head, rest| Some([head, rest].concat())).unwrap()),
                "{node:?} {service:?}"
            );
        }
    }
}
