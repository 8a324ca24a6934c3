//! Prints the simulated figures of docs/performance.md, as samples for `benches/report.awk`.

use std::time::Duration;

use simulator::grid::{self, Cell};
use simulator::job::{Job, JobReport};
use simulator::start::{self, FIRST_PEER_IN_LAB, Start};
use simulator::{Contender, SaTraits, week};

const WEEK_HOSTS: usize = 8;
/// Not the one that the tests use.
const GRID_SEED: u64 = 100;
const CONTENDERS: [(&str, Start); 6] = [
    ("stock", Start::Plain(Contender::Stock)),
    ("ibacm", Start::Plain(Contender::Ibacm)),
    ("ours", Start::Plain(Contender::Library)),
    ("guarded", Start::WithNoTable),
    ("service", Start::WithFullTable),
    ("map", Start::FromMap),
];

fn print_job(row: &str, name: &str, hosts: usize, report: JobReport) {
    println!("{row}_resolved {name} {}", report.resolved / hosts);
    println!("{row}_queries {name} {}", report.queries / hosts as u64);
    println!("{row}_seconds {name} {}", report.took.as_secs_f64());
}

/// `simulate lab SEED` prints twenty cells for `benches/cells` to run, each with what the simulator makes of it. Last come
/// the losses that it met, for the lab's SA to repeat.
fn print_cells_for_lab(seed: u64) {
    for (cell, report) in grid::for_lab(20, seed) {
        let Cell { latency_ms, loss_percent, rate, timeout_ms, peers, processes, is_cold, .. } = cell;
        let (first, is_cold, ms) = (FIRST_PEER_IN_LAB, u8::from(is_cold), report.took.as_secs_f64() * 1000.0);
        print!(
            "{latency_ms} {loss_percent} {rate} {timeout_ms} {first} {peers} {processes} {is_cold} {} {ms:.0}",
            report.resolved
        );
        for node in [0].into_iter().chain(first..first + peers) {
            let [to, from] = [[0, node], [node, 0]].map(|nodes| start::losses(nodes, f64::from(loss_percent) / 100.0));
            print!(" {node},{to:x},{from:x}");
        }
        println!();
    }
}

/// `simulate CELLS SEED` prints the cells of the grid that are worse than stock allows.
fn print_grid(cells: usize, seed: u64) {
    let worse: Vec<_> =
        grid::survey(cells, seed, usize::MAX).into_iter().filter(|found| found.badness() > 1.0).collect();
    for found in &worse {
        println!("routes {:.2}, time {:.2}: {found:?}", found.lack_of_routes(), found.lateness());
    }
    println!("{} of {cells} cells are worse", worse.len());
}

fn print_figures() {
    let surveyed = grid::survey(1000, GRID_SEED, 2000);
    for (name, is_cold) in [("known", false), ("cold", true)] {
        let cells = surveyed.iter().filter(|found| found.cell.is_cold == is_cold);
        println!("grid_cells {name} {}", cells.clone().count());
        println!("grid_worse {name} {}", cells.filter(|found| found.badness() > 1.0).count());
    }
    for (name, start) in CONTENDERS {
        for (row, is_cold) in [("model_known", false), ("model_cold", true)] {
            print_job(row, name, 1, start.in_lab(SaTraits::at_rate(50.0), Job { is_cold, ..Job::LAB }));
        }
    }
    for (name, start) in [CONTENDERS[0], CONTENDERS[2]] {
        print_job(
            "model_silent",
            name,
            1,
            start.in_lab(SaTraits { loss: 1.0, ..SaTraits::IDLE }, Job { peers: 30, ..Job::LAB }),
        );
    }
    for nodes in [1000, 10_000, 40_000] {
        for (name, start) in CONTENDERS.into_iter().filter(|&(_, start)| start != Start::WithNoTable) {
            for (kind, is_cold) in [("known", false), ("cold", true)] {
                let job = Job { hosts: start::CROWD_HOSTS, is_cold, ..Job::LAB };
                print_job(&format!("{kind}_{nodes}"), name, job.hosts, start.in_crowd(nodes, job));
            }
        }
        let report = week::run(nodes, WEEK_HOSTS, 1);
        println!("week_{nodes} fill_hours {}", report.first_fill.as_secs_f64() / 3600.0);
        println!("week_{nodes} full_percent {}", 100.0 * report.full);
        println!("week_{nodes} sa_percent {}", 100.0 * report.sa_share);
        println!("week_{nodes} rebooting_percent {}", 100.0 * week::share_with_reboots(nodes, 1));
    }
}

/// The library alone, with a cold job whose hosts start within so many milliseconds of each other.
fn print_spread_starts() {
    for nodes in [1000, 5000, 10_000, 12_000, 14_000] {
        for spread in [0, 300, 3000] {
            let job =
                Job { hosts: start::CROWD_HOSTS, is_cold: true, spread: Duration::from_millis(spread), ..Job::LAB };
            let report = Start::Plain(Contender::Library).in_crowd(nodes, job);
            print_job(&format!("spread_{nodes}"), &spread.to_string(), job.hosts, report);
        }
    }
}

/// One process, under an SA whose replies take 300 ms, more or less by so many percent.
fn print_varying_sas() {
    for percent in [0, 10, 25, 50] {
        let sa = SaTraits { latency: Duration::from_millis(300), jitter: f64::from(percent) / 100.0, ..SaTraits::IDLE };
        for (name, start) in [CONTENDERS[0], CONTENDERS[2]] {
            for (kind, is_cold) in [("known", false), ("cold", true)] {
                let report = start.in_lab(sa, Job { processes: 1, is_cold, ..Job::LAB });
                print_job(&format!("{kind}_varying_{percent}"), name, 1, report);
            }
        }
    }
}

fn main() {
    match std::env::args().skip(1).map(|word| word.parse().ok()).collect::<Vec<Option<u64>>>()[..] {
        [Some(cells), Some(seed)] => print_grid(cells as usize, seed),
        [None, Some(seed)] => print_cells_for_lab(seed),
        _ => {
            print_figures();
            print_spread_starts();
            print_varying_sas();
        }
    }
}
