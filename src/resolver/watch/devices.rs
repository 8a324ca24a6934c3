//! The devices whose port events we listen to.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::port::Port;
use drivers::verbs::PortEvents;
use wire::Moment;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listening {
    Yes,
    Cannot,
    /// A caller's thread has to open the device first.
    NotYet,
}

#[derive(Clone, Copy)]
enum Attempt {
    Opened,
    FailedAt(Moment),
}

#[derive(Default)]
pub struct Devices {
    /// Each with one of its device's ports.
    open: Vec<(Port, PortEvents)>,
    /// Ports whose devices a caller's thread is to open.
    wanted: Vec<Port>,
    /// By the device's name.
    attempts: BTreeMap<String, Attempt>,
    /// How many callers' threads are opening one.
    opening: usize,
    /// Whether librdmacm has its contexts open, or soon will.
    is_shared: bool,
}

/// A device for a caller's thread to open, and how.
pub struct WantedDevice {
    pub port: Port,
    /// If we have lost a stream of events, the host may have closed librdmacm's descriptors as well.
    pub may_borrow: bool,
    /// librdmacm never closes a context, so it is not made to open one that its program has no use for.
    pub prefers_own: bool,
}

impl Devices {
    /// Only a caller's thread may give librdmacm's context for the port. After a failure, it tries again in `retry`.
    pub fn listen_to(&mut self, port: &Port, context: Option<RawFd>, retry: Duration) -> Listening {
        let name = port.device.as_str();
        match (self.state(name, retry), context) {
            (Listening::NotYet, Some(fd)) => self.add(port, PortEvents::beside(fd).or_else(|_| PortEvents::open(name))),
            (Listening::NotYet, None) if self.wanted.iter().all(|wanted| wanted.device != name) => {
                self.wanted.push(port.clone())
            }
            _ => {}
        }
        self.state(name, retry)
    }

    fn state(&self, name: &str, retry: Duration) -> Listening {
        match self.attempts.get(name) {
            _ if self.is_open(name) => Listening::Yes,
            Some(&Attempt::FailedAt(at)) if clock::now() < at + retry => Listening::Cannot,
            _ => Listening::NotYet,
        }
    }

    fn is_open(&self, name: &str) -> bool {
        self.open.iter().any(|(port, _)| port.device == name)
    }

    pub fn any_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// Call [`Devices::end_opening`] for each.
    pub fn begin_opening(&mut self) -> Vec<WantedDevice> {
        self.opening += self.wanted.len();
        let wanted = |port: &Port| WantedDevice {
            port: port.clone(),
            may_borrow: !self.attempts.contains_key(&port.device),
            prefers_own: !self.is_shared,
        };
        self.wanted.iter().map(wanted).collect()
    }

    pub fn end_opening(&mut self, wanted: &WantedDevice, opened: io::Result<PortEvents>) {
        self.opening = self.opening.saturating_sub(1);
        // One that has missed the hand-over would be kept for ever. Its device stays wanted.
        if !(wanted.prefers_own && self.is_shared && opened.as_ref().is_ok_and(PortEvents::has_own_context)) {
            self.add(&wanted.port, opened);
        }
    }

    pub fn is_opening(&self) -> bool {
        self.opening != 0
    }

    pub fn has_own_contexts(&self) -> bool {
        self.open.iter().any(|(_, events)| events.has_own_context())
    }

    pub fn any_failed(&self) -> bool {
        self.attempts.values().any(|attempt| matches!(attempt, Attempt::FailedAt(_)))
    }

    /// From now on, librdmacm's contexts are used. Ours are closed, and their devices are wanted again.
    pub(super) fn share(&mut self) {
        if !std::mem::replace(&mut self.is_shared, true) {
            for (port, _) in self.open.extract_if(.., |(_, events)| events.has_own_context()) {
                self.attempts.remove(&port.device);
                self.wanted.push(port);
            }
        }
    }

    fn add(&mut self, port: &Port, opened: io::Result<PortEvents>) {
        let name = &port.device;
        self.wanted.retain(|wanted| wanted.device != *name);
        let attempt = if opened.is_ok() { Attempt::Opened } else { Attempt::FailedAt(clock::now()) };
        self.attempts.insert(name.clone(), attempt);
        match opened {
            Ok(events) if !self.is_open(name) => self.open.push((port.clone(), events)),
            Ok(_) => {}
            Err(error) => log::warn!("{name}: cannot listen for port events, so it is not cached: {error}"),
        }
    }

    pub(super) fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.open.iter().map(|(_, events)| events.fd())
    }

    /// Reads every queued event. True if a port with an SA has changed, or a device has gone.
    pub(super) fn drain(&mut self) -> bool {
        let mut has_changed = false;
        self.open.retain(|(port, events)| {
            loop {
                match events.next_changed_port() {
                    Ok(None) => return true,
                    Ok(Some(n)) => {
                        has_changed |= Port::named(&port.device, n).is_none_or(|port| port.technology.has_sa())
                    }
                    Err(_) => {
                        has_changed = true;
                        return false;
                    }
                }
            }
        });
        has_changed
    }
}
