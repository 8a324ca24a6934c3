//! The user's table, the service and ibacm.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use drivers::kernel_queries::GoBetween;
use drivers::port::Port;
use drivers::service_socket::socket_path;
use drivers::settings::Settings;
use drivers::table_file::{TablePlace, Unusable};
use drivers::table_memory::MappedTable;
use drivers::{clock, ibacm};
use tables::Kind;
use wire::Moment;

use super::{Findings, PROBLEM, WARNING};
use crate::inspect::{Tables, is_keeping_up};
use crate::output::time;

const RESTART: &str = "Run `systemctl restart rdmaresolve`.";

pub fn check_user_table(findings: &mut Findings, settings: &Settings) {
    let location = TablePlace::user(&settings.table_dir);
    let path = location.path();
    // Only making it shows whether it can be made, but a host with no SA will never need it.
    let needed = Port::with_sa().next().is_some();
    match if needed {
        location.open_or_create().and_then(|file| MappedTable::new(Kind::User, Some(file)))
    } else {
        location.map()
    } {
        Ok(_) => findings.fine("user table", path.display()),
        Err(Unusable::Missing) if !needed => findings.fine("user table", "not needed without InfiniBand"),
        Err(cause) => {
            let directory = path.parent().unwrap_or(&path).display();
            let remedy = match cause {
                Unusable::Foreign(_) => format!("Have root remove {directory}, or set table_dir to another tmpfs."),
                Unusable::Missing | Unusable::NotInMemory | Unusable::Crowded | Unusable::Io(_) => {
                    "Set table_dir to a writable tmpfs with 16 MB free.".to_owned()
                }
                Unusable::OtherClock => "Run in the host's time namespace.".to_owned(),
                _ => format!("Remove {directory}; it is made again when needed."),
            };
            findings.flag(
                PROBLEM,
                "user table",
                format!("{}: {cause}, so your processes share no paths", path.display()),
                remedy,
            );
        }
    }
}

pub fn check_service(findings: &mut Findings, settings: &Settings) {
    let location = TablePlace::system(&settings.service_dir);
    let listens = UnixDatagram::unbound().and_then(|socket| socket.connect(socket_path(&settings.service_dir))).is_ok();
    match location.map() {
        Ok(table) if is_keeping_up(&table) && listens => {
            findings
                .fine("service", format!("running, with {} paths", Tables::open(settings).live_paths(&table).count()));
            findings.fabric_ports =
                findings.fabric_ports.max(table.expected_paths() / Port::with_sa().count().max(1) as u64);
            if table.heartbeat().is_outdated {
                findings.flag(WARNING, "service", "its program has been replaced since it started", RESTART);
            }
        }
        Ok(table) if table.heartbeat().until != Moment::PAST => {
            let (fate, ago) =
                (if listens { "hung" } else { "died" }, time(clock::now().since(table.heartbeat().checked_at)));
            let text = format!("it {fate} {ago} ago, and its table is ignored from one ttl after that");
            findings.flag(WARNING, "service", text, RESTART);
        }
        Err(Unusable::Missing) if listens => {
            findings.flag(WARNING, "service", "another version is running, whose table this one ignores", RESTART)
        }
        Ok(_) | Err(Unusable::Missing) => findings.fine("service", "not running; it is optional"),
        Err(cause) => {
            let text = format!("{}: {cause}, so it is ignored", location.path().display());
            findings.flag(
                PROBLEM,
                "service",
                text,
                format!("Remove {} and restart the service.", settings.service_dir.display()),
            );
        }
    }
}

pub fn check_ibacm(findings: &mut Findings) {
    let answers = ibacm::first_endpoint(clock::now() + Duration::from_secs(1));
    let has_kernel = GoBetween::find() == Some(GoBetween::Ibacm);
    let remedy = "Unless it alone knows some of your names, run `systemctl disable --now ibacm.socket ibacm.service`.";
    match answers {
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            findings.flag(WARNING, "ibacm", "its socket does not answer", remedy)
        }
        _ if has_kernel || answers.is_ok() => {
            let text = "it is running and answers the kernel's path queries from its own cache, which ignores QoS and can be a day old";
            findings.flag(WARNING, "ibacm", text, remedy);
        }
        _ => findings.fine("ibacm", "not running"),
    }
}
