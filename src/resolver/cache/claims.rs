//! Who is asking the SA for a key just now, so that everyone else can wait for that answer.
//!
//! A claim is advice with a deadline. Losing or ignoring one costs a query, never a wrong answer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use wire::Moment;

/// How long an asker has before another takes over. It may have been killed or stopped, or may not
/// be fetching its events.
const LEASE: Duration = Duration::from_millis(750);
const PROBES: usize = 8;
const DEADLINE_BITS: u32 = 40;

/// The right to ask. It lapses by itself if it is never released.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    position: usize,
    /// A tag from the key's hash above a deadline in milliseconds.
    word: u64,
}

#[derive(Clone, Copy)]
pub struct Claims<'a>(pub &'a [AtomicU64]);

impl Claims<'_> {
    /// `None` while someone else holds the key.
    pub fn take(self, hash: u64, now: Moment) -> Option<Claim> {
        let word = leased(hash, now);
        for _ in 0..PROBES {
            let mut room = None;
            for (position, held) in self.probe(hash) {
                if !is_live(held, now) {
                    room = room.or(Some((position, held)));
                } else if same_tag(held, hash) {
                    return None;
                }
            }
            let Some((position, held)) = room else { break };
            if self.0[position].compare_exchange(held, word, Acquire, Acquire).is_ok() {
                return Some(Claim { position, word });
            }
        }
        // With no room to say so, ask all the same.
        Some(Claim { position: 0, word: 0 })
    }

    pub fn is_taken(self, hash: u64, now: Moment) -> bool {
        self.probe(hash).any(|(_, held)| is_live(held, now) && same_tag(held, hash))
    }

    /// Starts the lease again, unless someone has taken over.
    pub fn renew(self, claim: &mut Claim, now: Moment) {
        let word = leased(claim.word, now);
        if claim.word != 0 && self.0[claim.position].compare_exchange(claim.word, word, Acquire, Acquire).is_ok() {
            claim.word = word;
        }
    }

    /// Call after storing the answer, so that whoever takes the key next finds it.
    pub fn release(self, claim: Claim) {
        let _ = self.0[claim.position].compare_exchange(claim.word, 0, Release, Acquire);
    }

    fn probe(self, hash: u64) -> impl Iterator<Item = (usize, u64)> {
        let positions = (0..PROBES).map(move |step| (hash as usize).wrapping_add(step) % self.0.len());
        positions.map(move |position| (position, self.0[position].load(Acquire)))
    }
}

fn leased(tag: u64, now: Moment) -> u64 {
    tag >> DEADLINE_BITS << DEADLINE_BITS | milliseconds(now + LEASE)
}

fn milliseconds(moment: Moment) -> u64 {
    moment.0 / 1_000_000 % (1 << DEADLINE_BITS)
}

fn same_tag(word: u64, hash: u64) -> bool {
    (word ^ hash) >> DEADLINE_BITS == 0
}

/// A deadline much further off than a lease is garbage.
fn is_live(word: u64, now: Moment) -> bool {
    (milliseconds(now)..milliseconds(now + 4 * LEASE)).contains(&(word % (1 << DEADLINE_BITS)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_asker_at_a_time_until_release_or_lapse() {
        let words: Vec<_> = (0..16).map(|_| AtomicU64::new(u64::MAX)).collect();
        let (claims, now, key, neighbour) = (Claims(&words), Moment(5_000_000_000), 7 << 50, 9 << 50);

        let first = claims.take(key, now).unwrap();
        assert!(claims.take(key, now).is_none());
        assert!(claims.take(neighbour, now).is_some());

        let later = now + 2 * LEASE;
        let mut second = claims.take(key, later).unwrap();
        claims.release(first);
        claims.renew(&mut second, later + LEASE);
        assert!(claims.is_taken(key, later + 2 * LEASE));
        claims.release(second);
        assert!(!claims.is_taken(key, later));
    }
}
