//! A fresh answer from the SA, past our tables.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use drivers::clock;
use drivers::kernel_queries::GoBetween;
use drivers::port::Port;
use drivers::sa_session::Session;
use drivers::sys::descriptor::wait;
use drivers::ucma::Channel;
use drivers::verbs::PortEvents;
use engine::sa_client::{SaError, SaEvent};
use resolver::Failure;
use wire::mad::{SaReply, SaRequest};
use wire::{Endpoints, PathQuery, PathRecord, PortSpace, SockAddr, Target};

const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Truth {
    pub path: Result<PathRecord>,
    /// False if the query went through the kernel while the service or ibacm answers for it.
    pub is_direct: bool,
}

/// Asks through umad where we may open it, and otherwise through the kernel.
pub fn ask(target: &Target, query: PathQuery) -> Truth {
    match Port::owning(query.ends.sgid).as_ref().and_then(session) {
        Some(mut session) => {
            let reply = request(&mut session, SaRequest::Path(query));
            Truth {
                path: reply.and_then(|reply| reply.path().context("the SA's reply holds no path")),
                is_direct: true,
            }
        }
        None => Truth { path: through_kernel(target), is_direct: GoBetween::find().is_none() },
    }
}

pub fn by_gid(ends: Endpoints) -> Truth {
    let [source, destination] = [ends.sgid, ends.dgid].map(|gid| SockAddr::ib(gid, ends.pkey));
    ask(&Target::new(source, destination, PortSpace::IB, 0), PathQuery::general(ends))
}

/// `None` unless this user may open umad.
pub fn session(port: &Port) -> Option<Session> {
    Session::open(port, &PortEvents::open(&port.device).ok()?, false).ok()
}

pub fn request(session: &mut Session, request: SaRequest) -> Result<SaReply> {
    let deadline = clock::now() + TIMEOUT;
    session.client.clear();
    session.client.submit(request, None);
    while clock::now() < deadline {
        match session.pump()?.pop() {
            Some(SaEvent::Done { result: Err(SaError::Refused(_)), .. }) => bail!(Failure::NoPath),
            Some(SaEvent::Done { result, .. }) => return Ok(result?),
            _ => wait(&[session.fd()], session.client.next_due().min(deadline).since(clock::now())),
        };
    }
    bail!(Failure::SaSilent)
}

fn through_kernel(target: &Target) -> Result<PathRecord> {
    let channel = Channel::open().context("cannot open rdma_cm")?;
    let outcome = || loop {
        match channel.next_event()? {
            Some(event) if event.status == 0 => return Ok(()),
            Some(event) => return Err(io::Error::from_raw_os_error(event.status.abs())),
            None => wait(&[channel.descriptor().number()], TIMEOUT),
        };
    };
    let id = channel.create_id(if target.destination.gid().is_some() { PortSpace::IB } else { target.space })?;
    id.set_tos(target.tos)?;
    id.resolve_address(&target.source, &target.destination, TIMEOUT)
        .and_then(|()| outcome())
        .map_err(Failure::of_address)?;
    id.resolve_route(TIMEOUT)
        .and_then(|()| outcome())
        .and_then(|()| id.path())
        .map_err(|error| anyhow!(Failure::of_route(error)))
}
