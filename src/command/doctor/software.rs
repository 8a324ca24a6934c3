//! The settings, and what is installed.

use std::fs;
use std::path::Path;

use drivers::hosts_file::Hosts;
use drivers::settings::{LogTarget, Settings};
use drivers::sys::library::Library;
use rustix::fs::{Access, access};

use super::{Findings, PROBLEM, WARNING};
use crate::output::time;
use crate::run;

pub fn check_settings(findings: &mut Findings) -> Settings {
    let (settings, mut problems) = Settings::load();
    if settings.addr_preload {
        let (hosts, skipped) = Hosts::load(&settings.addr_data_file);
        if hosts.count() != 0 {
            findings
                .fine("ACM hosts file", format!("{} entries in {}", hosts.count(), settings.addr_data_file.display()));
        }
        problems.extend(skipped);
    }
    for problem in &problems {
        findings.flag(PROBLEM, "configuration", problem, "Correct it. Until then it is skipped.");
    }
    if let LogTarget::File(path) = &settings.log
        && let Err(error) = access(path.parent().filter(|_| !path.exists()).unwrap_or(path), Access::WRITE_OK)
    {
        let text = format!("cannot write the log to {}: {error}", path.display());
        findings.flag(PROBLEM, "configuration", text, "Set log to a file that you may write, or to stderr.");
    }
    if settings.disable {
        let remedy = "Unset RDMARESOLVE_DISABLE, or remove the disable line.";
        findings.flag(WARNING, "configuration", "the library is disabled and passes every call through", remedy);
    } else {
        let qos = if settings.qos_off { "off" } else { "auto" };
        findings.fine(
            "configuration",
            format!("ttl {}, route_wait {}, qos {qos}", time(settings.ttl), time(settings.route_wait)),
        );
    }
    settings
}

pub fn check_libraries(findings: &mut Findings) {
    match run::library() {
        Ok(path) => findings.fine("library", path.display()),
        Err(error) => findings.flag(PROBLEM, "library", error, "Run `make install` again."),
    }
    if Library::open(c"librdmacm.so.1").is_none() {
        findings.flag(PROBLEM, "librdmacm", "it is not installed", "Install your distribution's librdmacm package.");
    }
}

pub fn check_preload_file(findings: &mut Findings) {
    const FILE: &str = "/etc/ld.so.preload";
    let text = fs::read_to_string(FILE).unwrap_or_default();
    let entries = text.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split([' ', '\t', ':']));
    for entry in entries.filter(|entry| entry.starts_with('/') && entry.contains("librdmaresolve")) {
        let remedy = "Name librdmaresolve.so.0 there, which upgrades keep, or remove the entry.";
        if !Path::new(entry).exists() {
            findings.flag(PROBLEM, FILE, format!("{entry} does not exist, so every command prints an error"), remedy);
        } else if entry.contains(".so.0.") {
            findings.flag(WARNING, FILE, format!("{entry} will be gone after an upgrade"), remedy);
        }
    }
}
