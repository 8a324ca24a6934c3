//! `rdmaresolve cache` and `rdmaresolve flush`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use drivers::clock;
use drivers::service_socket::ServiceRequest;
use serde_json::{Value, json};
use wire::Class;

use crate::exit_code;
use crate::inspect::{self, LivePath, Tables, label};
use crate::output::{or_unknown, path_json, print_json};

/// List the paths in your table and in the service's
///
/// Names and IP addresses are cached within each process, and so are not listed.
#[derive(clap::Args)]
pub struct Cache {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Cache {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let (tables, now) = (Tables::open(&crate::settings()), clock::now());
        let mut entries: Vec<_> =
            tables.each().flat_map(|table| tables.live_paths(table).map(|path| (table.kind, path))).collect();
        entries.sort_by_key(|(kind, LivePath { key, .. })| {
            (label(*kind), key.ends.sgid, key.ends.dgid, key.query().service)
        });
        let (out, mut rows) = (&mut std::io::BufWriter::new(out), Vec::new());
        if !self.json {
            writeln!(
                out,
                "SOURCE  AGE   LEFT  SLID  DLID  DGID                       PKEY    SERVICE     CLASS       SL  MTU    GB/S"
            )?;
        }
        for (kind, LivePath { key, record, asked_at, expires }) in entries {
            let (query, age, left) = (key.query(), now.since(asked_at), expires.since(now));
            let service = query.service.map(|service| format!("{:#x}", service.0.get()));
            let class = match query.class {
                Class::Unstated => None,
                Class::Qos(class) => Some(("qos", class)),
                Class::Traffic(class) => Some(("traffic", class.into())),
            };
            if self.json {
                rows.push(json!({
                    "source": label(kind),
                    "age_seconds": age.as_secs_f64(),
                    "seconds_left": left.as_secs_f64(),
                    "service_id": service,
                    "class": class.map(|(_, class)| class),
                    "class_kind": class.map(|(kind, _)| kind),
                    "path": path_json(&record),
                }));
                continue;
            }
            writeln!(
                out,
                "{:7} {:5} {:5} {:<5} {:<5} {:26} {}  {:11} {:11} {:<3} {:6} {}",
                label(kind),
                format!("{}s", age.as_secs()),
                format!("{}s", left.as_secs()),
                record.slid.get(),
                record.dlid.get(),
                key.ends.dgid.to_string(),
                key.ends.pkey,
                service.as_deref().unwrap_or("any"),
                class.map_or("any".to_owned(), |(kind, class)| format!("{kind}:{class}")),
                record.sl(),
                or_unknown(record.mtu_bytes()),
                or_unknown(record.rate_gbps()),
            )?;
        }
        if self.json {
            print_json(out, &Value::from(rows))?;
        }
        out.flush()?;
        Ok(exit_code(!tables.any_unusable))
    }
}

/// Drop the paths in your table. Your running programs notice within a second
#[derive(clap::Args)]
pub struct Flush {
    /// Drop the service's paths, and with them every user's. Needs root
    #[arg(long)]
    system: bool,
    /// Drop the paths in every user's table. Needs root
    #[arg(long)]
    all_users: bool,
}

impl Flush {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let settings = crate::settings();
        let tables = Tables::open(&settings);
        let [own, served] = [&tables.user, &tables.system]
            .map(|table| table.as_ref().map_or(0, |table| tables.live_paths(table).count()));
        let is_root = rustix::process::geteuid().is_root();
        ensure!(is_root || !self.all_users, "only root can flush other users' paths");
        if self.system {
            ensure!(is_root, "only root can flush the service's paths");
            ServiceRequest::Flush.send(&settings.service_dir).context("the service is not running")?;
            ensure!(tables.system.is_some(), "the service does not respond; see `rdmaresolve doctor`");
        }
        for (user, (place, table)) in self
            .all_users
            .then(|| inspect::of_all_users(&settings))
            .into_iter()
            .flatten()
            .filter(|(user, _)| *user != 0)
        {
            match place.open().and_then(|file| Ok(file.note_change(clock::now())?)) {
                Ok(()) => {
                    writeln!(out, "dropped {} paths from the table of user {user}", tables.live_paths(&table).count())?
                }
                Err(cause) => crate::complain(format_args!("skipped {}: {cause}", place.path().display())),
            }
        }
        tables.user.as_ref().inspect(|table| table.note_change(clock::now()));
        writeln!(out, "dropped {own} paths from your table")?;
        match (self.system, served) {
            (true, paths) => writeln!(out, "asked the service to drop {paths} paths")?,
            (false, 0) => {}
            (false, paths) => {
                writeln!(out, "the service keeps {paths} paths; `rdmaresolve flush --system` as root drops them")?
            }
        }
        Ok(exit_code(!tables.any_unusable))
    }
}
