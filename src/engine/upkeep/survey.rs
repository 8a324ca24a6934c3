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
/// One peer may have moved, or its link may have become slower. If this many of the draws have, so have the rest.
const MOST_CHANGED: usize = 3;

pub struct Survey {
    pub began: Moment,
    /// The partitions still to sample. The last is the current one.
    partitions: Vec<PKey>,
    /// The path that is being asked for, as the table had it when it was drawn.
    drawn: Option<PathRecord>,
    agreed: usize,
    draws: usize,
    changed: usize,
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
        Self { began, partitions, drawn: None, agreed: 0, draws: 0, changed: 0 }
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
            (self.agreed, self.draws, self.changed) = (0, 0, 0);
        }
    }

    pub fn awaits_sample(&self) -> bool {
        self.drawn.is_some()
    }

    /// `fresh` is `None` if the SA has no path now.
    pub fn compare(&mut self, fresh: Option<PathRecord>) -> Finding {
        let Some((kept, fresh)) = self.drawn.take().zip(fresh) else { return Finding::Nothing };
        let agrees = fresh.essentials() == kept.essentials();
        (self.agreed, self.changed) = (self.agreed + usize::from(agrees), self.changed + usize::from(!agrees));
        let is_faster = fresh.mtu_bytes() > kept.mtu_bytes() || fresh.rate_gbps() > kept.rate_gbps();
        let rest = PathRecord { dlid: kept.dlid, mtu: kept.mtu, rate: kept.rate, ..fresh };
        if is_faster || rest.essentials() != kept.essentials() || self.changed >= MOST_CHANGED {
            Finding::TableDiffers
        } else if self.agreed >= SAMPLES {
            Finding::PartitionAgrees
        } else {
            Finding::Nothing
        }
    }
}

#[cfg(test)]
mod tests {
    use Finding::{Nothing, PartitionAgrees, TableDiffers};
    use tables::Lifetime;

    use super::*;
    use crate::fixtures::{START, path, record, served_key};

    /// Every draw is peer 9, and the SA gives these answers for as long as it is asked.
    fn findings(partitions: usize, answers: &[Option<PathRecord>]) -> Vec<Finding> {
        let mut survey = Survey::new(vec![PKey::DEFAULT; partitions], START);
        let drawn = (served_key(9), Entry::from_sa(Some(path(9)), START, Lifetime::WhileSamplesAgree));
        answers.iter().map_while(|&fresh| survey.next_sample(|_| Some(drawn)).map(|_| survey.compare(fresh))).collect()
    }

    #[test]
    fn two_samples_agree_for_each_partition() {
        assert_eq!(findings(2, &[Some(record(9)); 9]), [Nothing, PartitionAgrees, Nothing, PartitionAgrees]);
    }

    #[test]
    fn peers_that_are_down_say_nothing_and_eight_are_enough() {
        assert_eq!(findings(1, &[None; 20]), [const { Nothing }; 8]);
    }

    #[test]
    fn one_changed_path_or_three_moved_or_slower_peers_show_that_the_table_differs() {
        assert_eq!(findings(1, &[Some(PathRecord { qos_class_sl: 1.into(), ..record(9) })]), [TableDiffers]);
        assert_eq!(findings(1, &[Some(PathRecord { rate: 0x91, ..record(9) })]), [TableDiffers]);
        assert_eq!(findings(1, &[Some(PathRecord { mtu: 0x84, ..record(9) }); 3]), [Nothing, Nothing, TableDiffers]);
        let moved = PathRecord { dlid: record(8).dlid, ..record(9) };
        assert_eq!(findings(1, &[Some(moved); 3]), [Nothing, Nothing, TableDiffers]);
    }
}
