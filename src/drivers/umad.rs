//! Sending and receiving MADs through libibumad.
//!
//! A request keeps one of the kernel's places until it is answered or times out, and a port may have only 16.
//! It cannot be cancelled, except by unregistering the agent that sent it. So requests are spread over agents.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_long};
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use once_cell::race::OnceBox;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::port::Port;
use crate::sys::library::{Library, functions};
use engine::sa_client::{MadAddress, Packet};
use wire::Gid;
use wire::mad::{CLASS, CLASS_VERSION, MadHeader, method};

functions! {
    struct Functions {
        umad_open_port(*const c_char, c_int) -> c_int;
        umad_close_port(c_int) -> c_int;
        umad_register(c_int, c_int, c_int, u8, *mut c_long) -> c_int;
        umad_unregister(c_int, c_int) -> c_int;
        umad_send(c_int, c_int, *mut u64, c_int, c_int, c_int) -> c_int;
        umad_recv(c_int, *mut u64, *mut c_int, c_int) -> c_int;
    }
}

/// `struct ib_user_mad`, which comes before each MAD.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Envelope {
    agent: u32,
    status: u32,
    filled_in_by_library: [u32; 3],
    queue_pair: U32,
    qkey: U32,
    lid: U16,
    sl: u8,
    path_bits: u8,
    has_grh: u8,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    gid: Gid,
    flow_label: U32,
    pkey_index: u16,
    reserved: [u8; 6],
}

const ENVELOPE: usize = size_of::<Envelope>();
/// Room for any one MAD, Omni-Path's included.
const ONE_MAD: usize = 2048;
/// A descriptor can have 32, and one of those is the listener.
const MOST_AGENTS: usize = 31;

pub struct Umad {
    library: &'static Functions,
    port: c_int,
    /// It hears traps and acknowledges them, and sends no request.
    listener: Option<c_int>,
    agents: Vec<Agent>,
}

struct Agent {
    number: c_int,
    /// The transaction IDs of its requests that the kernel still holds.
    in_kernel: Vec<u32>,
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(result) }
}

fn transaction_of(mad: &[u8]) -> Option<u32> {
    MadHeader::parse(mad).map(|header| header.transaction.get())
}

fn buffer(mad_length: usize) -> Vec<u64> {
    vec![0; (ENVELOPE + mad_length).div_ceil(size_of::<u64>())]
}

impl Umad {
    pub fn open(port: &Port, for_traps: bool) -> io::Result<Self> {
        static FUNCTIONS: OnceBox<Functions> = OnceBox::new();
        let library = FUNCTIONS.get_or_try_init(|| {
            let found = Library::open(c"libibumad.so.3").and_then(Functions::find);
            found.map(Box::new).ok_or_else(|| io::Error::other("libibumad.so.3 is not installed"))
        })?;
        let name = CString::new(port.device.as_str())?;
        // SAFETY: the name is a C string.
        let opened = check(unsafe { (library.umad_open_port)(name.as_ptr(), port.number.into()) });
        let port = opened.map_err(|error| io::Error::other(format!("cannot open its umad device: {error}")))?;
        let mut umad = Self { library, port, listener: None, agents: Vec::new() };
        umad.add_agent()?;
        if for_traps {
            umad.listener = umad.register(1 << method::REPORT).ok();
        }
        Ok(umad)
    }

    pub fn hears_traps(&self) -> bool {
        self.listener.is_some()
    }

    fn add_agent(&mut self) -> io::Result<()> {
        self.agents.push(Agent { number: self.register(0)?, in_kernel: Vec::new() });
        Ok(())
    }

    fn register(&self, unsolicited_methods: c_long) -> io::Result<c_int> {
        const RMPP_VERSION: u8 = 1;
        let mut mask = [unsolicited_methods, 0, 0, 0];
        // SAFETY: the port is open, and the mask has at least 128 bits.
        check(unsafe {
            (self.library.umad_register)(self.port, CLASS.into(), CLASS_VERSION.into(), RMPP_VERSION, mask.as_mut_ptr())
        })
    }

    /// libibumad's handle for a port is its descriptor.
    pub fn fd(&self) -> RawFd {
        self.port
    }

    /// Frees the kernel's places of requests whose replies nobody awaits. An agent that also has an awaited
    /// request stays until that has ended.
    pub fn drop_unwanted(&mut self, is_awaited: impl Fn(u32) -> bool) {
        let is_spent =
            |agent: &mut Agent| !agent.in_kernel.is_empty() && !agent.in_kernel.iter().any(|&id| is_awaited(id));
        for agent in self.agents.extract_if(.., is_spent) {
            // SAFETY: the port is open, and the agent is not used again.
            unsafe { (self.library.umad_unregister)(self.port, agent.number) };
        }
    }

    /// Only an acknowledgement has no timeout.
    pub fn send(&mut self, packet: &Packet, timeout: Duration) -> io::Result<()> {
        if let Some(listener) = self.listener.filter(|_| timeout.is_zero()) {
            return self.send_by(listener, packet, timeout);
        }
        if self.agents.len() < MOST_AGENTS && self.agents.iter().all(|agent| !agent.in_kernel.is_empty()) {
            self.add_agent()?;
        }
        let least_busy = (0..self.agents.len()).min_by_key(|&index| self.agents[index].in_kernel.len()).unwrap_or(0);
        self.send_by(self.agents[least_busy].number, packet, timeout)?;
        self.agents[least_busy].in_kernel.extend(transaction_of(&packet.mad));
        Ok(())
    }

    fn send_by(&self, agent: c_int, packet: &Packet, timeout: Duration) -> io::Result<()> {
        let MadAddress { lid, sl, queue_pair, qkey, pkey_index, gid } = packet.address;
        let envelope = Envelope {
            queue_pair: queue_pair.into(),
            qkey: qkey.into(),
            lid: lid.into(),
            sl,
            has_grh: gid.is_some().into(),
            hop_limit: gid.is_some().into(),
            gid: gid.unwrap_or_default(),
            pkey_index,
            ..Envelope::new_zeroed()
        };
        let (length, mut words) = (packet.mad.len(), buffer(packet.mad.len()));
        words.as_mut_bytes()[..ENVELOPE + length].copy_from_slice(&[envelope.as_bytes(), &packet.mad].concat());
        // SAFETY: the buffer holds an envelope and `length` more bytes.
        check(unsafe {
            (self.library.umad_send)(
                self.port,
                agent,
                words.as_mut_ptr(),
                length as c_int,
                timeout.as_millis() as c_int,
                0,
            )
        })
        .map(drop)
    }

    /// The next packet, without waiting. The kernel has reassembled it.
    pub fn receive(&mut self) -> io::Result<Option<Packet>> {
        let mut length = ONE_MAD as c_int;
        let words = loop {
            let mut words = buffer(length as usize);
            // SAFETY: the buffer has room for an envelope and `length` more bytes.
            match unsafe { (self.library.umad_recv)(self.port, words.as_mut_ptr(), &mut length, 0) } {
                // The packet stays queued, and `length` now says what it needs.
                result if result == -libc::ENOSPC => {}
                result if result == -libc::EAGAIN => return Ok(None),
                result => break check(result).map(|_| words)?,
            }
        };
        let Ok((envelope, mad)) = Envelope::read_from_prefix(words.as_bytes()) else { return Ok(None) };
        let address = MadAddress {
            lid: envelope.lid.get(),
            sl: envelope.sl,
            queue_pair: envelope.queue_pair.get(),
            qkey: envelope.qkey.get(),
            pkey_index: envelope.pkey_index,
            gid: (envelope.has_grh != 0).then_some(envelope.gid),
        };
        if let Some(agent) = self.agents.iter_mut().find(|agent| agent.number as u32 == envelope.agent) {
            agent.in_kernel.retain(|&id| Some(id) != transaction_of(mad));
        }
        Ok(Some(Packet { address, mad: mad[..length as usize].to_vec(), timed_out: envelope.status != 0 }))
    }
}

impl Drop for Umad {
    fn drop(&mut self) {
        // SAFETY: the port is open, and is not used again.
        unsafe { (self.library.umad_close_port)(self.port) };
    }
}

#[cfg(feature = "layout")]
pub(crate) fn layout() -> Vec<String> {
    crate::layout!(
        "struct ib_user_mad",
        Envelope,
        whole,
        status = "status",
        queue_pair = "addr.qpn",
        qkey = "addr.qkey",
        lid = "addr.lid",
        sl = "addr.sl",
        has_grh = "addr.grh_present",
        hop_limit = "addr.hop_limit",
        gid = "addr.gid",
        pkey_index = "addr.pkey_index"
    )
    .into()
}
