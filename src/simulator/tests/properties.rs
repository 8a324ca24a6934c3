//! What must hold while processes are killed, stopped and resumed, replies are lost, and the fabric changes.

use std::time::Duration;

use engine::upkeep::QUERY_COST;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use simulator::{Contender, Guard, IdLog, Incident, KernelKind, Rank, SaTraits, Setup, World};

const PROCESSES: usize = 4;
const PEERS: std::ops::Range<usize> = 1..13;
const SPAN_MS: u64 = 20_000;

fn incident() -> impl Strategy<Value = Incident> {
    let rank = || (0..PROCESSES).prop_map(|number| Rank(0, number));
    let timeout = prop::sample::select(vec![100, 500, 2000, 10_000]).prop_map(Duration::from_millis);
    prop_oneof![
        120 => (rank(), PEERS, timeout).prop_map(|(rank, peer, timeout)| Incident::Route { rank, peer, timeout }),
        1 => rank().prop_map(Incident::Kill),
        4 => rank().prop_map(Incident::Stop),
        8 => rank().prop_map(Incident::Resume),
        4 => Just(Incident::Reroute),
        1 => Just(Incident::Failover),
        6 => PEERS.prop_map(Incident::MovePeer),
        4 => (PEERS, any::<bool>()).prop_map(|(peer, is_up)| Incident::PeerIsUp(peer, is_up)),
        3 => prop::bool::weighted(0.7).prop_map(Incident::SaIsUp),
    ]
}

fn setup() -> impl Strategy<Value = Setup> {
    let sa = (
        prop::sample::select(vec![10.0, 50.0, 50_000.0]),
        0..400u64,
        prop::sample::select(vec![0.0, 0.2]),
        prop::sample::select(vec![Guard::None, Guard::TablesAndTopology]),
        prop::sample::select(vec![KernelKind::Unlimited, KernelKind::Capped]),
    );
    (any::<u64>(), prop::sample::select(vec![Contender::Library, Contender::Service]), sa).prop_map(
        |(seed, contender, (rate, latency, loss, guard, kernel))| {
            let latency = Duration::from_millis(latency.saturating_sub(200)) + SaTraits::IDLE.latency;
            Setup {
                seed,
                nodes: PEERS.end,
                hosts: 1,
                contender,
                kernel,
                sa: SaTraits { latency, loss, guard, ..SaTraits::at_rate(rate) },
            }
        },
    )
}

/// The fabric from each incident on: its generation, and where each peer is.
type History = Vec<(Duration, u32, Vec<Option<u16>>)>;

fn play(setup: Setup, mut script: Vec<(u64, Incident)>) -> (World, History) {
    let (mut world, mut history) = (World::new(setup), History::new());
    script.sort_by_key(|&(at, _)| at);
    script.insert(0, (0, Incident::SaIsUp(true)));
    script.extend((0..PROCESSES).map(|number| (SPAN_MS, Incident::Resume(Rank(0, number)))));
    for (nth, (at, incident)) in (1..).zip(script) {
        // No two things happen in the same nanosecond.
        world.run_for((Duration::from_millis(at) + Duration::from_micros(nth)).saturating_sub(world.elapsed()));
        world.after(Duration::ZERO, incident);
        world.run_for(Duration::ZERO);
        let places = world.fabric.nodes.iter().map(|node| node.is_up.then_some(node.lid));
        history.push((world.elapsed(), world.fabric.generation, places.collect()));
    }
    world.run_for(Duration::from_secs(40));
    (world, history)
}

fn states(history: &History, from: Duration, to: Duration) -> &[(Duration, u32, Vec<Option<u16>>)] {
    let at = |moment| history.partition_point(|&(since, ..)| since <= moment).max(1);
    &history[at(from) - 1..at(to)]
}

/// How often the kernel would resend if, of the ids that wait at any moment, only the most hurried did.
fn resends_of_one_id_at_a_time(ids: &[IdLog]) -> u64 {
    const STEP: Duration = Duration::from_millis(10);
    let resends_in = |step: u32| {
        let waits =
            |id: &&IdLog| id.events.first().is_some_and(|&(ended, _)| (id.asked..ended).contains(&(step * STEP)));
        ids.iter().filter(waits).map(|id| id.timeout).min().map_or(0.0, |timeout| STEP.div_duration_f64(timeout / 10))
    };
    (0..3000).map(resends_in).sum::<f64>() as u64
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 5000, ..Config::default() })]

    #[test]
    fn each_id_gets_one_true_event_and_the_sa_a_bounded_load(
        setup in setup(),
        script in prop::collection::vec((0..SPAN_MS, incident()), 1..300),
    ) {
        let (world, history) = play(setup, script);
        for id @ &IdLog { rank, peer, asked, .. } in &world.ids {
            prop_assert!(id.events.len() == 1 || id.events.is_empty() && world.is_dead(rank), "{id:?}");
            let Some(&(ended, result)) = id.events.first() else { continue };
            let seen_since = asked.saturating_sub(Duration::from_millis(1002));
            match result {
                Ok(path) => {
                    prop_assert!(path.flow_label() >= states(&history, asked, ended)[0].1, "voided: {id:?}");
                    let was_there = |(_, _, places): &(_, _, Vec<_>)| places[peer] == Some(path.dlid.get());
                    prop_assert!(states(&history, seen_since, ended).iter().any(was_there), "not there: {id:?}");
                }
                Err(engine::RouteError::NoPath) => {
                    prop_assert!(states(&history, asked, ended).iter().any(|(_, _, places)| places[peer].is_none()), "refused: {id:?}");
                }
                Err(_) => prop_assert!(ended >= asked + id.timeout, "failed early: {id:?}"),
            }
        }
        // Stock would send up to eleven for each id.
        let resends = resends_of_one_id_at_a_time(&world.ids);
        let allowed = 3 * world.ids.len() as u64 + 60 + resends;
        prop_assert!(world.sa.requests <= allowed, "{} for {} ids", world.sa.requests, world.ids.len());
        // Where the SA is too slow for those resends, they queue as they do with stock.
        let of_resends = QUERY_COST.mul_f64(setup.sa.crowd * resends as f64);
        prop_assert!(world.sa.longest_queue < Duration::from_secs(2) + of_resends, "{:?}", world.sa.longest_queue);
    }
}
