//! `rdmaresolve doctor`.

use std::fs;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use drivers::clock;
use drivers::hosts_file::Hosts;
use drivers::ibacm;
use drivers::kernel_queries::GoBetween;
use drivers::port::Port;
use drivers::service_socket::socket_path;
use drivers::settings::{LogTarget, Settings};
use drivers::sys::library::Library;
use drivers::table_file::{TablePlace, Unusable};
use drivers::ucma::{self, Channel};
use drivers::verbs::PortEvents;
use rustix::fs::{Access, access};
use serde_json::json;
use wire::Moment;
use wire::Target;
use wire::{Endpoints, PKey, PathQuery, PortSpace, SockAddr};

use crate::inspect::{Tables, is_keeping_up};
use crate::output::{print_json, time};
use crate::{exit_code, run, truth};

/// Check this host, and say what to do about anything that is wrong
///
/// It exits with 1 if it finds a problem. Warnings do not count.
#[derive(clap::Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Finding {
    level: &'static str,
    subject: String,
    text: String,
    remedy: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

const PROBLEM: &str = "problem";
const WARNING: &str = "warning";

impl Doctor {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let mut findings = Findings::default();
        let settings = findings.check_settings();
        findings.check_libraries();
        findings.check_ports();
        findings.check_ipoib();
        findings.check_user_table(&settings);
        findings.check_service(&settings);
        findings.check_ibacm();

        if self.json {
            let list = findings.0.iter().map(|Finding { level, subject, text, remedy }| {
                json!({ "level": level, "subject": subject, "finding": text, "remedy": remedy })
            });
            print_json(out, &list.collect())?;
        } else {
            for Finding { level, subject, text, remedy } in &findings.0 {
                writeln!(out, "{level:8} {subject}: {text}")?;
                remedy.iter().try_for_each(|remedy| writeln!(out, "{:8} -> {remedy}", ""))?;
            }
        }
        Ok(exit_code(findings.0.iter().all(|finding| finding.level != PROBLEM)))
    }
}

impl Findings {
    fn fine(&mut self, subject: impl ToString, text: impl ToString) {
        self.0.push(Finding { level: "ok", subject: subject.to_string(), text: text.to_string(), remedy: None });
    }

    fn flag(&mut self, level: &'static str, subject: impl ToString, text: impl ToString, remedy: impl ToString) {
        self.0.push(Finding {
            level,
            subject: subject.to_string(),
            text: text.to_string(),
            remedy: Some(remedy.to_string()),
        });
    }

    fn check_settings(&mut self) -> Settings {
        let (settings, mut problems) = Settings::load();
        if settings.addr_preload {
            let (hosts, skipped) = Hosts::load(&settings.addr_data_file);
            if hosts.count() != 0 {
                self.fine(
                    "ACM hosts file",
                    format!("{} entries in {}", hosts.count(), settings.addr_data_file.display()),
                );
            }
            problems.extend(skipped);
        }
        for problem in &problems {
            self.flag(PROBLEM, "configuration", problem, "Correct it. Until then it is skipped.");
        }
        if let LogTarget::File(path) = &settings.log
            && let Err(error) = access(path.parent().filter(|_| !path.exists()).unwrap_or(path), Access::WRITE_OK)
        {
            let text = format!("cannot write the log to {}: {error}", path.display());
            self.flag(PROBLEM, "configuration", text, "Set log to a file that you may write, or to stderr.");
        }
        if settings.disable {
            let remedy = "Unset RDMARESOLVE_DISABLE, or remove the disable line.";
            self.flag(WARNING, "configuration", "the library is disabled and passes every call through", remedy);
        } else {
            let qos = if settings.qos_off { "off" } else { "auto" };
            self.fine(
                "configuration",
                format!("ttl {}, route_wait {}, qos {qos}", time(settings.ttl), time(settings.route_wait)),
            );
        }
        settings
    }

    fn check_libraries(&mut self) {
        match run::library() {
            Ok(path) => self.fine("library", path.display()),
            Err(error) => self.flag(PROBLEM, "library", error, "Run `make install` again."),
        }
        if Library::open(c"librdmacm.so.1").is_none() {
            self.flag(PROBLEM, "librdmacm", "it is not installed", "Install your distribution's librdmacm package.");
        }
    }

    fn check_ports(&mut self) {
        let ports = Port::all();
        if ports.is_empty() {
            let remedy = "Load the adapter's driver, or pass the device into this container. Until then calls fail with ENODEV, as with stock.";
            return self.flag(PROBLEM, "devices", "this host has no RDMA device", remedy);
        }
        if let Err(error) = Channel::open() {
            let remedy = match error.kind() {
                io::ErrorKind::NotFound => "Run `modprobe rdma_ucm`, or pass the device into this container.",
                _ => "Give it its usual mode, 0666.",
            };
            self.flag(PROBLEM, "rdma_cm", format!("cannot open {}: {error}", ucma::DEVICE), remedy);
        }
        // A spare port without a cable is no fault while another works.
        let level = if ports.iter().any(|port| port.state() == "ACTIVE") { WARNING } else { PROBLEM };
        for port in &ports {
            match (port.state().as_str(), port.technology.name()) {
                ("ACTIVE", name) if !port.technology.has_sa() => {
                    self.fine(port, format!("{name}: names are cached, routes stay the kernel's"))
                }
                ("ACTIVE", _) => self.check_active_port(port),
                ("DOWN", name) => {
                    self.flag(level, port, format!("the {name} port is down"), "Check its cable and the switch's port.")
                }
                (state, name) => {
                    let text = format!("the {name} port is in state {state}: no subnet manager has configured it");
                    self.flag(level, port, text, "Start the subnet manager.");
                }
            }
        }
    }

    fn check_active_port(&mut self, port: &Port) {
        let Some(subnet) = port.subnet() else {
            return self.flag(PROBLEM, port, "the port knows no subnet manager", "Start the subnet manager.");
        };
        self.fine(port, format!("{}, active, LID {}, SM at LID {}", port.technology.name(), subnet.lid, subnet.sm_lid));
        if let Err(error) = PortEvents::open(&port.device) {
            let text = format!("cannot open its verbs device, so its routes are not cached: {error}");
            return self.flag(
                PROBLEM,
                port,
                text,
                "Install its libibverbs provider, and check access to /dev/infiniband/uverbs*.",
            );
        }
        // Two limited members have no path, and that includes a port and itself.
        let gid = port.gids().next().unwrap_or_default();
        let pkey = port.pkeys().find(|pkey| pkey.is_full() && !pkey.is_unused()).unwrap_or(PKey::DEFAULT);
        let (own, began) = (SockAddr::ib(gid, pkey), clock::now());
        let truth = truth::ask(
            &Target::new(own, own, PortSpace::IB, 0),
            PathQuery::general(Endpoints { sgid: gid, dgid: gid, pkey }),
        );
        let answered = truth.path.or_else(|error| match error.downcast_ref() {
            Some(resolver::Failure::NoPath) => Ok(Default::default()),
            _ => Err(error),
        });
        match answered {
            Ok(_) if truth.is_direct => {
                self.fine(port, format!("the SA answers in {}", time(clock::now().since(began))))
            }
            Ok(_) => {
                self.fine(port, "path queries are answered, perhaps by a cache; run as root to test the SA itself")
            }
            Err(error) => {
                let remedy =
                    format!("Check that the subnet manager at LID {} is running and not overloaded.", subnet.sm_lid);
                self.flag(PROBLEM, port, format!("{error:#}"), remedy);
            }
        }
    }

    fn check_ipoib(&mut self) {
        let is_ipoib = |name: &str| {
            fs::read_to_string(format!("/sys/class/net/{name}/type"))
                .is_ok_and(|kind| kind.trim().parse() == Ok(libc::ARPHRD_INFINIBAND))
        };
        // An alias is listed as `ib0:1`.
        let usable = if_addrs::get_if_addrs()
            .unwrap_or_default()
            .into_iter()
            .filter(|link| link.is_oper_up() && link.name.split(':').next().is_some_and(is_ipoib));
        let addresses: Vec<_> = usable.map(|link| format!("{} on {}", link.ip(), link.name)).collect();
        if !addresses.is_empty() {
            self.fine("IPoIB", addresses.join(", "));
        } else if Port::with_sa().next().is_some() {
            let text = "no interface is up and has an address, so InfiniBand peers can be reached only by GID";
            self.flag(WARNING, "IPoIB", text, "Run `modprobe ib_ipoib`, give the interface an address and set it up.");
        }
    }

    fn check_user_table(&mut self, settings: &Settings) {
        let location = TablePlace::user(&settings.table_dir);
        let path = location.path();
        // Only making it shows whether it can be made, but a host with no SA will never need it.
        let needed = Port::with_sa().next().is_some();
        match if needed { location.open_or_create().and_then(|_| location.map()) } else { location.map() } {
            Ok(_) => self.fine("user table", path.display()),
            Err(Unusable::Missing) if !needed => self.fine("user table", "not needed without InfiniBand"),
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
                self.flag(
                    PROBLEM,
                    "user table",
                    format!("{}: {cause}, so your processes share no paths", path.display()),
                    remedy,
                );
            }
        }
    }

    fn check_service(&mut self, settings: &Settings) {
        let location = TablePlace::system(&settings.service_dir);
        let listens =
            UnixDatagram::unbound().and_then(|socket| socket.connect(socket_path(&settings.service_dir))).is_ok();
        match location.map() {
            Ok(table) if is_keeping_up(&table) && listens => {
                self.fine(
                    "service",
                    format!("running, with {} paths", Tables::open(settings).live_paths(&table).count()),
                );
            }
            Ok(table) if table.vouch().until != Moment::PAST => {
                let (fate, ago) =
                    (if listens { "hung" } else { "died" }, time(clock::now().since(table.vouch().checked_at)));
                let text = format!("it {fate} {ago} ago, and its table is ignored from one ttl after that");
                self.flag(WARNING, "service", text, "Run `systemctl restart rdmaresolve`.");
            }
            Ok(_) | Err(Unusable::Missing) => self.fine("service", "not running; it is optional"),
            Err(cause) => {
                let text = format!("{}: {cause}, so it is ignored", location.path().display());
                self.flag(
                    PROBLEM,
                    "service",
                    text,
                    format!("Remove {} and restart the service.", settings.service_dir.display()),
                );
            }
        }
    }

    fn check_ibacm(&mut self) {
        let answers = ibacm::first_endpoint(clock::now() + Duration::from_secs(1));
        let has_kernel = GoBetween::find() == Some(GoBetween::Ibacm);
        let remedy =
            "Unless it alone knows some of your names, run `systemctl disable --now ibacm.socket ibacm.service`.";
        match answers {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                self.flag(WARNING, "ibacm", "its socket does not answer", remedy)
            }
            _ if has_kernel || answers.is_ok() => {
                let text = "it is running and answers the kernel's path queries from its own cache, which ignores QoS and can be a day old";
                self.flag(WARNING, "ibacm", text, remedy);
            }
            _ => self.fine("ibacm", "not running"),
        }
    }
}
