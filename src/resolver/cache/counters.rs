//! Counters with a set for each CPU, so that processes on different CPUs share no cache line.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use drivers::sys::thread::cpu;

const SETS: usize = 512;
/// Two cache lines, since CPUs fetch them in pairs.
const SET_WORDS: usize = 16;
pub const WORDS: usize = SETS * SET_WORDS;
pub const BYTES: usize = WORDS * size_of::<u64>();

macro_rules! counters {
    ($($counter:ident $name:literal $meaning:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $(#[doc = $meaning] $counter,)*
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$counter,)*];

            pub fn name(self) -> &'static str {
                [$($name,)*][self as usize]
            }

            pub fn meaning(self) -> &'static str {
                [$($meaning,)*][self as usize]
            }
        }
    };
}

counters! {
    AddrinfoHits "addrinfo_hits" "rdma_getaddrinfo calls answered from the cache",
    AddrinfoMisses "addrinfo_misses" "rdma_getaddrinfo calls that needed a lookup",
    RouteHits "route_hits" "Routes answered from the cache",
    RouteMisses "route_misses" "Routes that were not in the cache",
    Coalesced "coalesced" "Missed routes that shared another's query",
    SaQueries "sa_queries" "Queries for one path sent towards the SA",
    BulkQueries "bulk_queries" "Queries for a whole table of paths",
    WaitsExpired "waits_expired" "Calls that returned without a route after route_wait",
    Invalidations "invalidations" "Events that ended cached entries early",
}

#[derive(Clone, Copy)]
pub struct Counters<'a>(&'a [AtomicU64]);

impl<'a> Counters<'a> {
    #[inline]
    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self(&words[..WORDS])
    }

    #[inline]
    pub fn add(self, counter: Counter, amount: u64) {
        self.0[cpu() % SETS * SET_WORDS + counter as usize].fetch_add(amount, Relaxed);
    }

    pub fn total(self, counter: Counter) -> u64 {
        self.0.chunks(SET_WORDS).fold(0, |sum, set| sum.wrapping_add(set[counter as usize].load(Relaxed)))
    }
}
