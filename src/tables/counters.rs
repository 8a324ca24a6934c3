//! What has happened, counted for a process, a user or the service.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub const WORDS: usize = 32;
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
    ServiceTableHits "service_table_hits" "Route hits that came from the service's table",
    Probes "probes" "Probes that asked a peer to confirm its path",
    ProbesUnanswered "probes_unanswered" "Probes that met silence, so that the SA was asked",
    ProbesCaught "probes_caught" "Paths that a probe doubted and the SA then changed or refused",
    GraceRoutes "grace_routes" "Routes given past their ttl because the SA was silent or behind",
    PathsRefused "paths_refused" "Paths that made no sense as we read them, and were left to librdmacm",
    NeighbourMisses "neighbour_misses" "Addresses that took a turn at ARP, since the kernel did not know their neighbour",
    MapArpRequests "map_arp_requests" "ARP requests that went to the one port that the map names",
    MapWrongGuesses "map_wrong_guesses" "Paths and addresses that turned out not to be as the map has them",
    Rechecks "rechecks" "Old paths that were asked for again because a connection needed them",
    IpoibStalePaths "ipoib_stale_paths" "Paths that IPoIB still has from us, and that have since proved wrong",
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
        self.0[counter as usize].fetch_add(amount, Relaxed);
    }

    pub fn total(self, counter: Counter) -> u64 {
        self.0[counter as usize].load(Relaxed)
    }
}
