//! Prints the simulated figures of docs/performance.md, as samples for `benches/report.awk`.

use std::time::Duration;

use simulator::job::Job;
use simulator::{Contender, HostSpeed, KernelKind, SaTraits, Setup, World, grid, week};

const HOSTS: usize = 8;
const CONTENDERS: [(&str, Contender); 4] = [
    ("stock", Contender::Stock),
    ("ibacm", Contender::Ibacm),
    ("ours", Contender::Library),
    ("service", Contender::Service),
];

/// The service has had time to fill its table.
fn print_job(row: &str, (name, contender): (&str, Contender), setup: Setup, job: Job) {
    let mut world = World::new(Setup { contender, sa: SaTraits::IDLE, ..setup });
    // One host is the lab's. Several stand for a whole fabric.
    if job.hosts == 1 {
        (world.speed, world.peers_are_alike) = (HostSpeed::LAB, false);
    } else {
        world.crowd = setup.sa.crowd;
    }
    while contender == Contender::Service && !(0..job.hosts).all(|host| world.is_served(host, setup.nodes - 1)) {
        world.run_for(Duration::from_secs(600));
    }
    world.sa.set_traits(setup.sa);
    let report = job.run(&mut world);
    println!("{row}_resolved {name} {}", report.resolved / job.hosts);
    println!("{row}_queries {name} {}", report.queries / job.hosts as u64);
    println!("{row}_seconds {name} {}", report.took.as_secs_f64());
}

/// `simulate CELLS SEED` prints the cells of the grid that are worse than stock allows.
fn print_grid(cells: usize, seed: u64) {
    let worse: Vec<_> = grid::survey(cells, seed).into_iter().filter(|found| found.badness() > 1.0).collect();
    for found in &worse {
        println!("routes {:.2}, time {:.2}: {found:?}", found.lack_of_routes(), found.lateness());
    }
    println!("{} of {cells} cells are worse", worse.len());
}

fn main() {
    if let [cells, seed] = std::env::args().skip(1).flat_map(|word| word.parse()).collect::<Vec<u64>>()[..] {
        return print_grid(cells as usize, seed);
    }
    let lab = Setup {
        seed: 1,
        nodes: 256,
        hosts: 1,
        contender: Contender::Stock,
        sa: SaTraits::at_rate(50.0),
        kernel: KernelKind::Unlimited,
    };
    for contender in CONTENDERS {
        print_job("model_known", contender, lab, Job::LAB);
        print_job("model_cold", contender, lab, Job { is_cold: true, ..Job::LAB });
        print_job(
            "model_silent",
            contender,
            Setup { sa: SaTraits { loss: 1.0, ..lab.sa }, ..lab },
            Job { peers: 30, ..Job::LAB },
        );
    }
    for nodes in [1000, 10_000, 40_000] {
        let sa = SaTraits { crowd: nodes as f64 / HOSTS as f64, ..SaTraits::IDLE };
        for (contender, (kind, is_cold)) in
            CONTENDERS.into_iter().flat_map(|each| [("known", false), ("cold", true)].map(|kind| (each, kind)))
        {
            print_job(
                &format!("{kind}_{nodes}"),
                contender,
                Setup { nodes, hosts: HOSTS, sa, ..lab },
                Job { hosts: HOSTS, is_cold, ..Job::LAB },
            );
        }
        let report = week::run(nodes, HOSTS, 1);
        println!("week_{nodes} fill_hours {}", report.first_fill.as_secs_f64() / 3600.0);
        println!("week_{nodes} full_percent {}", 100.0 * report.full);
        println!("week_{nodes} sa_percent {}", 100.0 * report.sa_share);
        println!("week_{nodes} subscriptions {}", report.subscriptions);
    }
}
