//! Checking `qos_ports`: does the SA give a port number and class that a program uses the path that they share?

use std::collections::BTreeMap;

use tables::PathTable;
use tables::counters::Counter;
use wire::mad::SaRequest;
use wire::{Class, Lid, Moment, PathKey, PathQuery, PathRecord};

use super::state::{Qos, Upkeep};

/// Any user can name port numbers, so only so many are remembered.
const MOST_USES: usize = 4096;

/// A port number, then the rest of the service ID and the class. Policies name servers' low numbers rather than the
/// high ones that MPI ranks draw, so those are checked first.
type Use = (u16, u64, u32);

#[derive(Default)]
pub(super) struct PromiseChecks {
    waiting: BTreeMap<Use, PathQuery>,
    checked_at: BTreeMap<Use, Moment>,
    running: Option<Check>,
    pub is_broken: bool,
}

#[derive(Clone, Copy)]
enum Check {
    AskingExactly(PathQuery),
    /// The table's path differs from the exact one, but may merely be old.
    AskingShared {
        exact: PathQuery,
        reply: Option<PathRecord>,
        shared: PathQuery,
    },
}

fn use_of(query: &PathQuery) -> Use {
    let service = query.service.map_or(0, |service| service.0.get());
    let class = match query.class {
        Class::Unstated => 0,
        Class::Qos(class) => 1 << 16 | u32::from(class),
        Class::Traffic(class) => 2 << 16 | u32::from(class),
    };
    (service as u16, service, class)
}

/// A peer may move between two queries.
fn are_alike(a: Option<PathRecord>, b: Option<PathRecord>) -> bool {
    let shape = |path: PathRecord| PathRecord { dlid: Lid::default(), ..path.essentials() };
    a.map(shape) == b.map(shape)
}

impl Upkeep {
    /// Whether paths are shared only because the site has promised that they may be.
    pub fn relies_on_promise(&self) -> bool {
        matches!(self.qos, Qos::On | Qos::Unknown) && self.is_general()
    }

    pub fn is_promise_broken(&self) -> bool {
        self.promise_checks.is_broken
    }

    /// A program has used this query's port number and class.
    pub fn note_use(&mut self, query: PathQuery, now: Moment) {
        let is_shared = self.relies_on_promise() && self.key(query).is_some_and(|key| key.query() != query);
        let (checks, service_ttl) = (&mut self.promise_checks, self.pacer.service_ttl);
        if checks.checked_at.len() >= MOST_USES {
            checks.checked_at.clear();
        }
        if is_shared && checks.checked_at.get(&use_of(&query)).is_none_or(|&at| now > at + service_ttl) {
            checks.waiting.insert(use_of(&query), query);
            if checks.waiting.len() > MOST_USES {
                checks.waiting.pop_last();
            }
        }
    }

    pub(super) fn next_promise_check_at(&self) -> Moment {
        let checks = &self.promise_checks;
        if checks.waiting.is_empty() || checks.running.is_some() {
            Moment::NEVER
        } else {
            self.pacer.next_spare_query_at(0)
        }
    }

    pub(super) fn begin_promise_check(&mut self, table: &PathTable, now: Moment) {
        if let Some((used, query)) = self.promise_checks.waiting.pop_first() {
            self.pacer.spend_spare_query(now);
            self.promise_checks.checked_at.insert(used, now);
            self.ask_for_check(table, Check::AskingExactly(query), query);
        }
    }

    pub(super) fn is_promise_check(&self, query: &PathQuery) -> bool {
        matches!(self.promise_checks.running, Some(Check::AskingExactly(asked) | Check::AskingShared { shared: asked, .. }) if asked == *query)
    }

    /// `reply` is `None` if the SA was silent, and `Some(None)` if it has no path.
    pub(super) fn take_promise_check(&mut self, table: &PathTable, reply: Option<Option<PathRecord>>, now: Moment) {
        match (self.promise_checks.running.take(), reply) {
            (Some(Check::AskingExactly(exact) | Check::AskingShared { exact, .. }), None) => {
                self.promise_checks.waiting.insert(use_of(&exact), exact);
            }
            (Some(Check::AskingExactly(exact)), Some(reply)) => {
                let kept = |key: &PathKey| table.get(key)?.record.map(|path| *path);
                if let Some(key) = self.key(exact).filter(|key| reply.is_none() || !are_alike(reply, kept(key))) {
                    self.ask_for_check(table, Check::AskingShared { exact, reply, shared: key.query() }, key.query());
                }
            }
            (Some(Check::AskingShared { exact, reply, .. }), Some(shared)) if !are_alike(reply, shared) => {
                let port = exact.service.and_then(|service| service.port()).unwrap_or(0);
                log::error!(
                    "{}: `qos_ports` is wrong: the SA has a path of its own for port {port} ({:?}). Paths are now exact",
                    self.port.name,
                    exact.class
                );
                self.promise_checks = PromiseChecks { is_broken: true, ..PromiseChecks::default() };
                self.port.qos_ports = None;
                self.flush(table, now);
            }
            _ => {}
        }
    }

    fn ask_for_check(&mut self, table: &PathTable, check: Check, query: PathQuery) {
        self.promise_checks.running = Some(check);
        self.to_send.push_back(SaRequest::Path(query));
        table.counters().add(Counter::SaQueries, 1);
    }
}

#[cfg(test)]
mod tests {
    use wire::{PortSpace, ServiceId};

    use super::*;
    use crate::fixtures::key;
    use crate::upkeep::rig::{Rig, Sa};

    fn on_port(port: u16) -> PathQuery {
        PathQuery { service: Some(ServiceId::of_port(PortSpace::TCP, port)), ..key(5).query() }
    }

    /// The SA has an SL of its own for port 4420.
    fn promising(ports: &str) -> Rig {
        let mut rig = Rig::new(Sa { qos_is_on: true, ..Sa::new() });
        rig.upkeep.port.qos_ports = ports.parse().ok();
        rig.run_to(1);
        rig
    }

    /// The ports that the SA is asked about, where 0 is the shared path.
    fn checks(rig: &mut Rig, used: &[u16], until: u32) -> Vec<u16> {
        used.iter().for_each(|&port| rig.upkeep.note_use(on_port(port), rig.now));
        let port = |(_, request)| match request {
            SaRequest::Path(query) => Some(query.service.and_then(|service| service.port()).unwrap_or(0)),
            _ => None,
        };
        rig.run_to(until).into_iter().filter_map(port).collect()
    }

    #[test]
    fn each_port_that_shares_a_path_is_checked_once_the_lowest_first() {
        let mut rig = promising("4420");
        assert_eq!(checks(&mut rig, &[50_000, 7000, 4420, 7000], 2), [7000, 50_000]);
        assert_eq!(checks(&mut rig, &[7000], 3), []);
        assert!(rig.upkeep.relies_on_promise() && rig.host.own.get(&rig.upkeep.key(on_port(1)).unwrap()).is_some());
    }

    #[test]
    fn a_port_with_a_path_of_its_own_makes_all_paths_exact() {
        let mut rig = promising("none");
        assert_eq!(checks(&mut rig, &[4420, 7000], 2), [4420, 0]);
        assert!(rig.upkeep.is_promise_broken() && !rig.upkeep.relies_on_promise());
        assert_eq!(rig.upkeep.key(on_port(7000)).unwrap().query(), on_port(7000));
    }

    #[test]
    fn a_path_that_has_changed_for_every_port_breaks_no_promise() {
        let mut rig = promising("4420");
        rig.sa.paths.iter_mut().for_each(|path| path.mtu = 0x84);
        assert_eq!((checks(&mut rig, &[7000], 2), rig.upkeep.is_promise_broken()), (vec![7000, 0], false));
    }
}
