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
    open: Vec<PortEvents>,
    /// Ports whose devices a caller's thread is to open.
    wanted: Vec<Port>,
    /// By the device's name.
    attempts: BTreeMap<String, Attempt>,
}

impl Devices {
    /// Only a caller's thread may give librdmacm's context for the port. After a failure, it tries again in `retry`.
    pub fn listen_to(&mut self, port: &Port, context: Option<RawFd>, retry: Duration) -> Listening {
        let name = port.device.as_str();
        match (self.state(name, retry), context) {
            (Listening::NotYet, Some(fd)) => {
                self.add(name, PortEvents::beside(name, fd).or_else(|_| PortEvents::open(name)))
            }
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
        self.open.iter().any(|events| events.device() == name)
    }

    pub fn any_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// Each with whether it is for the first time.
    pub fn wanted(&self) -> Vec<(Port, bool)> {
        self.wanted.iter().map(|port| (port.clone(), !self.attempts.contains_key(&port.device))).collect()
    }

    pub fn add(&mut self, name: &str, opened: io::Result<PortEvents>) {
        self.wanted.retain(|port| port.device != name);
        let attempt = if opened.is_ok() { Attempt::Opened } else { Attempt::FailedAt(clock::now()) };
        self.attempts.insert(name.to_owned(), attempt);
        match opened {
            Ok(events) if !self.is_open(name) => self.open.push(events),
            Ok(_) => {}
            Err(error) => log::warn!("{name}: cannot listen for port events, so it is not cached: {error}"),
        }
    }

    pub(super) fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.open.iter().map(PortEvents::fd)
    }

    /// Reads every queued event. True if a port with an SA has changed, or a device has gone.
    pub(super) fn drain(&mut self) -> bool {
        let mut has_changed = false;
        self.open.retain(|events| {
            loop {
                match events.next_changed_port() {
                    Ok(None) => return true,
                    Ok(Some(n)) => {
                        has_changed |= Port::named(events.device(), n).is_none_or(|port| port.technology.has_sa())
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
