//! Serving one port for as long as its LID, partitions and SM stay the same.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use super::kernel::Query;
use super::pacing::{self, Pacer};
use super::survey::{Survey, TRAPS};
use super::{Shared, evict};
use crate::cache::Entry;
use crate::cache::counters::Counter;
use crate::sa::Session;
use crate::sa::client::{SaError, SaEvent};
use drivers::clock;
use drivers::port::Port;
use drivers::sys::descriptor::wait;
use drivers::verbs::PortEvents;
use wire::Attachment;
use wire::Moment;
use wire::mad::{SaReply, SaRequest, trap};
use wire::{Endpoints, Gid, PKey, PathKey, PathQuery, PathRecord};

/// A miss that takes longer fails, so that the kernel asks for itself within its caller's timeout.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Link {
    name: String,
    session: Session,
    survey: Survey,
    gid: Gid,
    /// The port's own GID, and the aliases that queries have come from.
    sources: BTreeSet<Gid>,
    partitions: BTreeMap<PKey, Attachment>,
    /// `None` while the table should be filled but no fetch is planned yet.
    bulk_at: Option<Moment>,
    asking: BTreeSet<[u64; 7]>,
    /// Oldest first, each with its deadline.
    waiting: VecDeque<(PathKey, Query, Moment)>,
}

impl Link {
    pub fn open(port: &Port, events: &PortEvents, shared: &Shared, pacer: &Pacer) -> io::Result<Self> {
        let subnet = port.subnet().ok_or_else(|| io::Error::other(format!("the port is {}", port.state())))?;
        let session = Session::open(port, events, true)?;
        if !session.hears_traps() {
            log::warn!("{port}: another process takes the SA's traps, so paths live only for ttl");
        }
        let pkeys = port.pkeys().filter(|pkey| !pkey.is_unused()).map(PKey::as_full);
        let gid = port.gids().next().unwrap_or_default();
        Ok(Self {
            name: port.to_string(),
            survey: Survey::new(subnet, shared.settings.service_ttl / 2, session.hears_traps(), pacer.ports),
            session,
            gid,
            sources: [gid].into(),
            partitions: pkeys.filter_map(|pkey| Some((pkey, port.attachment(pkey)?))).collect(),
            bulk_at: None,
            asking: BTreeSet::new(),
            waiting: VecDeque::new(),
        })
    }

    pub fn fd(&self) -> RawFd {
        self.session.fd()
    }

    pub fn next_due(&self) -> Moment {
        let deadline = self.waiting.front().map(|&(_, _, deadline)| deadline);
        let bulk_at = self.bulk_at.filter(|_| self.may_fetch_in_bulk());
        [deadline, bulk_at]
            .into_iter()
            .flatten()
            .fold(self.session.client.next_due().min(self.survey.next_due()), Moment::min)
    }

    /// Whether one path serves every service and class.
    fn is_general(&self) -> bool {
        let by_service = self.partitions.values().any(|attachment| attachment.technology().paths_depend_on_service());
        self.survey.qos_is_on == Some(false) && !by_service
    }

    fn may_fetch_in_bulk(&self) -> bool {
        self.survey.is_complete && self.is_general() && self.survey.subscribed_at.is_some()
    }

    fn key(&self, query: PathQuery) -> Option<PathKey> {
        Some(PathKey::new(query, *self.partitions.get(&query.ends.pkey.as_full())?))
    }

    pub fn serve(&mut self, shared: &Shared, pacer: &mut Pacer) -> io::Result<()> {
        let (mut replies, mut trapped) = (Vec::new(), Vec::new());
        for event in self.session.pump()? {
            match event {
                SaEvent::Done { request, asked_at, result } => replies.push((request, asked_at, result)),
                SaEvent::Trap(notice) if matches!(notice.trap, trap::PORT_APPEARED | trap::PORT_VANISHED) => {
                    log::debug!("{}: trap {} for {}", self.name, notice.trap, notice.gid);
                    trapped.push(notice.gid);
                }
                SaEvent::Trap(notice) if TRAPS.contains(&notice.trap) => self.flush(shared),
                SaEvent::Trap(_) => {}
            }
        }
        evict::peers(&shared.table, trapped.into_iter());
        for (request, asked_at, result) in replies {
            match request {
                SaRequest::Path(query) => {
                    self.take_path(shared, query, asked_at, result.ok().and_then(|reply| reply.path()))
                }
                SaRequest::AllPaths(_, pkey) => self.take_table(shared, pacer, pkey, asked_at, result),
                _ => self.take_survey(shared, pacer, request, result),
            }
        }

        let now = clock::now();
        while let Some((_, query, _)) = self.waiting.pop_front_if(|(_, _, deadline)| *deadline <= now) {
            shared.kernel.reply(&query, None);
        }
        if let Some(request) = self.survey.take_due(now) {
            self.session.client.submit(request);
        }
        self.fetch_in_bulk(shared, pacer, now);
        Ok(())
    }

    fn take_survey(
        &mut self,
        shared: &Shared,
        pacer: &mut Pacer,
        request: SaRequest,
        result: Result<SaReply, SaError>,
    ) {
        if let Err(error) = &result {
            log::warn!("{}: {request:?}: {error}", self.name);
        }
        let (was_general, was_complete, could_fetch) =
            (self.is_general(), self.survey.is_complete, self.may_fetch_in_bulk());
        self.survey.hear(request, result, clock::now());
        pacer.ports = pacer.ports.or(self.survey.ports);
        if was_general && !self.is_general() || could_fetch && !self.may_fetch_in_bulk() {
            self.flush(shared);
        }
        match (self.survey.is_complete, self.may_fetch_in_bulk()) {
            now if now == (was_complete, could_fetch) => {}
            (_, true) => log::info!("{}: QoS is off and traps are on: vouching for service_ttl", self.name),
            _ if self.is_general() => log::info!("{}: no traps: caching on demand for ttl", self.name),
            _ => log::info!("{}: paths depend on the service (QoS): caching on demand for ttl", self.name),
        }
    }

    fn fetch_in_bulk(&mut self, shared: &Shared, pacer: &mut Pacer, now: Moment) {
        if !self.may_fetch_in_bulk() {
            return;
        }
        let due = *self.bulk_at.get_or_insert_with(|| {
            let due = pacer.refill_at(now, self.partitions.len(), fastrand::f64());
            log::info!("{}: will fetch all paths {:.1} s from now", self.name, due.since(now).as_secs_f64());
            due
        });
        if due > now {
            return;
        }
        for request in self.partitions.keys().map(|&pkey| SaRequest::AllPaths(self.gid, pkey)) {
            self.session.client.submit(request);
            shared.table.counters().add(Counter::BulkQueries, 1);
        }
        pacer.fetched(now);
        self.bulk_at = Some(pacer.renew_at(self.partitions.len(), fastrand::f64()));
    }

    fn take_table(
        &mut self,
        shared: &Shared,
        pacer: &mut Pacer,
        pkey: PKey,
        asked_at: Moment,
        result: Result<SaReply, SaError>,
    ) {
        let reply = match result {
            Ok(reply) => reply,
            Err(error) => return log::warn!("{}: cannot fetch the paths of partition {pkey}: {error}", self.name),
        };
        let mut peers = BTreeSet::new();
        for record in reply.paths().filter(|record| peers.insert(record.dgid)) {
            self.store(
                shared,
                PathQuery::general(Endpoints { sgid: self.gid, dgid: record.dgid, pkey }),
                record,
                asked_at,
            );
        }
        // A small partition says little about what the other nodes fetch.
        if self.partitions.len() == 1 || pacer.ports < Some(peers.len() as u32) {
            pacer.ports = Some(peers.len() as u32);
        }
        log::info!("{}: loaded {} paths in partition {pkey}", self.name, peers.len());
    }

    fn store(&self, shared: &Shared, query: PathQuery, record: PathRecord, asked_at: Moment) {
        let is_general = query == PathQuery::general(query.ends);
        // Libraries take a general entry to mean that QoS is off.
        let Some(key) = self.key(query).filter(|_| !is_general || self.is_general()) else { return };
        let vouched = is_general && self.survey.subscribed_at.is_some_and(|since| since < asked_at);
        let life = if vouched { pacing::lifetime(shared.settings.service_ttl) } else { shared.settings.ttl };
        shared.table.put(&key, Entry { record, asked_at, expires: asked_at + life });
    }

    fn take_path(&mut self, shared: &Shared, query: PathQuery, asked_at: Moment, record: Option<PathRecord>) {
        let Some(key) = self.key(query) else { return };
        self.asking.remove(&key.words());
        if let Some(record) = record {
            self.store(shared, query, record, asked_at);
        }
        // Later queries joined this one, so a reply that raced a change is no answer for them.
        let record = record.filter(|_| asked_at > shared.table.changed_at(query.ends.dgid));
        self.waiting.retain(|(wanted, query, _)| {
            if *wanted == key {
                shared.kernel.reply(query, record);
            }
            *wanted != key
        });
    }

    /// Replies to the kernel at once, or when the SA has, or when patience runs out.
    pub fn answer(&mut self, shared: &Shared, query: Query) {
        let key = query.wanted.as_ref().and_then(|wanted| self.key(wanted.query));
        let Some(key) = key.map(|key| if self.is_general() { key.without_qos() } else { key }) else {
            return shared.kernel.reply(&query, None);
        };
        let (now, counters) = (clock::now(), shared.table.counters());
        if let Some(entry) = shared.table.get(&key).filter(|entry| now < entry.expires) {
            counters.add(Counter::RouteHits, 1);
            return shared.kernel.reply(&query, Some(entry.record));
        }
        counters.add(Counter::RouteMisses, 1);
        if self.session.client.is_full() {
            return shared.kernel.reply(&query, None);
        }
        self.sources.insert(key.ends.sgid);
        self.ask(shared, key);
        self.waiting.push_back((key, query, now + PATIENCE));
    }

    pub fn refetch(&mut self, shared: &Shared, ends: Endpoints) {
        let worthwhile = self.is_general() && self.sources.contains(&ends.sgid) && !self.session.client.is_full();
        if let Some(key) = self.key(PathQuery::general(ends)).filter(|_| worthwhile) {
            self.ask(shared, key);
        }
    }

    fn ask(&mut self, shared: &Shared, key: PathKey) {
        let is_first = self.asking.insert(key.words());
        if is_first {
            self.session.client.submit(SaRequest::Path(key.query()));
        }
        shared.table.counters().add(if is_first { Counter::SaQueries } else { Counter::Coalesced }, 1);
    }

    pub fn flush(&mut self, shared: &Shared) {
        evict::sources(&shared.table, &self.sources);
        self.bulk_at = None;
    }

    pub fn close(mut self, shared: &Shared) {
        self.flush(shared);
        self.waiting.iter().for_each(|(_, query, _)| shared.kernel.reply(query, None));
    }

    /// Otherwise the SM would go on sending reports that nobody acknowledges.
    pub fn unsubscribe(&mut self) {
        self.session.client.clear();
        for request in TRAPS.map(SaRequest::Unsubscribe).into_iter().filter(|_| self.survey.subscribed_at.is_some()) {
            self.session.client.submit(request);
        }
        let deadline = clock::now() + Duration::from_millis(500);
        while self.session.pump().is_ok() && self.session.client.next_due() != Moment::NEVER && clock::now() < deadline
        {
            wait(&[self.fd()], deadline.since(clock::now()));
        }
    }
}
