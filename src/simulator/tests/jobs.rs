//! Job starts under a busy SA, and the rules that only large fabrics or long times show.

use std::time::Duration;

use engine::RouteError;
use engine::upkeep::QUERY_COST;
use simulator::grid::Cell;
use simulator::job::{Job, JobReport};
use simulator::start::{CROWD_HOSTS, Start};
use simulator::{Contender, Guard, Incident, KernelKind, Rank, SaTraits, Setup, World, week};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

fn world(contender: Contender, sa: SaTraits) -> World {
    World::new(Setup { seed: 1, nodes: 256, hosts: 1, contender, sa, kernel: KernelKind::Unlimited })
}

fn start(contender: Contender, sa: SaTraits, job: Job) -> JobReport {
    job.run(&mut world(contender, sa))
}

fn route(world: &mut World, peer: usize) -> Result<wire::PathRecord, RouteError> {
    world.after(Duration::ZERO, Incident::Route { rank: Rank(0, 0), peer, timeout: 2 * SECOND });
    world.run_for(5 * SECOND);
    world.ids.last().unwrap().events[0].1
}

#[test]
fn stock_floods_a_busy_sa_and_fails() {
    let report = start(Contender::Stock, SaTraits::at_rate(50.0), Job::LAB);
    assert!(report.resolved < 200 && report.queries > 15_000, "{report:?}");
}

#[test]
fn any_rate_latency_and_timeout_at_which_the_sa_can_answer_in_time() {
    for (rate, latency, timeout) in [5.0, 50.0, 700.0, 50_000.0].into_iter().flat_map(|rate| {
        [0, 30, 300]
            .into_iter()
            .flat_map(move |latency| [100, 500, 2000, 30_000].map(|timeout| (rate, latency * MS, timeout * MS)))
    }) {
        let limit = Duration::from_secs_f64(200.0 / rate);
        for (contender, guard) in [(Contender::Library, Guard::None), (Contender::Service, Guard::TablesAndTopology)] {
            if limit / 200 + latency < timeout * 3 / 4 {
                let sa = SaTraits { latency, guard, ..SaTraits::at_rate(rate) };
                let report = start(contender, sa, Job { timeout, ..Job::LAB });
                // Replies that slow may mean a queue, which the window must not add to.
                let is_quick =
                    limit / 200 + latency >= timeout / 4 || report.took < limit.mul_f64(1.15) + 16 * latency + SECOND;
                assert!(
                    report.timed_out == 0 && report.queries <= 230 && is_quick,
                    "{contender:?} {sa:?} {timeout:?}: {report:?}"
                );
            }
        }
    }
}

#[test]
fn a_silent_sa_fails_every_id_in_time_for_a_few_queries() {
    for contender in [Contender::Library, Contender::Service] {
        let report = start(contender, SaTraits { loss: 1.0, ..SaTraits::IDLE }, Job { peers: 30, ..Job::LAB });
        assert!(report.timed_out == 240 && report.queries <= 20 && report.took <= 2400 * MS, "{report:?}");
    }
}

#[test]
fn forty_thousand_hosts_start_on_one_query_for_each_path() {
    let sa = SaTraits { crowd: 10_000.0, ..SaTraits::IDLE };
    let mut world = World::new(Setup {
        seed: 1,
        nodes: 40_000,
        hosts: 4,
        contender: Contender::Library,
        sa,
        kernel: KernelKind::Unlimited,
    });
    let report = Job { hosts: 4, processes: 2, peers: 50, ..Job::LAB }.run(&mut world);
    assert!(report.timed_out == 0 && report.queries <= 4 * 53, "{report:?}");
}

#[test]
fn and_lose_no_route_if_they_start_apart() {
    for spread in [3, 30, 100].map(|seconds| seconds * SECOND) {
        let job = Job { hosts: CROWD_HOSTS, processes: 1, spread, ..Job::LAB };
        let report = Start::Plain(Contender::Library).in_crowd(40_000, job);
        assert_eq!(report.resolved, CROWD_HOSTS * job.peers, "{spread:?}: {report:?}");
    }
}

#[test]
fn a_confirmed_path_stands_in_for_a_silent_sa_until_its_grace_ends() {
    let mut world = world(Contender::Library, SaTraits::IDLE);
    let paths = [9, 10].map(|peer| route(&mut world, peer));
    [Incident::SaIsUp(false), Incident::MovePeer(10)].into_iter().for_each(|incident| world.after(MS, incident));
    world.run_for(500 * SECOND);
    assert_eq!([9, 10].map(|peer| route(&mut world, peer)), [paths[0], Err(RouteError::Silent)]);
    world.run_for(100 * SECOND);
    assert_eq!(route(&mut world, 9), Err(RouteError::Silent));
}

/// On a fabric whose tables are fetched hours apart.
fn served_an_hour_after_a_fetch(change: impl FnOnce(&mut World)) -> [bool; 2] {
    let mut world = World::new(Setup {
        seed: 1,
        nodes: 10_000,
        hosts: 1,
        contender: Contender::Service,
        sa: SaTraits::IDLE,
        kernel: KernelKind::Unlimited,
    });
    change(&mut world);
    while world.sa.tables == 0 {
        world.run_for(60 * SECOND);
    }
    world.run_for(3600 * SECOND);
    [8, 9].map(|peer| world.is_served(0, peer))
}

#[test]
fn only_paths_with_the_one_sl_and_the_best_rate_last() {
    assert_eq!(served_an_hour_after_a_fetch(|_| ()), [true, true]);
    assert_eq!(served_an_hour_after_a_fetch(|world| world.fabric.nodes[9].rate = 7), [true, false]);
    assert_eq!(served_an_hour_after_a_fetch(|world| world.fabric.nodes[9].sl = 1), [false, false]);
}

#[test]
fn a_change_with_no_event_ends_the_table_within_service_ttl() {
    let changes: [fn(&mut World); 2] = [|world| world.fabric.generation += 1, |world| world.fabric.qos_is_on = true];
    for change in changes {
        let mut world = world(Contender::Service, SaTraits::IDLE);
        world.run_for(60 * SECOND);
        change(&mut world);
        world.run_for(300 * SECOND);
        let (requests, path) = (world.sa.path_queries, route(&mut world, 9).unwrap());
        assert_eq!(path.flow_label(), world.fabric.generation);
        assert_eq!(world.sa.path_queries > requests, world.fabric.qos_is_on);
    }
}

#[test]
fn tables_stay_full_through_a_week_within_the_sas_budget() {
    for nodes in [10_000, 40_000] {
        let report = week::run(nodes, 1, 1);
        assert!(report.full >= 0.99 && report.sa_share <= 0.05 && report.subscriptions == 0, "{report:?}");
    }
}

#[test]
fn a_busy_sa_gives_a_job_its_routes_for_one_query_a_peer() {
    for kernel in [KernelKind::Unlimited, KernelKind::Capped] {
        let cell = Cell { rate: 50.0, processes: 8, kernel, ..Cell::IDLE };
        let report = cell.run(Contender::Library, 1);
        assert!(report.resolved == 1600 && report.queries <= 210 && report.took <= 4600 * MS, "{report:?}");
    }
}

#[test]
fn a_lone_route_does_not_wait_behind_another_processs_job() {
    for contender in [Contender::Library, Contender::Service] {
        let sa = SaTraits { guard: Guard::TablesAndTopology, ..SaTraits::at_rate(50.0) };
        let mut world = world(contender, sa);
        world.run_for(60 * SECOND);
        for peer in 10..200 {
            world.after(Duration::ZERO, Incident::Route { rank: Rank(0, 1), peer, timeout: 2 * SECOND });
        }
        world.run_for(SECOND);
        assert!(route(&mut world, 9).is_ok());
        let lone = world.ids.last().unwrap();
        assert!(lone.events[0].0 - lone.asked < 300 * MS, "{contender:?}: {lone:?}");
    }
}

#[test]
fn processes_that_come_and_go_do_not_put_off_a_silent_sas_error() {
    let sa = SaTraits { loss: 1.0, ..SaTraits::IDLE };
    let mut world = world(Contender::Library, sa);
    for process in 1..50 {
        let (rank, born) = (Rank(0, process), (process - 1) as u32 * 100 * MS);
        world.after(born, Incident::Route { rank, peer: 10 + process, timeout: 2 * SECOND });
        world.after(born + 90 * MS, Incident::Kill(rank));
    }
    world.run_for(50 * MS);
    world.after(Duration::ZERO, Incident::Route { rank: Rank(0, 0), peer: 9, timeout: 2 * SECOND });
    world.run_for(2400 * MS);
    assert!(matches!(world.ids[1].events[..], [(_, Err(RouteError::Silent))]), "{:?}", world.ids[1]);
}

#[test]
fn the_library_alone_starts_a_cold_job_at_any_rate_that_ipoib_can_bear() {
    let cold = |rate, timeout| {
        Start::Plain(Contender::Library).in_lab(SaTraits::at_rate(rate), Job { is_cold: true, timeout, ..Job::LAB })
    };
    let report = cold(50.0, 2 * SECOND);
    assert!(report.resolved == 1600 && report.queries <= 480 && report.took <= 10 * SECOND, "{report:?}");
    for (rate, timeout) in [(5.0, 2 * SECOND), (25.0, 500 * MS), (700.0, 100 * MS)] {
        assert_eq!(cold(rate, timeout).resolved, 1600, "{rate}");
    }
}

#[test]
fn and_on_ten_thousand_hosts_within_half_again_the_sas_limit_even_if_they_start_apart() {
    let apart =
        [(10_000, 100), (10_000, 1000), (10_000, 3000), (10_000, 10_000), (10_000, 30_000), (5000, 3000), (2500, 0)];
    let apart = apart.map(|(nodes, ms)| (nodes, ms * MS));
    for (nodes, spread) in [(1000, Duration::ZERO), (10_000, Duration::ZERO)].into_iter().chain(apart) {
        let job = Job { hosts: CROWD_HOSTS, processes: 1, is_cold: true, spread, ..Job::LAB };
        let (report, limit) = (Start::Plain(Contender::Library).in_crowd(nodes, job), QUERY_COST * 400 * nodes as u32);
        assert!(report.timed_out == 0 && report.took <= limit.mul_f64(1.5), "{nodes}, {spread:?}: {report:?}");
    }
}

#[test]
fn a_moments_stall_of_the_sa_does_not_slow_the_rest_of_a_cold_job() {
    let stalls = [(50.0, 130, 11_000), (700.0, 200, 1500), (700.0, 600, 2500), (3000.0, 900, 2000)];
    for (rate, stall, allowed) in stalls.map(|(rate, stall, allowed)| (rate, stall * MS, allowed * MS)) {
        for at in [0, 10, 15, 30, 50, 150, 300].map(|ms| ms * MS) {
            let mut world = world(Contender::Library, SaTraits::at_rate(rate));
            world.after(at, Incident::SaStalls(stall));
            let report = Job { is_cold: true, ..Job::LAB }.run(&mut world);
            assert!(report.resolved == 1600 && report.took <= allowed, "{rate} a second, at {at:?}: {report:?}");
        }
    }
}

#[test]
fn a_lone_host_does_not_hold_back_for_an_sa_whose_time_varies_for_other_reasons() {
    let sa = SaTraits { latency: 300 * MS, jitter: 0.25, ..SaTraits::IDLE };
    let report = start(Contender::Library, sa, Job { processes: 1, is_cold: true, ..Job::LAB });
    assert!(report.resolved == 200 && report.took <= 15 * sa.latency, "{report:?}");
}

#[test]
fn forty_thousand_hosts_boot_and_start_from_a_map_within_five_seconds() {
    let report = Start::FromMap.in_crowd(40_000, Job { hosts: 8, is_cold: true, ..Job::LAB });
    assert!(report.resolved == 8 * 1600 && report.took <= 5 * SECOND, "{report:?}");
    assert!(week::share_with_reboots(40_000, 1) <= 0.05);
}

#[test]
fn a_job_goes_by_an_old_table_without_waiting_for_a_busy_sa() {
    let report = Start::WithFullTable.in_crowd(40_000, Job { hosts: 2, ..Job::LAB });
    assert!(report.resolved == 2 * 1600 && report.took <= 100 * MS, "{report:?}");
}

#[test]
fn qos_that_comes_on_is_followed_within_two_ttl_on_two_thousand_nodes() {
    let setup = Setup {
        seed: 1,
        nodes: 2000,
        hosts: 1,
        contender: Contender::Service,
        sa: SaTraits::IDLE,
        kernel: KernelKind::Unlimited,
    };
    for after in [600, 650, 700] {
        let mut world = World::new(setup);
        world.run_for(after * SECOND);
        assert!(world.is_served(0, 9));
        world.fabric.qos_is_on = true;
        world.run_for(20 * SECOND);
        assert!(!world.is_served(0, 9));
    }
}
