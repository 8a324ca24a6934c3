//! A week in the life of the services: 1% of nodes reboot each day, 1,000 of them do at once on the
//! sixth, and the SM fails over on the fifth. No job runs, so no demand helps to fill a table.

use std::time::Duration;

use fastrand::Rng;

use crate::job::Job;
use crate::{Contender, Incident, KernelKind, SaTraits, Setup, World};

const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(86_400);
const REBOOT: Duration = Duration::from_secs(300);
/// A table counts as full if it serves all but one in a hundred of the live peers that are drawn.
const DRAWN: usize = 100;

#[derive(Debug)]
pub struct WeekReport {
    /// For the last host.
    pub first_fill: Duration,
    /// The share of the time after its first fill in which a table was full, for the worst host.
    pub full: f64,
    /// The share of the SA's time that all nodes' services would take.
    pub sa_share: f64,
    pub subscriptions: u64,
}

pub fn run(nodes: usize, hosts: usize, seed: u64) -> WeekReport {
    let mut world = World::new(Setup {
        seed,
        nodes,
        hosts,
        contender: Contender::Service,
        sa: SaTraits::IDLE,
        kernel: KernelKind::Unlimited,
    });
    let mut random = Rng::with_seed(seed);
    let daily = (0..7 * nodes / 100).map(|_| (random.usize(hosts..nodes), DAY.mul_f64(7.0 * random.f64())));
    for (peer, at) in daily.chain((nodes.saturating_sub(1000).max(hosts)..nodes).map(|peer| (peer, 5 * DAY))) {
        world.after(at, Incident::PeerIsUp(peer, false));
        world.after(at + REBOOT, Incident::PeerIsUp(peer, true));
    }
    world.after(4 * DAY, Incident::SaIsUp(false));
    [Incident::SaIsUp(true), Incident::Failover]
        .into_iter()
        .for_each(|incident| world.after(4 * DAY + MINUTE, incident));

    let mut checks = vec![Vec::new(); hosts];
    while world.elapsed() < 7 * DAY {
        world.run_for(MINUTE);
        for (host, checks) in checks.iter_mut().enumerate() {
            let live = std::iter::repeat_with(|| random.usize(hosts..nodes))
                .take(DRAWN)
                .filter(|&peer| world.fabric.nodes[peer].is_up);
            checks.push(live.filter(|&peer| !world.is_served(host, peer)).nth(DRAWN / 100).is_none());
        }
    }
    let first_full = |checks: &Vec<bool>| checks.iter().take_while(|&&is_full| !is_full).count();
    let share = |checks: &Vec<bool>| {
        checks.iter().filter(|&&is_full| is_full).count() as f64 / (checks.len() - first_full(checks)).max(1) as f64
    };
    WeekReport {
        first_fill: MINUTE * (1 + checks.iter().map(first_full).max().unwrap_or(0) as u32),
        full: checks.iter().map(share).fold(1.0, f64::min),
        sa_share: world.sa.work.div_duration_f64(world.elapsed()) * nodes as f64 / hosts as f64,
        subscriptions: world.sa.subscriptions,
    }
}

/// The share of the SA in a week of jobs of six hours, between which every node reboots and starts from the map.
pub fn share_with_reboots(nodes: usize, seed: u64) -> f64 {
    let setup = Setup {
        seed,
        nodes,
        hosts: 1,
        contender: Contender::Service,
        sa: SaTraits::IDLE,
        kernel: KernelKind::Unlimited,
    };
    let mut world = World::new(setup);
    let map = world.fabric.map();
    while world.elapsed() < 7 * DAY {
        world.reboot(&map);
        Job { processes: 1, is_cold: true, ..Job::LAB }.run(&mut world);
        world.run_for(DAY / 4);
    }
    world.sa.work.div_duration_f64(world.elapsed()) * nodes as f64
}
