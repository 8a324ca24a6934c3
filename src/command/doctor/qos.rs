//! Whether the settings fit the SA's QoS.

use drivers::port::Port;
use drivers::sa_session::Session;
use drivers::settings::Settings;
use wire::mad::SaRequest;

use super::{Findings, PROBLEM, WARNING, qos_policy};
use crate::inspect::Tables;
use crate::truth;

const FIND_PORTS: &str = "Run `rdmaresolve doctor` as root on the SM's host, which prints the `qos_ports` line to use.";

/// With no `session`, only the service can say whether QoS is on.
pub fn check_qos(findings: &mut Findings, settings: &Settings, port: &Port, session: Option<&mut Session>) {
    let served = Tables::open(settings).system.map(|table| table.heartbeat()).unwrap_or_default();
    let asked = session.and_then(|session| truth::request(session, SaRequest::ClassPortInfo).ok()?.qos_is_on());
    match (asked.or(served.has_seen_qos.then_some(true)), settings.qos_off) {
        _ if port.technology.paths_depend_on_service() => {}
        (Some(true), true) => findings.flag(
            PROBLEM,
            port,
            "`qos off` is set, but the SA has QoS on, so connections can get another service's SL",
            "Remove `qos off` from the settings, and unset RDMARESOLVE_QOS. Set `qos_ports` in its place.",
        ),
        (Some(true), false) => check_promise(findings, settings, port, served.is_promise_broken),
        (Some(false), true) => findings.fine(port, "the SA has QoS off, as `qos off` assumes"),
        (Some(false), false) => findings.fine(
            port,
            "the SA has QoS off, so `qos off` would be safe. Without the service, it makes one query serve all \
             of a peer's port numbers: for MPI, one in place of one for each rank on the peer",
        ),
        (None, _) => {}
    }
}

fn check_promise(findings: &mut Findings, settings: &Settings, port: &Port, is_broken: bool) {
    let policy = qos_policy::of_this_host();
    let remedy = match &policy {
        Some(Ok((path, ports))) => format!("By {}, set this on every node: qos_ports {ports}", path.display()),
        Some(Err(error)) => format!("Set `qos_ports` to the port numbers that the policy names. We {error:#}"),
        None => FIND_PORTS.to_owned(),
    };
    match (settings.qos_ports, policy) {
        (None, _) => {
            let text = "the SA has QoS on, so each port number costs a query for each peer and `ttl`, and the service keeps no \
                        table. With `qos_ports`, all numbers that the policy does not name would share one path";
            findings.flag(WARNING, port, text, remedy);
        }
        (Some(_), _) if is_broken => {
            findings.flag(
                PROBLEM,
                port,
                "the service has found `qos_ports` to be wrong, and has gone back to exact paths",
                remedy,
            );
        }
        (Some(set), Some(Ok((_, named)))) if !set.covers(&named) => {
            findings.flag(PROBLEM, port, format!("`qos_ports` is {set}, but the policy names {named}"), remedy);
        }
        (Some(set), _) => findings.fine(port, format!("the SA has QoS on, and `qos_ports` is {set}")),
    }
}
