//! `rdmaresolve warm`.

mod host_file;
mod hostlist;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use drivers::clock;
use drivers::kernel_queries::GoBetween;
use drivers::settings;
use drivers::table_file::TablePlace;
use indicatif::{ProgressBar, ProgressStyle};
use resolver::Resolver;
use serde_json::json;
use tables::counters::Counter;
use wire::{Moment, SockAddr, Target};

use crate::diagnosis::Diagnosis;
use crate::fault::Fault;
use crate::output::{print_json, time};
use crate::{complain, exit_code, peer};
use host_file::HostFiles;
use hostlist::{HostSet, outside_brackets};

/// Name servers are slow, and so is reading a long /etc/hosts for each name.
const NAME_THREADS: usize = 8;
const MOST_COMPLAINTS: usize = 5;
const MOST_PATHS: usize = 1 << 16;
const LONGEST_LIST: usize = 500;

/// Find the neighbours and paths of many hosts, just before a job needs them
///
/// With the service running, every user's job gains. Without it only yours does, for `ttl`, and unless `qos`
/// is off only for the port numbers and ToS given.
#[derive(clap::Args)]
pub struct Warm {
    /// Hosts, such as node[001-512],login1. With a slash outside brackets, a host file
    #[arg(value_name = "HOSTLIST", required_unless_present = "file", value_parser = list_or_file)]
    hosts: Vec<String>,
    /// Read a host file of Open MPI, MPICH, Slurm, PBS, LSF, Grid Engine, pdsh or ClusterShell. - is standard input
    #[arg(short, long)]
    file: Vec<PathBuf>,
    /// Turn each name into its IPoIB name: with -ib, node1.example becomes node1-ib.example
    #[arg(long, allow_hyphen_values = true, default_value = "", hide_default_value = true)]
    suffix: String,
    /// Stop waiting for names and paths after this many seconds, or a time such as 500ms
    #[arg(long, default_value = "60", value_parser = seconds)]
    timeout: Duration,
    #[command(flatten)]
    options: peer::Options,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn is_file(word: &str) -> bool {
    word.find(outside_brackets("/")).is_some()
}

fn list_or_file(word: &str) -> Result<String> {
    if !is_file(word) {
        HostSet::default().add(word)?;
    }
    Ok(word.to_owned())
}

fn seconds(text: &str) -> Result<Duration, humantime::DurationError> {
    settings::parse_time(text, "s")
}

/// What became of one host.
#[derive(Clone)]
enum Fate {
    Resolved,
    Failed(Arc<Fault>),
}

impl Warm {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let (hosts, is_complete) = self.hosts()?;
        let ports = self.options.port_count();
        ensure!(
            ports == 1 || hosts.len() * ports <= MOST_PATHS,
            "{} hosts with {ports} ports each are more than the {MOST_PATHS} paths that a user's table holds",
            hosts.len()
        );
        let (resolver, began) = (crate::resolver()?, clock::now());
        let fates = self.resolve(resolver, &hosts, began + self.timeout)?;
        let failures = hosts.iter().zip(&fates).filter_map(|(host, fate)| match fate {
            Fate::Resolved => None,
            Fate::Failed(fault) => Some((host.as_str(), &**fault)),
        });
        let failures: Vec<_> = failures.collect();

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

    /// Each host once, in order, and whether every line could be read.
    fn hosts(&self) -> Result<(Arc<[String]>, bool)> {
        let (paths, lists): (Vec<_>, Vec<_>) = self.hosts.iter().partition(|word| is_file(word));
        let mut files = HostFiles::default();
        lists.into_iter().try_for_each(|list| files.set.add(list))?;
        paths
            .into_iter()
            .map(Path::new)
            .chain(self.file.iter().map(PathBuf::as_path))
            .try_for_each(|path| files.read(path))?;
        let (hosts, skipped) = files.finish()?;
        skipped.iter().take(MOST_COMPLAINTS).for_each(|problem| complain(format_args!("skipped {problem}")));
        if skipped.len() > MOST_COMPLAINTS {
            complain("skipped more such lines");
        }
        ensure!(!hosts.is_empty(), "no hosts were given");
        Ok((hosts.iter().map(|host| peer::with_suffix(host, &self.suffix)).collect(), skipped.is_empty()))
    }

    fn resolve(&self, resolver: &'static Resolver, hosts: &Arc<[String]>, deadline: Moment) -> Result<Vec<Fate>> {
        let failed = |fault| Fate::Failed(Arc::new(fault));
        let late = |what| failed(Fault::new(format!("no {what} within {}", time(self.timeout)), "Raise --timeout."));
        let (mut fates, mut unnamed, mut diagnosis) =
            (vec![late("address for the name"); hosts.len()], Vec::new(), None);
        let bar =
            ProgressBar::new(hosts.len() as u64).with_style(ProgressStyle::with_template("{wide_bar} {percent}%")?);

        let names = self.look_up_names(resolver, self.options.source(resolver)?, hosts);
        let in_time = std::iter::from_fn(|| {
            names.recv_timeout(deadline.since(clock::now())).ok().filter(|_| clock::now() < deadline)
        });
        let targets = in_time.flat_map(|(index, targets)| {
            let targets = targets.map_err(|error| unnamed.push((index, error))).inspect_err(|()| bar.inc(1));
            targets.into_iter().flatten().enumerate().map(move |(nth, target)| ((index, nth, target), target))
        });
        let lapsed = resolver.lookups().prefetch(targets, deadline, |(index, nth, target), progress| {
            // A host's first failure stands, whatever its other ports get.
            if nth == 0 || matches!(fates[index], Fate::Resolved) {
                fates[index] = match progress.outcome() {
                    Some(Ok(_)) => Fate::Resolved,
                    Some(Err(failure)) => {
                        failed(diagnosis.get_or_insert_with(Diagnosis::new).explain(&target, failure, || None))
                    }
                    None => late("answer"),
                };
            }
            bar.inc(u64::from(nth == 0));
        });
        let has_lapsed = failed(Fault::new(
            "its path was found, but had expired or been dropped by the end",
            "Run this again. If it recurs, raise `ttl` or `grace`, or run the service.",
        ));
        lapsed.into_iter().for_each(|(index, ..)| fates[index] = has_lapsed.clone());
        bar.finish_and_clear();
        for (index, error) in unnamed {
            let remedy =
                if Path::new(&hosts[index]).is_file() { "To read the file of that name, use --file." } else { "" };
            fates[index] = failed(error.downcast().unwrap_or_else(|error| Fault::new(format!("{error:#}"), remedy)));
        }
        Ok(fates)
    }

    /// getaddrinfo cannot be interrupted, so nobody waits for these threads.
    fn look_up_names(
        &self,
        resolver: &'static Resolver,
        source: SockAddr,
        hosts: &Arc<[String]>,
    ) -> mpsc::Receiver<(usize, Result<Vec<Target>>)> {
        let ((sender, receiver), next) = (mpsc::channel(), Arc::new(AtomicUsize::new(0)));
        for _ in 0..NAME_THREADS.min(hosts.len()) {
            let (sender, next, hosts, options) = (sender.clone(), next.clone(), hosts.clone(), self.options.clone());
            std::thread::spawn(move || {
                let mut indexes =
                    std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < hosts.len());
                indexes.all(|index| sender.send((index, options.targets(resolver, source, &hosts[index]))).is_ok())
            });
        }
        receiver
    }
}

fn complain_by_cause(failures: &[(&str, &Fault)]) {
    let mut by_fault = BTreeMap::<_, Vec<_>>::new();
    failures.iter().for_each(|&(host, fault)| by_fault.entry(fault).or_default().push(host));
    for (Fault { cause, remedy }, hosts) in by_fault {
        let mut list = hostlist::fold(hosts.iter().copied());
        if list.len() > LONGEST_LIST {
            list = format!(
                "{}... ({} hosts; --json lists all)",
                &list[..list.floor_char_boundary(LONGEST_LIST)],
                hosts.len()
            );
        }
        complain(format_args!("{}: {cause}", list.escape_debug()));
        if !remedy.is_empty() {
            complain(format_args!("  -> {remedy}"));
        }
    }
}
