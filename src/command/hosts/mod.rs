//! The hosts that `warm` and `map` are given, and what they say of those that fail.

mod batch;
mod host_file;
mod hostlist;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use drivers::settings;

use crate::fault::Fault;
use crate::{complain, peer};
pub use batch::{Batch, Failures};
use host_file::HostFiles;
use hostlist::{HostSet, outside_brackets};

const MOST_COMPLAINTS: usize = 5;
const LONGEST_LIST: usize = 500;

#[derive(clap::Args)]
pub struct Hosts {
    /// Hosts, such as node[001-512],login1. With a slash outside brackets, a host file
    #[arg(value_name = "HOSTLIST", required_unless_present = "file", value_parser = ListOrFile)]
    hosts: Vec<String>,
    /// Read a host file of Open MPI, MPICH, Slurm, PBS, LSF, Grid Engine, pdsh or ClusterShell. - is standard input
    #[arg(short, long)]
    file: Vec<PathBuf>,
    /// Turn each name into its IPoIB name: with -ib, node1.example becomes node1-ib.example
    #[arg(long, allow_hyphen_values = true, default_value = "", hide_default_value = true)]
    suffix: String,
}

fn is_file(word: &str) -> bool {
    word.find(outside_brackets("/")).is_some()
}

/// clap's own message would repeat a refused list whole, however long.
#[derive(Clone)]
struct ListOrFile;

impl clap::builder::TypedValueParser for ListOrFile {
    type Value = String;

    fn parse_ref(
        &self,
        command: &clap::Command,
        _: Option<&clap::Arg>,
        word: &std::ffi::OsStr,
    ) -> Result<String, clap::Error> {
        let word = word.to_string_lossy();
        let checked = if is_file(&word) { Ok(()) } else { HostSet::default().add(&word) };
        let refusal = |error| format!("invalid host list {}: {error}", drivers::text_file::quoted(&word));
        checked
            .map(|()| word.to_string())
            .map_err(|error| command.clone().error(clap::error::ErrorKind::ValueValidation, refusal(error)))
    }
}

pub fn seconds(text: &str) -> Result<Duration, humantime::DurationError> {
    settings::parse_time(text, "s")
}

impl Hosts {
    /// Each host once, in order, and whether every line could be read.
    pub fn list(&self) -> Result<(Arc<[String]>, bool)> {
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
}

pub fn complain_by_cause(failures: &Failures) {
    let mut by_fault = BTreeMap::<_, Vec<_>>::new();
    failures.iter().for_each(|(host, fault)| by_fault.entry(&**fault).or_default().push(*host));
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
