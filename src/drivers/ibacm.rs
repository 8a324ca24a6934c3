//! Questions to a running ibacm.
//!
//! Each has a connection of its own. ibacm allows no pipelining and may take seconds to say no, and
//! this way a restart, a `fork` or a lost reply affects no later question.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::clock;
use crate::sys::descriptor::{Descriptor, wait};
use crate::text_file;
use wire::Gid;
use wire::Moment;
use wire::acm;

/// The names that librdmacm uses. ibacm leaves them out when it is to serve only the kernel.
const SOCKET: &str = "/run/ibacm.sock";
const PORT_FILE: &str = "/run/ibacm.port";

pub fn is_offered() -> bool {
    Path::new(SOCKET).exists() || Path::new(PORT_FILE).exists()
}

pub struct Question {
    socket: Descriptor,
    reply: Vec<u8>,
}

impl Question {
    /// Never waits: a daemon with a full backlog counts as absent.
    pub fn ask(request: &[u8]) -> io::Result<Self> {
        let port = text_file::read(Path::new(PORT_FILE), 1024).ok().and_then(|text| text.trim().parse::<u16>().ok());
        let open =
            |family| net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None);
        let socket = if let Some(port @ 1..) = port {
            let socket = open(AddressFamily::INET)?;
            // On loopback the outcome is known by the time of the send.
            let _ = net::connect(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
            socket
        } else {
            let socket = open(AddressFamily::UNIX)?;
            net::connect(&socket, &SocketAddrUnix::new(SOCKET)?)?;
            socket
        };
        net::send(&socket, request, SendFlags::NOSIGNAL)?;
        Ok(Self { socket: Descriptor::new(socket)?, reply: Vec::new() })
    }

    pub fn fd(&self) -> RawFd {
        self.socket.number()
    }

    /// The reply, once all of it has come.
    pub fn reply(&mut self) -> io::Result<Option<&[u8]>> {
        let mut part = [0; 1024];
        while !acm::is_complete(&self.reply) {
            match net::recv(self.socket.get()?, &mut part, RecvFlags::empty()) {
                Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((length, _)) => self.reply.extend(&part[..length]),
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Some(&self.reply))
    }

    fn wait_for_reply(mut self, deadline: Moment) -> io::Result<Vec<u8>> {
        while self.reply()?.is_none() {
            if clock::now() >= deadline {
                return Err(io::ErrorKind::TimedOut.into());
            }
            wait(&[self.fd()], deadline.since(clock::now()));
        }
        Ok(self.reply)
    }
}

/// The name of ibacm's first endpoint, if it has one.
pub fn first_endpoint(deadline: Moment) -> io::Result<Option<String>> {
    Ok(acm::parse_endpoint(&Question::ask(&acm::first_endpoint())?.wait_for_reply(deadline)?))
}

pub fn gid_of_name(name: &str, deadline: Moment) -> io::Result<Option<Gid>> {
    let Some(request) = first_endpoint(deadline)?.and_then(|source| acm::resolve_name(&source, name)) else {
        return Ok(None);
    };
    let reply = Question::ask(&request)?.wait_for_reply(deadline)?;
    Ok(acm::parse_resolved(&reply).map(|resolved| resolved.record.dgid))
}
