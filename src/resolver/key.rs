//! A request as a table key. The first word has each part's length, so no key is a prefix of another.
//!
//! Keys are built from whole words, since reading one that was stored in pieces stalls the CPU.

use std::ffi::CStr;

use zerocopy::IntoBytes;

use crate::namespace::Namespace;
use crate::{Request, flag};
use wire::SockAddr;

pub const WORDS: usize = 15;

/// `None` unless the request is for a peer with a short name and service, from any source.
#[inline(always)]
pub fn plain(request: &Request) -> Option<[u64; 7]> {
    let (node, service) = parts(request);
    let is_plain = node.len() <= 32
        && service.len() <= 8
        && request.hints.source.is_empty()
        && !request.has(flag::PASSIVE)
        && Namespace::current() == Namespace::default();
    if !is_plain {
        return None;
    }
    let [shape, kind] = head(request, node, service);
    // Words from both ends, which overlap unless the name fills them.
    let (second, third) =
        if node.len() > 16 { (first_word(&node[8..]), first_word(&node[node.len() - 16..])) } else { (0, 0) };
    Some([shape, kind, first_word(node), last_word(node), last_word(service), second, third])
}

/// `None` for a request that is too long to cache.
#[inline(always)]
pub fn any<'a>(request: &Request, words: &'a mut [u64; WORDS]) -> Option<&'a [u64]> {
    if let Some(plain) = plain(request) {
        words[..plain.len()].copy_from_slice(&plain);
        return Some(&words[..plain.len()]);
    }
    let (node, service) = parts(request);
    [words[0], words[1]] = head(request, node, service);
    let mut end = append(words, 2, node)?;
    end = append(words, end, service)?;
    if !request.hints.source.is_empty() {
        let source = SockAddr::significant(request.hints.source);
        end = append(words, end, source)?;
        words[0] |= (source.len() as u64 + 1) << 24;
    }
    let namespace = Namespace::current();
    if namespace != Namespace::default() {
        end = append(words, end, namespace.0.as_bytes())?;
        words[0] |= 1 << 6;
    }
    Some(&words[..end])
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
fn head(request: &Request, node: &[u8], service: &[u8]) -> [u64; 2] {
    let hints = &request.hints;
    let flags = (hints.flags & (flag::PASSIVE | flag::NUMERIC_HOST | flag::FAMILY)) as u32;
    let form = u32::from(hints.given) << 4 | u32::from(request.is_hints_only()) << 5;
    let lengths = (node.len() << 8 | service.len() << 16) as u32;
    [pair(flags | form | lengths, hints.family as u32), pair(hints.qp_type as u32, hints.port_space.0)]
}

#[inline(always)]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// Returns where the part ends.
#[inline(always)]
fn append(words: &mut [u64; WORDS], at: usize, part: &[u8]) -> Option<usize> {
    let end = at + part.len().div_ceil(8);
    if let Some((last, others)) = words.get_mut(at..end)?.split_last_mut() {
        others.iter_mut().zip(part.as_chunks().0).for_each(|(word, &bytes)| *word = u64::from_ne_bytes(bytes));
        *last = last_word(part);
    }
    Some(end)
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
    use crate::Hints;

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
            assert!(keys.insert(any(&request, &mut [0; WORDS]).unwrap().to_vec()), "{node:?} {service:?}");
        }
    }
}
