//! `rdmaresolve doctor`.

mod caches;
mod map;
mod network;
mod ports;
mod qos;
mod qos_policy;
mod software;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use crate::exit_code;
use crate::fault::Fault;
use crate::output::print_json;

/// Check this host, and say what to do about anything that is wrong
///
/// It exits with 1 if it finds a problem. Warnings do not count.
#[derive(clap::Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Remark {
    level: &'static str,
    subject: String,
    text: String,
    remedy: Option<String>,
}

#[derive(Default)]
struct Findings {
    remarks: Vec<Remark>,
    /// The subnet has at least so many, by the best evidence so far.
    fabric_ports: u64,
}

const PROBLEM: &str = "problem";
const WARNING: &str = "warning";

impl Doctor {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let mut findings = Findings::default();
        let settings = software::check_settings(&mut findings);
        software::check_libraries(&mut findings);
        software::check_preload_file(&mut findings);
        ports::check_ports(&mut findings, &settings);
        network::check_ipoib(&mut findings);
        caches::check_user_table(&mut findings, &settings);
        caches::check_service(&mut findings, &settings);
        map::check_map(&mut findings, &settings);
        caches::check_ibacm(&mut findings);
        network::check_neighbours(&mut findings);

        if self.json {
            let list = findings.remarks.iter().map(|Remark { level, subject, text, remedy }| {
                json!({ "level": level, "subject": subject, "finding": text, "remedy": remedy })
            });
            print_json(out, &list.collect())?;
        } else {
            for Remark { level, subject, text, remedy } in &findings.remarks {
                writeln!(out, "{level:8} {subject}: {text}")?;
                remedy.iter().try_for_each(|remedy| writeln!(out, "{:8} -> {remedy}", ""))?;
            }
        }
        Ok(exit_code(findings.remarks.iter().all(|finding| finding.level != PROBLEM)))
    }
}

impl Findings {
    fn fine(&mut self, subject: impl ToString, text: impl ToString) {
        self.remarks.push(Remark { level: "ok", subject: subject.to_string(), text: text.to_string(), remedy: None });
    }

    fn add(&mut self, level: &'static str, subject: impl ToString, fault: Fault) {
        self.flag(level, subject, fault.cause, fault.remedy);
    }

    fn flag(&mut self, level: &'static str, subject: impl ToString, text: impl ToString, remedy: impl ToString) {
        self.remarks.push(Remark {
            level,
            subject: subject.to_string(),
            text: text.to_string(),
            remedy: Some(remedy.to_string()),
        });
    }
}
