//! The `rdmaresolve` command.

mod cache;
mod devices;
mod diagnosis;
mod doctor;
mod fault;
mod holder;
mod hosts;
mod inspect;
mod ipoib;
mod manual;
mod map;
mod neighbours;
mod output;
mod peer;
mod query;
mod run;
mod serve;
mod stats;
mod truth;
mod verdict;
mod warm;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use drivers::settings::Settings;
use resolver::Resolver;

/// Cached address and route resolution for RDMA programs
#[derive(Parser)]
#[command(name = "rdmaresolve", version, after_long_help = NOTES)]
struct Arguments {
    #[command(subcommand)]
    command: Verb,
}

const NOTES: &str = "Exit status: 0 on success, 1 if something failed or did not resolve, 2 for bad usage, and 3 if \
                     `query --verify` found a difference. `run` exits as its command does.\n\n\
                     Settings come from /etc/rdma/rdmaresolve.conf and from variables such as RDMARESOLVE_LOG=stderr. \
                     configuration.md, in share/doc/rdmaresolve/docs, describes them.";

#[derive(Subcommand)]
enum Verb {
    Run(run::Run),
    Query(query::Query),
    Warm(warm::Warm),
    Map(map::Map),
    Cache(cache::Cache),
    Flush(cache::Flush),
    Stats(stats::Stats),
    Doctor(doctor::Doctor),
    Serve(serve::Serve),
    #[command(hide = true)]
    Manual(manual::Manual),
}

fn main() -> ExitCode {
    let out = &mut io::stdout().lock();
    let result = match Arguments::parse().command {
        Verb::Run(command) => command.run(),
        Verb::Query(command) => command.run(out),
        Verb::Warm(command) => command.run(out),
        Verb::Map(command) => command.run(out),
        Verb::Cache(command) => command.run(out),
        Verb::Flush(command) => command.run(out),
        Verb::Stats(command) => command.run(out),
        Verb::Doctor(command) => command.run(out),
        Verb::Serve(command) => command.run(),
        Verb::Manual(command) => command.run(),
    };
    result.unwrap_or_else(|error| {
        // A reader such as `head` has seen enough. The status is that of a program which the signal ends.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::from(128 + libc::SIGPIPE as u8);
        }
        complain(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn complain(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "rdmaresolve: {message}");
}

/// The settings that a program started here would have.
fn settings() -> Settings {
    let (settings, problems) = Settings::load();
    problems.iter().for_each(|problem| complain(format_args!("skipped {problem}")));
    settings
}

fn resolver() -> Result<&'static Resolver> {
    let settings = settings();
    drivers::logging::start(&settings.log, log::LevelFilter::Debug);
    Ok(Box::leak(Box::new(Resolver::new(settings, |_| None).context("cannot map the cache")?)))
}

fn exit_code(succeeded: bool) -> ExitCode {
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
