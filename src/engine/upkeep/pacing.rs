//! When to survey the SA and when to fetch a whole table of paths. Every node runs these rules, and
//! together their background work must take no more than 5% of the SA. docs/service.md works it through.

use std::time::Duration;

use fastrand::Rng;
use wire::Moment;

use super::survey::REQUESTS_FOR_ONE_PARTITION;

/// What one path of a table costs OpenSM, and what one query does.
pub const PATH_COST: Duration = Duration::from_nanos(3300);
pub const QUERY_COST: Duration = Duration::from_micros(20);
const TABLE_SHARE: f64 = 0.035;
/// Surveys take what they need of this. Half of the rest is for reading the QoS bit between them, and half is spare,
/// for checking what programs use.
const SURVEY_SHARE: f64 = 0.014;
/// How many spare queries a host can save up.
pub const MOST_SPARE_QUERIES: u32 = 4;

/// It outlives a port's ups and downs, so that a flapping port cannot fetch out of turn.
#[derive(Clone)]
pub struct Pacer {
    pub ttl: Duration,
    pub service_ttl: Duration,
    /// How many paths one table has, once known.
    pub ports: Option<u32>,
    fetched_at: Option<Moment>,
    /// When it will have saved up all the spare queries that it can.
    spare_is_full_at: Moment,
    hurry: bool,
    pub random: Rng,
}

impl Pacer {
    /// With `hurry`, the first fetch does not wait its turn.
    pub fn new(ttl: Duration, service_ttl: Duration, hurry: bool, random: Rng) -> Self {
        Self { ttl, service_ttl, ports: None, fetched_at: None, spare_is_full_at: Moment::PAST, hurry, random }
    }

    fn size(&self) -> f64 {
        self.ports.unwrap_or(0).into()
    }

    /// The SA's time if every port fetches this many tables.
    fn round(&self, tables: usize) -> Duration {
        PATH_COST.mul_f64(self.size().powi(2) * tables as f64)
    }

    fn table_period(&self, tables: usize) -> Duration {
        self.round(tables).div_f64(TABLE_SHARE)
    }

    fn survey_period(&self, queries: usize) -> Duration {
        QUERY_COST.mul_f64(self.size() * queries as f64 / SURVEY_SHARE)
    }

    /// After an SM restart every node surveys, so a large fabric spreads it out. It must come after the
    /// doubt that it is to lift.
    pub fn first_survey_at(&mut self, queries: usize, now: Moment) -> Moment {
        now + self.survey_period(queries).mul_f64(self.random.f64()).max(Duration::from_nanos(1))
    }

    /// Early enough that a lost query or two do not let the table lapse.
    pub fn next_survey_at(&mut self, queries: usize, began: Moment) -> Moment {
        began + self.service_ttl.mul_f64(0.6).max(self.survey_period(queries)).mul_f64(1.0 + self.random.f64() / 4.0)
    }

    /// How often each port may send one query within half of what surveys leave.
    fn spare_period(&self) -> Duration {
        let round = QUERY_COST.mul_f64(self.size());
        let of_surveys = (round * REQUESTS_FOR_ONE_PARTITION as u32).div_duration_f64(self.service_ttl.mul_f64(0.6));
        round.div_f64((SURVEY_SHARE - of_surveys).max(SURVEY_SHARE / 100.0) / 2.0)
    }

    pub fn next_qos_reading_at(&mut self, now: Moment) -> Moment {
        now + self.ttl.max(self.spare_period()).mul_f64(1.0 + self.random.f64() / 4.0)
    }

    /// When a spare query can be spent, and leave `kept` of them.
    pub fn next_spare_query_at(&self, kept: u32) -> Moment {
        self.spare_is_full_at - self.spare_period() * (MOST_SPARE_QUERIES - 1 - kept)
    }

    pub fn spend_spare_query(&mut self, now: Moment) {
        self.spare_is_full_at = self.spare_is_full_at.max(now) + self.spare_period();
    }

    /// When to fill the table. All nodes want to together, after a boot or an SM restart. Where a round
    /// is cheap, they all fetch within three rounds' time, and make up for it by waiting a whole period for the next.
    pub fn refill_at(&mut self, tables: usize, now: Moment) -> Moment {
        if std::mem::take(&mut self.hurry) {
            return now;
        }
        let (round, period) = (self.round(tables), self.table_period(tables));
        let window = if period <= self.service_ttl { 3 * round } else { period };
        self.fetched_at.map_or(now, |last| now.max(last + period)) + window.mul_f64(self.random.f64())
    }

    /// Notes a fetch, and says when to fetch again for the sake of new peers and of paths that do not last.
    pub fn fetched(&mut self, tables: usize, now: Moment) -> Moment {
        self.fetched_at = Some(now);
        now + self.table_period(tables).max(self.service_ttl.mul_f64(0.7)).mul_f64(1.0 + self.random.f64() / 10.0)
    }

    /// How many misses cost the SA about what one table does. Under a busy SA many hosts are counting
    /// together, and they must not all fetch at once.
    pub fn misses_worth_a_table(&mut self, sa_is_busy: bool) -> u32 {
        let spread = if sa_is_busy { 1.0 + 3.0 * self.random.f64() } else { 1.0 };
        ((self.size() / 8.0).max(256.0) * spread) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pacer(ports: u32) -> Pacer {
        Pacer {
            ports: Some(ports),
            ..Pacer::new(Duration::from_secs(10), Duration::from_secs(300), false, Rng::with_seed(1))
        }
    }

    #[test]
    fn no_fabric_takes_more_than_its_share_even_if_every_fetch_is_voided() {
        for (ports, tables) in [(16, 1), (1000, 1), (1000, 2), (2200, 1), (10_000, 1), (40_000, 2)] {
            let (mut pacer, start) = (pacer(ports), Moment::PAST);
            let seconds = |at: Moment| at.since(start).as_secs_f64();
            let fetches_every = seconds(pacer.fetched(tables, start).min(pacer.refill_at(tables, start)));
            let surveys_every = seconds(pacer.next_survey_at(9, start));
            let size = f64::from(ports);
            let share = 3.3e-6 * size * size * tables as f64 / fetches_every + 20e-6 * size * 9.0 / surveys_every;
            assert!(share <= 0.05, "{ports} ports take {share}");
        }
    }

    #[test]
    fn a_small_fabric_fills_soon_and_a_large_one_spreads_out() {
        let latest = |ports| {
            let mut pacer = pacer(ports);
            (0..1000).map(|_| pacer.refill_at(1, Moment::PAST).since(Moment::PAST).as_secs()).max().unwrap()
        };
        assert_eq!((latest(1041), latest(10_000) / 600), (10, 15));
    }
}
