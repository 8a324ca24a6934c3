//! When to fetch a whole table of paths. Every node runs this rule, and together they must take no
//! more than 5% of the SA's time. docs/service.md works it through.

use std::time::Duration;

use wire::Moment;

/// What one path of a table costs OpenSM.
const PATH_COST: Duration = Duration::from_nanos(3300);
const SHARE: f64 = 0.05;

pub struct Pacer {
    service_ttl: Duration,
    /// How many paths one table has, once known.
    pub ports: Option<u32>,
    last: Option<Moment>,
    hurry: bool,
}

impl Pacer {
    pub fn new(service_ttl: Duration, hurry: bool) -> Self {
        Self { service_ttl, ports: None, last: None, hurry }
    }

    /// The SA's time if every port fetches each of its partitions once.
    fn round(&self, partitions: usize) -> Duration {
        PATH_COST.mul_f64(f64::from(self.ports.unwrap_or(0)).powi(2) * partitions as f64)
    }

    fn period(&self, partitions: usize) -> Duration {
        self.round(partitions).div_f64(SHARE)
    }

    /// When to fill an empty table. All nodes find theirs empty together, after a boot or an SM
    /// restart. Where a round is cheap, they spend one period's allowance early.
    pub fn refill_at(&mut self, now: Moment, partitions: usize, chance: f64) -> Moment {
        if std::mem::take(&mut self.hurry) {
            return now;
        }
        let (round, period) = (self.round(partitions), self.period(partitions));
        let window = if period <= self.service_ttl { 3 * round } else { period };
        self.last.map_or(now, |last| now.max(last + period)) + window.mul_f64(chance)
    }

    pub fn fetched(&mut self, now: Moment) {
        self.last = Some(now);
    }

    /// When to fetch again: before the paths expire, if the fabric is small enough for that.
    pub fn renew_at(&self, partitions: usize, chance: f64) -> Moment {
        let interval = self.period(partitions).max(self.service_ttl.mul_f64(0.7));
        self.last.unwrap_or_default() + interval.mul_f64(1.0 + chance / 10.0)
    }
}

/// How long the service vouches for a path. The spread keeps nodes from asking again together.
pub fn lifetime(service_ttl: Duration) -> Duration {
    service_ttl.mul_f64(0.8 + fastrand::f64() / 5.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pacer(ports: u32) -> Pacer {
        Pacer { ports: Some(ports), ..Pacer::new(Duration::from_secs(300), false) }
    }

    #[test]
    fn no_fabric_takes_more_than_its_share_even_if_every_fetch_is_voided() {
        for (ports, partitions) in [(16, 1), (1000, 1), (1000, 8), (2200, 1), (10_000, 1), (40_000, 2)] {
            let mut pacer = pacer(ports);
            pacer.fetched(Moment::PAST);
            let soonest = pacer.refill_at(Moment::PAST, partitions, 0.0).min(pacer.renew_at(partitions, 0.0));
            let cost = 3.3e-6 * f64::from(ports).powi(2) * partitions as f64;
            assert!(cost / soonest.since(Moment::PAST).as_secs_f64() <= 0.0501, "{ports} ports");
        }
    }

    #[test]
    fn a_small_fabric_fills_soon_and_a_large_one_spreads_out() {
        let latest = |ports| pacer(ports).refill_at(Moment::PAST, 1, 1.0).since(Moment::PAST).as_secs();
        assert_eq!((latest(1041), latest(10_000)), (10, 6600));
    }
}
