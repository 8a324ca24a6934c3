//! Talking to the subnet administrator directly, which needs access to umad.

use std::io;
use std::os::fd::RawFd;

use engine::sa_client::{MadAddress, SaClient, SaEvent};

use crate::clock;
use crate::port::Port;
use crate::umad::Umad;
use crate::verbs::port_needs_grh;

/// A client joined to one port.
pub struct Session {
    umad: Umad,
    pub client: SaClient,
}

impl Session {
    /// Only one process on a port can hear traps, so ask to only if they matter.
    pub fn open(port: &Port, for_traps: bool) -> io::Result<Self> {
        /// The GUID by which a port that must send a GRH reaches the SA.
        const SA_GUID: u64 = 0x0200_0000_0000_0002;
        let subnet = port.subnet().ok_or_else(|| io::Error::other("the port is not active"))?;
        let lid = u16::try_from(subnet.sm_lid).ok().filter(|&lid| lid < 0xc000);
        let address = MadAddress {
            lid: lid.ok_or_else(|| io::Error::other("the SM has an extended LID, which umad cannot address"))?,
            sl: port.sm_sl(),
            queue_pair: 1,
            qkey: 0x8001_0000,
            pkey_index: port.sa_pkey_index(),
            gid: port_needs_grh(&port.device, port.number)?
                .then(|| port.gids().next().unwrap_or_default().with_guid(SA_GUID)),
        };
        Ok(Self {
            umad: Umad::open(port, for_traps)?,
            client: SaClient::new(address, port.pkeys().collect(), fastrand::Rng::new()),
        })
    }

    pub fn fd(&self) -> RawFd {
        self.umad.fd()
    }

    pub fn hears_traps(&self) -> bool {
        self.umad.hears_traps()
    }

    /// Receives what has come and sends what is due, without waiting.
    pub fn pump(&mut self) -> io::Result<Vec<SaEvent>> {
        let mut events = Vec::new();
        while let Some(packet) = self.umad.receive()? {
            events.extend(self.client.receive(packet, clock::now()));
        }
        events.extend(self.client.expire(clock::now()));
        self.umad.drop_unwanted(|transaction| self.client.awaits(transaction));
        while let Some((packet, timeout)) = self.client.next_to_send(clock::now()) {
            // The client's own deadline covers a packet that never left.
            if let Err(error) = self.umad.send(&packet, timeout) {
                log::debug!("cannot send to the SA: {error}");
            }
        }
        Ok(events)
    }
}
