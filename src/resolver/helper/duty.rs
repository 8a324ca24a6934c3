//! Which thread is on duty, and waking it.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::sys::descriptor::Descriptor;
use drivers::sys::thread::Thread;
use rustix::event::{EventfdFlags, eventfd};
use wire::Moment;

use crate::caches::Namespace;
use crate::ids::HelperFitness;

/// While routes are being made, the thread looks for work this often. That costs a route less than waking it.
const ATTENTIVE_INTERVAL: Duration = Duration::from_millis(10);
/// It goes on doing so for this long after the last work was due.
const ATTENTIVE_SPAN: Duration = Duration::from_millis(50);
/// It is not woken for work that it will see this soon after it is due.
const TOLERATED_DELAY: Duration = Duration::from_micros(2500);

#[derive(Clone, Copy, Default)]
enum Sleep {
    /// It is running, or has been woken.
    #[default]
    Awake,
    Until(Moment),
}

#[derive(Default)]
pub struct Duty {
    /// An eventfd, which is present while a thread is on duty.
    wakeup: Option<Descriptor>,
    /// Counts threads, so that each can tell when it has been relieved.
    generation: u64,
    thread: Option<Thread>,
    sleep: Sleep,
    attentive_until: Moment,
    pub namespace: Namespace,
    pub fitness: HelperFitness,
    /// The thread is about to be relieved, and is to hold no address any longer.
    pub is_ending: bool,
}

fn new_wakeup() -> io::Result<Descriptor> {
    Descriptor::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

impl Duty {
    pub fn is_taken(&self) -> bool {
        self.wakeup.is_some()
    }

    pub fn is_held_by(&self, generation: u64) -> bool {
        self.is_taken() && self.generation == generation
    }

    /// `run` gets the new thread's generation.
    pub fn start(&mut self, run: impl FnOnce(u64) + Send + 'static) -> io::Result<()> {
        let (wakeup, generation) = (new_wakeup()?, self.generation);
        let thread = Thread::spawn(c"rdmaresolve", move || run(generation))?;
        self.fitness = if thread.is_ordinary { HelperFitness::Fit } else { HelperFitness::Unfit };
        (self.thread, self.wakeup) = (Some(thread), Some(wakeup));
        Ok(())
    }

    /// The thread ends when it next wakes. Keep the returned eventfd open until then, to be sure that it does.
    pub fn relieve(&mut self) -> Option<Descriptor> {
        (self.generation, self.fitness, self.is_ending) = (self.generation + 1, HelperFitness::Unfit, false);
        self.wake();
        self.wakeup.take()
    }

    pub fn take_thread(&mut self) -> Option<Thread> {
        self.thread.take()
    }

    pub fn fd(&self) -> Option<RawFd> {
        self.wakeup.as_ref().map(|wakeup| wakeup.number())
    }

    pub fn wake(&mut self) {
        if let (Sleep::Until(_), Some(wakeup)) = (std::mem::take(&mut self.sleep), &self.wakeup)
            && let Ok(fd) = wakeup.get()
        {
            let _ = rustix::io::write(fd, &1u64.to_ne_bytes());
        }
    }

    pub fn wake_by(&mut self, due_at: Moment) {
        if due_at != Moment::NEVER {
            let soon = due_at.min(clock::coarse() + ATTENTIVE_INTERVAL);
            self.attentive_until = self.attentive_until.max(soon + ATTENTIVE_SPAN);
        }
        if matches!(self.sleep, Sleep::Until(end) if end > due_at + TOLERATED_DELAY) {
            self.wake();
        }
    }

    /// For the thread. `clears` has it take any wake-up, and replace an eventfd that the host has closed.
    pub fn begin_round(&mut self, clears: bool) -> io::Result<()> {
        self.sleep = Sleep::Awake;
        match self.wakeup.as_ref().filter(|_| clears).map(|wakeup| wakeup.get()) {
            None => {}
            Some(Ok(fd)) => drop(rustix::io::read(fd, &mut [0; 8])),
            Some(Err(_)) => self.wakeup = Some(new_wakeup()?),
        }
        Ok(())
    }

    /// For the thread. Returns when it is to wake. While requests are held, the engine's own polling will do.
    pub fn end_round(&mut self, due_at: Moment, holds_requests: bool, now: Moment) -> Moment {
        let is_attentive = now < self.attentive_until && !holds_requests;
        let end = if is_attentive { due_at.min(now + ATTENTIVE_INTERVAL) } else { due_at };
        self.sleep = Sleep::Until(end);
        end
    }
}
