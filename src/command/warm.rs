//! `rdmaresolve warm`.

use std::collections::HashSet;
use std::io::Write;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use drivers::clock;
use drivers::table_file::TablePlace;
use drivers::{settings, text_file};
use indicatif::ProgressBar;
use serde_json::json;
use tables::counters::Counter;

use crate::output::{print_json, time};
use crate::{complain, exit_code, hostlist, peer};

/// What a user's table holds.
const MOST_HOSTS: usize = 65_536;
const FILE_LIMIT: u64 = 16 << 20;

/// Fill your table with the paths to many hosts, just before a job needs them
///
/// The paths last for `ttl`. Unless `qos` is off, they serve only the port number and ToS given.
#[derive(clap::Args)]
pub struct Warm {
    /// Hosts, such as node[001-512],login1. With a slash in it, a host file
    #[arg(value_name = "HOSTLIST", required_unless_present = "file", value_parser = list_or_file)]
    hosts: Vec<String>,
    /// Read hosts from the first word of each line, as in an MPI host file. - is standard input
    #[arg(short, long)]
    file: Vec<PathBuf>,
    /// Stop waiting after this many seconds, or a time such as 500ms
    #[arg(long, default_value = "60", value_parser = seconds)]
    timeout: Duration,
    #[command(flatten)]
    options: peer::Options,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn list_or_file(word: &str) -> Result<String> {
    if !word.contains('/') {
        hostlist::expand(word, MOST_HOSTS)?;
    }
    Ok(word.to_owned())
}

fn seconds(text: &str) -> Result<Duration, humantime::DurationError> {
    settings::parse_time(text, "s")
}

impl Warm {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let (hosts, complete) = self.hosts()?;
        let (resolver, began) = (crate::resolver()?, clock::now());
        let source = self.options.source(resolver)?;
        let bar = ProgressBar::new(2 * hosts.len() as u64);
        bar.set_style(indicatif::ProgressStyle::with_template("{wide_bar} {percent}%")?);

        let (mut named, mut targets, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for host in &hosts {
            match self.options.target(resolver, source, host) {
                Ok((target, _)) => {
                    named.push(host);
                    targets.push(target);
                }
                Err(error) if Path::new(host).is_file() => {
                    failures.push((host, format!("{error:#}; to read the file of that name, use --file")));
                }
                Err(error) => failures.push((host, format!("{error:#}"))),
            }
            bar.inc(1);
        }
        resolver::lookups::prefetch(resolver, &targets, clock::now() + self.timeout, |index, ticket| {
            match ticket.outcome() {
                Some(Ok(_)) => {}
                Some(Err(failure)) => failures.push((named[index], failure.to_string())),
                None => failures.push((named[index], format!("no answer within {}", time(self.timeout)))),
            }
            bar.inc(1);
        });
        bar.finish_and_clear();

        let (resolved, took) = (hosts.len() - failures.len(), clock::now().since(began));
        let queries = resolver.counters().total(Counter::SaQueries);
        if self.json {
            let failed: Vec<_> = failures.iter().map(|(host, error)| json!({ "host": host, "error": error })).collect();
            let report =
                json!({ "resolved": resolved, "failed": failed, "sa_queries": queries, "seconds": took.as_secs_f64() });
            print_json(out, &report)?;
        } else {
            failures.iter().for_each(|(host, error)| complain(format_args!("{}: {error}", host.escape_debug())));
            let through = drivers::kernel_queries::GoBetween::find()
                .map(|cache| format!(" (sent to {} first)", cache.name()))
                .unwrap_or_default();
            writeln!(
                out,
                "{resolved} of {} hosts resolved in {}, with {queries} SA queries{through}",
                hosts.len(),
                time(took)
            )?;
        }
        let table = TablePlace::user(&resolver.settings().table_dir);
        if let (1.., Err(cause)) = (resolved, table.map()) {
            bail!("nothing was kept, since {} cannot be used: {cause}", table.path().display());
        }
        Ok(exit_code(complete && failures.is_empty()))
    }

    /// Each host once, in order, and whether every line could be read.
    fn hosts(&self) -> Result<(Vec<String>, bool)> {
        let (paths, lists): (Vec<_>, Vec<_>) = self.hosts.iter().partition(|word| word.contains('/'));
        let (mut hosts, mut complete) = (Hosts::default(), true);
        for list in lists {
            hosts.add(list)?;
        }
        for path in paths.into_iter().map(Path::new).chain(self.file.iter().map(PathBuf::as_path)) {
            let text = match path.to_str() {
                Some("-") => text_file::read_from(std::io::stdin(), FILE_LIMIT),
                _ => std::fs::File::open(path).and_then(|file| text_file::read_from(file, FILE_LIMIT)),
            };
            let text = text.with_context(|| format!("cannot read {}", path.display()))?;
            for problem in
                text_file::parse(path, &text, |line| hosts.add(host_on(line)).map_err(|error| format!("{error:#}")))
            {
                complain(format_args!("skipped {problem}"));
                complete = false;
            }
        }
        ensure!(!hosts.ordered.is_empty(), "no hosts were given");
        Ok((hosts.ordered, complete))
    }
}

/// Drops what MPI host files put after a name: `slots=4`, `:4` or `:4:ifhn=ib0`.
fn host_on(line: &str) -> &str {
    let word = line.split_whitespace().next().unwrap_or_default();
    if let Some(address) = hostlist::bracketed_address(word) {
        return address;
    }
    let is_ipv6 = word.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok());
    word.split_once(':').filter(|_| !is_ipv6).map_or(word, |(host, _)| host)
}

#[derive(Default)]
struct Hosts {
    ordered: Vec<String>,
    seen: HashSet<String>,
}

impl Hosts {
    fn add(&mut self, list: &str) -> Result<()> {
        for host in hostlist::expand(list, MOST_HOSTS)? {
            ensure!(
                self.seen.len() < MOST_HOSTS || self.seen.contains(&host),
                "there are more than {MOST_HOSTS} hosts"
            );
            if self.seen.insert(host.clone()) {
                self.ordered.push(host);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slot_counts_are_not_ports() {
        assert_eq!(["a slots=4", "b:16", "fe80::1"].map(host_on), ["a", "b", "fe80::1"]);
        assert_eq!(
            ["c:2:ifhn=c", "[fd00::1]:4", "fe80::1%ib0", "[1-2]n:4"].map(host_on),
            ["c", "fd00::1", "fe80::1%ib0", "[1-2]n"]
        );
    }
}
