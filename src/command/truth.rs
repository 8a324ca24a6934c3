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
use wire::mad::SaRequest;
use wire::{PathQuery, PathRecord, PortSpace, Target};

const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Truth {
    pub path: Result<PathRecord>,
    /// False if the query went through the kernel while the service or ibacm answers for it.
    pub is_direct: bool,
}

/// Asks through umad where we may open it, and otherwise through the kernel.
pub fn ask(target: &Target, query: PathQuery) -> Truth {
    let session = Port::owning(query.ends.sgid)
        .and_then(|port| Session::open(&port, &PortEvents::open(&port.device).ok()?, false).ok());
    match session {
        Some(session) => Truth { path: through_umad(session, query), is_direct: true },
        None => Truth { path: through_kernel(target), is_direct: GoBetween::find().is_none() },
    }
}

fn through_umad(mut session: Session, query: PathQuery) -> Result<PathRecord> {
    let deadline = clock::now() + TIMEOUT;
    session.client.submit(SaRequest::Path(query), None);
    while clock::now() < deadline {
        match session.pump()?.pop() {
            Some(SaEvent::Done { result: Err(SaError::Refused(_)), .. }) => bail!(Failure::NoPath),
            Some(SaEvent::Done { result, .. }) => return result?.path().context("the SA's reply holds no path"),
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
