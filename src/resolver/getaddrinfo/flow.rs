//! The flow of `rdma_getaddrinfo`: name to address, address to GIDs, GIDs to path.

use std::time::Duration;

use drivers::clock;
use drivers::port::Port;
use drivers::sys::nss;
use engine::Need;
use tables::Reading;
use tables::counters::Counter;
use wire::{CheckedPath, Moment, SockAddr, Target};

use crate::answers::{AnswerFields, Validity};
use crate::tally::Hit;
use crate::{Answer, Found, Name, Request, Resolver, Source, flag, helper, lookups};

/// How long a finished answer is used before the tables are consulted again. Changes that only
/// another process sees reach this one within that time.
const ANSWER_LIFE: Duration = Duration::from_millis(250);

/// What the tables, or a lookup, say of a target.
enum Routing {
    Found {
        source: SockAddr,
        path: Found,
    },
    /// There is no route to give, and that holds until the moment.
    NotOurs(Moment),
    Unknown,
}

/// The hit. `build` may see a torn answer, but then its result is dropped.
#[inline(always)]
pub fn cached<T>(
    resolver: &Resolver,
    request: &Request,
    now: Moment,
    build: impl FnOnce(Reading) -> Option<T>,
) -> Option<T> {
    let answer = resolver.caches.answers.read(request)?;
    let Validity { until, epoch } = answer.validity();
    if epoch != resolver.caches.freshness.epoch() || now >= until {
        return None;
    }
    let built = build(answer).filter(|_| answer.is_intact())?;
    resolver.caches.count_hit(Hit::Addrinfo);
    Some(built)
}

/// The request's name, if getaddrinfo(3) need not be asked.
pub fn known_name(resolver: &Resolver, request: &Request) -> Option<(Name, Source)> {
    if request.is_hints_only() {
        return Some((request.name_from_hints(), Source::Caller));
    }
    let is_fresh = |name: &Name| {
        name.asked_at > resolver.caches.freshness.addresses_changed()
            && clock::coarse() < name.asked_at + resolver.settings().ttl
    };
    let cached = resolver.caches.answers.name(request).filter(is_fresh);
    cached
        .map(|name| (name, Source::Cache))
        .or_else(|| Some((resolver.caches.hosts.name_from_file(request)?, Source::HostsFile)))
}

/// The request's name, given what getaddrinfo(3) said when asked at `asked_at`.
pub fn name_after(
    resolver: &Resolver,
    request: &Request,
    result: Result<nss::NssAddress, nss::NssError>,
    asked_at: Moment,
) -> Result<(Name, Source), nss::NssError> {
    match result {
        Ok(found) => Ok((request.name_from(found, asked_at), Source::Getaddrinfo)),
        Err(error) if error.is_about_the_name() => Ok((
            resolver.caches.hosts.name_from_ibacm(request, resolver.settings().route_wait).ok_or(error)?,
            Source::Ibacm,
        )),
        Err(error) => Err(error),
    }
}

/// The whole name step, for callers that need not be cancellable meanwhile.
pub fn name(resolver: &Resolver, request: &Request) -> Result<(Name, Source), nss::NssError> {
    if let Some(known) = known_name(resolver, request) {
        return Ok(known);
    }
    let asked_at = clock::now();
    let result = nss::look_up(request.node, request.service, request.nss_hints());
    name_after(resolver, request, result, asked_at).inspect(|&(name, _)| {
        resolver.caches.answers.put(request, Answer::new(request, name, None));
    })
}

/// Adds the route to a name, and keeps the answer for the next call.
pub fn complete(resolver: &'static Resolver, request: &Request, name: Name, named_by: Source) -> Answer {
    let (epoch, now) = (resolver.caches.freshness.epoch(), clock::coarse());
    let target = request.target(&name);
    let mut routing = target.map_or(Routing::NotOurs(Moment::NEVER), |target| cached_routing(resolver, &target, now));
    let hit = matches!(named_by, Source::Caller | Source::Cache) && !matches!(routing, Routing::Unknown);
    if let (Routing::Unknown, Some(target)) = (&routing, target) {
        routing = look_up_routing(resolver, &target, !request.has(flag::NO_ROUTE | flag::NUMERIC_HOST));
    }
    if hit {
        resolver.caches.count_hit(Hit::Addrinfo)
    } else {
        resolver.caches.count(Counter::AddrinfoMisses)
    }

    let mut answer = Answer::new(request, name, None);
    let route_good_until = match routing {
        Routing::Found { source, path } => {
            log::debug!("getaddrinfo {request}: address from {named_by}, route from {}", path.source);
            answer = Answer::new(request, name, Some((path.record, source)));
            path.expires.min(now + ANSWER_LIFE)
        }
        Routing::NotOurs(until) => {
            log::debug!("getaddrinfo {request}: address from {named_by}, no route to give");
            until
        }
        Routing::Unknown => {
            log::debug!("getaddrinfo {request}: address from {named_by}, no route yet");
            Moment::PAST
        }
    };
    // With the log on, every call comes this way and says who answered it.
    if name.asked_at > resolver.caches.freshness.addresses_changed() && !log::log_enabled!(log::Level::Debug) {
        answer.validity = Validity { epoch, until: route_good_until.min(name.asked_at + resolver.settings().ttl) };
    }
    resolver.caches.answers.put(request, answer);
    answer
}

fn cached_routing(resolver: &Resolver, target: &Target, now: Moment) -> Routing {
    let no_sa_until = Moment::load(&resolver.caches.freshness.no_sa_until);
    if now < no_sa_until {
        return Routing::NotOurs(no_sa_until);
    }
    let Some((location, expires)) = resolver.caches.locations.get(&resolver.caches.freshness, target, now) else {
        return Routing::Unknown;
    };
    let Some(key) = location.key(target) else { return Routing::NotOurs(expires) };
    // Another thread may have caught up on events since the location was read.
    match resolver
        .caches
        .usable_path(&key, Need::Hint, now)
        .map(Found::from)
        .filter(|_| location.still_holds(&resolver.caches.freshness))
    {
        Some(path) => {
            let path = Found { expires: path.expires.min(expires), ..path };
            Routing::Found { source: location.ip_source(), path }
        }
        None => Routing::Unknown,
    }
}

fn look_up_routing(resolver: &'static Resolver, target: &Target, may_wait: bool) -> Routing {
    // An idle helper may be all that stood in the way.
    watch_fabric(resolver, may_wait);
    let cached = cached_routing(resolver, target, clock::coarse());
    if !matches!(cached, Routing::Unknown) {
        return cached;
    }
    let ticket = lookups::start(resolver, target, Need::Hint);
    let (now, wait) = (clock::now(), resolver.settings().route_wait);
    if may_wait && !wait.is_zero() && now >= Moment::load(&resolver.caches.freshness.impatient_until) {
        // Listeners resolve their own address too, and must not depend on the SA.
        let settled = || ticket.outcome().is_some() || ticket.located().is_some_and(|at| at.location.is_local());
        if !lookups::wait_until(resolver, now + wait, settled) {
            (clock::now() + resolver.settings().ttl).store(&resolver.caches.freshness.impatient_until);
            resolver.caches.count(Counter::WaitsExpired);
        }
    }
    match (ticket.located(), ticket.outcome()) {
        // Good for this call only. The next takes it from the tables.
        (Some(at), Some(Ok(path))) if at.location.still_holds(&resolver.caches.freshness) => {
            Routing::Found { source: at.location.ip_source(), path: Found { expires: Moment::PAST, ..*path } }
        }
        _ => cached_routing(resolver, target, clock::coarse()),
    }
}

/// Starts the helper if this host has a port with an SA.
fn watch_fabric(resolver: &'static Resolver, will_wait: bool) {
    let mut work = resolver.work_after_loading();
    let ports = (!work.helper.is_on_duty()).then(|| Port::with_sa().collect::<Vec<_>>());
    if ports.as_ref().is_some_and(Vec::is_empty) {
        return (clock::now() + resolver.settings().ttl).store(&resolver.caches.freshness.no_sa_until);
    }
    let is_watching = helper::keep_watching(resolver, &mut work).is_ok();
    drop(work);
    // Of several devices, a later call opens the one that the lookup turns out to need.
    let only_device = ports.filter(|ports| ports.iter().all(|port| port.device == ports[0].device));
    if let Some(ports) = only_device.filter(|_| is_watching && (!will_wait || resolver.settings().route_wait.is_zero()))
    {
        lookups::prepare_devices(resolver, &ports);
    }
}

/// Whether the request's connection could be made now, and by which path. It waits up to `timeout`.
pub fn confirmed_route(resolver: &'static Resolver, request: &Request, timeout: Duration) -> Option<CheckedPath> {
    let ticket = lookups::start(resolver, &request.target(&request.name_from_hints())?, Need::Connection);
    lookups::wait_until(resolver, clock::now() + timeout, || ticket.outcome().is_some());
    Some(ticket.outcome()?.as_ref().ok()?.record)
}
