//! `rdmaresolve stats`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use drivers::clock;
use resolver::cache::Kind;
use resolver::cache::counters::Counter;
use serde_json::json;

use crate::cache::live_entries;
use crate::exit_code;
use crate::output::print_json;
use crate::tables::{Tables, label};

/// Print the counters of your programs and of the service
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

/// One figure, for each table that exists.
struct Row {
    name: &'static str,
    meaning: &'static str,
    is_counter: bool,
    values: Vec<(Kind, u64)>,
}

impl Stats {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let tables = Tables::open(&crate::settings());
        let counters = Counter::ALL.iter().map(|&counter| Row {
            name: counter.name(),
            meaning: counter.meaning(),
            is_counter: true,
            values: tables.each().map(|(kind, table)| (kind, table.counters().total(counter))).collect(),
        });
        let entries = live_entries(&tables, clock::now());
        let values =
            tables.each().map(|(kind, _)| (kind, entries.iter().filter(|entry| entry.0 == kind).count() as u64));
        let paths = Row { name: "paths", meaning: "Paths cached now", is_counter: false, values: values.collect() };
        let rows: Vec<_> = counters.chain([paths]).collect();

        if self.json {
            let mut object = json!({ "user": null, "system": null });
            for Row { name, values, .. } in &rows {
                values.iter().for_each(|&(kind, value)| object[label(kind)][name] = value.into());
            }
            print_json(out, &object)?;
        } else if self.prometheus {
            for Row { name, meaning, is_counter, values } in &rows {
                let (suffix, kind) = if *is_counter { ("_total", "counter") } else { ("", "gauge") };
                let name = format!("rdmaresolve_{name}{suffix}");
                writeln!(out, "# HELP {name} {meaning}.\n# TYPE {name} {kind}")?;
                for &(kind, value) in values {
                    writeln!(out, "{name}{{table=\"{}\"}} {value}", label(kind))?;
                }
            }
        } else {
            writeln!(out, "{:16} {:>12} {:>12}", "", "user", "system")?;
            for Row { name, meaning, values, .. } in &rows {
                let value = |wanted| {
                    values.iter().find(|(kind, _)| *kind == wanted).map_or("-".to_owned(), |(_, n)| n.to_string())
                };
                writeln!(out, "{name:16} {:>12} {:>12}  {meaning}", value(Kind::User), value(Kind::System))?;
            }
        }
        Ok(exit_code(!tables.any_unusable))
    }
}
