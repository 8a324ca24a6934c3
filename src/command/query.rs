//! `rdmaresolve query`.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use drivers::clock;
use resolver::{Resolver, Source, lookups};
use serde_json::{Value, json};
use wire::{PathRecord, SockAddr};

use crate::output::{path_json, path_text, print_json, time};
use crate::truth::{self, Truth};
use crate::{exit_code, peer};

/// Longer than a lookup's own timeouts together.
const TIMEOUT: Duration = Duration::from_secs(10);
const DIFFERS: u8 = 3;

/// Resolve hosts as the library would, and show who answered each step and how long it took
#[derive(clap::Args)]
pub struct Query {
    /// Names, IP addresses or GIDs. Write a port after IPv6 text as [fe80::2:c903:0:1]:7471
    #[arg(required = true, value_name = "HOST[:PORT]")]
    hosts: Vec<String>,
    /// Compare each path with a fresh answer from the SA
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    options: peer::Options,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Step {
    name: &'static str,
    text: String,
    json: Value,
    source: String,
    took: Duration,
}

#[derive(Default)]
struct Report {
    steps: Vec<Step>,
    verified: Option<(PathRecord, Truth)>,
    error: Option<anyhow::Error>,
}

impl Query {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let resolver = crate::resolver()?;
        let source = self.options.source(resolver)?;
        let (mut all, mut failed, mut differs) = (Vec::new(), false, false);
        for host in &self.hosts {
            let mut report = Report::default();
            report.error = self.resolve(resolver, source, host, &mut report).err();
            failed |= report.error.is_some() || report.verified.as_ref().is_some_and(|(_, truth)| truth.path.is_err());
            differs |= report.matches() == Some(false);
            if self.json { all.push(report.json(host)) } else { report.print(out, host)? }
        }
        if self.json {
            print_json(out, &all.into())?;
        }
        Ok(if differs { DIFFERS.into() } else { exit_code(!failed) })
    }

    fn resolve(&self, resolver: &'static Resolver, source: SockAddr, host: &str, report: &mut Report) -> Result<()> {
        ensure!(
            !host.contains(',') && host.find('[').is_none_or(|at| at == 0),
            "only `rdmaresolve warm` takes host lists"
        );
        let began = clock::now();
        let (target, named_by) = self.options.target(resolver, source, host)?;
        let (named_at, text) = (clock::now(), target.destination.to_string());
        let json = json!({ "address": text });
        report.steps.push(Step {
            name: "address",
            text,
            json,
            source: named_by.to_string(),
            took: named_at.since(began),
        });

        let ticket = lookups::start(resolver, &target, engine::Need::Hint);
        lookups::wait_until(resolver, named_at + TIMEOUT, || ticket.outcome().is_some());
        let (ended_at, located) = (clock::now(), ticket.located());
        if let Some(located) = located {
            let (ends, from) = (located.location.ends, located.location.source.ip());
            let via = from.map(|ip| format!(", source {ip}")).unwrap_or_default();
            report.steps.push(Step {
                name: "gids",
                text: format!("{} -> {}, pkey {}{via}", ends.sgid, ends.dgid, ends.pkey),
                json: json!({
                    "sgid": ends.sgid.to_string(),
                    "dgid": ends.dgid.to_string(),
                    "pkey": ends.pkey.to_string(),
                    "source_address": from,
                }),
                source: located.source.to_string(),
                took: located.at.since(named_at),
            });
        }
        let (found, located) = match (ticket.outcome(), located) {
            (Some(Ok(found)), Some(located)) => (found, located),
            (Some(Err(failure)), _) => bail!("{failure}"),
            _ => bail!("no answer within {}", time(TIMEOUT)),
        };
        let (text, json, took) = (path_text(&found.record), path_json(&found.record), ended_at.since(located.at));
        // The kernel does not say which of the two answered it.
        let source = match (found.source, drivers::kernel_queries::GoBetween::find().map(|cache| cache.name())) {
            (Source::Sa, Some(cache)) => format!("{cache} or the SA"),
            (source, _) => source.to_string(),
        };
        report.steps.push(Step { name: "path", text, json, source, took });
        if self.verify {
            let key = located.location.key(&target).ok_or_else(|| anyhow!("the port has no SA"))?;
            report.verified = Some((found.record, truth::ask(&target, key.query())));
        }
        Ok(())
    }
}

impl Report {
    fn matches(&self) -> Option<bool> {
        let (ours, truth) = self.verified.as_ref()?;
        Some(truth.path.as_ref().ok()?.essentials() == ours.essentials())
    }

    fn print(&self, out: &mut impl Write, host: &str) -> io::Result<()> {
        writeln!(out, "{}", host.escape_debug())?;
        for Step { name, text, source, took, .. } in &self.steps {
            writeln!(out, "  {name:8} {text}  ({source}, {})", time(*took))?;
        }
        if let Some((_, truth)) = &self.verified {
            match &truth.path {
                Ok(_) if self.matches() == Some(true) => writeln!(out, "  verify   matches a fresh answer"),
                Ok(path) => writeln!(
                    out,
                    "  verify   DIFFERS from a fresh answer: {}; run `rdmaresolve flush`",
                    path_text(path)
                ),
                Err(error) => writeln!(out, "  verify   FAILED: {error:#}"),
            }?;
            if !truth.is_direct {
                writeln!(
                    out,
                    "           a cache (our service or ibacm) stands before the SA; run as root to get past it"
                )?;
            }
        }
        match &self.error {
            Some(error) if self.steps.is_empty() => writeln!(out, "  error    {error:#}"),
            Some(error) => writeln!(out, "  error    {error:#}; `rdmaresolve doctor` checks this host"),
            None => Ok(()),
        }
    }

    fn json(&self, host: &str) -> Value {
        let mut object = json!({ "host": host, "error": self.error.as_ref().map(|error| format!("{error:#}")) });
        for step in &self.steps {
            object[step.name] = step.json.clone();
            object[step.name]["answered_by"] = step.source.as_str().into();
            object[step.name]["seconds"] = step.took.as_secs_f64().into();
        }
        if let Some((_, truth)) = &self.verified {
            object["verify"] = json!({
                "matches": self.matches(),
                "direct": truth.is_direct,
                "path": truth.path.as_ref().ok().map(path_json),
                "error": truth.path.as_ref().err().map(|error| format!("{error:#}")),
            });
        }
        object
    }
}
