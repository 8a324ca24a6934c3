//! From a caller's plea to its one answer.
//!
//! A driver calls [`Engine::wait`] for each miss, [`Engine::report`] for what becomes of errands,
//! and [`Engine::step`] when it is due. After each, it carries out every [`Action`].

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Included, Unbounded};
use std::ops::RangeInclusive;
use std::time::Duration;

use tables::counters::Counter;
use tables::{Entry, Kind, Seat, Sighting, Term, Turn, hash};
use wire::{CheckedPath, Gid, Moment, PathFault, PathKey, PathRecord};

use crate::errands::{Errand, ErrandId, Outcome};
use crate::flow;
use crate::judge::{Evidence, Need, SIGHTING_LIFE, Usable, Verdict};
use crate::wants::{Lane, Lanes, Plea, Waiter, WantId, Wants, id_of};

/// Another process's answer arrives in shared memory, which raises no event.
const BRISK_POLL: Duration = Duration::from_millis(1);
const SLOW_POLL: Duration = Duration::from_millis(10);
const BATCH_POLL: Duration = Duration::from_millis(50);
/// How often every want is looked at, in case news of it was lost.
const REVIEW: Duration = Duration::from_millis(250);
/// A step this late means that the process was stopped or starved.
const LATE: Duration = Duration::from_millis(50);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(4);
/// After so many replies that raced a change, callers get the next, as they would from stock.
const MOST_RACES: u32 = 3;
/// Each overdue query that we still listen for keeps one of the kernel's places, of which there may be only 16.
const MOST_OVERDUE: usize = 4;
const ENOMEM: i32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteError {
    NoPath,
    Silent,
    /// We cannot ask, for this `errno`. The caller may be able to.
    NotSent(i32),
    /// The reply made no sense as we read it. The caller may read it better.
    Unreadable(PathFault),
}

/// `W` names a waiter, and `H` tells a driver how to ask.
#[derive(Clone, Copy, Debug)]
pub enum Action<W, H> {
    /// Send one query, and never again by yourself.
    Ask(ErrandId, PathKey, H),
    Probe(ErrandId, PathKey, CheckedPath),
    /// Nothing more need be reported of this errand.
    Cancel(ErrandId),
    /// Each waiter gets this once, unless it is withdrawn first.
    Answer(W, Result<Usable, RouteError>),
    Count(Counter),
}

pub struct Engine<W, H> {
    /// Tells this process from the others that share its table.
    me: u64,
    wants: Wants<W, H>,
    waiting: BTreeMap<W, WantId>,
    errands: Vec<Errand>,
    actions: VecDeque<Action<W, H>>,
    last_errand: u64,
    /// How far we have read the news of our own table and of the service's.
    bookmarks: [u64; 2],
    review_at: Moment,
    stepped_at: Moment,
    due_at: Moment,
    pleaded_at: Moment,
    /// Among those who have waited since nobody last did.
    shortest_timeout: Duration,
    /// A seat is being kept for this process.
    is_in_line: bool,
    /// No query is sent before this, since a whole table is on its way.
    paused_until: Moment,
    /// After an unreadable reply, ids ask for themselves until then.
    stands_aside_until: Moment,
    /// What something between the kernel and the SA may add to a query before the SA even sees it.
    pub detour: Duration,
}

impl<W: Ord + Copy, H: Copy> Engine<W, H> {
    pub fn new(me: u64) -> Self {
        Self {
            me: hash(&[me]),
            wants: Wants::new(),
            waiting: BTreeMap::new(),
            errands: Vec::new(),
            actions: VecDeque::new(),
            last_errand: 0,
            bookmarks: [0; 2],
            review_at: Moment::NEVER,
            stepped_at: Moment::PAST,
            due_at: Moment::NEVER,
            pleaded_at: Moment::PAST,
            shortest_timeout: Duration::ZERO,
            is_in_line: false,
            paused_until: Moment::PAST,
            stands_aside_until: Moment::PAST,
            detour: Duration::ZERO,
        }
    }

    pub fn next_action(&mut self) -> Option<Action<W, H>> {
        self.actions.pop_front()
    }

    /// When to call [`Engine::step`], if nothing happens before.
    pub fn due_at(&self) -> Moment {
        if self.is_idle() { Moment::NEVER } else { self.due_at }
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.wants.len() == 0 && self.errands.is_empty()
    }

    /// `key` is a [shared](Evidence::shared_key) one, here and below.
    pub fn wait(&mut self, evidence: &Evidence, who: W, key: PathKey, how: H, plea: Plea, now: Moment) {
        // All may be answered and counted at once, when the process has no memory left to give.
        if self.actions.try_reserve(2 * self.waiting.len()).is_err() {
            return self.actions.push_back(Action::Answer(who, Err(RouteError::NotSent(ENOMEM))));
        }
        self.due_at = self.due_at();
        self.shortest_timeout = if self.is_waiting() { self.shortest_timeout.min(plea.timeout) } else { plea.timeout };
        let (id, want) = (id_of(&key), self.wants.get_or_add(key, how, plea.timeout));
        want.waiters.insert(who, Waiter { plea, patient_from: plea.since });
        self.waiting.insert(who, id);
        self.pleaded_at = now;
        evidence.own.board(key.ends.sgid, now).change_pace(now, |pace| flow::forget_if_idle(pace, now));
        self.review(evidence, &id, Some(who), now);
        // Behind a whole window's worth of others, its turn can hardly have come.
        if self.wants.len() <= tables::Board::MOST_IN_FLIGHT {
            self.dispatch(evidence, now);
        }
        self.due_at = self.due_at.min(now + self.poll(now));
    }

    /// The waiter gets no answer. Its query goes on, for whoever asks next.
    pub fn withdraw(&mut self, who: W) {
        let Some(id) = self.waiting.remove(&who) else { return };
        if self.wants.get(&id).is_some_and(|want| want.waiters.remove(&who).is_some() && want.waiters.is_empty()) {
            self.wants.set_lanes(&id, Lanes::default());
        }
    }

    /// Has the SA asked once more, when nothing more urgent waits.
    pub fn refresh(&mut self, evidence: &Evidence, key: PathKey, how: H, now: Moment) {
        self.wants.get_or_add(key, how, REFRESH_TIMEOUT).refresh_until = now + flow::LONGEST_REPLY;
        self.review(evidence, &id_of(&key), None, now);
        self.due_at = self.due_at.min(now);
    }

    /// An errand for the caller's own id to carry, if that is safe just now. The kernel then answers the id.
    pub fn offer_own_query(
        &mut self,
        evidence: &Evidence,
        key: PathKey,
        timeout: Duration,
        now: Moment,
    ) -> Option<ErrandId> {
        if now < self.stands_aside_until {
            return Some(self.note_own_query(evidence, key, timeout, now));
        }
        let board = evidence.own.board(key.ends.sgid, now);
        let pace = board.pace(now);
        if !flow::is_prompt(&pace, timeout, now) || self.wants.len() != 0 || evidence.live_service(now).is_some() {
            return None;
        }
        let Turn::Granted { seat, in_flight } = board.queries().take(question(&key, None), pace.window.min(2), now)
        else {
            return None;
        };
        // The last asker may have finished since the miss.
        if !matches!(evidence.judge(&key, Need::Connection, now, now), Verdict::Ask) {
            board.queries().release(seat);
            return None;
        }
        Some(self.begin_carried(evidence, key, Some((seat, in_flight)), timeout, now))
    }

    /// The same for an id that cannot be held, whatever else is in flight.
    pub fn note_own_query(&mut self, evidence: &Evidence, key: PathKey, timeout: Duration, now: Moment) -> ErrandId {
        self.begin_carried(evidence, key, None, timeout, now)
    }

    /// A table of all this port's paths is on its way, and the SA will answer little else meanwhile.
    pub fn await_table(&mut self, evidence: &Evidence, port: Gid, now: Moment) {
        self.paused_until = now + 2 * REVIEW;
        evidence.own.board(port, now).change_pace(now, |pace| flow::on_reply(pace, false, now));
    }

    /// Call after storing many paths at once.
    pub fn table_changed(&mut self, now: Moment) {
        (self.paused_until, self.review_at, self.due_at) = (Moment::PAST, now, self.due_at.min(now));
    }

    pub fn report(&mut self, evidence: &Evidence, id: ErrandId, outcome: Outcome, now: Moment) {
        let Some(index) = self.errands.iter().position(|errand| errand.id == id) else { return };
        let errand = &mut self.errands[index];
        match outcome {
            Outcome::Left if errand.overdue_at == Moment::NEVER => return errand.left_at = now,
            Outcome::Left => return (errand.left_at, errand.overdue_at) = (now, now + errand.wait),
            // It keeps its seat until it is overdue, or a fault that recurs would be retried without pause.
            Outcome::Lost => return,
            _ => {}
        }
        let mut errand = self.errands.swap_remove(index);
        let (key, board) = (errand.key, evidence.own.board(errand.key.ends.sgid, now));
        match (outcome, errand.probed) {
            (_, Some(path)) => self.take_probe(evidence, &errand, &path, outcome == Outcome::Confirmed, now),
            (Outcome::Path(record, term), _) => match CheckedPath::new(record, &key) {
                Ok(path) => self.take_reply(evidence, &errand, Some(path), term, now),
                Err(fault) => self.refuse_reply(evidence, &errand, fault, now),
            },
            (Outcome::NoPath, _) => self.take_reply(evidence, &errand, None, Term::Short, now),
            (Outcome::NotSent(errno), _) => self.answer_all(&id_of(&key), |_| Some(Err(RouteError::NotSent(errno)))),
            _ => {}
        }
        errand.leave_seat(board);
        if matches!(outcome, Outcome::Abandoned | Outcome::NotSent(_))
            && errand.probed.is_none()
            && board.queries().in_flight() == 0
        {
            board.change_pace(now, |pace| pace.silent_since = pace.silent_since.filter(|&since| since < errand.began));
        }
        if self.wants.len() != 0 {
            self.review(evidence, &id_of(&key), None, now);
            self.dispatch(evidence, now);
        }
    }

    pub fn step(&mut self, evidence: &Evidence, now: Moment) {
        self.excuse_lateness(evidence, now);
        self.mind_errands(evidence, now);
        self.review_news(evidence, now);
        self.dispatch(evidence, now);

        self.stepped_at = now;
        let is_busy = self.wants.len() != 0 || self.errands.iter().any(|errand| errand.seat.is_some());
        self.due_at = match (is_busy, self.errands.is_empty()) {
            (true, _) if self.wants.len() != 0 => now + self.poll(now),
            (true, _) => now + SLOW_POLL,
            (false, false) => now + REVIEW,
            (false, true) => Moment::NEVER,
        };
    }

    /// A caller that waits for one path at a time needs each soon. One that waits for many gains more
    /// from leaving the CPU to those who are asking, and from taking its answers in batches.
    fn poll(&self, now: Moment) -> Duration {
        let wants = self.wants.len() as u32;
        let batch = (BRISK_POLL * wants / 4).min(self.shortest_timeout / 40).clamp(SLOW_POLL, BATCH_POLL);
        let longest = if self.is_in_line { SLOW_POLL } else { batch };
        (now.since(self.pleaded_at) / 8).max(BRISK_POLL * wants / 2).clamp(BRISK_POLL, longest)
    }

    /// Gives up every seat and errand. Returns who was waiting.
    pub fn abandon(&mut self, evidence: &Evidence, now: Moment) -> impl Iterator<Item = W> + use<W, H> {
        for mut errand in self.errands.drain(..) {
            errand.leave_seat(evidence.own.board(errand.key.ends.sgid, now));
            self.actions.push_back(Action::Cancel(errand.id));
        }
        (self.wants, self.due_at) = (Wants::new(), Moment::NEVER);
        std::mem::take(&mut self.waiting).into_keys()
    }

    /// Time in which this process did not run is not the SA's silence: stock's query would have gone on.
    fn excuse_lateness(&mut self, evidence: &Evidence, now: Moment) {
        let late = now.since(self.due_at());
        if late < SLOW_POLL {
            return;
        }
        for want in self.wants.iter_mut().filter(|want| late > want.timeout / 10) {
            let silent_since = silent_since(evidence, &want.key, now).unwrap_or(now);
            for waiter in want.waiters.values_mut().filter(|waiter| late > waiter.plea.timeout / 10) {
                waiter.patient_from = now.min(waiter.patient_from.max(silent_since) + late);
            }
        }
    }

    /// Renews the seats of errands that are still in good time, and frees the others'.
    fn mind_errands(&mut self, evidence: &Evidence, now: Moment) {
        let mut errands = std::mem::take(&mut self.errands);
        let mut overdue = errands.iter().filter(|errand| errand.overdue_at == Moment::NEVER).count();
        errands.retain_mut(|errand| {
            let board = evidence.own.board(errand.key.ends.sgid, now);
            if now < errand.overdue_at.min(errand.left_at + flow::LONGEST_REPLY) {
                errand.seat = errand.seat.and_then(|seat| errand.bench(board).renew(seat, now));
                return true;
            }
            match errand.probed {
                Some(path) => self.take_probe(evidence, errand, &path, false, now),
                None if errand.overdue_at != Moment::NEVER => self.take_silence(evidence, errand, now),
                None => {}
            }
            errand.leave_seat(board);
            let stays = errand.probed.is_none() && now < errand.left_at + flow::LONGEST_REPLY && overdue < MOST_OVERDUE;
            overdue += usize::from(stays);
            self.actions.extend((!stays).then_some(Action::Cancel(errand.id)));
            stays
        });
        self.errands = errands;
    }

    /// Reviews the wants that there is news of, and now and then all.
    fn review_news(&mut self, evidence: &Evidence, now: Moment) {
        let mut is_complete = now < self.review_at;
        for (index, table) in [Some(evidence.own), evidence.system].into_iter().flatten().enumerate() {
            table.catch_up();
            let news = table.news(&mut self.bookmarks[index]);
            is_complete &= news.is_some();
            for guid in news.into_iter().flatten().take_while(|_| is_complete) {
                self.review_peers(evidence, guid..=guid, now);
            }
        }
        if !is_complete {
            self.review_at = self.next_review_at(now);
            self.review_peers(evidence, 0..=u64::MAX, now);
        }
    }

    fn next_review_at(&self, now: Moment) -> Moment {
        now + REVIEW.max(Duration::from_micros(25) * self.waiting.len() as u32)
    }

    fn review_peers(&mut self, evidence: &Evidence, guids: RangeInclusive<u64>, now: Moment) {
        let mut last = None;
        while let Some(id) = self.wants.next_for_peers(&guids, last) {
            self.review(evidence, last.insert(id), None, now);
        }
    }

    /// Answers each of a want's waiters that can be answered, or `only` one, and queues it for the rest.
    fn review(&mut self, evidence: &Evidence, id: &WantId, only: Option<W>, now: Moment) {
        let Some(want) = self.wants.get(id) else { return };
        let (key, how, timeout) = (want.key, want.how, want.timeout);
        let (pace, silent_since) =
            (evidence.own.board(key.ends.sgid, now).pace(now), silent_since(evidence, &key, now));
        let mut lanes = if only.is_some() { want.lanes } else { Lanes::default() };
        let mut is_last_call = false;
        let range = only.map_or((Unbounded, Unbounded), |who| (Included(who), Included(who)));
        let answered = want.waiters.extract_if(range, |&who, &mut Waiter { plea, patient_from }| {
            let overdue_at = flow::overdue_at(&pace, plea.since, plea.timeout);
            let need = if plea.need == Need::Connection && now >= overdue_at { Need::Overdue } else { plea.need };
            let unheard_since = patient_from.max(silent_since.unwrap_or(now));
            let last_call_at = flow::last_call_at(unheard_since, plea.timeout);
            let fails_at = flow::fails_at(unheard_since, plea.timeout) + self.detour;
            let answer = match evidence.judge(&key, need, plea.since, now) {
                Verdict::Use(usable) => {
                    if plea.since >= usable.expires && need == Need::Overdue {
                        want.refresh_until = now + flow::LONGEST_REPLY;
                        self.actions.push_back(Action::Count(Counter::GraceRoutes));
                    }
                    Ok(usable)
                }
                Verdict::Refused => Err(RouteError::NoPath),
                Verdict::Probe(record) => {
                    (lanes[Lane::Probe as usize], want.to_probe) = (true, Some(record));
                    return false;
                }
                Verdict::Ask if now >= fails_at || want.losses >= flow::MOST_TRIES => Err(RouteError::Silent),
                Verdict::Ask => {
                    lanes[if plea.is_urgent { Lane::Urgent } else { Lane::Background } as usize] = true;
                    is_last_call |=
                        now >= last_call_at && flow::may_make_last_call(&pace, last_call_at, plea.timeout, now);
                    // Ids that began moments apart are dealt with together.
                    let next = [overdue_at, last_call_at, fails_at].into_iter().filter(|&at| at > now).min();
                    self.review_at = self.review_at.min(next.unwrap_or(now).max(now + plea.timeout / 50));
                    return false;
                }
            };
            self.actions.push_back(Action::Answer(who, answer));
            true
        });
        for (who, _) in answered {
            self.waiting.remove(&who);
        }
        lanes[Lane::Background as usize] |= now < want.refresh_until;
        self.review_at = self.review_at.min(self.next_review_at(now));
        self.wants.set_lanes(id, lanes);
        if is_last_call {
            let errand = self.begin(evidence, key, None, None, timeout, now);
            self.actions.push_back(Action::Ask(errand, key, how));
        }
    }

    /// Starts as many errands as the windows have room for.
    fn dispatch(&mut self, evidence: &Evidence, now: Moment) {
        let mut blocked_port = None;
        self.is_in_line = false;
        for (port, lane, length) in self.wants.queues() {
            if lane == Lane::Urgent {
                evidence.own.board(port, now).change_pace(now, |pace| pace.backlog = length as u64);
            }
            let may_go = lane == Lane::Probe || now >= self.paused_until && blocked_port != Some(port);
            if may_go && !self.dispatch_lane(evidence, port, lane, now) && lane == Lane::Urgent {
                blocked_port = Some(port);
            }
        }
    }

    /// False if the window was full before the lane's end.
    fn dispatch_lane(&mut self, evidence: &Evidence, port: Gid, lane: Lane, now: Moment) -> bool {
        let (board, mut place) = (evidence.own.board(port, now), 0);
        let (bench, window) =
            if lane == Lane::Probe { (board.probes(), usize::MAX) } else { (board.queries(), board.pace(now).window) };
        let mut cleared_for = Duration::MAX;
        while let Some(want) = self.wants.next_in(port, lane, &mut place) {
            let (key, how, timeout, lease) = (want.key, want.how, want.timeout, flow::lease(want.timeout));
            let probed = want.to_probe.filter(|_| lane == Lane::Probe);
            // A holder that has gone may have taken the SA's reply with it.
            if lease < cleared_for && bench.clear_lapsed(now, lease) && probed.is_none() {
                board.change_pace(now, |pace| pace.silent_since = None);
            }
            cleared_for = cleared_for.min(lease);
            // Whoever frees a seat is the first to see it, so a process that found none is kept one.
            let is_promised = bench.is_promised_away(self.me, now, 3 * SLOW_POLL);
            let window = window.min(tables::Board::MOST_IN_FLIGHT) - usize::from(is_promised);
            match bench.take(question(&key, probed.as_deref()), window, now) {
                Turn::Taken => {}
                Turn::Full => {
                    if !is_promised && lane != Lane::Background {
                        bench.wait_in_line(self.me, now);
                        self.is_in_line = true;
                    }
                    return false;
                }
                Turn::Granted { seat, in_flight } => {
                    bench.leave_line(self.me);
                    // The last holder may have finished since the want was queued.
                    self.review(evidence, &id_of(&key), None, now);
                    let Some(want) = self.wants.get(&id_of(&key)).filter(|want| want.lanes[lane as usize]) else {
                        bench.release(seat);
                        continue;
                    };
                    let probed = probed.and(want.to_probe);
                    if probed.is_none() && std::mem::take(&mut want.refresh_until) != Moment::PAST {
                        self.review(evidence, &id_of(&key), None, now);
                    }
                    let errand = self.begin(evidence, key, probed, Some((seat, in_flight)), timeout, now);
                    self.actions.push_back(
                        probed.map_or(Action::Ask(errand, key, how), |path| Action::Probe(errand, key, path)),
                    );
                }
            }
        }
        bench.leave_line(self.me);
        true
    }

    fn begin_carried(
        &mut self,
        evidence: &Evidence,
        key: PathKey,
        seated: Option<(Seat, usize)>,
        timeout: Duration,
        now: Moment,
    ) -> ErrandId {
        let id = self.begin(evidence, key, None, seated, timeout, now);
        self.errands.last_mut().into_iter().for_each(|errand| errand.is_carried = true);
        id
    }

    fn begin(
        &mut self,
        evidence: &Evidence,
        key: PathKey,
        probed: Option<CheckedPath>,
        seated: Option<(Seat, usize)>,
        timeout: Duration,
        now: Moment,
    ) -> ErrandId {
        let mut wait = flow::probe_wait(timeout);
        if probed.is_none() {
            evidence.own.mend_change_times(&key.ends, now);
            evidence.own.board(key.ends.sgid, now).change_pace(now, |pace| {
                flow::forget_if_idle(pace, now);
                wait = flow::reply_wait(pace, timeout, evidence.live_service(now).is_some(), now);
                flow::on_send(pace, now);
            });
        }
        (self.last_errand, self.due_at) = (self.last_errand + 1, self.due_at());
        let (id, (seat, in_flight)) = (ErrandId(self.last_errand), seated.unzip());
        // Making an id can take a loaded host a while, and a probe's wait is for the peer alone.
        let overdue_at = now + if probed.is_some() { 5 * wait } else { wait };
        let in_flight = in_flight.unwrap_or(1);
        self.errands.push(Errand {
            id,
            key,
            probed,
            began: now,
            left_at: now,
            wait,
            overdue_at,
            is_carried: false,
            seat,
            in_flight,
            timeout,
        });
        self.actions.push_back(Action::Count(if probed.is_some() { Counter::Probes } else { Counter::SaQueries }));
        self.due_at = self.due_at.min(now + SLOW_POLL);
        id
    }

    /// A reply is read at once unless the process is stopped. This is the last time that it cannot have come yet.
    fn earliest_arrival(&self, errand: &Errand) -> Moment {
        if errand.is_carried { errand.left_at } else { errand.left_at.max(self.stepped_at) }
    }

    fn take_probe(&mut self, evidence: &Evidence, errand: &Errand, path: &PathRecord, is_there: bool, now: Moment) {
        let at = if is_there { self.earliest_arrival(errand) } else { now };
        evidence.own.note_sighting(&errand.key.ends, path, Sighting { at, is_there }, now);
        evidence.own.announce(errand.key.ends.dgid);
        self.actions.extend((!is_there).then_some(Action::Count(Counter::ProbesUnanswered)));
    }

    fn take_silence(&mut self, evidence: &Evidence, errand: &Errand, now: Moment) {
        let mut is_silent = true;
        evidence
            .own
            .board(errand.key.ends.sgid, now)
            .change_pace(now, |pace| is_silent = flow::on_overdue(pace, errand.left_at));
        if let Some(want) = self.wants.get(&id_of(&errand.key)) {
            want.losses += u32::from(!is_silent && evidence.live_service(now).is_none() && now >= self.paused_until);
        }
    }

    /// Whatever made this reply unreadable will do the same to the next, so for a while we stand aside.
    fn refuse_reply(&mut self, evidence: &Evidence, errand: &Errand, fault: PathFault, now: Moment) {
        log::warn!("the path to {} is left to librdmacm and the kernel: {fault}", errand.key.ends.dgid);
        let board = evidence.own.board(errand.key.ends.sgid, now);
        board.change_pace(now, |pace| flow::on_reply(pace, false, now));
        self.stands_aside_until = now + evidence.rules.ttl;
        self.actions.push_back(Action::Count(Counter::PathsRefused));
        self.answer_all(&id_of(&errand.key), |_| Some(Err(RouteError::Unreadable(fault))));
    }

    fn take_reply(
        &mut self,
        evidence: &Evidence,
        errand: &Errand,
        record: Option<CheckedPath>,
        term: Term,
        now: Moment,
    ) {
        let (key, asked_at, seen_at) = (errand.key, errand.began, self.earliest_arrival(errand));
        let board = evidence.own.board(key.ends.sgid, now);
        board.change_pace(now, |pace| {
            flow::on_reply(pace, board.queries().in_flight() > usize::from(errand.seat.is_some()), now);
            if now < self.due_at + LATE {
                flow::on_sample(pace, now.since(errand.left_at), errand.in_flight, errand.timeout);
            }
        });
        let voided_at = evidence.voided_at(&key);
        if asked_at > voided_at {
            self.learn(evidence, &key, Entry { record, asked_at, term }, seen_at, now);
        } else if self.wants.get(&id_of(&key)).is_none_or(|want| {
            want.races += 1;
            want.races <= MOST_RACES
        }) {
            return;
        }
        // Waiters do not depend on the table having had room. A refusal, or a reply that raced a
        // change, is only for those who were waiting when its query left.
        let mut table = None;
        self.answer_all(&id_of(&key), |plea| match record {
            Some(_) if asked_at <= voided_at && plea.since > asked_at => None,
            Some(_) if seen_at <= plea.since - SIGHTING_LIFE => None,
            Some(record) => Some(Ok(Usable {
                record,
                table: table.replace(evidence.own.kind),
                asked_at,
                seen_at,
                expires: Moment::PAST,
            })),
            None => (plea.since <= asked_at).then_some(Err(RouteError::NoPath)),
        });
    }

    fn learn(&mut self, evidence: &Evidence, key: &PathKey, entry: Entry, seen_at: Moment, now: Moment) {
        let (own, old) = (evidence.own, evidence.own.get(key));
        if old.is_some_and(|old| old.asked_at > entry.asked_at && old.asked_at <= now) {
            return;
        }
        let replaced = old.and_then(|old| Some((old.record?, old.asked_at)));
        let replaced = replaced.filter(|(path, _)| Some(path.essentials()) != entry.record.map(|new| new.essentials()));
        if replaced.is_some_and(|(path, asked_at)| !evidence.last_sighting(key, &path, asked_at, now).is_there) {
            self.actions.push_back(Action::Count(Counter::ProbesCaught));
        }
        own.put(key, entry);
        entry.record.inspect(|path| own.note_sighting(&key.ends, path, Sighting { at: seen_at, is_there: true }, now));
        // Users may have copies of the path that the service had.
        if replaced.is_some() && own.kind == Kind::System && old.is_some_and(|old| old.term != Term::Short) {
            own.note_peer_change(key.ends.dgid, now);
        }
        own.announce(key.ends.dgid);
        for mut earlier in self
            .errands
            .extract_if(.., |other| other.key == *key && other.probed.is_none() && other.began <= entry.asked_at)
        {
            earlier.leave_seat(own.board(key.ends.sgid, now));
            self.actions.push_back(Action::Cancel(earlier.id));
        }
    }

    fn answer_all(&mut self, id: &WantId, mut answer: impl FnMut(&Plea) -> Option<Result<Usable, RouteError>>) {
        let Some(want) = self.wants.get(id) else { return };
        want.waiters.retain(|&who, waiter| {
            let Some(answer) = answer(&waiter.plea) else { return true };
            self.waiting.remove(&who);
            self.actions.push_back(Action::Answer(who, answer));
            false
        });
    }
}

/// What a seat is taken for. One probe serves all of a peer's services.
fn question(key: &PathKey, probed: Option<&PathRecord>) -> u64 {
    match probed {
        Some(path) => {
            hash(&[key.ends.dgid.guid(), u64::from(path.dlid.get()) << 16 | u64::from(key.ends.pkey.0.get())])
        }
        None => hash(&key.words()),
    }
}

/// Since when the SA has owed this port a reply and given none. While our query waits its turn at the
/// service, the replies that the service gets count too.
fn silent_since(evidence: &Evidence, key: &PathKey, now: Moment) -> Option<Moment> {
    let own = evidence.own.board(key.ends.sgid, now).pace(now).silent_since?;
    let served = evidence.system.and_then(|system| system.existing_board(key.ends.sgid));
    Some(served.map_or(own, |board| own.max(board.pace(now).heard_at)))
}
