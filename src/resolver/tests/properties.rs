//! Seeded property tests: the table against a model, and every parser against arbitrary bytes.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use drivers::hosts_file::Hosts;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rdmaresolve_resolver::cache::Table;

mod parsers;

const SLOTS: usize = 8;
type Small<'a> = Table<'a, 1, 1>;

fn memory(words: impl IntoIterator<Item = u64>) -> Vec<AtomicU64> {
    words.into_iter().take(Small::words(SLOTS)).map(AtomicU64::new).collect()
}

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

    /// The model: a map that, when full, drops the key that came first.
    #[test]
    fn the_table_is_a_first_in_first_out_map(steps in vec((0..20u64, any::<u64>()), 0..100)) {
        let words = memory(std::iter::repeat(0));
        let (table, mut model, mut order) = (Small::new(&words, SLOTS), HashMap::new(), VecDeque::new());
        for (key, value) in steps {
            table.put(&[key], &[value]);
            if model.insert(key, value).is_none() {
                order.push_back(key);
            }
            if order.len() > SLOTS {
                model.remove(&order.pop_front().unwrap());
            }
            for key in 0..20 {
                prop_assert_eq!(table.get(&[key]), model.get(&key).map(|&value| [value]));
            }
        }
        prop_assert_eq!(table.entries().map(|([key], [value])| (key, value)).collect::<HashMap<_, _>>(), model);
    }

    #[test]
    fn garbage_never_changes_what_was_just_stored(garbage in vec(any::<u64>(), Small::words(SLOTS)), key: u64, value: u64) {
        let words = memory(garbage);
        let table = Small::new(&words, SLOTS);
        prop_assert_eq!(table.get(&[key]), None);
        table.put(&[key], &[value]);
        prop_assert!(table.get(&[key]).is_none_or(|found| found == [value]));
        prop_assert!(table.entries().count() <= SLOTS);
    }

    #[test]
    fn a_writer_killed_inside_a_slot_loses_that_entry_only(victim in 0..SLOTS - 1) {
        let words = memory(std::iter::repeat(0));
        let table = Small::new(&words, SLOTS);
        let keys = 0..SLOTS as u64 - 1;
        keys.clone().for_each(|key| table.put(&[key], &[key]));
        // Slots come last, four words each, and begin with their sequence.
        words[words.len() - 4 * (SLOTS - victim)].fetch_add(1, Relaxed);
        for key in keys {
            prop_assert_eq!(table.get(&[key]), (key != victim as u64).then_some([key]));
        }
        table.put(&[victim as u64], &[99]);
        prop_assert_eq!(table.get(&[victim as u64]), Some([99]));
    }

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
