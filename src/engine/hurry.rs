//! When a library tells the service of a short timeout. The kernel's queries do not carry one.

use wire::Moment;

use crate::judge::Evidence;
use crate::timeout::Timeout;

/// The timeout that the service was last told of, and when.
#[derive(Default)]
pub struct Hurry(Timeout, Moment);

impl Hurry {
    /// True if the service is to be told now. It soon forgets, so call this for as long as a caller waits.
    pub fn is_due(&mut self, evidence: &Evidence, timeout: Timeout, now: Moment) -> bool {
        let Self(told, told_at) = *self;
        let is_news = timeout < told || now.since(told_at) > Timeout::SHORTEST_AT_SERVICE.hurry_lifetime() / 2;
        let is_due = timeout < Timeout::USUAL && is_news && evidence.live_service(now).is_some();
        if is_due {
            *self = Self(timeout, now);
        }
        is_due
    }
}
