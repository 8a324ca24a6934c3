//! The table's reader and writer under every interleaving and reordering that loom can produce.

#[path = "../table.rs"]
#[allow(dead_code)]
mod table;

use std::sync::Arc;

use loom::sync::atomic;
use loom::thread;

const ATTEMPTS: usize = 1;

type Modelled<'a> = table::Table<'a, 1, 2>;

#[derive(Clone)]
struct LoomSpace(Arc<[atomic::AtomicU64]>, table::Shape);

impl LoomSpace {
    fn new(slots: usize) -> Self {
        let shape = table::Shape { header: 0, capacities: if slots == 1 { &[1] } else { &[2] } };
        Self((0..Modelled::words(shape, 0)).map(|_| atomic::AtomicU64::new(0)).collect(), shape)
    }

    fn table(&self) -> Modelled<'_> {
        Modelled::over(&self.0, self.1)
    }

    fn put_on_a_thread(&self, key: u64, value: u64) -> thread::JoinHandle<()> {
        let memory = self.clone();
        thread::spawn(move || memory.table().put(&[key], &[value, value]))
    }

    fn assert_absent_or_one_of(&self, key: u64, values: &[u64]) {
        let found = self.table().get(&[key]);
        assert!(found.is_none_or(|[a, b]| a == b && values.contains(&a)), "key {key} gave {found:?}");
    }
}

#[test]
fn a_reader_never_sees_half_an_update() {
    loom::model(|| {
        let memory = LoomSpace::new(2);
        memory.table().put(&[1], &[10, 10]);
        let writer = memory.put_on_a_thread(1, 11);
        memory.assert_absent_or_one_of(1, &[10, 11]);
        writer.join().unwrap();
        assert_eq!(memory.table().get(&[1]), Some([11, 11]));
    });
}

#[test]
fn a_reader_never_gets_the_value_of_the_key_that_took_its_slot() {
    loom::model(|| {
        let memory = LoomSpace::new(1);
        memory.table().put(&[1], &[10, 10]);
        let writer = memory.put_on_a_thread(2, 20);
        memory.assert_absent_or_one_of(1, &[10]);
        writer.join().unwrap();
        assert_eq!(memory.table().get(&[2]), Some([20, 20]));
    });
}

#[test]
fn a_new_entry_appears_whole() {
    loom::model(|| {
        let memory = LoomSpace::new(1);
        let writer = memory.put_on_a_thread(1, 10);
        memory.assert_absent_or_one_of(1, &[10]);
        writer.join().unwrap();
    });
}

#[test]
fn two_writers_never_mix_their_words() {
    for other_key in [1, 2] {
        loom::model(move || {
            let memory = LoomSpace::new(1);
            let writer = memory.put_on_a_thread(1, 10);
            memory.table().put(&[other_key], &[20, 20]);
            writer.join().unwrap();
            memory.assert_absent_or_one_of(1, if other_key == 1 { &[10, 20] } else { &[10] });
            memory.assert_absent_or_one_of(2, &[20]);
        });
    }
}
