//! A job's start: every process on every host asks for routes to the same number of peers at once.

use std::time::Duration;

use crate::{Incident, Rank, World};

const STEP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Job {
    pub hosts: usize,
    pub processes: usize,
    pub peers: usize,
    pub timeout: Duration,
    /// Whether the hosts have yet to exchange addresses with their peers, for which IPoIB needs paths.
    pub is_cold: bool,
}

/// For one host.
#[derive(Debug)]
pub struct JobReport {
    pub resolved: usize,
    pub failed: usize,
    pub queries: u64,
    pub took: Duration,
}

impl Job {
    /// The job by which the lab's tests judge a busy SA.
    pub const LAB: Self = Self { hosts: 1, processes: 8, peers: 200, timeout: Duration::from_secs(2), is_cold: false };

    pub fn run(self, world: &mut World) -> JobReport {
        /// About what a route costs a process in the lab.
        const GAP: Duration = Duration::from_millis(1);
        let (began, requests, first_id) = (world.elapsed(), world.sa.requests, world.ids.len());
        for (host, nth) in (0..self.hosts).flat_map(|host| (0..self.peers).map(move |nth| (host, nth))) {
            let (peer, delay) = (world.fabric.nodes.len() - 1 - nth, GAP * nth as u32);
            if self.is_cold {
                world.after(delay, Incident::Arp { host, peer });
            }
            for process in 0..self.processes {
                world.after(delay, Incident::Route { rank: Rank(host, process), peer, timeout: self.timeout });
            }
        }
        world.run_for(GAP * self.peers as u32);
        while world.ids[first_id..].iter().any(|id| id.events.is_empty()) {
            world.run_for(STEP);
        }
        let events: Vec<_> = world.ids[first_id..].iter().map(|id| id.events[0]).collect();
        let resolved = events.iter().filter(|(_, result)| result.is_ok()).count();
        JobReport {
            resolved: resolved / self.hosts,
            failed: (events.len() - resolved).div_ceil(self.hosts),
            queries: (world.sa.requests - requests) / self.hosts as u64,
            took: events.iter().map(|&(at, _)| at - began).max().unwrap_or_default(),
        }
    }
}
