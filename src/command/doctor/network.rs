//! What stands between an IP address and its GID.

use drivers::port::Port;

use super::{Findings, PROBLEM, WARNING};
use crate::ipoib;
use crate::neighbours::NeighbourTable;

pub fn check_ipoib(findings: &mut Findings) {
    let all = ipoib::interfaces();
    // A spare interface, with no address, may be down.
    let in_use: Vec<_> = all.iter().filter(|interface| !interface.networks.is_empty()).collect();
    let mut working = Vec::new();
    for interface in &in_use {
        match interface.fault() {
            Some(fault) => findings.add(PROBLEM, "IPoIB", fault),
            None => working
                .extend(interface.networks.iter().map(|network| format!("{} on {}", network.addr(), interface.name))),
        }
    }
    if !working.is_empty() {
        findings.fine("IPoIB", working.join(", "));
    }
    if let Some(fault) = in_use.iter().find_map(|interface| interface.rail_fault(&all)) {
        findings.add(PROBLEM, "IPoIB", fault);
    }
    if in_use.is_empty() && Port::with_sa().next().is_some() {
        let remedy = all.first().map_or("Run `modprobe ib_ipoib`.".to_owned(), |first| {
            format!("Give {} an address, and set it up.", first.name)
        });
        findings.flag(
            WARNING,
            "IPoIB",
            "no interface has an address, so InfiniBand peers can be reached only by GID",
            remedy,
        );
    }
}

pub fn check_neighbours(findings: &mut Findings) {
    let Some(table) = NeighbourTable::read().filter(|_| findings.fabric_ports != 0) else { return };
    match (table.fault(), table.fault_with(findings.fabric_ports)) {
        (Some(fault), _) => findings.add(PROBLEM, "neighbours", fault),
        (_, Some(fault)) => findings.add(WARNING, "neighbours", fault),
        _ => findings.fine("neighbours", format!("{} of at most {}", table.learned, table.limit())),
    }
}
