//! The local ports, and the SA behind each.

use drivers::clock;
use drivers::port::Port;
use drivers::sa_session::Session;
use drivers::settings::Settings;
use drivers::verbs::PortEvents;
use wire::mad::SaRequest;
use wire::{CheckedPath, Endpoints, Lid, PKey, Target};

use super::qos::check_qos;
use super::{Findings, PROBLEM, WARNING};
use crate::output::{path_text, time};
use crate::{devices, truth};

pub fn check_ports(findings: &mut Findings, settings: &Settings) {
    let ports = Port::all();
    if ports.is_empty() {
        let remedy = "Load the adapter's driver, or pass the device into this container. Until then calls fail with ENODEV, as with stock.";
        return findings.flag(PROBLEM, "devices", "this host has no RDMA device", remedy);
    }
    if let Some(fault) = devices::rdma_cm_fault() {
        findings.add(PROBLEM, "rdma_cm", fault);
    }
    // A spare port without a cable is no fault while another works.
    let level = if ports.iter().any(|port| port.state() == "ACTIVE") { WARNING } else { PROBLEM };
    for port in &ports {
        match (port.state().as_str(), port.technology.name()) {
            ("ACTIVE", name) if !port.technology.has_sa() => {
                findings.fine(port, format!("{name}: names are cached, routes stay the kernel's"))
            }
            ("ACTIVE", _) => check_active_port(findings, settings, port),
            ("DOWN", name) => {
                findings.flag(level, port, format!("the {name} port is down"), "Check its cable and the switch's port.")
            }
            (state, name) => {
                let text = format!("the {name} port is in state {state}: no subnet manager has configured it");
                findings.flag(level, port, text, "Start the subnet manager.");
            }
        }
    }
}

fn check_active_port(findings: &mut Findings, settings: &Settings, port: &Port) {
    let Some(subnet) = port.subnet() else {
        return findings.flag(PROBLEM, port, "the port knows no subnet manager", "Start the subnet manager.");
    };
    findings.fine(port, format!("{}, active, LID {}, SM at LID {}", port.technology.name(), subnet.lid, subnet.sm_lid));
    findings.fabric_ports = findings.fabric_ports.max((subnet.lid.max(subnet.sm_lid) >> subnet.lmc).into());
    if port.is_mlx4_with_sriov() {
        findings.fine(port, "mlx4 with SR-IOV mishandles probes, so none are sent and the SA confirms each path");
    }
    if let Some(fault) = devices::uverbs_fault(&port.device) {
        return findings.add(PROBLEM, port, fault);
    }
    if let Err(error) = PortEvents::open(&port.device) {
        let text = format!("cannot open its verbs device, so its routes are not cached: {error}");
        return findings.flag(PROBLEM, port, text, "Install its libibverbs provider.");
    }
    // Two limited members have no path, and that includes a port and itself.
    let gid = port.gids().next().unwrap_or_default();
    let pkey = port.pkeys().find(|pkey| pkey.is_full() && !pkey.is_unused()).unwrap_or(PKey::DEFAULT);
    let mut session = truth::session(port);
    if session.is_none() && devices::rdma_cm_fault().is_some() {
        return;
    }
    let (ends, began) = (Endpoints { sgid: gid, dgid: gid, pkey }, clock::now());
    let (truth, took) = (truth::by_gid(ends), clock::now().since(began));
    let answered = truth.path.or_else(|error| match error.downcast_ref() {
        Some(resolver::Failure::NoPath) => Ok(Default::default()),
        _ => Err(error),
    });
    if answered.is_ok() && devices::rdma_cm_fault().is_none() {
        check_route(findings, port, ends);
    }
    if answered.is_ok() {
        check_qos(findings, settings, port, session.as_mut());
    }
    match answered {
        Ok(_) if truth.is_direct => {
            findings.fine(port, format!("the SA answers in {}", time(took)));
            if let Some(session) = &mut session {
                let ports = top_lid(session, subnet.lid).map_or(0, |top| top.get() >> subnet.lmc);
                findings.fabric_ports = findings.fabric_ports.max(ports.into());
            }
        }
        Ok(_) => {
            findings.fine(port, "path queries are answered, perhaps by a cache; run as root to test the SA itself")
        }
        Err(error) => {
            let remedy =
                format!("Check that the subnet manager at LID {} is running and not overloaded.", subnet.sm_lid);
            findings.flag(PROBLEM, port, format!("{error:#}"), remedy);
        }
    }
}

/// Resolves the route from the port to itself, by our means and by librdmacm's.
fn check_route(findings: &mut Findings, port: &Port, ends: Endpoints) {
    let target = Target::of_gids(ends);
    // Whatever stops librdmacm too has a finding of its own.
    let Ok(stocks) = truth::by_librdmacm(&target) else { return };
    let difference = match truth::by_private_id(&target) {
        Err(error) => format!("we get none: {error:#}"),
        Ok(ours) => match CheckedPath::between(ours, &ends, port.technology) {
            Ok(_) if ours.essentials() == stocks.essentials() => {
                return findings.fine(port, "we read a route from this kernel as librdmacm does");
            }
            Ok(_) => format!("we read {}", path_text(&ours)),
            Err(fault) => format!("the path that we read from this kernel is refused, since {fault}"),
        },
    };
    findings.flag(
        PROBLEM,
        port,
        format!("librdmacm's route to this port is {}, but {difference}", path_text(&stocks)),
        "Report this with the output of `uname -r`. A refused path is left to librdmacm, so programs connect but gain \
         little. Set `disable yes` if the two paths merely differ.",
    );
}

/// The highest LID in use, by the switch that this port is cabled to.
fn top_lid(session: &mut Session, own: u32) -> Option<Lid> {
    let switch = truth::request(session, SaRequest::Link(Lid((own as u16).into()))).ok()?.far_end_of_link()?;
    truth::request(session, SaRequest::Switch(switch)).ok()?.top_lid()
}
