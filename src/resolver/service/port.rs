//! One local port through its ups and downs. Each change of its state ends a `Link` and begins another.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use super::Shared;
use super::link::Link;
use super::pacing::Pacer;
use drivers::clock;
use drivers::port::Port;
use drivers::verbs::{PortEvents, SETTLE};
use wire::Moment;

const RETRY: Duration = Duration::from_secs(2);

pub struct ServedPort {
    pub port: Port,
    events: Option<PortEvents>,
    link: Option<Link>,
    /// When to try for a link, while there is none.
    opens_at: Moment,
    /// It outlives links, so that a flapping port cannot fetch out of turn.
    pacer: Pacer,
    complaint: String,
}

impl ServedPort {
    pub fn new(port: Port, pacer: Pacer) -> Self {
        Self { port, events: None, link: None, opens_at: Moment::PAST, pacer, complaint: String::new() }
    }

    pub fn link(&mut self) -> Option<&mut Link> {
        self.link.as_mut()
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.events.iter().map(PortEvents::fd).chain(self.link.iter().map(Link::fd))
    }

    pub fn next_due(&self) -> Moment {
        self.link.as_ref().map_or(self.opens_at, Link::next_due)
    }

    /// False once the port has gone.
    pub fn serve(&mut self, shared: &Shared) -> bool {
        let Err(error) = self.try_to_serve(shared) else { return true };
        self.end_link(shared, RETRY);
        if error.to_string() != self.complaint {
            self.complaint = error.to_string();
            log::warn!("{}: {error}", self.port);
        }
        Port::named(&self.port.device, self.port.number).as_ref() == Some(&self.port)
    }

    fn try_to_serve(&mut self, shared: &Shared) -> io::Result<()> {
        if self.has_changed().inspect_err(|_| self.events = None)? {
            if self.link.is_some() {
                log::info!("{}: the port or its SM changed; dropping its paths", self.port);
            }
            self.end_link(shared, SETTLE);
        }
        if self.link.is_none() && clock::now() >= self.opens_at {
            let events = self.events.take().map_or_else(|| PortEvents::open(&self.port.device), Ok)?;
            self.link = Some(Link::open(&self.port, self.events.insert(events), shared, &self.pacer)?);
            self.complaint.clear();
        }
        self.link.as_mut().map_or(Ok(()), |link| link.serve(shared, &mut self.pacer))
    }

    fn has_changed(&self) -> io::Result<bool> {
        let mut changed = false;
        while let Some(number) = self.events.as_ref().map_or(Ok(None), PortEvents::next_changed_port)? {
            changed |= number == self.port.number;
        }
        Ok(changed)
    }

    /// Replies that are still on their way go with the link's umad descriptor.
    fn end_link(&mut self, shared: &Shared, pause: Duration) {
        if let Some(link) = self.link.take() {
            link.close(shared);
        }
        self.opens_at = clock::now() + pause;
    }

    pub fn leave(&mut self, shared: &Shared) {
        if let Some(link) = &mut self.link {
            link.unsubscribe();
        }
        self.end_link(shared, Duration::ZERO);
    }
}
