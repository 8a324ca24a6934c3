//! One round of the questions that let old paths last: is QoS still off, and does the SA still give a
//! few of the table's paths as the table has them?

use tables::Entry;
use wire::{Moment, PKey, PathKey, PathRecord};

/// In each partition.
pub const SAMPLES: usize = 2;
/// The QoS bit, and the samples.
pub const REQUESTS_FOR_ONE_PARTITION: usize = 1 + SAMPLES;
/// Some peers are always down, and say nothing of the others.
const MOST_DRAWS: usize = 8;
/// One peer may have moved. If this many of the draws have, the SM has assigned LIDs afresh.
const MOST_MOVED: usize = 3;

pub struct Survey {
    pub began: Moment,
    /// The partitions still to sample. The last is the current one.
    partitions: Vec<PKey>,
    /// The path that is being asked for, as the table had it when it was drawn.
    drawn: Option<PathRecord>,
    agreed: usize,
    draws: usize,
    moved: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Finding {
    /// Of this peer only, or too little so far.
    Nothing,
    PartitionAgrees,
    TableDiffers,
}

impl Survey {
    pub fn new(partitions: Vec<PKey>, began: Moment) -> Self {
        Self { began, partitions, drawn: None, agreed: 0, draws: 0, moved: 0 }
    }

    /// The next path to ask for. `draw` picks one of a partition's paths.
    pub fn next_sample(&mut self, mut draw: impl FnMut(PKey) -> Option<(PathKey, Entry)>) -> Option<PathKey> {
        loop {
            let pkey = *self.partitions.last()?;
            if let Some((key, entry)) = (self.agreed < SAMPLES && self.draws < MOST_DRAWS).then(|| draw(pkey)).flatten()
            {
                (self.draws, self.drawn) = (self.draws + 1, entry.record.map(|path| *path));
                return Some(key);
            }
            self.partitions.pop();
            (self.agreed, self.draws, self.moved) = (0, 0, 0);
        }
    }

    /// `fresh` is `None` if the SA has no path now.
    pub fn compare(&mut self, fresh: Option<PathRecord>) -> Finding {
        let Some((kept, fresh)) = self.drawn.take().zip(fresh) else { return Finding::Nothing };
        self.moved += usize::from(fresh.dlid != kept.dlid);
        self.agreed += usize::from(fresh.dlid == kept.dlid);
        if (PathRecord { dlid: kept.dlid, ..fresh }).essentials() != kept.essentials() || self.moved >= MOST_MOVED {
            Finding::TableDiffers
        } else if self.agreed >= SAMPLES {
            Finding::PartitionAgrees
        } else {
            Finding::Nothing
        }
    }
}
