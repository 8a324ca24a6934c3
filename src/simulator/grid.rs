//! Stock and rdmaresolve meet the same seeded worlds, over a grid of SAs, kernels, peers and callers.

use std::time::Duration;

use engine::Timeout;
use fastrand::Rng;

use crate::job::{Job, JobReport};
use crate::start::Start;
use crate::{Contender, Guard, KernelKind, SaTraits, Setup, World};

const MS: Duration = Duration::from_millis(1);
pub const SEEDS: u64 = 4;
/// How many hosts of a crowd are simulated. Each stands for its share of the others.
const CROWD_HOSTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peers {
    Unknown,
    /// Their paths are cached, but every tenth has gone down since.
    SomeDead,
    /// Their paths are cached, and they ignore probes.
    Mute,
}

#[derive(Clone, Copy, Debug)]
pub struct Cell {
    pub latency_ms: u32,
    pub loss_percent: u32,
    /// Replies a second for each host.
    pub rate: f64,
    pub timeout_ms: u32,
    pub peers: usize,
    pub processes: usize,
    pub kind: Peers,
    /// `None` for the library alone.
    pub service: Option<Guard>,
    pub kernel: KernelKind,
    /// Whether the rate is a host's share of a crowd that starts together.
    pub is_crowd: bool,
    /// Whether the host knows none of its neighbours.
    pub is_cold: bool,
}

/// Stock's jobs and ours, summed over the seeds.
#[derive(Debug)]
pub struct Comparison {
    pub cell: Cell,
    pub stock: JobReport,
    pub ours: JobReport,
}

impl Cell {
    pub const IDLE: Self = Self {
        latency_ms: 0,
        loss_percent: 0,
        rate: 50_000.0,
        timeout_ms: 2000,
        peers: 200,
        processes: 1,
        kind: Peers::Unknown,
        service: None,
        kernel: KernelKind::Unlimited,
        is_crowd: false,
        is_cold: false,
    };

    /// A cell of the grid, at random. A loss of 100% is a silent SA.
    pub fn draw(random: &mut Rng) -> Self {
        fn pick<T: Copy, const N: usize>(random: &mut Rng, values: [T; N]) -> T {
            values[random.usize(..N)]
        }
        let is_crowd = random.usize(..8) == 0;
        Self {
            latency_ms: pick(random, [0, 0, 20, 120, 300, 600, 1500]),
            loss_percent: pick(random, [0, 0, 2, 10, 19, 50, 100]),
            // One SA that answers 50,000 a second, among 1,000, 10,000 or 40,000 hosts.
            rate: if is_crowd {
                pick(random, [50.0, 5.0, 1.25])
            } else {
                pick(random, [5.0, 50.0, 700.0, 50_000.0, 50_000.0])
            },
            timeout_ms: pick(random, [10, 100, 500, 2000, 2000, 20_000]),
            peers: pick(random, [1, 1, 3, 30, 200, 200, 2000]),
            processes: pick(random, [1, 1, 4, 16]),
            kind: pick(random, [Peers::Unknown, Peers::Unknown, Peers::Unknown, Peers::SomeDead, Peers::Mute]),
            service: pick(
                random,
                [None, None, None, Some(Guard::None), Some(Guard::Tables), Some(Guard::TablesAndTopology)],
            ),
            kernel: pick(random, [KernelKind::Unlimited, KernelKind::Capped]),
            is_crowd,
            is_cold: random.usize(..3) == 0,
        }
    }

    pub fn compare(self) -> Comparison {
        let ours = if self.service.is_some() { Contender::Service } else { Contender::Library };
        let total =
            |contender| (0..SEEDS).map(|seed| self.run(contender, seed)).fold(JobReport::default(), JobReport::plus);
        Comparison { cell: self, stock: total(Contender::Stock), ours: total(ours) }
    }

    pub fn run(self, contender: Contender, seed: u64) -> JobReport {
        /// Time for a service to survey and fetch, and for a sighting to end.
        const SERVICE_START: Duration = Duration::from_secs(60);
        const PAUSE: Duration = Duration::from_secs(2);
        let (hosts, guard) = (self.hosts(), self.service.unwrap_or(Guard::None));
        let (nodes, idle) = (hosts + self.peers, SaTraits { guard, ..SaTraits::IDLE });
        let mut world = World::new(Setup { seed, nodes, hosts, contender, sa: idle, kernel: self.kernel });
        let job = Job { hosts, processes: self.processes, peers: self.peers, timeout: self.timeout(), ..Job::LAB };
        world.run_for(SERVICE_START);
        if self.kind != Peers::Unknown && contender != Contender::Stock {
            Job { processes: 1, timeout: Job::LAB.timeout, ..job }.run(&mut world);
            world.run_for(PAUSE);
        }
        for (nth, peer) in world.fabric.nodes[hosts..].iter_mut().enumerate() {
            (peer.is_up, peer.ignores_probes) =
                (self.kind != Peers::SomeDead || nth % 10 != 0, self.kind == Peers::Mute);
        }
        world.sa.set_traits(self.sa(guard));
        Job { is_cold: self.is_cold, ..job }.run(&mut world)
    }

    fn sa(self, guard: Guard) -> SaTraits {
        let (latency, loss) = (SaTraits::IDLE.latency + self.latency_ms * MS, f64::from(self.loss_percent) / 100.0);
        SaTraits { latency, loss, guard, ..SaTraits::at_rate(self.rate * self.hosts() as f64) }
    }

    fn hosts(self) -> usize {
        if self.is_crowd { CROWD_HOSTS } else { 1 }
    }

    fn timeout(self) -> Duration {
        self.timeout_ms * MS
    }

    fn reply_time(self) -> Duration {
        SaTraits::IDLE.latency + self.latency_ms * MS + Duration::from_secs_f64(1.0 / self.rate)
    }
}

impl Comparison {
    /// Stock's routes over ours, scaled so that more than 1 is too few. We must have 99% of stock's, and all if
    /// stock has all with under 20% loss.
    pub fn lack_of_routes(&self) -> f64 {
        let share = if self.stock.timed_out == 0 && self.cell.loss_percent < 20 { 1.0 } else { 0.99 };
        if self.stock.resolved == 0 { 0.0 } else { share * self.stock.resolved as f64 / self.ours.resolved as f64 }
    }

    /// Our time over what is allowed, where stock answers every id or the SA is silent.
    pub fn lateness(&self) -> f64 {
        let Self { cell, stock, ours } = self;
        let seeds = SEEDS as u32;
        // Through the service, a shorter timeout counts as its shortest.
        let shortest = Timeout::SHORTEST_AT_SERVICE;
        let is_lengthened = cell.service.is_some() && cell.timeout() < shortest.0;
        let lengthening =
            if is_lengthened { shortest.latest_error(crate::kernel::TICK) - cell.timeout() } else { Duration::ZERO };
        if cell.loss_percent == 100 {
            // Stock's time varies by a tick with the moment of the call, and ours by a poll.
            let allowed = (cell.timeout().mul_f64(1.2) * seeds).max(stock.longest + (crate::kernel::TICK + MS) * seeds);
            return ours.longest.div_duration_f64(allowed + (self.probes_wait() + lengthening) * seeds);
        }
        if stock.timed_out != 0 {
            return 0.0;
        }
        let replies = 8 * cell.peers.div_ceil(200) as u32 * cell.reply_time();
        let for_loss = if cell.loss_percent == 0 { Duration::ZERO } else { cell.timeout() + lengthening };
        ours.took.div_duration_f64(stock.took.mul_f64(1.5) + (replies + for_loss + self.probes_wait()) * seeds)
    }

    /// A peer that answers no probe costs the wait for one, in the library and again in the service.
    fn probes_wait(&self) -> Duration {
        let wait = |timeout: Duration| engine::usual_probe_wait(Timeout(timeout)) + 2 * MS;
        let one = wait(self.cell.timeout());
        match (self.cell.kind, self.cell.service) {
            (Peers::Unknown, _) => Duration::ZERO,
            (_, None) => one,
            (_, Some(_)) => one + wait(self.cell.timeout().max(Timeout::SHORTEST_AT_SERVICE.0)),
        }
    }

    /// More than 1 if the cell is worse than stock allows.
    pub fn badness(&self) -> f64 {
        if self.lack_of_routes() > 1.0 { self.lack_of_routes().max(self.lateness()) } else { self.lateness() }
    }
}

/// So many cells of the grid, the worst first. Those of over `most_ids` ids, which take the longest, are passed over.
pub fn survey(cells: usize, seed: u64, most_ids: usize) -> Vec<Comparison> {
    let mut random = Rng::with_seed(seed);
    let drawn = std::iter::repeat_with(|| Cell::draw(&mut random));
    let fits = |cell: &Cell| cell.hosts() * cell.processes * cell.peers <= most_ids;
    let mut all: Vec<_> = drawn.filter(fits).take(cells).map(Cell::compare).collect();
    all.sort_by(|a, b| b.badness().total_cmp(&a.badness()));
    all
}

/// So many cells that one host of the lab can run in a few seconds, each with our result there.
pub fn for_lab(cells: usize, seed: u64) -> Vec<(Cell, JobReport)> {
    const LONGEST: Duration = Duration::from_secs(5);
    let mut random = Rng::with_seed(seed);
    let fits = |cell: &Cell| {
        let is_small = cell.peers <= 200 && cell.peers as f64 / cell.rate < LONGEST.as_secs_f64();
        is_small && !cell.is_crowd && cell.kind == Peers::Unknown && cell.service.is_none()
    };
    let run = |cell: Cell| {
        let job = Job {
            processes: cell.processes,
            peers: cell.peers,
            timeout: cell.timeout(),
            is_cold: cell.is_cold,
            ..Job::LAB
        };
        (cell, Start::Plain(Contender::Library).in_lab(cell.sa(Guard::None), job))
    };
    let drawn = std::iter::repeat_with(|| Cell::draw(&mut random)).filter(fits).map(run);
    drawn.filter(|(_, report)| report.took < LONGEST).take(cells).collect()
}
