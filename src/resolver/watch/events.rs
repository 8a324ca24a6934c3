//! Keeping the caches in step with both kinds of event.

use std::os::fd::RawFd;
use std::time::Duration;

use drivers::clock;
use drivers::port::Port;
use engine::port_events::Ports;
use wire::{Attachment, Endpoints, Moment};

use super::devices::{Devices, Listening};
use super::network::Network;
use crate::caches::{Caches, VerbsPort};

/// How long after one check of the events the caches may be used.
const CHECK_LIFETIME: Duration = Duration::from_millis(900);

/// Unless it is stopped, its descriptors outlive an idle helper, and events wait in them for the next one.
#[derive(Default)]
pub struct Watch {
    pub devices: Devices,
    pub network: Network,
    ports: Ports,
}

impl Watch {
    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        self.devices.fds().chain(self.network.fd())
    }

    /// Acts on every queued event, and lets the caches be used a while longer.
    pub fn check(&mut self, caches: &Caches) {
        let now = clock::now();
        self.take_port_events(caches, now);
        self.network.drain(caches);
        caches.freshness.set_watched_until(now + CHECK_LIFETIME);
    }

    /// See [`Devices::share`]. No event that has come is lost.
    pub fn share_devices(&mut self, caches: &Caches) {
        self.take_port_events(caches, clock::now());
        self.devices.share();
    }

    fn take_port_events(&mut self, caches: &Caches, now: Moment) {
        if self.ports.check(self.devices.drain(), now) {
            log::debug!("a local port changed: dropping all paths");
            caches.note_port_change();
        }
    }

    /// Closes every descriptor. Events will be missed, so this process trusts nothing that was asked for up to now.
    pub fn stop(&mut self, caches: &Caches) {
        self.devices = Devices::default();
        self.network.stop(caches);
        caches.freshness.note_port_change();
    }

    /// How the port of these ends is attached, which is read only while we listen to that port. `None` until
    /// a caller's thread has opened the device. It needs no opening if there is a `port`.
    pub fn attachment(&mut self, caches: &Caches, port: Option<VerbsPort>, ends: &Endpoints) -> Option<Attachment> {
        if let Some(attachment) = caches.attachments.get(&caches.freshness, port, ends, clock::coarse()) {
            return Some(attachment);
        }
        let read_at = clock::now();
        let found = port.map_or_else(|| Port::owning(ends.sgid), |port| Port::named(port.device.name(), port.number));
        let context = port.map(|port| port.context.command_fd());
        let attachment = match found.filter(|found| found.technology.has_sa()) {
            None => Attachment::default(),
            // Listen first, so that no change falls between reading and listening.
            Some(found) => match self.devices.listen_to(&found, context, caches.settings.ttl) {
                Listening::Yes => found.attachment(ends.pkey).unwrap_or_default(),
                Listening::Cannot => Attachment::default(),
                Listening::NotYet => return None,
            },
        };
        caches.attachments.put(port, ends, attachment, read_at);
        Some(attachment)
    }
}
