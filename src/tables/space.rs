//! Tables on the heap, for tests and the simulator.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use crate::table::{MOST_LEVELS, Space};

#[derive(Default)]
pub struct Heap([OnceLock<Box<[AtomicU64]>>; MOST_LEVELS]);

impl Heap {
    pub fn leaked() -> &'static Self {
        Box::leak(Box::default())
    }

    pub fn words(&self) -> impl Iterator<Item = &AtomicU64> {
        self.0.iter().filter_map(OnceLock::get).flatten()
    }
}

impl Space for Heap {
    fn level(&self, number: usize, words: usize) -> Option<&[AtomicU64]> {
        Some(self.0[number].get_or_init(|| (0..words).map(|_| AtomicU64::new(0)).collect()))
    }
}
