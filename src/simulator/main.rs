//! Prints the simulated figures of docs/performance.md, as samples for `benches/report.awk`.

use std::time::Duration;

use simulator::job::Job;
use simulator::{Contender, SaTraits, Setup, World, week};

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
    while contender == Contender::Service && !(0..job.hosts).all(|host| world.is_served(host, setup.nodes - 1)) {
        world.run_for(Duration::from_secs(600));
    }
    world.sa.traits = setup.sa;
    let report = job.run(&mut world);
    println!("{row}_resolved {name} {}", report.resolved);
    println!("{row}_queries {name} {}", report.queries);
    println!("{row}_seconds {name} {}", report.took.as_secs_f64());
}

fn main() {
    let lab = Setup { seed: 1, nodes: 256, hosts: 1, contender: Contender::Stock, sa: SaTraits::at_rate(50.0) };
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
