//! `rdmaresolve serve`.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Result;
use drivers::logging;
use drivers::settings::LogTarget;
use log::LevelFilter;
use service::Service;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// Serve paths to every user and to the kernel, in the foreground. Optional, and needs root
///
/// SIGHUP has it read its settings again.
#[derive(clap::Args)]
pub struct Serve {
    /// Fetch all paths at once. Do not use it on many nodes together: that is what pacing prevents
    #[arg(long)]
    fetch_now: bool,
    /// Also log each trap
    #[arg(short, long)]
    verbose: bool,
    /// Only undo the changes to the kernel's settings that a service which was killed has left
    #[arg(long)]
    clean_up: bool,
}

impl Serve {
    pub fn run(self) -> Result<ExitCode> {
        if self.clean_up {
            service::put_back(&crate::settings().service_dir)?;
            return Ok(ExitCode::SUCCESS);
        }
        logging::start(&LogTarget::Stderr, if self.verbose { LevelFilter::Debug } else { LevelFilter::Info });
        let (mut interrupt, signalled) = UnixStream::pair()?;
        let is_ending = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_ending.clone())?;
        }
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::low_level::pipe::register(signal, signalled.try_clone()?)?;
        }
        let mut service = Service::start(crate::settings(), self.fetch_now)?;
        loop {
            service.run(interrupt.as_raw_fd())?;
            interrupt.read_exact(&mut [0])?;
            if is_ending.load(SeqCst) {
                service.stop();
                return Ok(ExitCode::SUCCESS);
            }
            service.reconfigure(crate::settings());
        }
    }
}
