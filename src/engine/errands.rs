//! Queries and probes that are in flight.

use std::time::Duration;

use tables::{Bench, Board, Seat, Term};
use wire::{CheckedPath, Moment, PathKey, PathRecord};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ErrandId(pub u64);

/// What a driver has to say of an errand. All but `Left` end it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Its packet has only now been sent.
    Left,
    /// As it was read. The engine checks it.
    Path(PathRecord, Term),
    NoPath,
    /// The peer answered the probe.
    Confirmed,
    /// No reply will come to this try, but one may to the next.
    Lost,
    /// Whoever carried it has gone, perhaps with the reply.
    Abandoned,
    /// It cannot be sent, for this `errno`.
    NotSent(i32),
}

pub struct Errand {
    pub id: ErrandId,
    pub key: PathKey,
    /// The path that a probe takes. `None` for a query.
    pub probed: Option<CheckedPath>,
    /// A change from then on may be missing from the reply.
    pub began: Moment,
    pub left_at: Moment,
    /// How long after that it gives up its seat.
    pub wait: Duration,
    /// `NEVER` once it has. A query then stays, in case its reply is only late.
    pub overdue_at: Moment,
    /// Whether an application's id carries it, whose reply we may see only long after it came.
    pub is_carried: bool,
    pub seat: Option<Seat>,
    /// How many were in flight with it.
    pub in_flight: usize,
    /// The shortest timeout of those who wait for it.
    pub timeout: Duration,
}

impl Errand {
    pub fn bench<'a>(&self, board: Board<'a>) -> Bench<'a> {
        if self.probed.is_some() { board.probes() } else { board.queries() }
    }

    pub fn leave_seat(&mut self, board: Board) {
        if let Some(seat) = self.seat.take() {
            self.bench(board).release(seat);
        }
        self.overdue_at = Moment::NEVER;
    }
}
