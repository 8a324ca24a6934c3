//! A caller's timeout, and every span that follows from it.

use std::time::Duration;

const MS: Duration = Duration::from_millis(1);

/// How long the SA may be silent. A request's wait for its turn does not count towards it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timeout(pub Duration);

impl Timeout {
    /// What librdmacm allows where the caller names none.
    pub const USUAL: Self = Self(Duration::from_secs(2));
    /// Any user can tell the service a timeout, so it keeps no quicker pace than this one's.
    pub const SHORTEST_AT_SERVICE: Self = Self(Duration::from_millis(100));
    /// How often the kernel sends a query before it fails the route.
    pub const TRIES: u32 = 11;

    /// The kernel waits a tenth of the timeout after each try. It rounds that up to whole ticks of its
    /// clock, and its timer adds one more. With a short timeout, that is most of the wait. Timers of 63 ticks
    /// or more fire only on every eighth tick, those eight times as long on every 64th, and so on.
    pub fn resend_interval(self, tick: Duration) -> Duration {
        let ticks = (self.0 / 10).as_nanos().div_ceil(tick.as_nanos()) as u32;
        let granularity = (ticks / 63).checked_ilog(8).map_or(1, |level| 8 << (3 * level));
        (ticks + 1).next_multiple_of(granularity) * tick
    }

    /// After this much silence, stock has failed the route.
    pub(crate) fn longest_silence(self, tick: Duration) -> Duration {
        Self::TRIES * self.resend_interval(tick)
    }

    /// By then the kernel has failed an id that asks for itself.
    pub fn latest_error(self, tick: Duration) -> Duration {
        self.longest_silence(tick) + self.resend_interval(tick)
    }

    /// A delay that the caller will not notice, and that is far from making the kernel resend.
    pub(crate) fn negligible(self) -> Duration {
        self.0 / 40
    }

    /// How long another process may go without renewing its slot before this caller takes over its question.
    pub(crate) fn lease(self) -> Duration {
        (self.0 / 4).clamp(50 * MS, 750 * MS)
    }

    /// How long the service heeds this timeout once a program has told it.
    pub(crate) fn hurry_lifetime(self) -> Duration {
        self.0.min(1000 * MS)
    }

    /// How long the SA may keep a connection waiting before an expired or old path stands in for its answer.
    pub(crate) fn wait_before_grace(self) -> Duration {
        (self.0 / 4).min(500 * MS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_ms(span: impl Fn(Timeout) -> Duration) -> [u128; 4] {
        [10, 100, 2000, 20_000].map(|ms| span(Timeout(ms * MS)).as_millis())
    }

    #[test]
    fn the_kernels_waits_are_rounded_up_as_its_timers_are() {
        assert_eq!(in_ms(|timeout| timeout.resend_interval(4 * MS)), [8, 16, 204, 2016]);
        assert_eq!(in_ms(|timeout| timeout.resend_interval(MS)), [2, 11, 208, 2048]);
    }

    #[test]
    fn we_bear_silence_for_as_long_as_the_kernel_does() {
        assert_eq!(in_ms(|timeout| timeout.longest_silence(4 * MS) + MS / 2), [88, 176, 2244, 22_176]);
        assert_eq!(in_ms(|timeout| timeout.latest_error(4 * MS) + MS / 2), [96, 192, 2448, 24_192]);
    }

    #[test]
    fn the_other_spans_have_their_bounds() {
        assert_eq!(in_ms(Timeout::negligible), [0, 2, 50, 500]);
        assert_eq!(in_ms(Timeout::lease), [50, 50, 500, 750]);
        assert_eq!(in_ms(Timeout::wait_before_grace), [2, 25, 500, 500]);
    }
}
