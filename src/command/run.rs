//! `rdmaresolve run`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use drivers::sys::fork::with_execvp;
use drivers::sys::region::{Access, Region};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tables::counters::{self, Counter, Counters};

use crate::complain;

/// Start a program with the library preloaded
#[derive(clap::Args)]
pub struct Run {
    /// Also catch a program that takes librdmacm by dlopen and dlsym
    #[arg(long)]
    dlopen: bool,
    /// When it ends, print its hits, misses and SA queries on standard error, its children's included
    #[arg(long)]
    report: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The library that belongs to this command: beside it in a build tree, or where it was installed.
pub fn library() -> Result<PathBuf> {
    let command = env::current_exe()?;
    let bin = command.parent().unwrap_or(Path::new("/"));
    // `make install` leaves this link, so that LIBDIR can be anywhere.
    let installed = bin.with_file_name("lib").join("rdmaresolve/library");
    let found = bin.join("librdmaresolve.so").canonicalize().or_else(|_| installed.canonicalize());
    let file = found.with_context(|| format!("cannot find the library through {}", installed.display()))?;
    // An upgrade removes the file, while a running job's commands still need to load it.
    Ok(Some(file.with_file_name("librdmaresolve.so.0")).filter(|soname| soname.exists()).unwrap_or(file))
}

/// Adds a path to a colon-separated variable.
fn joined(first: &OsStr, second: &OsStr) -> OsString {
    [first, second].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(OsStr::new(":"))
}

impl Run {
    pub fn run(self) -> Result<ExitCode> {
        let (settings, library) = (crate::settings(), library()?);
        let splits = library.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte));
        ensure!(!splits, "LD_PRELOAD cannot hold {}: install under a path with no space or colon", library.display());
        let inherited = |name| env::var_os(name).unwrap_or_default();
        let mut command = Command::new(&self.command[0]);
        // Last, because a sanitizer's runtime must be first.
        command.args(&self.command[1..]).env("LD_PRELOAD", joined(&inherited("LD_PRELOAD"), library.as_os_str()));
        if self.dlopen {
            let stand_in = library.with_file_name("rdmaresolve-dlopen");
            let real = stand_in.join("librdmacm-stock.so.1");
            ensure!(
                real.exists(),
                "{} is missing or points nowhere; `make` builds it, with librdmacm installed",
                real.display()
            );
            command.env("LD_LIBRARY_PATH", joined(stand_in.as_os_str(), &inherited("LD_LIBRARY_PATH")));
        }
        if !self.report {
            return Ok(self.failed_to_start(&command.exec()));
        }

        let builder = tempfile::Builder::new().prefix("rdmaresolve-report-").clone();
        let report = builder
            .tempfile_in(&settings.table_dir)
            .or_else(|_| builder.tempfile())
            .context("cannot make the report's file")?;
        io::Write::write_all(&mut report.as_file(), &[0; counters::BYTES]).context("cannot make the report's file")?;
        let status = match supervise(command.env("RDMARESOLVE_REPORT_FILE", report.path())) {
            Ok(status) => status,
            Err(error) => return Ok(self.failed_to_start(&error)),
        };
        let words = Region::shared(report.as_file(), 0, counters::WORDS, Access::Read)?;
        let counters = Counters::new(&words);
        print_report(counters);
        let saw_no_route = counters.total(Counter::RouteHits) + counters.total(Counter::RouteMisses) == 0;
        if !self.dlopen && saw_no_route && report.as_file().metadata()?.len() > counters::BYTES as u64 {
            complain("the program loaded librdmacm by dlopen, and so passed us by; add --dlopen");
        }
        Ok(ExitCode::from(status))
    }

    /// The shell's codes.
    fn failed_to_start(&self, error: &io::Error) -> ExitCode {
        complain(format_args!("cannot run {:?}: {error}", self.command[0]));
        ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}

/// Waits for the program, passing on signals. Returns its status as a shell would.
fn supervise(command: &mut Command) -> io::Result<u8> {
    let mut signals = SignalsInfo::<WithRawSiginfo>::new([SIGCHLD])?;
    let mut child = with_execvp(command).spawn()?;
    // Only now, so that the program inherits what `nohup` ignores.
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
        .into_iter()
        .try_for_each(|signal| signals.add_signal(signal))?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8);
        }
        // The terminal's signals have reached the program already.
        for info in signals.wait().filter(|info| info.si_signo != SIGCHLD && info.si_code != libc::SI_KERNEL) {
            let _ = Signal::from_named_raw(info.si_signo).map(|signal| kill_process(Pid::from_child(&child), signal));
        }
    }
}

fn print_report(counters: Counters) {
    use Counter::*;
    let totals = [AddrinfoHits, AddrinfoMisses, RouteHits, RouteMisses, Coalesced, SaQueries]
        .map(|counter| counters.total(counter));
    let [name_hits, name_misses, hits, misses, shared, queries] = totals;
    complain(format_args!(
        "rdma_getaddrinfo: {name_hits} hits, {name_misses} misses; routes: {hits} hits, {misses} misses ({shared} shared a query); \
         SA queries: {queries}"
    ));
    if totals == [0; 6] {
        complain("the program resolved no name and no InfiniBand route through us");
    }
}
