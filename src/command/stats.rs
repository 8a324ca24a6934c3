//! `rdmaresolve stats`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use drivers::clock;
use drivers::port::Port;
use serde_json::{Value, json};
use tables::counters::Counter;
use tables::{Kind, PathTable};

use crate::exit_code;
use crate::inspect::{self, Tables, label};
use crate::output::print_json;

/// Print the counters of your programs and of the service. Root also gets every user's
///
/// Yours add up all your processes since your table was made. The service's count the kernel's queries.
#[derive(clap::Args)]
pub struct Stats {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print Prometheus text
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

/// Whose table a figure is from. Root's view of a user's has that user's number.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Owner(Kind, Option<u32>);

struct Sample {
    owner: Owner,
    port: Option<String>,
    value: Value,
}

struct Metric {
    name: &'static str,
    meaning: &'static str,
    is_counter: bool,
    samples: Vec<Sample>,
}

impl Stats {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let (settings, is_root) = (crate::settings(), rustix::process::geteuid().is_root());
        let tables = Tables::open(&settings);
        let users = if is_root { inspect::of_all_users(&settings) } else { Default::default() };
        let own = tables
            .each()
            .filter(|table| !is_root || table.kind == Kind::System)
            .map(|table| (Owner(table.kind, None), table));
        let all: Vec<_> =
            users.iter().map(|(&user, (_, table))| (Owner(Kind::User, Some(user)), table)).chain(own).collect();
        let (metrics, is_up) =
            (measure(&tables, &all), tables.system.as_ref().is_some_and(|system| inspect::is_keeping_up(system)));
        match (self.json, self.prometheus) {
            (true, _) => print_json(out, &as_json(&metrics, is_up, is_root))?,
            (_, true) => print_prometheus(out, &metrics, is_up)?,
            _ => print_text(out, &metrics, is_root)?,
        }
        Ok(exit_code(!tables.any_unusable))
    }
}

fn measure(tables: &Tables, all: &[(Owner, &PathTable)]) -> Vec<Metric> {
    let (now, ports) = (
        clock::now(),
        Port::with_sa()
            .filter_map(|port| {
                let gid = port.gids().next()?;
                Some((gid, port))
            })
            .collect::<Vec<_>>(),
    );
    let of_tables = |name, meaning, is_counter, value: &dyn Fn(&PathTable) -> Option<Value>| {
        let samples = all.iter().filter_map(|&(owner, table)| Some(Sample { owner, port: None, value: value(table)? }));
        Metric { name, meaning, is_counter, samples: samples.collect() }
    };
    let of_ports = |name, meaning, value: &dyn Fn(tables::PortTraffic) -> Value| {
        let traffic = all.iter().flat_map(|&(owner, table)| {
            ports.iter().filter_map(move |(gid, port)| Some((owner, port, table.existing_traffic(*gid)?)))
        });
        let samples =
            traffic.map(|(owner, port, traffic)| Sample { owner, port: Some(port.to_string()), value: value(traffic) });
        Metric { name, meaning, is_counter: false, samples: samples.collect() }
    };
    let counters = Counter::ALL.iter().map(|&counter| {
        of_tables(counter.name(), counter.meaning(), true, &|table| Some(table.counters().total(counter).into()))
    });
    let fill = |table: &PathTable| {
        let expected = Some(table.expected_paths()).filter(|&expected| table.kind == Kind::System && expected != 0)?;
        Some((tables.live_paths(table).count() as f64 / expected as f64).min(1.0).into())
    };
    let age = |table: &PathTable| {
        Some(now.since(tables.live_paths(table).map(|path| path.asked_at).min()?).as_secs_f64().into())
    };
    // A process that was killed leaves its last backlog behind.
    let backlog =
        |traffic: tables::PortTraffic| if traffic.queries().is_in_use(now) { traffic.timing(now).backlog } else { 0 };
    counters
        .chain([
            of_tables("paths", "Paths cached now", false, &|table| Some(tables.live_paths(table).count().into())),
            of_tables("table_fill_ratio", "Paths cached, as a share of the subnet's ports", false, &fill),
            of_tables("table_age_seconds", "Time since the SA gave the oldest path in use", false, &age),
            of_tables("map_age_seconds", "Time since the site's map was made", false, &|table| {
                Some(table.map_made_at()?.elapsed().unwrap_or_default().as_secs().into())
            }),
            of_tables("map_in_use", "Whether the map's paths have passed the service's samples", false, &|table| {
                table.map_made_at().map(|_| u8::from(table.heartbeat().uses_map).into())
            }),
            of_tables("qos_ports_wrong", "Whether the service has found qos_ports to be wrong", false, &|table| {
                (table.kind == Kind::System).then(|| u8::from(table.heartbeat().is_promise_broken).into())
            }),
            of_ports("sa_reply_seconds", "The SA's recent reply time", &|traffic| {
                traffic.timing(now).recent.as_secs_f64().into()
            }),
            of_ports("window", "Queries that may be in flight", &|traffic| traffic.timing(now).window.into()),
            of_ports("backlog", "Paths that wait their turn to be asked for", &|traffic| backlog(traffic).into()),
        ])
        .collect()
}

fn as_json(metrics: &[Metric], is_up: bool, is_root: bool) -> Value {
    let mut object = json!({ "user": null, "system": null, "service_up": is_up });
    for (name, Sample { owner, port, value }) in
        metrics.iter().flat_map(|metric| metric.samples.iter().map(|sample| (metric.name, sample)))
    {
        let table = match owner.1 {
            Some(user) => &mut object["users"][user.to_string()],
            None => &mut object[label(owner.0)],
        };
        match port {
            Some(port) => table["ports"][port][name] = value.clone(),
            None => table[name] = value.clone(),
        }
    }
    if is_root {
        object["user"] = object.pointer("/users/0").cloned().into();
    }
    object
}

fn print_prometheus(out: &mut impl Write, metrics: &[Metric], is_up: bool) -> io::Result<()> {
    let up = "rdmaresolve_service_up";
    writeln!(
        out,
        "# HELP {up} Whether the service is running and keeping up.\n# TYPE {up} gauge\n{up} {}",
        u8::from(is_up)
    )?;
    for Metric { name, meaning, is_counter, samples } in metrics {
        let (suffix, kind) = if *is_counter { ("_total", "counter") } else { ("", "gauge") };
        let name = format!("rdmaresolve_{name}{suffix}");
        writeln!(out, "# HELP {name} {meaning}.\n# TYPE {name} {kind}")?;
        for Sample { owner, port, value } in samples {
            let user = owner.1.map(|user| format!(",uid=\"{user}\"")).unwrap_or_default();
            let escaped = |port: &String| port.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let port = port.as_ref().map(|port| format!(",port=\"{}\"", escaped(port))).unwrap_or_default();
            writeln!(out, "{name}{{table=\"{}\"{user}{port}}} {value}", label(owner.0))?;
        }
    }
    Ok(())
}

/// Counts are added up over users. Of other figures, and over ports, the greatest is shown.
fn print_text(out: &mut impl Write, metrics: &[Metric], is_root: bool) -> io::Result<()> {
    writeln!(out, "{:18} {:>12} {:>12}", "", if is_root { "all users" } else { "user" }, "system")?;
    for Metric { name, meaning, is_counter, samples } in metrics {
        let shown = |kind| {
            let values =
                samples.iter().filter(|sample| sample.owner.0 == kind).filter_map(|sample| sample.value.as_f64());
            let total = values.reduce(|a, b| if *is_counter || *name == "paths" { a + b } else { a.max(b) });
            total.map_or(
                "-".to_owned(),
                |total| if total.fract() == 0.0 { format!("{total}") } else { format!("{total:.4}") },
            )
        };
        writeln!(out, "{name:18} {:>12} {:>12}  {meaning}", shown(Kind::User), shown(Kind::System))?;
    }
    Ok(())
}
