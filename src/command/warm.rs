//! `rdmaresolve warm`.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use drivers::clock;
use drivers::kernel_queries::GoBetween;
use drivers::table_file::TablePlace;
use serde_json::json;
use tables::counters::Counter;

use crate::hosts::{Batch, Hosts, complain_by_cause, seconds};
use crate::output::{print_json, time};
use crate::{complain, exit_code, peer};

const MOST_PATHS: usize = 1 << 16;

/// Find the neighbours and paths of many hosts, just before a job needs them
///
/// With the service running, every user's job gains. Without it only yours does, for `ttl`, and only for the
/// port numbers and ToS given, unless `qos off` or `qos_ports` lets them share a path.
#[derive(clap::Args)]
pub struct Warm {
    #[command(flatten)]
    hosts: Hosts,
    /// Stop waiting for names and paths after this many seconds, or a time such as 500ms
    #[arg(long, default_value = "60", value_parser = seconds)]
    timeout: Duration,
    #[command(flatten)]
    options: peer::Options,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Warm {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let (hosts, is_complete) = self.hosts.list()?;
        let ports = self.options.port_count();
        ensure!(
            ports == 1 || hosts.len() * ports <= MOST_PATHS,
            "{} hosts with {ports} ports each are more than the {MOST_PATHS} paths that a user's table holds",
            hosts.len()
        );
        let (resolver, began) = (crate::resolver()?, clock::now());
        let failures = Batch { resolver, hosts: &hosts, options: &self.options, timeout: self.timeout }.prefetch()?;

        let (resolved, took) = (hosts.len() - failures.len(), clock::now().since(began));
        let (queries, go_between) = (resolver.counters().total(Counter::SaQueries), GoBetween::find());
        if self.json {
            let failed = failures
                .iter()
                .map(|(host, fault)| json!({ "host": host, "error": fault.cause, "remedy": fault.remedy }));
            let failed: Vec<_> = failed.collect();
            let report =
                json!({ "resolved": resolved, "failed": failed, "sa_queries": queries, "seconds": took.as_secs_f64() });
            print_json(out, &report)?;
        } else {
            complain_by_cause(&failures);
            let through = go_between.map(|cache| format!(" (sent to {} first)", cache.name())).unwrap_or_default();
            writeln!(
                out,
                "{resolved} of {} hosts resolved in {}, with {queries} SA queries{through}",
                hosts.len(),
                time(took)
            )?;
        }
        if go_between != Some(GoBetween::Service) {
            let table = TablePlace::user(&resolver.settings().table_dir);
            if let (1.., Err(cause)) = (resolved, table.map()) {
                bail!("nothing was kept, since {} cannot be used: {cause}", table.path().display());
            }
            if rustix::process::geteuid().is_root() {
                complain("the service is not running, so other users gain the neighbours but not the paths");
            }
        }
        Ok(exit_code(is_complete && failures.is_empty()))
    }
}
