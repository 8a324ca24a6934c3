//! The kernel's path queries. It sends each up to eleven times, a tenth of its timeout apart, and takes
//! a reply to any of them. If someone listens, it asks there first.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::TransactionId;
use wire::PathQuery;

use crate::timeline::Rank;

pub const SENDS: u32 = 11;

/// Who has the kernel ask.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    Id(usize),
    /// A private id, or else the application's id that carries the transaction.
    Transaction(Rank, TransactionId, Option<usize>),
    Ipoib,
    Ibacm,
}

pub struct PendingQuery {
    pub host: usize,
    pub asker: Asker,
    pub query: PathQuery,
    pub interval: Duration,
    pub sends_left: u32,
}

#[derive(Default)]
pub struct Kernels {
    pub pending: BTreeMap<u64, PendingQuery>,
    count: u64,
}

impl Kernels {
    pub fn begin(&mut self, query: PendingQuery) -> u64 {
        self.count += 1;
        self.pending.insert(self.count, query);
        self.count
    }

    /// As destroying a private id does.
    pub fn cancel(&mut self, rank: Rank, transaction: TransactionId) {
        self.pending.retain(|_, query| query.asker != Asker::Transaction(rank, transaction, None));
    }
}
