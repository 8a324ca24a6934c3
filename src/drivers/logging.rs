//! The log. Writing it takes no lock, keeps no descriptor and raises no signal.

use std::io::stderr;

use once_cell::race::OnceBox;
use rustix::fs::{Mode, OFlags};

use crate::settings::LogTarget;
use crate::sys::thread::write_unsignalled;

struct Logger(LogTarget);

/// Only the first call in a process, or in its ancestors before a `fork`, has an effect.
pub fn start(target: &LogTarget, level: log::LevelFilter) {
    static LOGGER: OnceBox<Logger> = OnceBox::new();
    if *target != LogTarget::Off && LOGGER.set(Box::new(Logger(target.clone()))).is_ok() {
        if let Some(logger) = LOGGER.get() {
            let _ = log::set_logger(logger);
        }
        log::set_max_level(level);
    }
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("rdmaresolve")
    }

    fn log(&self, record: &log::Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = format!("rdmaresolve[{}]: {}\n", std::process::id(), record.args());
        write_unsignalled(|| match &self.0 {
            LogTarget::File(path) => {
                let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NONBLOCK;
                rustix::io::write(rustix::fs::open(path, flags | OFlags::NOCTTY, Mode::from(0o666))?, line.as_bytes())
            }
            _ => rustix::io::write(stderr(), line.as_bytes()),
        });
    }

    fn flush(&self) {}
}
