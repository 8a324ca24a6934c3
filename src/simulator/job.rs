//! A job's start: every process on a host asks at once for routes to the same number of peers.

use std::time::Duration;

use engine::RouteError;
use fastrand::Rng;
use tables::hash;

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
    /// Each host starts at a random moment within this time.
    pub spread: Duration,
}

/// For all hosts together.
#[derive(Clone, Copy, Debug, Default)]
pub struct JobReport {
    pub resolved: usize,
    /// Ids that met the SA's silence. The rest were for peers that are down.
    pub timed_out: usize,
    pub queries: u64,
    /// To the last event.
    pub took: Duration,
    /// The longest that one id waited.
    pub longest: Duration,
}

impl JobReport {
    pub fn plus(self, other: Self) -> Self {
        Self {
            resolved: self.resolved + other.resolved,
            timed_out: self.timed_out + other.timed_out,
            queries: self.queries + other.queries,
            took: self.took + other.took,
            longest: self.longest + other.longest,
        }
    }
}

impl Job {
    /// The job by which the lab's tests judge a busy SA.
    pub const LAB: Self = Self {
        hosts: 1,
        processes: 8,
        peers: 200,
        timeout: Duration::from_secs(2),
        is_cold: false,
        spread: Duration::ZERO,
    };

    pub fn run(self, world: &mut World) -> JobReport {
        let (began, requests, first_id) = (world.elapsed(), world.sa.requests, world.ids.len());
        let (nodes, speed) = (world.fabric.nodes.len(), world.speed);
        let set_up =
            if world.has_library() { speed.shared_among(self.processes, speed.set_up) } else { Duration::ZERO };
        // In a cold job, the process that gets a CPU first asks for the neighbours of all.
        let gap = if self.is_cold { speed.id } else { speed.shared_among(self.processes, speed.id) };
        if self.is_cold {
            world.forget_neighbours(nodes - self.peers..nodes);
        }
        let starts: Vec<_> = (0..self.hosts).map(|host| set_up + self.start_of(host)).collect();
        for (host, nth) in (0..self.hosts).flat_map(|host| (0..self.peers).map(move |nth| (host, nth))) {
            for process in 0..self.processes {
                let route = Incident::Route { rank: Rank(host, process), peer: nodes - 1 - nth, timeout: self.timeout };
                world.after(starts[host] + gap * nth as u32, route);
            }
        }
        world.run_for(set_up + self.spread + gap * self.peers as u32);
        while world.unanswered != 0 {
            world.run_for(STEP);
        }
        let mut report = JobReport { queries: world.sa.requests - requests, ..JobReport::default() };
        for id in &world.ids[first_id..] {
            let (at, result) = id.events[0];
            report.resolved += usize::from(result.is_ok());
            report.timed_out += usize::from(result == Err(RouteError::Silent));
            (report.took, report.longest) = (report.took.max(at - began), report.longest.max(at - id.asked));
        }
        report
    }

    fn start_of(self, host: usize) -> Duration {
        self.spread.mul_f64(Rng::with_seed(hash(&[host as u64, self.hosts as u64])).f64())
    }
}
