//! How a held id gets its one route event.

use std::time::Duration;

use wire::{CheckedPath, Moment};

use crate::judge::Usable;
use crate::routes::{RouteError, RouteRequest};
use crate::timeout::Timeout;

/// The kernel refuses a timeout of zero. Linux 5.10 does not, and can then never destroy the id.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The kernel then queues `ROUTE_RESOLVED`.
    SetPath(CheckedPath),
    /// A twin raises `ROUTE_ERROR` with this status, which is the one that the kernel would give.
    PostError(i32),
    /// The id asks the SA itself with this timeout, as it would with stock.
    AskItself(Duration),
}

pub fn ending(answer: &Result<Usable, RouteError>, timeout: Timeout) -> Ending {
    match answer {
        Ok(usable) => Ending::SetPath(usable.record),
        Err(RouteError::NoPath) => Ending::PostError(-libc::EINVAL),
        Err(RouteError::Silent) => Ending::PostError(-libc::ETIMEDOUT),
        Err(RouteError::NotSent(_) | RouteError::Unreadable(_)) => Ending::AskItself(timeout.0),
    }
}

/// What to try next when the kernel refuses an ending. `None` means to try this one again later: the kernel
/// takes no query while it knows no SM.
pub fn after_refusal(refused: Ending, request: &RouteRequest, now: Moment) -> Option<Ending> {
    let timeout = request.timeout;
    match refused {
        // Its time is up, so the kernel gets only enough to raise the error.
        Ending::PostError(status) if status == -libc::ETIMEDOUT => {
            Some(Ending::AskItself((2 * timeout.negligible()).max(SHORTEST_TIMEOUT)))
        }
        Ending::SetPath(_) | Ending::PostError(_) => Some(Ending::AskItself(timeout.0)),
        Ending::AskItself(_) if now > request.since + timeout.0 => Some(Ending::PostError(-libc::ETIMEDOUT)),
        Ending::AskItself(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{MS, SECOND, START, path};
    use crate::routes::Caller;
    use Ending::{AskItself, PostError, SetPath};

    fn next(refused: Ending, timeout: Duration, waited: Duration) -> Option<Ending> {
        after_refusal(refused, &RouteRequest::new(Caller::Id, Timeout(timeout), START), START + waited)
    }

    #[test]
    fn errors_are_the_kernels_and_our_own_trouble_is_left_to_it() {
        let errors = [RouteError::NoPath, RouteError::Silent, RouteError::NotSent(libc::EMFILE)];
        let endings = errors.map(|error| ending(&Err(error), Timeout::USUAL));
        assert_eq!(endings, [PostError(-22), PostError(-110), AskItself(2 * SECOND)]);
    }

    #[test]
    fn an_id_that_we_cannot_finish_asks_for_itself() {
        assert_eq!(next(SetPath(path(9)), SECOND, MS), Some(AskItself(SECOND)));
        assert_eq!(next(PostError(-22), SECOND, MS), Some(AskItself(SECOND)));
    }

    #[test]
    fn one_that_has_timed_out_asks_only_briefly() {
        assert_eq!(next(PostError(-110), SECOND, SECOND), Some(AskItself(50 * MS)));
        assert_eq!(next(PostError(-110), MS, SECOND), Some(AskItself(MS)));
    }

    #[test]
    fn without_an_sm_it_tries_again_until_its_timeout() {
        assert_eq!(next(AskItself(SECOND), SECOND, SECOND), None);
        assert_eq!(next(AskItself(SECOND), SECOND, SECOND + MS), Some(PostError(-110)));
    }
}
