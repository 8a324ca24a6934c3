//! The flow of `rdma_getaddrinfo`: name to address, address to GIDs, GIDs to path.

use std::time::Duration;

use super::answers::{PlainAnswer, Validity};
use super::tally::Hit;
use super::{Answer, Found, Name, Request, Resolver, Source, Target, flag};
use crate::cache::counters::Counter;
use drivers::clock;
use drivers::sys::nss;
use wire::Moment;
use wire::SockAddr;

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

impl Resolver {
    /// The hit.
    #[inline(always)]
    pub fn cached<'a>(&self, request: &Request, now: Moment, room: &'a mut Answer) -> Option<&'a Answer> {
        let answer = self.answers.get(request, room)?;
        self.accept(answer.validity, now).then_some(answer)
    }

    /// The same, for plain requests only and faster.
    #[inline(always)]
    pub fn cached_plain(&self, request: &Request, now: Moment) -> Option<PlainAnswer> {
        let answer = self.answers.get_plain(request)?;
        self.accept(answer.validity, now).then_some(answer)
    }

    #[inline(always)]
    fn accept(&self, validity: Validity, now: Moment) -> bool {
        let is_fresh = validity.epoch == self.freshness.epoch() && now < validity.until;
        if is_fresh {
            self.count_hit(Hit::Addrinfo);
        }
        is_fresh
    }

    /// The request's name, if getaddrinfo(3) need not be asked.
    pub fn known_name(&self, request: &Request) -> Option<(Name, Source)> {
        if request.is_hints_only() {
            return Some((request.name_from_hints(), Source::Caller));
        }
        let is_fresh = |name: &Name| {
            name.asked_at > self.freshness.addresses_changed() && clock::coarse() < name.asked_at + self.settings.ttl
        };
        let cached = self.answers.get(request, &mut Answer::default()).map(|answer| answer.name).filter(is_fresh);
        cached.map(|name| (name, Source::Cache)).or_else(|| Some((self.name_from_file(request)?, Source::HostsFile)))
    }

    /// The request's name, given what getaddrinfo(3) said when asked at `asked_at`.
    pub fn name_after(
        &self,
        request: &Request,
        result: Result<nss::NssAddress, nss::NssError>,
        asked_at: Moment,
    ) -> Result<(Name, Source), nss::NssError> {
        match result {
            Ok(found) => Ok((request.name_from(found, asked_at), Source::Getaddrinfo)),
            Err(error) if error.is_about_the_name() => Ok((self.name_from_ibacm(request).ok_or(error)?, Source::Ibacm)),
            Err(error) => Err(error),
        }
    }

    /// The whole name step, for callers that need not be cancellable meanwhile.
    pub fn name(&self, request: &Request) -> Result<(Name, Source), nss::NssError> {
        if let Some(known) = self.known_name(request) {
            return Ok(known);
        }
        let asked_at = clock::now();
        let result = nss::look_up(request.node, request.service, request.nss_hints());
        self.name_after(request, result, asked_at).inspect(|&(name, _)| {
            self.answers.put(request, Answer::without_route(name));
        })
    }

    /// Adds the route to a name, and keeps the answer for the next call.
    pub fn complete(&'static self, request: &Request, name: Name, named_by: Source) -> Answer {
        let (epoch, now) = (self.freshness.epoch(), clock::coarse());
        let target = request.target(&name);
        let mut routing = target.map_or(Routing::NotOurs(Moment::NEVER), |target| self.cached_routing(&target, now));
        let hit = matches!(named_by, Source::Caller | Source::Cache) && !matches!(routing, Routing::Unknown);
        if let (Routing::Unknown, Some(target)) = (&routing, target) {
            routing = self.look_up_routing(&target, !request.has(flag::NO_ROUTE | flag::NUMERIC_HOST));
        }
        if hit {
            self.count_hit(Hit::Addrinfo)
        } else {
            self.count(Counter::AddrinfoMisses)
        }

        let mut answer = Answer::without_route(name);
        let route_good_until = match routing {
            Routing::Found { source, path } => {
                log::debug!("getaddrinfo {request}: address from {named_by}, route from {}", path.source);
                (answer.source, answer.route) = (source, path.record);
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
        if name.asked_at > self.freshness.addresses_changed() && !log::log_enabled!(log::Level::Debug) {
            answer.validity = Validity { epoch, until: route_good_until.min(name.asked_at + self.settings.ttl) };
        }
        self.answers.put(request, answer);
        answer
    }

    fn cached_routing(&self, target: &Target, now: Moment) -> Routing {
        let no_sa_until = Moment::load(&self.freshness.no_sa_until);
        if now < no_sa_until {
            return Routing::NotOurs(no_sa_until);
        }
        let Some((location, expires)) = self.cached_location(target, now) else { return Routing::Unknown };
        let Some(key) = location.key(target) else { return Routing::NotOurs(expires) };
        // Another thread may have caught up on events since the location was read.
        match self.cached_path(&key, now).filter(|_| self.still_holds(&location)) {
            Some(path) => {
                let path = Found { expires: path.expires.min(expires), ..path };
                Routing::Found { source: location.ip_source(), path }
            }
            None => Routing::Unknown,
        }
    }

    fn look_up_routing(&'static self, target: &Target, may_wait: bool) -> Routing {
        // An idle helper may be all that stood in the way.
        self.watch_fabric();
        let cached = self.cached_routing(target, clock::coarse());
        if !matches!(cached, Routing::Unknown) {
            return cached;
        }
        let set_up_time = self.work().set_up_time;
        let ticket = self.look_up(target);
        let (now, wait) = (clock::now(), self.settings.route_wait);
        if may_wait && !wait.is_zero() && now >= Moment::load(&self.freshness.impatient_until) {
            // Listeners resolve their own address too, and must not depend on the SA.
            let settled = || ticket.outcome().is_some() || ticket.located().is_some_and(|at| at.location.is_local());
            // The wait is for the fabric. A first call should not lose it to our own set-up.
            let extended = || now + wait + wait.min(self.work().set_up_time - set_up_time);
            if !self.wait_until(now + wait, settled) && !self.wait_until(extended(), settled) {
                (clock::now() + self.settings.ttl).store(&self.freshness.impatient_until);
                self.count(Counter::WaitsExpired);
            }
        }
        match (ticket.located(), ticket.outcome()) {
            // Good for this call only. The next takes it from the tables.
            (Some(at), Some(Ok(path))) if self.still_holds(&at.location) => {
                Routing::Found { source: at.location.ip_source(), path: Found { expires: Moment::PAST, ..*path } }
            }
            _ => self.cached_routing(target, clock::coarse()),
        }
    }
}
