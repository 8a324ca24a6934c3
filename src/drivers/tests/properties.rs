//! Every parser against seeded arbitrary bytes.

use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rdmaresolve_drivers::hosts_file::Hosts;

mod parsers;

/// Arbitrary bytes seldom pass a header check, so real messages are also damaged and cut.
fn damaged_messages() -> impl Strategy<Value = Vec<u8>> {
    (prop::sample::select(parsers::samples()), vec((any::<usize>(), any::<u8>()), 0..4), 0..400usize).prop_map(
        |(mut bytes, edits, length)| {
            for (at, value) in edits {
                let at = at % bytes.len();
                bytes[at] = value;
            }
            bytes.truncate(length);
            bytes
        },
    )
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn parsers_take_arbitrary_bytes(bytes in prop_oneof![vec(any::<u8>(), 0..600), damaged_messages()]) {
        parsers::feed_all(&bytes);
    }

    #[test]
    fn a_bad_line_costs_a_hosts_file_only_that_line(bad in "[^\r\n]*") {
        let (hosts, problems) = Hosts::parse(Path::new("f"), &format!("{bad}\nlast fe80::1\n"));
        prop_assert_eq!(hosts.gid_of_name("last"), "fe80::1".parse().ok());
        prop_assert!(problems.iter().all(|problem| problem.place == "f:1"));
    }
}

#[test]
fn the_samples_reach_past_each_parsers_header() {
    let understood: Vec<_> = parsers::samples().iter().map(|bytes| parsers::feed_all(bytes)).collect();
    assert!(understood.iter().all(|&count| count > 0), "{understood:?}");
}
