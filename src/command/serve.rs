//! `rdmaresolve serve`.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use anyhow::Result;
use drivers::logging;
use drivers::settings::LogTarget;
use drivers::sys::thread::is_ignored;
use log::LevelFilter;
use resolver::service::Service;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// Serve paths to every user and to the kernel, in the foreground. Optional, and needs root
#[derive(clap::Args)]
pub struct Serve {
    /// Fetch all paths at once. Do not use it on many nodes together: that is what pacing prevents
    #[arg(long)]
    fetch_now: bool,
    /// Also log each trap
    #[arg(short, long)]
    verbose: bool,
}

impl Serve {
    pub fn run(self) -> Result<ExitCode> {
        logging::start(&LogTarget::Stderr, if self.verbose { LevelFilter::Debug } else { LevelFilter::Info });
        let (stop, signalled) = UnixStream::pair()?;
        for signal in [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)) {
            signal_hook::low_level::pipe::register(signal, signalled.try_clone()?)?;
        }
        Service::start(crate::settings(), self.fetch_now)?.run(stop.as_raw_fd());
        Ok(ExitCode::SUCCESS)
    }
}
