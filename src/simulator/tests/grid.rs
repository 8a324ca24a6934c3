//! A part of the grid that is quick enough for every run. `simulate CELLS SEED` runs more of it.

use simulator::grid::{Cell, Peers, survey};
use simulator::{Guard, KernelKind};

#[test]
fn no_cell_is_worse_than_stock_allows() {
    let worst = survey(40, 1, usize::MAX).remove(0);
    println!("The worst cell uses {:.0}% of what is allowed: {worst:?}", 100.0 * worst.badness());
    assert!(worst.badness() <= 1.0);
}

#[test]
fn nor_are_these_hard_ones() {
    const COLD: Cell = Cell { is_cold: true, ..Cell::IDLE };
    const SERVED: Cell = Cell { service: Some(Guard::TablesAndTopology), ..Cell::IDLE };
    const COLD_SERVED: Cell = Cell { is_cold: true, ..SERVED };
    let cells = [
        // Lost queries of IPoIB's fill the kernel's sixteen places.
        Cell { loss_percent: 19, rate: 700.0, kernel: KernelKind::Capped, ..COLD },
        Cell { loss_percent: 19, kernel: KernelKind::Capped, ..COLD },
        // So would those of ids that ask for themselves, for a tenth of a long timeout.
        Cell { loss_percent: 19, rate: 700.0, timeout_ms: 20_000, kernel: KernelKind::Capped, ..COLD },
        // Every process wants the same dead peers.
        Cell {
            latency_ms: 300,
            rate: 50.0,
            timeout_ms: 20_000,
            peers: 30,
            processes: 16,
            kind: Peers::SomeDead,
            ..COLD
        },
        // The timeout is only a few ticks.
        Cell { loss_percent: 19, timeout_ms: 10, ..COLD },
        // One IPoIB resends faster than the SA answers.
        Cell { latency_ms: 600, rate: 5.0, timeout_ms: 20_000, peers: 3, ..COLD },
        // A lone turn's resends make the queue, so its pause must stand.
        Cell { latency_ms: 300, rate: 5.0, timeout_ms: 20_000, peers: 3, processes: 16, ..COLD },
        // The test that follows a slow first answer is lost, twice.
        Cell { latency_ms: 120, loss_percent: 19, rate: 700.0, timeout_ms: 500, peers: 30, ..COLD },
        // All but one process wait for another's reply.
        Cell { peers: 1, processes: 4, ..COLD },
        // The service must resend IPoIB's query, or give up on a probe, well within a short timeout.
        Cell { loss_percent: 2, timeout_ms: 100, ..COLD_SERVED },
        Cell { timeout_ms: 100, peers: 1, kind: Peers::Mute, ..COLD_SERVED },
        // Its resends make replies late, as a queue would.
        Cell { latency_ms: 600, loss_percent: 19, ..SERVED },
        Cell { latency_ms: 600, loss_percent: 19, ..COLD_SERVED },
        // It answers a test of a silent SA from its table.
        Cell {
            loss_percent: 100,
            timeout_ms: 20_000,
            peers: 30,
            kind: Peers::Mute,
            service: Some(Guard::None),
            ..COLD
        },
        // It probes dead peers again.
        Cell { latency_ms: 20, timeout_ms: 20_000, processes: 4, kind: Peers::SomeDead, ..SERVED },
    ];
    let worse: Vec<_> = cells.into_iter().map(Cell::compare).filter(|found| found.badness() > 1.0).collect();
    assert!(worse.is_empty(), "{worse:#?}");
}
