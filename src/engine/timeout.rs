//! A caller's timeout, and every span that is a share of it.

use std::time::Duration;

const MS: Duration = Duration::from_millis(1);

/// How long the SA may be silent. A request's wait for its turn does not count towards it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timeout(pub Duration);

impl Timeout {
    /// What librdmacm allows where the caller names none.
    pub const USUAL: Self = Self(Duration::from_secs(2));

    /// The kernel sends its query again after this long.
    pub(crate) fn resend_interval(self) -> Duration {
        self.0 / 10
    }

    /// The kernel fails a route after this much silence: it waits once more after its last resend.
    pub(crate) fn longest_silence(self) -> Duration {
        self.0 + self.resend_interval()
    }

    /// By then the kernel has failed an id that asks for itself, whatever its timers add.
    pub fn latest_error(self) -> Duration {
        self.0 + 2 * self.resend_interval()
    }

    /// A delay that the caller will not notice, and that is far from making the kernel resend.
    pub(crate) fn negligible(self) -> Duration {
        self.0 / 40
    }

    /// How long another process may go without renewing its slot before this caller takes over its question.
    pub(crate) fn lease(self) -> Duration {
        (self.0 / 4).clamp(50 * MS, 750 * MS)
    }

    /// How long a peer has to answer a probe before the SA is asked.
    pub(crate) fn probe_wait(self) -> Duration {
        (self.0 / 10).clamp(10 * MS, 200 * MS)
    }

    /// How long the SA may keep a connection waiting before an expired path stands in for its answer.
    pub(crate) fn wait_before_grace(self) -> Duration {
        (self.0 / 4).min(500 * MS)
    }
}
