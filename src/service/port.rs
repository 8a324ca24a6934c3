//! One local port through its ups and downs. Each change of its state ends a `PortLink` and begins another.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::port::Port;
use drivers::verbs::PortEvents;
use engine::port_events::SETTLE;
use engine::upkeep::Pacer;
use wire::Moment;

use crate::Shared;
use crate::link::PortLink;

const RETRY: Duration = Duration::from_secs(2);

pub struct ServedPort {
    pub port: Port,
    events: Option<PortEvents>,
    link: Option<PortLink>,
    /// When to try for a link, while there is none.
    opens_at: Moment,
    /// As the last link left it.
    pacer: Pacer,
    /// It outlives a link, or programs would go back to `qos off` until the next had asked.
    pub has_seen_qos: bool,
    complaint: String,
}

impl ServedPort {
    pub fn new(port: Port, pacer: Pacer) -> Self {
        Self {
            port,
            events: None,
            link: None,
            opens_at: Moment::PAST,
            pacer,
            has_seen_qos: false,
            complaint: String::new(),
        }
    }

    pub fn link(&mut self) -> Option<&mut PortLink> {
        self.link.as_mut()
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.events.iter().map(PortEvents::fd).chain(self.link.iter().flat_map(PortLink::fds))
    }

    pub fn next_due(&self) -> Moment {
        self.link.as_ref().map_or(self.opens_at, PortLink::next_due)
    }

    /// False once the port has gone.
    pub fn serve(&mut self, shared: &Shared) -> bool {
        let Err(error) = self.try_to_serve(shared) else { return true };
        self.end_link(shared, RETRY);
        // An open context can keep a driver from unloading.
        self.events = None;
        if error.to_string() != self.complaint {
            self.complaint = error.to_string();
            log::warn!("{}: {error}", self.port);
        }
        Port::named(&self.port.device, self.port.number).as_ref() == Some(&self.port)
    }

    fn try_to_serve(&mut self, shared: &Shared) -> io::Result<()> {
        if self.has_changed()? {
            if self.link.is_some() {
                log::info!("{}: the port or its SM changed; its paths wait for a sample to agree", self.port);
            }
            self.end_link(shared, SETTLE);
        }
        if self.link.is_none() && clock::now() >= self.opens_at {
            let events = self.events.take().map_or_else(|| PortEvents::open(&self.port.device), Ok)?;
            self.events = Some(events);
            self.link = Some(PortLink::open(&self.port, shared, self.pacer.clone())?);
            self.complaint.clear();
        }
        let Some(link) = &mut self.link else { return Ok(()) };
        link.serve(shared)?;
        self.has_seen_qos = link.server.upkeep.qos_is_on().unwrap_or(self.has_seen_qos);
        Ok(())
    }

    fn has_changed(&self) -> io::Result<bool> {
        let mut changed = false;
        while let Some(number) = self.events.as_ref().map_or(Ok(None), PortEvents::next_changed_port)? {
            changed |= number == self.port.number;
        }
        Ok(changed)
    }

    /// Replies that are still on their way go with the link's umad descriptor.
    pub fn end_link(&mut self, shared: &Shared, pause: Duration) {
        if let Some(link) = self.link.take() {
            self.pacer = link.close(shared);
        }
        self.opens_at = clock::now() + pause;
    }

    /// Begins another link, which has the settings as they are now.
    pub fn start_over(&mut self, shared: &Shared) {
        self.end_link(shared, Duration::ZERO);
        (self.pacer.ttl, self.pacer.service_ttl) = (shared.settings.ttl, shared.settings.service_ttl);
    }

    pub fn leave(&mut self, shared: &Shared) {
        if let Some(link) = &mut self.link {
            link.unsubscribe();
        }
        self.end_link(shared, Duration::ZERO);
    }
}
