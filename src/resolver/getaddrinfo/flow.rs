//! One call, from its request to its answer.

use std::time::Duration;

use drivers::clock;
use drivers::sys::nss;
use engine::Need;
use tables::Reading;
use tables::counters::Counter;
use wire::{CheckedPath, Moment, SockAddr, Target};

use super::answers::{Answer, AnswerFields, Answers, Validity};
use super::names;
use super::request::{Name, Request, flag};
use crate::caches::Caches;
use crate::lookup_calls::LookupCalls;
use crate::lookups::{Found, Source, fallbacks_for};

/// How long a finished answer is used before the tables are consulted again. Changes that only
/// another process sees reach this one within that time.
const ANSWER_LIFETIME: Duration = Duration::from_millis(250);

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

#[derive(Clone, Copy)]
pub struct Getaddrinfo {
    caches: &'static Caches,
    answers: &'static Answers,
    lookups: LookupCalls,
}

impl Getaddrinfo {
    #[inline(always)]
    pub(crate) fn new(caches: &'static Caches, answers: &'static Answers, lookups: LookupCalls) -> Self {
        Self { caches, answers, lookups }
    }

    /// The hit. `build` may see a torn answer, but then its result is dropped.
    #[inline(always)]
    pub fn cached<T>(self, request: &Request, now: Moment, build: impl FnOnce(Reading) -> Option<T>) -> Option<T> {
        let answer = self.answers.read(request)?;
        let Validity { until, epoch } = answer.validity();
        if epoch != self.caches.freshness.epoch() || now >= until {
            return None;
        }
        let built = build(answer).filter(|_| answer.is_intact())?;
        self.caches.count_hit(Counter::AddrinfoHits);
        Some(built)
    }

    /// The request's name, if getaddrinfo(3) need not be asked.
    pub fn known_name(self, request: &Request) -> Option<(Name, Source)> {
        if request.is_hints_only() {
            return Some((request.name_from_hints(), Source::Caller));
        }
        let is_fresh = |name: &Name| {
            self.caches.freshness.holds(name.asked_at) && clock::coarse() < name.asked_at + self.caches.settings.ttl
        };
        let cached = self.answers.name(request).filter(is_fresh).map(|name| (name, Source::Cache));
        cached.or_else(|| Some((names::from_file(&self.caches.hosts, request)?, Source::HostsFile)))
    }

    /// The request's name, given what getaddrinfo(3) said when asked at `asked_at`.
    pub fn name_after(
        self,
        request: &Request,
        result: Result<nss::NssAddress, nss::NssError>,
        asked_at: Moment,
    ) -> Result<(Name, Source), nss::NssError> {
        match result {
            Ok(found) => Ok((request.name_from(found, asked_at), Source::Getaddrinfo)),
            Err(error) if error.is_about_the_name() => {
                let name = names::from_ibacm(&self.caches.hosts, request, self.caches.settings.route_wait);
                Ok((name.ok_or(error)?, Source::Ibacm))
            }
            Err(error) => Err(error),
        }
    }

    /// The whole name step, for callers that need not be cancellable meanwhile.
    pub fn name(self, request: &Request) -> Result<(Name, Source), nss::NssError> {
        if let Some(known) = self.known_name(request) {
            return Ok(known);
        }
        let asked_at = clock::now();
        let (name, source) =
            self.name_after(request, nss::look_up(request.node, request.service, request.nss_hints()), asked_at)?;
        self.answers.put(request, Answer::new(request, name, None));
        Ok((name, source))
    }

    /// Adds the route to a name, and keeps the answer for the next call.
    pub fn complete(self, request: &Request, name: Name, named_by: Source) -> Answer {
        let (epoch, now) = (self.caches.freshness.epoch(), clock::coarse());
        let target = request.target(&name);
        let mut routing = target.map_or(Routing::NotOurs(Moment::NEVER), |target| self.cached_routing(&target, now));
        let is_hit = matches!(named_by, Source::Caller | Source::Cache) && !matches!(routing, Routing::Unknown);
        if let (Routing::Unknown, Some(target)) = (&routing, target) {
            routing = self.look_up_routing(&target, !request.has(flag::NO_ROUTE | flag::NUMERIC_HOST));
        }
        if is_hit {
            self.caches.count_hit(Counter::AddrinfoHits);
        } else {
            self.caches.count(Counter::AddrinfoMisses);
        }

        let (route, route_good_until) = match routing {
            Routing::Found { source, path } => {
                log::debug!("getaddrinfo {request}: address from {named_by}, route from {}", path.source);
                (Some((path.record, source)), path.expires.min(now + ANSWER_LIFETIME))
            }
            Routing::NotOurs(until) => {
                log::debug!("getaddrinfo {request}: address from {named_by}, no route to give");
                (None, until)
            }
            Routing::Unknown => {
                log::debug!("getaddrinfo {request}: address from {named_by}, no route yet");
                (None, Moment::PAST)
            }
        };
        let mut answer = Answer::new(request, name, route);
        // With the log on, every call comes this way and says who answered it.
        if self.caches.freshness.holds(name.asked_at) && !log::log_enabled!(log::Level::Debug) {
            answer.validity = Validity { epoch, until: route_good_until.min(name.asked_at + self.caches.settings.ttl) };
        }
        self.answers.put(request, answer);
        answer
    }

    /// The path by which the request's connection could be made now. It waits up to `timeout`.
    pub fn confirmed_route(self, request: &Request, timeout: Duration) -> Option<CheckedPath> {
        let progress = self.lookups.start(&request.target(&request.name_from_hints())?, Need::Connection);
        self.lookups.wait_until(clock::now() + timeout, || progress.outcome().is_some());
        Some(progress.outcome()?.as_ref().ok()?.record)
    }

    /// The path and the source address for a peer that answers no ARP, if the hosts file or ibacm knows its GID.
    pub fn route_without_arp(self, request: &Request) -> Option<(CheckedPath, SockAddr)> {
        let (caches, target) = (self.caches, request.target(&request.name_from_hints())?);
        let Target { source, destination, .. } = target;
        if caches.neighbours.is_cleared(&caches.freshness, &source, &destination)
            || !fallbacks_for(caches, &target).exist()
        {
            return None;
        }
        caches.neighbours.unknown(&caches.freshness, &source, &destination)?;
        let progress = self.lookups.start(&target, Need::Connection);
        let has_answered_arp = || progress.located().is_some_and(|at| !at.location.is_by_gid());
        self.lookups.wait_until(Moment::NEVER, || progress.outcome().is_some() || has_answered_arp());
        let location = progress.located()?.location;
        Some((progress.outcome()?.as_ref().ok()?.record, location.ip_source())).filter(|_| location.is_by_gid())
    }

    fn cached_routing(self, target: &Target, now: Moment) -> Routing {
        let (caches, no_sa_until) = (self.caches, Moment::load(&self.answers.no_sa_until));
        if now < no_sa_until {
            return Routing::NotOurs(no_sa_until);
        }
        let Some((location, expires)) = caches.locations.get(&caches.freshness, target, now) else {
            return Routing::Unknown;
        };
        let Some(key) = location.key(target) else { return Routing::NotOurs(expires) };
        // Another thread may have caught up on events since the location was read.
        match caches.usable_path(&key, Need::Hint, now).filter(|_| caches.freshness.holds(location.asked_at)) {
            Some(path) => {
                let path = Found { expires: path.expires.min(expires), ..path.into() };
                Routing::Found { source: location.ip_source(), path }
            }
            None => Routing::Unknown,
        }
    }

    fn look_up_routing(self, target: &Target, may_wait: bool) -> Routing {
        let (ttl, wait) = (self.caches.settings.ttl, self.caches.settings.route_wait);
        let may_wait = may_wait && !wait.is_zero();
        if !self.lookups.watch_fabric(may_wait) {
            (clock::now() + ttl).store(&self.answers.no_sa_until);
        }
        // An idle helper may be all that stood in the way.
        let cached = self.cached_routing(target, clock::coarse());
        if !matches!(cached, Routing::Unknown) {
            return cached;
        }
        let (progress, now) = (self.lookups.start(target, Need::Hint), clock::now());
        if may_wait && now >= Moment::load(&self.answers.no_waits_until) {
            // Listeners resolve their own address too, and must not depend on the SA.
            let is_settled =
                || progress.outcome().is_some() || progress.located().is_some_and(|at| at.location.is_local());
            if !self.lookups.wait_until(now + wait, is_settled) {
                (clock::now() + ttl).store(&self.answers.no_waits_until);
                self.caches.count(Counter::WaitsExpired);
            }
        }
        match (progress.located(), progress.outcome()) {
            // Good for this call only. The next takes it from the tables.
            (Some(at), Some(Ok(path))) if self.caches.freshness.holds(at.location.asked_at) => {
                Routing::Found { source: at.location.ip_source(), path: Found { expires: Moment::PAST, ..*path } }
            }
            _ => self.cached_routing(target, clock::coarse()),
        }
    }
}
