//! Host files as launchers read them. docs/usage.md lists the forms.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use drivers::hosts_file::refuse_section;
use drivers::text_file::{self, Problem, quoted};

use super::hostlist::{HostSet, ListError, bracketed_address, outside_brackets};

/// For all files together.
const MOST_BYTES: u64 = 16 << 20;
const MOST_FILES: usize = 1024;

#[derive(Default)]
pub struct HostFiles {
    pub set: HostSet,
    pub skipped: Vec<Problem>,
    /// Open MPI's `^node5` and pdsh's `-node5` hold wherever they stand.
    excluded: Vec<String>,
    opened: BTreeSet<PathBuf>,
    bytes: u64,
}

impl HostFiles {
    /// `-` is standard input.
    pub fn read(&mut self, path: &Path) -> Result<()> {
        if !self.opened.insert(path.canonicalize().unwrap_or_else(|_| path.to_owned())) {
            return Ok(());
        }
        ensure!(self.opened.len() <= MOST_FILES, "there are more than {MOST_FILES} host files");
        let text = match path.to_str() {
            Some("-") => text_file::read_from(std::io::stdin(), MOST_BYTES),
            _ => File::open(path).and_then(|file| text_file::read_from(file, MOST_BYTES)),
        };
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        self.bytes += text.len() as u64;
        ensure!(self.bytes <= MOST_BYTES, "the host files are larger than the limit of {} KiB", MOST_BYTES / 1024);
        self.take_text(path, &text)
    }

    pub fn finish(mut self) -> Result<(Vec<String>, Vec<Problem>)> {
        self.set.exclude(&self.excluded.join(","))?;
        Ok((self.set.hosts.into_iter().collect(), self.skipped))
    }

    fn take_text(&mut self, path: &Path, text: &str) -> Result<()> {
        let (mut refusal, mut previous) = (None, "");
        self.skipped.extend(text_file::parse(path, text, |line| {
            // PBS repeats a host for each of its cores.
            if refusal.is_some() || std::mem::replace(&mut previous, line) == line {
                return Ok(());
            }
            match take_line(line, &mut self.set, &mut self.excluded) {
                Err(error) if error.is_past_a_limit() => refusal = Some(error),
                result => result.map_err(|error| error.to_string())?,
            }
            Ok(())
        }));
        if let Some(error) = refusal {
            bail!("{}: {error}", path.display());
        }
        // pdsh looks for an included file beside the one that names it.
        for name in
            text.lines().filter_map(|line| line.trim_start_matches(['\u{feff}', ' ', '\t']).strip_prefix("#include"))
        {
            if let [name] = name.split_whitespace().collect::<Vec<_>>()[..] {
                self.read(&path.with_file_name(name))?;
            }
        }
        Ok(())
    }
}

fn take_line(line: &str, set: &mut HostSet, excluded: &mut Vec<String>) -> Result<(), ListError> {
    refuse_section(line).map_err(ListError::Meaningless)?;
    for word in host_words(line.split("//").next().unwrap_or_default()) {
        if word.starts_with('+') {
            let cause = format!("{} is relative to a job's allocation, so it names no host here", quoted(word));
            return Err(ListError::Meaningless(cause));
        }
        for host in word.split(outside_brackets(",+")).filter(|part| !is_count(part)) {
            match host.strip_prefix(['^', '-']) {
                Some(host) => excluded.push(bare(host).to_owned()),
                // ClusterShell's operators join the items of a list.
                None if word.contains(['!', '&']) => return set.add(word),
                None => set.add(bare(host))?,
            }
        }
    }
    Ok(())
}

fn is_address(word: &str) -> bool {
    word.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

/// A number of slots, or a list of cores.
fn is_count(word: &str) -> bool {
    word.chars().all(|c| c.is_ascii_digit() || ",:-".contains(c)) && !is_address(word)
}

/// The words that name hosts, and not their slots, queues or options.
fn host_words(line: &str) -> Vec<&str> {
    // Open MPI's rank file: `rank 0=node4 slot=1`.
    if let Some((rank, rest)) = line.split_once('=')
        && rank.strip_prefix("rank").is_some_and(|number| number.starts_with([' ', '\t']) && is_count(number.trim()))
    {
        return rest.split_whitespace().take(1).collect();
    }
    let mut words: Vec<_> = line.split(outside_brackets(" \t")).filter(|word| !word.is_empty()).collect();
    let is_option = |at: usize| {
        words[at].contains('=') && bare(words[at]).contains('=')
            || words.get(at + 1).is_some_and(|next| next.starts_with('='))
    };
    let hosts = match words[..] {
        // Grid Engine: `node4 2 all.q@node4 UNDEFINED`.
        [_, slots, queue, ..] if is_count(slots) && queue.contains('@') => 1,
        // ibacm: `node4 fe80::2:c903:0:5`.
        [host, gid, ..] if is_address(gid) && !is_address(host) => 1,
        _ => (1..words.len()).find(|&at| is_option(at)).unwrap_or(words.len()),
    };
    words.truncate(hosts);
    words
}

/// Drops what stands around a host: `ssh:ann@`, `2*`, `:4:ifhn=ib0`, `/0*2` and `*2`.
fn bare(word: &str) -> &str {
    let word = word.split_once('@').filter(|(user, _)| !user.is_empty()).map_or(word, |(_, host)| host);
    let word = word.split_once('*').filter(|(count, _)| is_count(count)).map_or(word, |(_, host)| host);
    match bracketed_address(word) {
        Some(address) => address,
        None if is_address(word) => word,
        None => word.split(outside_brackets(":/*")).next().unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts_in(text: &str) -> (String, Vec<String>) {
        let mut files = HostFiles::default();
        files.take_text(Path::new("f"), text).unwrap();
        let (hosts, skipped) = files.finish().unwrap();
        (hosts.join(" "), skipped.iter().map(Problem::to_string).collect())
    }

    #[test]
    fn each_launchers_form_gives_the_same_hosts_as_a_plain_list() {
        let forms = [
            ("Open MPI", "ann@node4 slots=4 max_slots=8\nnode5\n^node5\nnode6 slots = 2 // spare\n"),
            ("Open MPI's ranks", "rank 0=node4 slot=1\nrank 1 = ann@node6 slot=0:1-2\n"),
            ("MPICH", "node4:4:ifhn=node4-ib\nnode6:2 binding=user:0,1 user=ann\n"),
            ("Slurm", "node4*2,node[6]\n"),
            ("PBS", "node4\nnode4\nnode6\nnode6\n"),
            ("PBS's exec_host", "node4/0*2+node6/0-3,7\n"),
            ("PBS's request", "node4:ppn=2+node6:ppn=2\n"),
            ("LSF", "node4 node4\tnode6\n"),
            ("LSF's counts", "node4 2 node6 16\n"),
            ("LSF's exec hosts", "2*node4 4*node6\n"),
            ("LSF's affinity", "node4 0,1\nnode6 2-3\n"),
            ("Grid Engine", "node4 2 all.q@node4 UNDEFINED\nnode6 1 all.q@node6 <NULL>\n"),
            ("pdsh", "ssh:ann@node[4-6]\n-node5\n"),
            ("ClusterShell", "node[4-6/2]\n"),
            ("ClusterShell's operators", "node4,node[5-6]!node5\n"),
            ("ibacm", "node4 fe80::2:c903:0:5\nnode6 fe80::2:c903:0:7\n"),
            ("by hand", "\u{feff}# rack 1\r\n\r\n node4, node[6, 6] # last\r\n"),
        ];
        for (launcher, text) in forms {
            assert_eq!(hosts_in(text), ("node4 node6".to_owned(), vec![]), "{launcher}");
        }
    }

    #[test]
    fn addresses_keep_their_colons() {
        let (hosts, _) = hosts_in("fe80::1 fe80::2%ib0\n[fd00::1]:4\n192.0.2.1:4\n192.0.2.[2-3] slots=1\n");
        assert_eq!(hosts, "fe80::1 fe80::2%ib0 fd00::1 192.0.2.1 192.0.2.2 192.0.2.3");
    }

    #[test]
    fn what_names_no_host_is_named_and_the_rest_is_read() {
        let (hosts, skipped) = hosts_in("+n2\nrank 1=+e:2 slot=0\n[pkey=6fff]\n@gpu\nnode4\n");
        assert_eq!(hosts, "node4");
        let expected = [
            "f:1: \"+n2\" is relative",
            "f:2: \"+e:2\" is relative",
            "f:3: \"[pkey=6fff]\" begins",
            "f:4: \"@gpu\" is a",
        ];
        assert!(
            skipped.len() == 4 && skipped.iter().zip(expected).all(|(found, start)| found.starts_with(start)),
            "{skipped:?}"
        );
    }

    #[test]
    fn included_files_are_read_once_each() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("all"), "node4\n#include rack\n#include these later\n").unwrap();
        std::fs::write(directory.path().join("rack"), "#include all\nnode6\n").unwrap();
        let mut files = HostFiles::default();
        files.read(&directory.path().join("all")).unwrap();
        assert_eq!(files.finish().unwrap().0, ["node4", "node6"]);
    }
}
