//! What drivers and the route engine say to each other.

use tables::Lifetime;
use tables::counters::Counter;
use wire::{CheckedPath, Moment, PathFault, PathKey, PathQuery, PathRecord};

use crate::judge::{Need, Usable};
use crate::timeout::Timeout;

/// Who asks for a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// An application's id.
    Id,
    /// An id whose thread can keep the helper off its CPU while it polls for the event.
    RealTimeId,
    /// An id that was given a route of ours by `rdma_set_option`. Its thread waits for us when it connects.
    PromisedId,
    /// The kernel, which asks the service.
    Kernel,
    /// A lookup by address, which no id waits for.
    Lookup(Need),
}

impl Caller {
    pub(super) fn need(self) -> Need {
        match self {
            Self::Lookup(need) => need,
            Self::Id | Self::RealTimeId | Self::PromisedId | Self::Kernel => Need::Connection,
        }
    }

    /// Lookups are counted as calls of `rdma_getaddrinfo`, and not as routes.
    pub(super) fn is_counted(self) -> bool {
        !matches!(self, Self::Lookup(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RouteRequest {
    pub caller: Caller,
    pub timeout: Timeout,
    /// When it was first made. It keeps that if its id moves to another channel.
    pub since: Moment,
}

impl RouteRequest {
    pub fn new(caller: Caller, timeout: Timeout, since: Moment) -> Self {
        Self { caller, timeout, since }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Admission {
    Hit(Usable),
    /// The id is to ask the SA itself, and the kernel answers it. Report its event under this name.
    OwnQuery(TransactionId),
    /// An [`Action::Answer`] follows, unless the request is withdrawn first.
    Held,
}

/// Names one query or probe in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransactionId(pub u64);

/// What a driver has to say of a transaction. All but `Left` end it, though `Lost` only after a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Its packet has only now been sent.
    Left,
    /// As it was read. The engine checks it.
    Path(PathRecord, Lifetime),
    NoPath,
    /// The peer answered the probe.
    Confirmed,
    /// No reply will come to this try, but one may to the next.
    Lost,
    /// The id that carried it has gone, perhaps with the reply.
    Abandoned,
    /// It cannot be sent, for this `errno`.
    NotSent(i32),
}

impl Outcome {
    /// What a `ROUTE_ERROR` with this status means. The kernel reports every refusal by the SA as `EINVAL`.
    pub fn of_route_error(status: i32) -> Self {
        if status == -libc::EINVAL { Self::NoPath } else { Self::Lost }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteError {
    NoPath,
    Silent,
    /// We cannot ask, for this `errno`. The caller may be able to.
    NotSent(i32),
    /// The reply made no sense as we read it. The caller may read it better.
    Unreadable(PathFault),
}

/// `W` names a waiting request, and `H` is whatever the driver needs in order to ask.
#[derive(Clone, Copy, Debug)]
pub enum Action<W, H> {
    /// Send this query once.
    Ask(TransactionId, PathKey, H),
    /// This held id is to ask the SA itself, as for [`Admission::OwnQuery`]. It gets no answer from us.
    AskItself(TransactionId, W),
    Probe(TransactionId, PathKey, CheckedPath),
    /// Tell the service that a caller has this timeout.
    Hurry(Timeout),
    /// Tell the service that a connection is using this query's path, which is old or shared by promise. With `true`,
    /// the connection waits a moment for the SA's answer.
    Recheck(PathQuery, bool),
    /// Nothing more need be reported of this transaction.
    Cancel(TransactionId),
    Answer(W, Result<Usable, RouteError>),
    Count(Counter),
}
