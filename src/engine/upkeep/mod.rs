//! How the service keeps one port's table: what it surveys and fetches, and how long each path stands.

mod norm;
mod pacing;
mod survey;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tables::counters::Counter;
use tables::{Entry, PathTable, Term};
use wire::mad::{Notice, SaReply, SaRequest, trap};
use wire::{Attachment, CheckedPath, Endpoints, Gid, Lid, Moment, PKey, PathKey, PathQuery, PathRecord, Subnet};

use crate::sa_client::SaError;
use norm::Norm;
pub use pacing::{PATH_COST, Pacer, QUERY_COST};
use survey::{Finding, SAMPLES, Survey};

pub const TRAPS: [u16; 4] = [trap::PATHS_INVALID, trap::PATHS_RECOMPUTED, trap::PORT_APPEARED, trap::PORT_VANISHED];
/// Each reboot costs the SM two reports to every subscriber.
const MOST_PORTS_FOR_TRAPS: u32 = 512;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long misses wait for a table that they have paid for, before they are asked for singly again.
const TABLE_WAIT: Duration = Duration::from_secs(15);
/// A reply slower than this has queued behind other hosts'.
const BUSY: Duration = Duration::from_millis(100);

/// A port, for as long as its LID, partitions and SM stay the same.
pub struct PortFacts {
    pub name: String,
    pub gid: Gid,
    pub subnet: Subnet,
    /// By the keys as the port has them, with their membership.
    pub partitions: Vec<(PKey, Attachment)>,
    pub hears_traps: bool,
}

pub struct Keeper {
    port: PortFacts,
    pub pacer: Pacer,
    /// The port's own GID, and the aliases that queries have come from.
    sources: BTreeSet<Gid>,
    qos_is_on: Option<bool>,
    norms: BTreeMap<PKey, Norm>,
    survey: Option<Survey>,
    /// `NEVER` while a survey is under way.
    survey_at: Moment,
    has_surveyed: bool,
    pause: Duration,
    /// Whether the SA has answered a question about the subnet's shape. A guarded one drops those and tables.
    tells_topology: Option<bool>,
    is_subscribed: bool,
    /// `None` while no fetch is planned.
    fetch_at: Option<Moment>,
    misses: u32,
    fetch_after_misses: Option<u32>,
    awaits_table_until: Moment,
    tables_awaited: usize,
    to_send: VecDeque<SaRequest>,
}

impl Keeper {
    /// Whatever the table has of this port is in doubt until a survey agrees with it.
    pub fn new(port: PortFacts, mut pacer: Pacer, table: &PathTable, now: Moment) -> Self {
        table.doubt_port(port.gid, now);
        Self {
            survey_at: pacer.first_survey_at(1 + SAMPLES, now),
            sources: [port.gid].into(),
            port,
            pacer,
            qos_is_on: None,
            norms: BTreeMap::new(),
            survey: None,
            has_surveyed: false,
            pause: FIRST_PAUSE,
            tells_topology: None,
            is_subscribed: false,
            fetch_at: None,
            misses: 0,
            fetch_after_misses: None,
            awaits_table_until: Moment::PAST,
            tables_awaited: 0,
            to_send: VecDeque::new(),
        }
    }

    pub fn gid(&self) -> Gid {
        self.port.gid
    }

    pub fn qos_is_on(&self) -> Option<bool> {
        self.qos_is_on
    }

    pub fn is_subscribed(&self) -> bool {
        self.is_subscribed
    }

    pub fn awaits_table(&self, now: Moment) -> bool {
        self.tables_awaited != 0 && now < self.awaits_table_until
    }

    pub fn next_due(&self) -> Moment {
        if self.to_send.is_empty() { self.survey_at.min(self.fetch_at.unwrap_or(Moment::NEVER)) } else { Moment::PAST }
    }

    /// The next request to send.
    pub fn take_due(&mut self, table: &PathTable, now: Moment) -> Option<SaRequest> {
        if now >= self.survey_at {
            let partitions = self.port.partitions.iter().map(|(pkey, _)| pkey.as_full()).collect();
            (self.survey, self.survey_at) = (Some(Survey::new(partitions, now)), Moment::NEVER);
            self.to_send.push_back(SaRequest::ClassPortInfo);
        }
        if self.fetch_at.is_some_and(|at| now >= at) {
            self.fetch(table, now);
        }
        self.to_send.pop_front()
    }

    /// The key that answers a query. `None` if it is not ours to answer.
    pub fn key(&self, query: PathQuery) -> Option<PathKey> {
        let (_, attachment) = self.port.partitions.iter().find(|(pkey, _)| pkey.same_partition(query.ends.pkey))?;
        let key = PathKey::new(query, *attachment).without_sm();
        let key = if self.is_general() { key.without_qos() } else { key };
        // Libraries take a general entry to mean that QoS is off.
        let may_keep = self.is_general() || key.query() != PathQuery::general(query.ends);
        (may_keep && !query.ends.is_routed()).then_some(key)
    }

    /// Someone needs a path that the table lacks.
    pub fn note_miss(&mut self, key: &PathKey, now: Moment) {
        self.sources.insert(key.ends.sgid);
        if !self.has_surveyed && self.survey.is_none() && self.pause == FIRST_PAUSE {
            self.survey_at = now;
        }
    }

    /// How long a path that the SA has just given on demand stands.
    pub fn term_of_miss(&mut self, table: &PathTable, key: &PathKey, path: &PathRecord, now: Moment) -> Term {
        if self.may_fetch() && self.may_last(key) {
            let is_busy = table.existing_board(self.port.gid).is_some_and(|board| board.pace(now).recent > BUSY);
            self.misses += 1;
            if self.misses >= self.pacer.misses_worth_a_table(false)
                && self.misses
                    >= *self.fetch_after_misses.get_or_insert_with(|| self.pacer.misses_worth_a_table(is_busy))
            {
                log::info!(
                    "{}: {} misses have cost the SA what a table does: fetching all paths",
                    self.port.name,
                    self.misses
                );
                self.fetch(table, now);
                if self.tells_topology == Some(true) {
                    (self.tables_awaited, self.awaits_table_until) = (self.table_requests().len(), now + TABLE_WAIT);
                }
            }
        }
        self.term_of(table, key, path)
    }

    /// Takes the outcome of one of our requests. True if many paths may have become usable.
    pub fn hear(
        &mut self,
        table: &PathTable,
        request: SaRequest,
        asked_at: Moment,
        result: Result<SaReply, SaError>,
        now: Moment,
    ) -> bool {
        let is_unanswered = matches!(result, Err(SaError::Silent | SaError::Busy));
        match request {
            SaRequest::ClassPortInfo | SaRequest::Path(_) if is_unanswered => {
                log::warn!("{}: the SA does not answer our survey", self.port.name);
                self.pause = LONGEST_PAUSE.min(2 * self.pause);
                (self.survey, self.survey_at) = (None, now + self.pause.mul_f64(0.5 + self.pacer.random.f64() / 2.0));
            }
            SaRequest::ClassPortInfo => {
                // With a full table there is no other query to tell `stats` how the SA is doing.
                table.board(self.port.gid, now).change_pace(now, |pace| pace.recent = now.since(asked_at));
                self.take_qos(table, result.ok().and_then(|reply| reply.qos_is_on()), now);
                self.go_on_surveying(table, now);
            }
            SaRequest::Path(query) => {
                let agrees = self.take_sample(table, query, asked_at, result.ok().and_then(|reply| reply.path()), now);
                self.go_on_surveying(table, now);
                return agrees;
            }
            SaRequest::AllPaths(..) => {
                self.tables_awaited = self.tables_awaited.saturating_sub(1);
                match result {
                    Ok(reply) => self.take_table(table, &reply, asked_at, now),
                    Err(error) => {
                        log::warn!("{}: cannot fetch all paths, so they are cached on demand: {error}", self.port.name)
                    }
                }
                return true;
            }
            SaRequest::Link(_) => {
                self.tells_topology = Some(!is_unanswered);
                match result.ok().and_then(|reply| reply.far_end_of_link()) {
                    Some(switch) => self.to_send.push_back(SaRequest::Switch(switch)),
                    None => self.take_size(None, now),
                }
            }
            SaRequest::Switch(_) => self.take_size(result.ok().and_then(|reply| reply.top_lid()), now),
            SaRequest::Subscribe(_) | SaRequest::Unsubscribe(_) => {}
        }
        false
    }

    /// A trap is a hint. It spares a probe's wait, and nothing depends on its coming.
    pub fn hear_trap(&mut self, table: &PathTable, notice: &Notice, now: Moment) {
        log::debug!("{}: trap {} for {}", self.port.name, notice.trap, notice.gid);
        if matches!(notice.trap, trap::PATHS_INVALID | trap::PATHS_RECOMPUTED) {
            self.doubt(table, now);
            self.survey_at = self.survey_at.min(self.pacer.first_survey_at(1 + SAMPLES, now));
        } else if TRAPS.contains(&notice.trap) {
            table.note_peer_change(notice.gid, now);
            table.counters().add(Counter::Invalidations, 1);
            for (&sgid, (pkey, _)) in
                self.sources.iter().flat_map(|sgid| self.port.partitions.iter().map(move |each| (sgid, each)))
            {
                let key = self.key(PathQuery::general(Endpoints { sgid, dgid: notice.gid, pkey: pkey.as_full() }));
                if let Some(key) = key.filter(|key| table.get(key).is_some()) {
                    table.put(&key, Entry { record: None, asked_at: Moment::PAST, term: Term::Short });
                }
            }
        }
    }

    /// Drops every path of this port.
    pub fn flush(&mut self, table: &PathTable, now: Moment) {
        self.sources.iter().for_each(|&source| table.note_port_change(source, now));
        table.counters().add(Counter::Invalidations, 1);
        self.norms.clear();
        self.fetch_at = None;
        self.plan_fetch(now);
    }

    /// Suspends every path of this port. The lasting ones return when a survey agrees with them.
    pub fn doubt(&self, table: &PathTable, now: Moment) {
        self.sources.iter().for_each(|&source| table.doubt_port(source, now));
        table.counters().add(Counter::Invalidations, 1);
    }

    /// Whether one path serves every service and class.
    fn is_general(&self) -> bool {
        let by_service =
            self.port.partitions.iter().any(|(_, attachment)| attachment.technology().paths_depend_on_service());
        self.qos_is_on == Some(false) && !by_service
    }

    /// Samples speak only for paths that differ from them in their peer alone.
    fn may_last(&self, key: &PathKey) -> bool {
        let Endpoints { sgid, dgid, .. } = key.ends;
        sgid == self.port.gid
            && dgid != sgid
            && dgid.prefix() == sgid.prefix()
            && self.key(key.query()) == Some(*key)
            && self.is_general()
    }

    fn term_of(&mut self, table: &PathTable, key: &PathKey, path: &PathRecord) -> Term {
        if !self.is_general() || key.query().service.is_some() {
            return Term::Short;
        }
        if !self.may_last(key) {
            return Term::Long;
        }
        let pkey = key.ends.pkey.as_full();
        let known =
            self.norms.get(&pkey).copied().or_else(|| Some(Norm::of(&*self.lasting(table, pkey, 0).next()?.1.record?)));
        let norm = known.map_or(Norm::of(path), |known| known.with(path));
        self.set_norm(table, pkey, known, norm);
        if norm.admits(path) { Term::Lasting } else { Term::Long }
    }

    fn set_norm(&mut self, table: &PathTable, pkey: PKey, old: Option<Norm>, new: Norm) {
        if old.is_some_and(|old| old != new) {
            let unfit: Vec<_> = self
                .lasting(table, pkey, 0)
                .filter(|(_, entry)| !entry.record.is_some_and(|path| new.admits(&path)))
                .collect();
            unfit.iter().for_each(|(key, entry)| table.put(key, Entry { term: Term::Long, ..*entry }));
        }
        self.norms.insert(pkey, new);
    }

    fn lasting<'a>(&'a self, table: &'a PathTable, pkey: PKey, start: usize) -> impl Iterator<Item = (PathKey, Entry)> {
        table.entries_from(start).filter(move |(key, entry)| {
            let is_ours = entry.term == Term::Lasting && key.ends.pkey == pkey && self.may_last(key);
            is_ours && entry.asked_at > table.port_changed_at(&key.ends)
        })
    }

    /// A path speaks for the others only if it is as old as what we know of them: one from before the
    /// last sample, or else the oldest. A later one would agree even if all the rest were stale.
    fn draw(&self, table: &PathTable, pkey: PKey, start: usize) -> Option<(PathKey, Entry)> {
        let paths = || self.lasting(table, pkey, start);
        let sampled_at = table.sampled_at(&paths().next()?.0);
        let old = paths().find(|(_, entry)| entry.asked_at <= sampled_at);
        old.or_else(|| paths().min_by_key(|(_, entry)| entry.asked_at))
    }

    fn take_qos(&mut self, table: &PathTable, qos_is_on: Option<bool>, now: Moment) {
        let (was_general, is_first) = (self.is_general(), !std::mem::replace(&mut self.has_surveyed, true));
        let is_news = std::mem::replace(&mut self.qos_is_on, qos_is_on) != qos_is_on || is_first;
        self.pause = FIRST_PAUSE;
        if !self.is_general() && (was_general || is_first) {
            self.flush(table, now);
        }
        match (is_news, self.is_general()) {
            (true, true) => log::info!("{}: QoS is off: paths last while samples agree with them", self.port.name),
            (true, false) => {
                log::info!("{}: paths depend on the service (QoS): caching on demand for ttl", self.port.name)
            }
            (false, _) => {}
        }
        if is_first {
            self.to_send.push_back(SaRequest::Link(Lid((self.port.subnet.lid as u16).into())));
        }
        self.plan_fetch(now);
    }

    fn go_on_surveying(&mut self, table: &PathTable, now: Moment) {
        let Some(mut survey) = self.survey.take() else { return };
        let mut random = self.pacer.random.fork();
        let draw = |pkey| self.draw(table, pkey, random.usize(..));
        match self.is_general().then(|| survey.next_sample(draw)).flatten() {
            Some(key) => {
                self.to_send.push_back(SaRequest::Path(key.query()));
                table.counters().add(Counter::SaQueries, 1);
                self.survey = Some(survey);
            }
            None => {
                self.survey_at = self.pacer.next_survey_at(1 + SAMPLES * self.norms.len().max(1), survey.began).max(now)
            }
        }
    }

    /// True if that lets a partition's paths stand.
    fn take_sample(
        &mut self,
        table: &PathTable,
        query: PathQuery,
        asked_at: Moment,
        fresh: Option<PathRecord>,
        now: Moment,
    ) -> bool {
        let Some(key) = self.key(query) else { return false };
        let fresh = fresh.and_then(|record| self.check(table, record, &key));
        let Some(survey) = &mut self.survey else { return false };
        let (finding, began) = (survey.compare(fresh.map(|path| *path)), survey.began);
        match finding {
            Finding::TableDiffers => {
                log::info!("{}: a sample differs from the table: dropping its paths", self.port.name);
                self.flush(table, now);
            }
            Finding::PartitionAgrees => {
                if table.sampled_at(&key) <= table.port_doubted_at(&key.ends) {
                    log::info!("{}: a sample agrees with the paths of partition {}", self.port.name, key.ends.pkey);
                }
                table.note_sample(&key, began);
            }
            Finding::Nothing => {}
        }
        self.store(table, &key, fresh, asked_at, now);
        finding == Finding::PartitionAgrees
    }

    fn check(&self, table: &PathTable, record: PathRecord, key: &PathKey) -> Option<CheckedPath> {
        let checked = CheckedPath::new(record, key);
        if let Err(fault) = checked {
            log::warn!("{}: the SA's path to {} is not kept: {fault}", self.port.name, key.ends.dgid);
            table.counters().add(Counter::PathsRefused, 1);
        }
        checked.ok()
    }

    fn store(&mut self, table: &PathTable, key: &PathKey, record: Option<CheckedPath>, asked_at: Moment, now: Moment) {
        let old = table.get(key);
        if old.is_some_and(|old| old.asked_at > asked_at) || asked_at <= table.port_changed_at(&key.ends) {
            return;
        }
        let term = record.map_or(Term::Short, |path| self.term_of(table, key, &path));
        table.put(key, Entry { record, asked_at, term });
        // Users may have copies of the path that we had.
        if old
            .and_then(|old| old.record)
            .is_some_and(|old| Some(old.essentials()) != record.map(|new| new.essentials()))
        {
            table.note_peer_change(key.ends.dgid, now);
        }
    }

    /// The switch's highest LID bounds the subnet. Without it, our own LID is a random draw from those in use.
    fn take_size(&mut self, top: Option<Lid>, now: Moment) {
        let Subnet { lid, sm_lid, lmc } = self.port.subnet;
        let ports =
            *self.pacer.ports.get_or_insert(top.map_or(2 * lid.max(sm_lid), |top| lid.max(top.get().into())) >> lmc);
        if self.port.hears_traps && top.is_some() && ports <= MOST_PORTS_FOR_TRAPS {
            self.to_send.extend(TRAPS.map(SaRequest::Subscribe));
            self.is_subscribed = true;
        }
        self.plan_fetch(now);
    }

    fn may_fetch(&self) -> bool {
        self.is_general() && self.pacer.ports.is_some() && self.tells_topology.is_some()
    }

    fn plan_fetch(&mut self, now: Moment) {
        if !self.may_fetch() {
            self.fetch_at = None;
        } else if self.fetch_at.is_none() {
            let due = *self.fetch_at.insert(self.pacer.refill_at(self.table_requests().len(), now));
            log::info!("{}: will fetch all paths {:.1} s from now", self.port.name, due.since(now).as_secs_f64());
        }
    }

    /// OpenSM logs an error for each port that cannot be reached in the partition that a query names.
    /// Only a full member of the default one reaches all. Without a name, each port comes in the first
    /// partition that it shares with ours.
    fn table_requests(&self) -> Vec<SaRequest> {
        let is_default = |(pkey, _): &(PKey, Attachment)| *pkey == PKey::DEFAULT;
        let named = self.port.partitions.iter().any(is_default).then_some(Some(PKey::DEFAULT));
        let unnamed = (!self.port.partitions.iter().all(is_default)).then_some(None);
        named.into_iter().chain(unnamed).map(|pkey| SaRequest::AllPaths(self.port.gid, pkey)).collect()
    }

    fn fetch(&mut self, table: &PathTable, now: Moment) {
        let requests = self.table_requests();
        table.counters().add(Counter::BulkQueries, requests.len() as u64);
        (self.fetch_at, self.misses, self.fetch_after_misses) =
            (Some(self.pacer.fetched(requests.len(), now)), 0, None);
        self.to_send.extend(requests);
    }

    fn is_sound(&self, record: &PathRecord) -> bool {
        let ends = Endpoints { sgid: self.port.gid, dgid: record.dgid, pkey: record.pkey };
        self.key(PathQuery::general(ends)).is_some_and(|key| CheckedPath::new(*record, &key).is_ok())
    }

    fn take_table(&mut self, table: &PathTable, reply: &SaReply, asked_at: Moment, now: Moment) {
        let (sgid, mut last) = (self.port.gid, None);
        let paths = || reply.paths().map(|path| PathRecord { pkey: path.pkey.as_full(), ..path });
        let mut norms = BTreeMap::new();
        for path in paths().filter(|path| path.dgid != sgid && self.is_sound(path)) {
            norms.entry(path.pkey).and_modify(|norm: &mut Norm| *norm = norm.with(&path)).or_insert(Norm::of(&path));
        }
        for (pkey, norm) in norms {
            self.set_norm(table, pkey, Some(self.norms.get(&pkey).copied().unwrap_or(Norm::Mixed)), norm);
        }
        let mut loaded = BTreeMap::<PKey, u32>::new();
        // With LMC a peer may have several paths in a row, and a query for one gets the first.
        for path in paths().filter(|path| last.replace(path.dgid) != Some(path.dgid)) {
            if let Some(key) = self.key(PathQuery::general(Endpoints { sgid, dgid: path.dgid, pkey: path.pkey }))
                && let Some(path) = self.check(table, path, &key)
            {
                self.store(table, &key, Some(path), asked_at, now);
                *loaded.entry(path.pkey).or_default() += 1;
            }
        }
        // A limited member's table says little about what the other nodes fetch.
        let count = loaded.values().sum();
        if self.table_requests() == [SaRequest::AllPaths(sgid, Some(PKey::DEFAULT))] || self.pacer.ports < Some(count) {
            self.pacer.ports = Some(count);
        }
        loaded
            .iter()
            .for_each(|(pkey, count)| log::info!("{}: loaded {count} paths in partition {pkey}", self.port.name));
    }
}
