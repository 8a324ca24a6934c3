//! A fresh answer from the SA, past our tables.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use drivers::clock;
use drivers::kernel_queries::GoBetween;
use drivers::librdmacm::{self, StockError};
use drivers::port::Port;
use drivers::sa_session::Session;
use drivers::sys::descriptor::wait;
use drivers::ucma::{Channel, KernelId};
use engine::sa_client::{SaError, SaEvent};
use resolver::Failure;
use wire::mad::{SaReply, SaRequest};
use wire::{Endpoints, PathQuery, PathRecord, Target};

const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Truth {
    pub path: Result<PathRecord>,
    /// False if the query went through the kernel while the service or ibacm answers for it.
    pub is_direct: bool,
}

/// What to compare our path with. It is librdmacm's, so that a fault in our own reading cannot agree with itself.
/// Only umad gets past a cache that stands before the SA.
pub fn verify(ours: &PathRecord, target: &Target, query: PathQuery) -> Truth {
    let Some(cache) = GoBetween::find() else { return Truth { path: by_librdmacm(target), is_direct: true } };
    let path = match by_umad(query) {
        None => return Truth { path: by_librdmacm(target), is_direct: false },
        // The service reads umad as we just have, so librdmacm must agree as well.
        Some(Ok(fresh)) if cache == GoBetween::Service && fresh.essentials() == ours.essentials() => {
            by_librdmacm(target)
        }
        Some(fresh) => fresh,
    };
    Truth { path, is_direct: true }
}

/// Asks through umad where we may open it, and otherwise through the kernel.
pub fn by_gid(ends: Endpoints) -> Truth {
    match by_umad(PathQuery::general(ends)) {
        Some(path) => Truth { path, is_direct: true },
        None => Truth { path: by_private_id(&Target::of_gids(ends)), is_direct: GoBetween::find().is_none() },
    }
}

pub fn by_librdmacm(target: &Target) -> Result<PathRecord> {
    librdmacm::resolve(target, TIMEOUT).map_err(|error| match error {
        StockError::Unavailable(error) => anyhow!("librdmacm cannot make an id: {error}"),
        StockError::Address(error) => Failure::of_address(error).into(),
        StockError::Route(error) => Failure::of_route(error).into(),
    })
}

fn by_umad(query: PathQuery) -> Option<Result<PathRecord>> {
    let reply = request(&mut session(&Port::owning(query.ends.sgid)?)?, SaRequest::Path(query));
    Some(reply.and_then(|reply| reply.path().context("the SA's reply holds no path")))
}

/// `None` unless this user may open umad.
pub fn session(port: &Port) -> Option<Session> {
    Session::open(port, false).ok()
}

pub fn request(session: &mut Session, request: SaRequest) -> Result<SaReply> {
    request_within(session, request, TIMEOUT)
}

pub fn request_within(session: &mut Session, request: SaRequest, timeout: Duration) -> Result<SaReply> {
    let deadline = clock::now() + timeout;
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

/// The path as the library would read it from the kernel, unchecked.
pub fn by_private_id(target: &Target) -> Result<PathRecord> {
    let channel = Channel::open().context("cannot open rdma_cm")?;
    let id = located_id(&channel, target)?;
    id.resolve_route(TIMEOUT)
        .and_then(|()| next_outcome(&channel))
        .and_then(|()| id.path())
        .map_err(|error| anyhow!(Failure::of_route(error)))
}

/// Where the kernel finds an address, which costs no path.
pub fn endpoints(target: &Target) -> Result<Endpoints> {
    let channel = Channel::open().context("cannot open rdma_cm")?;
    Ok(located_id(&channel, target)?.endpoints()?)
}

fn located_id(channel: &Channel, target: &Target) -> Result<KernelId> {
    let id = channel.create_id(target.private_space())?;
    id.resolve(target, TIMEOUT).and_then(|()| next_outcome(channel)).map_err(Failure::of_address)?;
    Ok(id)
}

fn next_outcome(channel: &Channel) -> io::Result<()> {
    loop {
        match channel.events()?.next().transpose()? {
            Some(event) if event.status == 0 => return Ok(()),
            Some(event) => return Err(io::Error::from_raw_os_error(event.status.abs())),
            None => wait(&[channel.descriptor().number()], TIMEOUT),
        };
    }
}
