//! How hosts stand when a job starts, in the lab's world or in a large fabric's.

use std::time::Duration;

use crate::fabric::Fabric;
use crate::job::{Job, JobReport};
use crate::sa::is_lost;
use crate::{Contender, Guard, HostSpeed, KernelKind, SaTraits, Setup, World};

/// How many hosts of a large fabric are simulated. With fewer, each query stands for so many that the SA's queue
/// is longer than it would be.
pub const CROWD_HOSTS: usize = 32;
/// With 200 peers, that makes a lab of 256 nodes.
pub const FIRST_PEER_IN_LAB: usize = 56;
const SEED: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// With no service.
    Plain(Contender),
    /// The SA drops the service's queries for tables.
    WithNoTable,
    WithFullTable,
    /// Every host has just booted, and its service has the site's map.
    FromMap,
}

impl Start {
    pub fn in_lab(self, sa: SaTraits, job: Job) -> JobReport {
        let mut world = self.world(FIRST_PEER_IN_LAB + job.peers, job.hosts, sa);
        (world.speed, world.peers_are_alike) = (HostSpeed::LAB, false);
        job.run(&mut world)
    }

    /// The job starts on all of so many nodes.
    pub fn in_crowd(self, nodes: usize, job: Job) -> JobReport {
        let crowd = nodes as f64 / job.hosts as f64;
        let mut world = self.world(nodes, job.hosts, SaTraits { crowd, ..SaTraits::IDLE });
        world.crowd = crowd;
        job.run(&mut world)
    }

    fn world(self, nodes: usize, hosts: usize, sa: SaTraits) -> World {
        let contender = if let Self::Plain(contender) = self { contender } else { Contender::Service };
        let guard = if self == Self::WithNoTable { Guard::TablesAndTopology } else { Guard::None };
        let idle = SaTraits { guard, ..SaTraits::IDLE };
        let mut world =
            World::new(Setup { seed: SEED, nodes, hosts, contender, sa: idle, kernel: KernelKind::Unlimited });
        match self {
            Self::Plain(_) | Self::FromMap => {}
            Self::WithNoTable => world.run_for(Duration::from_secs(60)),
            Self::WithFullTable => {
                while !(0..hosts).all(|host| world.is_served(host, nodes - 1)) {
                    world.run_for(Duration::from_secs(10));
                }
            }
        }
        world.sa.set_traits(SaTraits { guard, ..sa });
        if self == Self::FromMap {
            world.reboot(&world.fabric.map());
        }
        world
    }
}

/// Which of the first 32 queries for the path from one node to another are lost, from the lowest bit up.
pub fn losses(nodes: [usize; 2], loss: f64) -> u32 {
    (0..u32::BITS).map(|bit| u32::from(is_lost(SEED, nodes.map(Fabric::gid), u64::from(bit) + 1, loss)) << bit).sum()
}
