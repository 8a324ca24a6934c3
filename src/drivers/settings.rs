//! Settings: ibacm's options file, then ours, then variables, each overriding the last.

use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use wire::QosPorts;

use crate::sys::environment;
use crate::text_file::{self, Problem, key_and_value, quoted};

pub const DEFAULT_FILE: &str = "/etc/rdma/rdmaresolve.conf";
const ACM_OPTIONS_FILE: &str = "/etc/rdma/ibacm_opts.cfg";
const FILE_LIMIT: u64 = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogTarget {
    Off,
    Stderr,
    File(PathBuf),
}

/// docs/configuration.md describes each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub disable: bool,
    pub log: LogTarget,
    pub ttl: Duration,
    pub service_ttl: Duration,
    pub grace: Duration,
    pub route_wait: Duration,
    pub qos_off: bool,
    pub qos_ports: Option<QosPorts>,
    pub map: Option<PathBuf>,
    pub af_ib_first: bool,
    pub addr_preload: bool,
    pub addr_data_file: PathBuf,
    pub table_dir: PathBuf,
    pub service_dir: PathBuf,
    pub state_dir: PathBuf,
    /// Where `rdmaresolve run --report` collects counters. Not for people to set.
    pub report_file: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            disable: false,
            log: LogTarget::Off,
            ttl: Duration::from_secs(10),
            service_ttl: Duration::from_secs(300),
            grace: Duration::from_secs(600),
            route_wait: Duration::from_millis(100),
            qos_off: false,
            qos_ports: None,
            map: None,
            af_ib_first: false,
            addr_preload: false,
            addr_data_file: "/etc/rdma/ibacm_hosts.data".into(),
            table_dir: "/dev/shm".into(),
            service_dir: "/run/rdmaresolve".into(),
            state_dir: "/var/lib/rdmaresolve".into(),
            report_file: None,
        }
    }
}

type Setter = fn(&mut Settings, &str, &str) -> Result<(), String>;

impl Settings {
    /// The settings in force, and whatever was skipped on the way.
    pub fn load() -> (Self, Vec<Problem>) {
        let variables: Vec<_> = environment::variables().iter().filter(|(_, value)| !value.is_empty()).collect();
        let named = variables.iter().find(|(name, _)| name == "CONF").map(|(_, path)| Path::new(path));
        let mut settings = Self::default();
        let mut problems = settings.read(Path::new(ACM_OPTIONS_FILE), false, Self::set_from_acm);
        problems.extend(settings.read(named.unwrap_or(Path::new(DEFAULT_FILE)), named.is_some(), Self::set));
        for (name, value) in variables.iter().filter(|(name, _)| name != "CONF") {
            if let Err(cause) = settings.set(&name.to_ascii_lowercase(), value.trim()) {
                problems.push(Problem { place: format!("{}{name}", environment::PREFIX), cause });
            }
        }
        (settings, problems)
    }

    pub fn rules(&self) -> engine::Rules {
        let Self { ttl, grace, qos_off, qos_ports, .. } = *self;
        engine::Rules { ttl, grace, qos_off, qos_ports, tick: crate::clock::tick() }
    }

    fn read(&mut self, path: &Path, required: bool, set: Setter) -> Vec<Problem> {
        match text_file::read(path, FILE_LIMIT) {
            Ok(text) => self.apply(path, &text, set),
            Err(error) if error.kind() == io::ErrorKind::NotFound && !required => Vec::new(),
            Err(error) => vec![Problem::with_file(path, &error)],
        }
    }

    /// Applies the text of a configuration file.
    pub fn apply_text(&mut self, path: &Path, text: &str) -> Vec<Problem> {
        self.apply(path, text, Self::set)
    }

    fn apply(&mut self, path: &Path, text: &str, set: Setter) -> Vec<Problem> {
        text_file::parse(path, text, |line| {
            let (key, value) = key_and_value(line);
            set(self, &key.to_ascii_lowercase(), value)
        })
    }

    /// Two of ibacm's options concern us. Like ibacm, this ignores the rest, and trailing words.
    fn set_from_acm(&mut self, key: &str, value: &str) -> Result<(), String> {
        match key {
            "addr_preload" | "addr_data_file" => self.set(key, value.split_whitespace().next().unwrap_or_default()),
            _ => Ok(()),
        }
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        const SECOND: Duration = Duration::from_secs(1);
        let value =
            SettingText { key, text: value.strip_prefix('"').and_then(|v| v.strip_suffix('"')).unwrap_or(value) };
        match key {
            "disable" => self.disable = value.switch()?,
            "log" => self.log = value.log_target()?,
            "ttl" => self.ttl = value.duration("s", SECOND..=3600 * SECOND)?,
            "service_ttl" => self.service_ttl = value.duration("s", SECOND..=86400 * SECOND)?,
            "grace" => self.grace = value.duration("s", Duration::ZERO..=86400 * SECOND)?,
            "route_wait" => self.route_wait = value.duration("ms", Duration::ZERO..=60 * SECOND)?,
            "qos" => self.qos_off = !(value.is("auto") || value.switch().map_err(|_| value.expected("auto or off"))?),
            "qos_ports" if value.is("any") => self.qos_ports = None,
            "qos_ports" => {
                self.qos_ports = Some(
                    value
                        .text
                        .parse()
                        .map_err(|error| format!("qos_ports takes port numbers, none or any: {error}"))?,
                )
            }
            "map" => self.map = if value.is("none") { None } else { Some(value.path()?) },
            "state_dir" => self.state_dir = value.path()?,
            "af_ib_first" => self.af_ib_first = value.switch()?,
            "addr_preload" => {
                self.addr_preload =
                    value.is("acm_hosts") || value.switch().map_err(|_| value.expected("acm_hosts or none"))?;
            }
            "addr_data_file" => self.addr_data_file = value.path()?,
            "table_dir" => self.table_dir = value.path()?,
            "service_dir" => self.service_dir = value.path()?,
            "report_file" => self.report_file = Some(value.path()?),
            _ => return Err(format!("there is no setting {}", quoted(key))),
        }
        Ok(())
    }
}

/// A number alone is in `bare_unit`.
pub fn parse_time(text: &str, bare_unit: &str) -> Result<Duration, humantime::DurationError> {
    let unit = if text.ends_with(|c: char| c.is_ascii_digit()) { bare_unit } else { "" };
    humantime::parse_duration(&format!("{}{unit}", text.to_ascii_lowercase()))
}

struct SettingText<'a> {
    key: &'a str,
    text: &'a str,
}

impl SettingText<'_> {
    fn is(&self, word: &str) -> bool {
        self.text.eq_ignore_ascii_case(word)
    }

    fn expected(&self, what: &str) -> String {
        format!("{} takes {what}, not {}", self.key, quoted(self.text))
    }

    fn switch(&self) -> Result<bool, String> {
        match self.text.to_ascii_lowercase().as_str() {
            "1" | "yes" | "on" | "true" => Ok(true),
            "0" | "no" | "off" | "false" | "none" => Ok(false),
            _ => Err(self.expected("yes or no")),
        }
    }

    /// Programs change directory, so a relative path would not stay put.
    fn path(&self) -> Result<PathBuf, String> {
        self.text.starts_with('/').then(|| self.text.into()).ok_or_else(|| self.expected("an absolute path"))
    }

    fn log_target(&self) -> Result<LogTarget, String> {
        match self.switch() {
            Ok(false) => Ok(LogTarget::Off),
            Ok(true) => Ok(LogTarget::Stderr),
            _ if self.is("stderr") => Ok(LogTarget::Stderr),
            _ => self.path().map(LogTarget::File).map_err(|_| self.expected("stderr, off or an absolute path")),
        }
    }

    fn duration(&self, bare_unit: &str, allowed: RangeInclusive<Duration>) -> Result<Duration, String> {
        parse_time(self.text, bare_unit).ok().filter(|span| allowed.contains(span)).ok_or_else(|| {
            let [least, most] = [allowed.start(), allowed.end()].map(|&span| humantime::format_duration(span));
            self.expected(&format!("a time from {least} to {most}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, set: Setter) -> (Settings, Vec<String>) {
        let mut settings = Settings::default();
        let problems = settings.apply(Path::new("f"), text, set);
        (settings, problems.iter().map(Problem::to_string).collect())
    }

    #[test]
    fn a_file_as_typed_reads_like_a_clean_one() {
        let clean = parse("ttl 5s\nroute_wait 250ms\nqos off\ntable_dir /run/My Tables\n", Settings::set);
        let typed =
            "\u{feff}TTL\t5 # short\r\n\r\n  # note\r\n  Route_Wait = 250\r\nQoS  OFF\r\ntable_dir \"/run/My Tables\"";
        assert_eq!(parse(typed, Settings::set), clean);
        assert_eq!((clean.0.ttl.as_secs(), clean.0.route_wait.as_millis(), clean.0.qos_off), (5, 250, true));
    }

    #[test]
    fn bad_lines_are_named_and_the_rest_applies() {
        let (settings, problems) = parse("ttl soon\ntll 5\nttl 0\nqos off\nlog\n", Settings::set);
        assert_eq!(settings, Settings { qos_off: true, ..Settings::default() });
        let expected = [
            "f:1: ttl takes a time from 1s to 1h, not \"soon\"",
            "f:2: there is no setting \"tll\"",
            "f:3: ttl takes a time from 1s to 1h, not \"0\"",
            "f:5: log takes stderr, off or an absolute path, not \"\"",
        ];
        assert_eq!(problems, expected);
    }

    #[test]
    fn only_the_hosts_file_is_taken_from_ibacm() {
        let text = "timeout 2000\nttl 1\nADDR_PRELOAD acm_hosts please\naddr_data_file /x\n";
        let expected = Settings { addr_preload: true, addr_data_file: "/x".into(), ..Settings::default() };
        assert_eq!(parse(text, Settings::set_from_acm), (expected, vec![]));
    }

    #[test]
    fn an_endless_file_is_refused() {
        let problems = Settings::default().read(Path::new("/dev/zero"), true, Settings::set);
        assert_eq!(problems[0].to_string(), "/dev/zero: the file is larger than the limit of 64 KiB");
    }

    #[test]
    fn the_shipped_example_states_the_defaults() {
        let example = include_str!("../../packaging/rdmaresolve.conf");
        let lines: Vec<_> = example.lines().filter_map(|line| line.strip_prefix('#')).collect();
        let settings: Vec<_> = lines.into_iter().filter(|line| line.starts_with(char::is_alphabetic)).collect();
        assert_eq!(settings.len(), 15);
        assert_eq!(parse(&settings.join("\n"), Settings::set), (Settings::default(), vec![]));
    }
}
