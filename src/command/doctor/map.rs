//! The site's map.

use std::time::{Duration, SystemTime};

use drivers::map_file;
use drivers::port::Port;
use drivers::settings::Settings;
use tables::counters::Counter;

use super::{Findings, PROBLEM, WARNING};
use crate::inspect::Tables;

const REMAKE: &str = "Make it again with `rdmaresolve map`, and enable rdmaresolve-map.timer on one host.";
/// The timer makes one each day.
const OLD: Duration = Duration::from_secs(3 * 86_400);

pub fn check_map(findings: &mut Findings, settings: &Settings) {
    let Some(path) = &settings.map else { return };
    let (map, problems) = match map_file::load(path) {
        Ok(loaded) => loaded,
        Err(error) => return findings.flag(PROBLEM, "map", format!("{} is refused: {error}", path.display()), REMAKE),
    };
    if let Some(first) = problems.first() {
        findings.flag(WARNING, "map", format!("lines are skipped, such as {first}"), REMAKE);
    }
    if !Port::with_sa().flat_map(|port| port.gids().next()).any(|gid| map.lists(gid)) {
        let text = format!(
            "{} lists none of this host's ports: it is of another fabric, or older than this adapter",
            path.display()
        );
        return findings.flag(PROBLEM, "map", text, REMAKE);
    }
    let age = SystemTime::now().duration_since(map.made_at).unwrap_or_default();
    let text = format!("{} ports, made {:.1} hours ago", map.port_count(), age.as_secs_f64() / 3600.0);
    let Some(table) = Tables::open(settings).system else {
        return findings.flag(WARNING, "map", format!("{text}, but only the service uses it"), "Start the service.");
    };
    let text = format!("{text}; {} of its guesses were wrong", table.counters().total(Counter::MapWrongGuesses));
    match table.heartbeat().uses_map {
        true if age < OLD => findings.fine("map", text),
        true => findings.flag(WARNING, "map", text, REMAKE),
        false => findings.flag(
            WARNING,
            "map",
            format!("{text}, and its paths are not in use"),
            "The service's log says why.",
        ),
    }
}
