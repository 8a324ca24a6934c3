//! A query or probe in flight.

use tables::{Lease, PortTraffic, Slots, hash};
use wire::{CheckedPath, Moment, PathKey};

use super::interface::TransactionId;
use crate::timeout::Timeout;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A query on a private id or through umad.
    Query,
    /// A query on the application's id, whose reply we may see only long after it came.
    OwnQuery,
    Probe(CheckedPath),
}

impl Purpose {
    pub fn slots(self, traffic: PortTraffic) -> Slots {
        match self {
            Self::Probe(_) => traffic.probes(),
            Self::Query | Self::OwnQuery => traffic.queries(),
        }
    }

    /// What its slot is claimed for. One probe serves all of a peer's services.
    pub fn question(self, key: &PathKey) -> u64 {
        match self {
            Self::Probe(path) => {
                hash(&[key.ends.dgid.guid(), u64::from(path.dlid.get()) << 16 | u64::from(key.ends.pkey.0.get())])
            }
            Self::Query | Self::OwnQuery => hash(&key.words()),
        }
    }

    pub fn is_query(self) -> bool {
        !matches!(self, Self::Probe(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its driver is making an id for it.
    Leaving,
    Sent,
    /// A probe that has given up its slot, and stays in case its answer is only late.
    Overdue,
}

pub struct Transaction {
    pub id: TransactionId,
    pub key: PathKey,
    pub purpose: Purpose,
    pub stage: Stage,
    /// A change from then on may be missing from the reply.
    pub began: Moment,
    pub left_at: Moment,
    pub lease: Option<Lease>,
    /// How many were in flight with it.
    pub in_flight: usize,
    /// The shortest timeout of those who wait for it.
    pub timeout: Timeout,
}

impl Transaction {
    pub fn release_slot(&mut self, traffic: PortTraffic) {
        if let Some(lease) = self.lease.take() {
            self.purpose.slots(traffic).release(lease);
        }
    }
}
