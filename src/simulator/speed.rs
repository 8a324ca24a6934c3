//! How fast hosts are, and the queues in which packets wait for them.

use std::collections::VecDeque;
use std::time::Duration;

use wire::Moment;

const US: Duration = Duration::from_micros(1);

#[derive(Clone, Copy, Debug)]
pub struct HostSpeed {
    /// What a process's first use of the library costs it.
    pub set_up: Duration,
    /// What one id costs its process, from its making to its route's event.
    pub id: Duration,
    pub cores: usize,
    /// What a probe costs, which the kernel's one worker answers in order.
    pub probe: Duration,
    /// What it costs to tell the service of an old path's use, and for the service to read that.
    pub message: Duration,
    /// What it costs to answer an ARP request, and to discard a broadcast that is for another.
    pub arp: Duration,
    pub broadcast: Duration,
    /// What an ARP reply costs. rdma_cm then looks again at every address that it waits for, and wakes the ids' processes.
    pub neighbour: Duration,
    /// What ibacm takes between one query's reply and the next query.
    pub ibacm: Duration,
}

impl HostSpeed {
    /// Fitted to the lab, whose two emulated CPUs also do the peers' work.
    pub const LAB: Self = Self {
        set_up: US.saturating_mul(11_000),
        id: US.saturating_mul(420),
        cores: 2,
        probe: US.saturating_mul(1000),
        message: US.saturating_mul(1300),
        arp: US.saturating_mul(1500),
        broadcast: Duration::ZERO,
        neighbour: US.saturating_mul(2800),
        ibacm: US.saturating_mul(4500),
    };
    /// An assumption: a twentieth of the lab's times, and 500,000 broadcasts a second.
    pub const SERVER: Self = {
        const fn twentieth(time: Duration) -> Duration {
            Duration::from_nanos(time.as_nanos() as u64 / 20)
        }
        Self {
            set_up: twentieth(Self::LAB.set_up),
            id: twentieth(Self::LAB.id),
            cores: 8,
            probe: twentieth(Self::LAB.probe),
            message: twentieth(Self::LAB.message),
            arp: twentieth(Self::LAB.arp),
            broadcast: US.saturating_mul(2),
            neighbour: twentieth(Self::LAB.neighbour),
            ibacm: twentieth(Self::LAB.ibacm),
        }
    };

    /// How long each of so many processes takes over work that all of them do.
    pub fn shared_among(self, processes: usize, work: Duration) -> Duration {
        work * processes.max(self.cores) as u32 / self.cores as u32
    }
}

/// Packets that one CPU takes in order. In a job each host gets as many as it sends, so a simulated host's own
/// queue stands for its peers'.
#[derive(Default)]
pub struct ReceiveQueue {
    free_at: Moment,
}

impl ReceiveQueue {
    /// The kernel's usual numbers of receive buffers.
    pub const FOR_PROBES: u32 = 512;
    pub const FOR_IPOIB: u32 = 256;
    /// For work that waits outside any ring.
    pub const UNLIMITED: u32 = u32::MAX;

    /// When a packet that comes now has been dealt with. `None` if there is no room for it.
    pub fn take(&mut self, cost: Duration, room: u32, now: Moment) -> Option<Moment> {
        (self.free_at.since(now) <= cost * room).then(|| {
            self.free_at = self.free_at.max(now) + cost;
            self.free_at
        })
    }
}

/// The broadcasts that reach every host. Each simulated one stands for those of a part of the crowd, which do not
/// all leave in the same instant.
#[derive(Default)]
pub struct Broadcasts(VecDeque<Moment>);

impl Broadcasts {
    const SPREAD: Duration = Duration::from_millis(100);

    pub fn note(&mut self, now: Moment) {
        self.0.push_back(now);
    }

    /// The chance that a packet finds room in its receiver's IPoIB ring.
    pub fn chance_of_room(&mut self, crowd: f64, cost: Duration, now: Moment) -> f64 {
        while self.0.pop_front_if(|sent| now.since(*sent) > Self::SPREAD).is_some() {}
        let (work, capacity) =
            (cost.mul_f64(crowd * self.0.len() as f64), Self::SPREAD + cost * ReceiveQueue::FOR_IPOIB);
        if work <= capacity { 1.0 } else { capacity.div_duration_f64(work) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_drops_what_comes() {
        let mut queue = ReceiveQueue::default();
        let done: Vec<_> = (0..4).map(|_| queue.take(US, 2, Moment(0))).collect();
        assert_eq!(done, [Some(Moment(1000)), Some(Moment(2000)), Some(Moment(3000)), None]);
    }

    #[test]
    fn a_storm_of_broadcasts_leaves_little_room_until_it_is_over() {
        let mut broadcasts = Broadcasts::default();
        (0..100).for_each(|_| broadcasts.note(Moment(0)));
        let mut chance =
            |crowd, ms: u64| (100.0 * broadcasts.chance_of_room(crowd, 2 * US, Moment(ms * 1_000_000))) as u32;
        assert_eq!([chance(1.0, 0), chance(5000.0, 0), chance(5000.0, 101)], [100, 10, 100]);
    }
}
