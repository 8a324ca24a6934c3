//! Seeded property tests of the table.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rdmaresolve_tables::{Heap, Shape, Table};

const SLOTS: usize = 8;
const SHAPE: Shape = Shape { header: 0, capacities: &[SLOTS] };
type Small<'a> = Table<'a, 1, 1>;

fn memory(words: impl IntoIterator<Item = u64>) -> Vec<AtomicU64> {
    words.into_iter().take(Small::words(SHAPE, 0)).map(AtomicU64::new).collect()
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// The model: a map that, when full, drops the key that came first.
    #[test]
    fn the_table_is_a_first_in_first_out_map(steps in vec((0..20u64, any::<u64>()), 0..100)) {
        let (heap, growing) = (Heap::default(), Shape { header: 3, capacities: &[1, 4, SLOTS] });
        let (table, mut model, mut order) = (Small::new(&heap, growing).unwrap(), HashMap::new(), VecDeque::new());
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
        prop_assert_eq!(table.entries(0).map(|([key], [value])| (key, value)).collect::<HashMap<_, _>>(), model);
    }

    #[test]
    fn garbage_never_changes_what_was_just_stored(garbage in vec(any::<u64>(), Small::words(SHAPE, 0)), key: u64, value: u64) {
        let words = memory(garbage);
        let table = Small::over(&words, SHAPE);
        prop_assert_eq!(table.get(&[key]), None);
        table.put(&[key], &[value]);
        prop_assert!(table.get(&[key]).is_none_or(|found| found == [value]));
        prop_assert!(table.entries(0).count() <= SLOTS);
    }

    #[test]
    fn a_writer_killed_inside_a_slot_loses_that_entry_only(victim in 0..SLOTS - 1) {
        let words = memory(std::iter::repeat(0));
        let table = Small::over(&words, SHAPE);
        let keys = 0..SLOTS as u64 - 1;
        keys.clone().for_each(|key| table.put(&[key], &[key]));
        // Slots follow eight words of state, have three each, and begin with their sequence.
        words[8 + 3 * victim].fetch_add(1, Relaxed);
        for key in keys {
            prop_assert_eq!(table.get(&[key]), (key != victim as u64).then_some([key]));
        }
        table.put(&[victim as u64], &[99]);
        prop_assert_eq!(table.get(&[victim as u64]), Some([99]));
    }
}
