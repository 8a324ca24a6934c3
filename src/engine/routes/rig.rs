//! A route engine with a clock and a log of its actions, for the unit tests. Times are milliseconds from the start.

use tables::Lifetime;
use tables::counters::Counter;
use wire::Moment;

use super::interface::{Action, Admission, Caller, Outcome, RouteError, RouteRequest, TransactionId};
use super::state::RouteEngine;
use crate::fixtures::{Host, MS, START, gid, key, record};
use crate::timeout::Timeout;
use crate::window::Window;

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub at: u32,
    pub id: TransactionId,
    pub peer: u16,
}

pub struct Rig {
    pub host: &'static Host,
    pub engine: RouteEngine<u32, ()>,
    pub now: Moment,
    /// For the requests to come.
    pub timeout: Timeout,
    pub queries: Vec<Sent>,
    pub probes: Vec<Sent>,
    /// The held ids that were told to ask for themselves.
    pub own_queries: Vec<(u32, TransactionId)>,
    pub cancelled: Vec<(u32, TransactionId)>,
    pub hurries: Vec<(u32, Timeout)>,
    /// Whether each was waited for.
    pub rechecks: Vec<bool>,
    /// When each request was answered, and with which LID. Requests are numbered from 1.
    pub answers: Vec<(u32, u32, Result<u16, RouteError>)>,
    counts: Vec<Counter>,
    requests: u32,
}

pub fn peers(sent: &[Sent]) -> Vec<u16> {
    sent.iter().map(|sent| sent.peer).collect()
}

pub fn times(sent: &[Sent]) -> Vec<u32> {
    sent.iter().map(|sent| sent.at).collect()
}

impl Rig {
    pub fn new() -> Self {
        Self::on(Box::leak(Box::new(Host::library())), 1)
    }

    pub fn with_service() -> Self {
        let rig = Self::on(Box::leak(Box::new(Host::library_with_service())), 1);
        rig.host.beat(START);
        rig
    }

    /// Another process of the same user.
    pub fn sibling(&self) -> Self {
        Self { now: self.now, ..Self::on(self.host, 2) }
    }

    fn on(host: &'static Host, process: u64) -> Self {
        let (queries, probes, own_queries, cancelled, hurries, rechecks, answers, counts, requests) =
            Default::default();
        let (engine, now, timeout) = (RouteEngine::new(process), START, Timeout::USUAL);
        Self {
            host,
            engine,
            now,
            timeout,
            queries,
            probes,
            own_queries,
            cancelled,
            hurries,
            rechecks,
            answers,
            counts,
            requests,
        }
    }

    /// As if the SA had just answered in this time, with a window of this size.
    pub fn warmed(self, size: usize, reply_ms: u32) -> Self {
        self.window().traffic.change_timing(self.now, |timing| {
            (timing.window, timing.quickest, timing.recent) = (size, reply_ms * MS, reply_ms * MS);
            timing.heard_at = self.now;
        });
        self
    }

    /// With paths to these peers that need a probe.
    pub fn knowing(self, peers: impl IntoIterator<Item = u16>) -> Self {
        peers.into_iter().for_each(|peer| self.host.learn(peer, START - 2000 * MS));
        self
    }

    pub fn window(&self) -> Window<'static> {
        self.host.evidence().window(gid(1), self.now)
    }

    pub fn ask(&mut self, peer: u16) -> Admission {
        self.ask_as(Caller::Id, peer, true)
    }

    pub fn ask_all(&mut self, peers: impl IntoIterator<Item = u16>) {
        for peer in peers {
            self.ask(peer);
        }
    }

    pub fn ask_as(&mut self, caller: Caller, peer: u16, can_finish: bool) -> Admission {
        self.requests += 1;
        let (evidence, request) = (self.host.evidence(), RouteRequest::new(caller, self.timeout, self.now));
        let admission = self.engine.request(
            &evidence,
            (self.requests, ()),
            (key(peer), key(peer)),
            request,
            || can_finish,
            self.now,
        );
        self.act();
        admission
    }

    pub fn report(&mut self, id: TransactionId, outcome: Outcome) {
        self.engine.report(&self.host.evidence(), id, outcome, self.now);
        self.act();
    }

    /// The SA answers the nth query, from 0.
    pub fn reply(&mut self, nth: usize) {
        let Sent { id, peer, .. } = self.queries[nth];
        self.report(id, Outcome::Path(record(peer), Lifetime::Ttl));
    }

    pub fn confirm(&mut self, nth: usize) {
        self.report(self.probes[nth].id, Outcome::Confirmed);
    }

    pub fn run_to(&mut self, ms: u32) {
        while self.engine.due_at() <= START + ms * MS {
            self.now = self.now.max(self.engine.due_at());
            self.engine.step(&self.host.evidence(), self.now, self.now);
            self.act();
        }
        self.now = START + ms * MS;
    }

    /// The process does not run meanwhile.
    pub fn stall_to(&mut self, ms: u32) {
        self.now = START + ms * MS;
    }

    pub fn counted<const N: usize>(&self, counters: [Counter; N]) -> [usize; N] {
        counters.map(|counter| self.counts.iter().filter(|&&counted| counted == counter).count())
    }

    /// Each packet leaves at once.
    pub fn act(&mut self) {
        let at = self.now.since(START).as_millis() as u32;
        while let Some(action) = self.engine.next_action() {
            match action {
                Action::Ask(id, key, ()) | Action::Probe(id, key, _) => {
                    let log = if matches!(action, Action::Ask(..)) { &mut self.queries } else { &mut self.probes };
                    log.push(Sent { at, id, peer: key.ends.dgid.guid() as u16 });
                    self.engine.report(&self.host.evidence(), id, Outcome::Left, self.now);
                }
                Action::AskItself(id, who) => self.own_queries.push((who, id)),
                Action::Hurry(timeout) => self.hurries.push((at, timeout)),
                Action::Recheck(_, is_awaited) => self.rechecks.push(is_awaited),
                Action::Cancel(id) => self.cancelled.push((at, id)),
                Action::Answer(who, answer) => self.answers.push((at, who, answer.map(|path| path.record.dlid.get()))),
                Action::Count(counter) => self.counts.push(counter),
            }
        }
    }
}
