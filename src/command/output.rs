//! Paths and times for people, and as JSON.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::{Value, json};
use wire::PathRecord;

pub fn print_json(out: &mut impl Write, value: &Value) -> io::Result<()> {
    writeln!(out, "{value:#}")
}

pub fn path_json(path: &PathRecord) -> Value {
    json!({
        "sgid": path.sgid.to_string(),
        "dgid": path.dgid.to_string(),
        "slid": path.slid.get(),
        "dlid": path.dlid.get(),
        "pkey": path.pkey.to_string(),
        "sl": path.sl(),
        "mtu_bytes": path.mtu_bytes(),
        "rate_gbps": path.rate_gbps(),
        "packet_lifetime_seconds": path.lifetime_seconds(),
        "traffic_class": path.traffic_class,
        "flow_label": path.flow_label(),
        "hop_limit": path.hop_limit(),
    })
}

pub fn path_text(path: &PathRecord) -> String {
    format!(
        "LID {} -> {}, SL {}, MTU {}, {} Gb/s, lifetime {}",
        path.slid.get(),
        path.dlid.get(),
        path.sl(),
        or_unknown(path.mtu_bytes()),
        or_unknown(path.rate_gbps()),
        time(Duration::from_secs_f64(path.lifetime_seconds())),
    )
}

pub fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or("?".to_owned(), |value| value.to_string())
}

pub fn time(span: Duration) -> String {
    match span.as_secs_f64() {
        seconds @ 1.0.. => format!("{seconds:.1} s"),
        seconds @ 1e-3.. => format!("{:.1} ms", seconds * 1e3),
        seconds => format!("{:.0} us", seconds * 1e6),
    }
}
