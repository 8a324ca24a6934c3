//! `rdmaresolve query`.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use drivers::clock;
use drivers::kernel_queries::GoBetween;
use engine::Need;
use resolver::{Failure, Found, Progress, Resolver, Source};
use serde_json::{Value, json};
use tables::counters::Counter;
use wire::{PathRecord, SockAddr, Target};

use crate::diagnosis::{Diagnosis, why_no_path};
use crate::fault::Fault;
use crate::holder::{Holder, NeighbourEntry};
use crate::output::{path_json, path_text, print_json, time};
use crate::verdict::Verdict;
use crate::{exit_code, ipoib, peer, truth};

/// Longer than a lookup's own timeouts together.
const TIMEOUT: Duration = Duration::from_secs(10);
const DIFFERS: u8 = 3;

/// Resolve hosts as the library would, and show who answered each step and how long it took
#[derive(clap::Args)]
pub struct Query {
    /// Names, IP addresses or GIDs. Write a port after IPv6 text as [fe80::2:c903:0:1]:7471
    #[arg(required = true, value_name = "HOST[:PORT]")]
    hosts: Vec<String>,
    /// Check who holds each address, and compare its path with a fresh answer from the SA, as librdmacm reads it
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
    verdict: Option<Verdict>,
    warning: Option<Fault>,
    error: Option<anyhow::Error>,
}

impl Query {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let resolver = crate::resolver()?;
        ensure!(self.options.port_count() == 1, "only `rdmaresolve warm` takes several ports");
        let source = self.options.source(resolver)?;
        let (mut all, mut failed, mut differs) = (Vec::new(), false, false);
        for host in &self.hosts {
            let mut report = Report::default();
            report.error = self.resolve(resolver, source, host, &mut report).err();
            let matches = report.verdict.as_ref().map(Verdict::matches);
            failed |= report.error.is_some() || matches == Some(None);
            differs |= matches == Some(Some(false));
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

        // One that the lookup itself makes needs no check.
        let entry = if self.verify { NeighbourEntry::of(&target) } else { None };
        let probes = || resolver.counters().total(Counter::Probes);
        let (probes_before, progress) = (probes(), look_up(resolver, &target, Need::Hint));
        let (ended_at, located) = (clock::now(), progress.located());
        if let Some(located) = located {
            let (ends, from) = (located.location.ends, located.location.source.ip());
            let rails = ipoib::interfaces();
            let rail = rails.iter().find(|rail| from.is_some_and(|from| rail.has(from)));
            report.warning = rail.and_then(|rail| rail.rail_fault(&rails));
            if located.location.is_by_gid() && !resolver.settings().af_ib_first {
                report.warning = Some(Fault::new(
                    "the peer answers no ARP, so only programs that call rdma_create_ep will connect",
                    "For the others, bring up IPoIB on the peer.",
                ));
            }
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
        let (found, located) = (outcome(&progress, &target, host)?, located.ok_or_else(|| anyhow!("it has no GID"))?);
        let (text, json, took) = (path_text(&found.record), path_json(&found.record), ended_at.since(located.at));
        report.steps.push(Step { name: "path", text, json, source: answerer(found.source), took });

        // The SA's reply has just shown the peer to be there. A table's path needs the peer's word.
        let mut path = found.record;
        if found.source != Source::Sa {
            let began = clock::now();
            let confirmed = outcome(&look_up(resolver, &target, Need::Connection), &target, host)?;
            report.steps.push(confirmation(&path, &confirmed, probes() > probes_before, clock::now().since(began)));
            path = confirmed.record;
        }
        if self.verify {
            let key = located.location.key(&target).ok_or_else(|| anyhow!("the port has no SA"))?;
            let truth = truth::verify(&path, &target, key.query());
            let holder = entry.map_or(Holder::Confirmed, |entry| entry.check(&target, path.dgid));
            report.verdict = Some(Verdict { ours: *path, truth, holder, is_qos_off: resolver.settings().qos_off });
        }
        Ok(())
    }
}

fn look_up(resolver: &'static Resolver, target: &Target, need: Need) -> Arc<Progress> {
    let progress = resolver.lookups().start(target, need);
    resolver.lookups().wait_until(clock::now() + TIMEOUT, || progress.outcome().is_some());
    progress
}

fn outcome(progress: &Progress, target: &Target, host: &str) -> Result<Found> {
    let failure = match progress.outcome() {
        Some(Ok(found)) => return Ok(*found),
        Some(Err(failure)) => failure,
        None => bail!("no answer within {}", time(TIMEOUT)),
    };
    let refused = progress.located().filter(|_| matches!(failure, Failure::NoPath));
    let with_entry = |fault| NeighbourEntry::of(target).iter().fold(fault, |fault, entry| entry.blame(fault));
    bail!(refused.and_then(|located| why_no_path(located.location.ends)).map(with_entry).unwrap_or_else(|| {
        let diagnosis = Diagnosis::new();
        diagnosis.explain(target, failure, || diagnosis.ipoib_name_of(peer::split(host).0))
    }))
}

/// The kernel does not say who answered it.
fn answerer(source: Source) -> String {
    match GoBetween::find().filter(|_| source == Source::Sa) {
        Some(cache) => format!("{} or the SA", cache.name()),
        None => source.to_string(),
    }
}

fn confirmation(cached: &PathRecord, confirmed: &Found, has_probed: bool, took: Duration) -> Step {
    let (path, has_moved) = (confirmed.record, confirmed.record.essentials() != cached.essentials());
    let (text, source) = match (confirmed.source, has_probed) {
        (source, _) if has_moved => (format!("the peer has moved: {}", path_text(&path)), answerer(source)),
        (Source::Sa, _) => ("the peer answers no probe, but its path stands".to_owned(), answerer(Source::Sa)),
        (_, true) => (format!("the peer answers at LID {}", path.dlid.get()), "probe".to_owned()),
        (source, false) => {
            (format!("the peer was seen {} ago", time(clock::now().since(confirmed.seen_at))), source.to_string())
        }
    };
    Step { name: "confirm", text, json: json!({ "moved": has_moved, "path": path_json(&path) }), source, took }
}

impl Report {
    fn remedy(&self) -> Option<&str> {
        let fault = self.error.as_ref()?.downcast_ref::<Fault>()?;
        Some(&fault.remedy)
    }

    fn print(&self, out: &mut impl Write, host: &str) -> io::Result<()> {
        writeln!(out, "{}", host.escape_debug())?;
        for Step { name, text, source, took, .. } in &self.steps {
            writeln!(out, "  {name:8} {text}  ({source}, {})", time(*took))?;
        }
        if let Some(verdict) = &self.verdict {
            writeln!(out, "  verify   {verdict}")?;
        }
        if let Some(Fault { cause, remedy }) = &self.warning {
            writeln!(out, "  warning  {cause}\n           -> {remedy}")?;
        }
        self.error.iter().try_for_each(|error| writeln!(out, "  error    {error:#}"))?;
        self.remedy().iter().try_for_each(|remedy| writeln!(out, "           -> {remedy}"))
    }

    fn json(&self, host: &str) -> Value {
        let mut object = json!({ "host": host, "error": self.error.as_ref().map(|error| format!("{error:#}")) });
        (object["remedy"], object["warning"]) =
            (self.remedy().into(), self.warning.as_ref().map(Fault::to_string).into());
        for step in &self.steps {
            object[step.name] = step.json.clone();
            object[step.name]["answered_by"] = step.source.as_str().into();
            object[step.name]["seconds"] = step.took.as_secs_f64().into();
        }
        if let Some(verdict) = &self.verdict {
            object["verify"] = verdict.json();
        }
        object
    }
}
