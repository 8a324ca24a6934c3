//! The kernel's table of IPv4 neighbours, which must hold every peer of a job.

use std::fs;

use crate::fault::Fault;

const REMEDY: &str = "Raise net.ipv4.neigh.default.gc_thresh1, 2 and 3, as examples/sysctl.conf in the manual does.";

pub struct NeighbourTable {
    /// Permanent entries count against no limit.
    pub learned: u64,
    permanent: u64,
    /// Above the first, the kernel evicts entries that are five seconds old. At the second it makes none.
    limits: [u64; 2],
}

impl NeighbourTable {
    /// `None` outside the first network namespace, which alone shows the limits.
    pub fn read() -> Option<Self> {
        const PERMANENT: &str = "0x6";
        let limit =
            |n| fs::read_to_string(format!("/proc/sys/net/ipv4/neigh/default/gc_thresh{n}")).ok()?.trim().parse().ok();
        let statistics = fs::read_to_string("/proc/net/stat/arp_cache").ok()?;
        let entries = u64::from_str_radix(statistics.lines().nth(1)?.split_whitespace().next()?, 16).ok()?;
        let listed = fs::read_to_string("/proc/net/arp").ok()?;
        let permanent = listed.lines().filter(|line| line.split_whitespace().nth(2) == Some(PERMANENT)).count() as u64;
        Some(Self { learned: entries.saturating_sub(permanent), permanent, limits: [limit(2)?, limit(3)?] })
    }

    pub fn limit(&self) -> u64 {
        self.limits[1]
    }

    pub fn fault(&self) -> Option<Fault> {
        (self.learned >= self.limit())
            .then(|| Fault::new(format!("the neighbour table is full: gc_thresh3 is {}", self.limit()), REMEDY))
    }

    pub fn fault_with(&self, ports: u64) -> Option<Fault> {
        let [evicts, refuses] = self.limits;
        (ports.saturating_sub(self.permanent) > evicts.min(refuses)).then(|| {
            let cause =
                format!("gc_thresh2 and 3 are {evicts} and {refuses}, too small for a fabric of {ports} or more ports");
            Fault::new(cause, REMEDY)
        })
    }
}
