//! For tests: has the C compiler compare our hand-copied structures with the installed headers.

use std::io::Write;
use std::process::{Command, Stdio};

/// The facts that make a Rust structure the `whole` of a C one, or its `start`.
#[macro_export]
macro_rules! layout {
    ($theirs:literal, $ours:ty, $extent:ident, $($($field:ident).+ = $member:literal),*) => {
        [
            format!("sizeof({}) {} {}", $theirs, if stringify!($extent) == "whole" { "==" } else { ">=" }, size_of::<$ours>()),
            $(format!("offsetof({}, {}) == {}", $theirs, $member, ::std::mem::offset_of!($ours, $($field).+)),)*
        ]
    };
}

/// Those of rdma-core's structures that this crate and `wire` copy.
pub fn of_drivers() -> Vec<String> {
    let path = layout!(
        "struct ibv_path_record",
        wire::PathRecord,
        whole,
        service = "service_id",
        dgid = "dgid",
        sgid = "sgid",
        dlid = "dlid",
        slid = "slid",
        flow_label_hop_limit = "flowlabel_hoplimit",
        traffic_class = "tclass",
        reversible_paths = "reversible_numpath",
        pkey = "pkey",
        qos_class_sl = "qosclass_sl",
        mtu = "mtu",
        rate = "rate",
        lifetime = "packetlifetime",
        preference = "preference"
    );
    let data =
        layout!("struct ibv_path_data", wire::PathData, whole, flags = "flags", reserved = "reserved", record = "path");
    let address = [format!("sizeof(struct sockaddr_ib) == {}", size_of::<wire::SockAddr>())];
    [&path[..], &data, &address, &crate::verbs::layout(), &crate::umad::layout(), &crate::librdmacm::layout()].concat()
}

/// The kernel's, whose headers cannot be included beside those.
pub fn of_kernel() -> Vec<String> {
    [crate::ucma::layout(), crate::verbs::kernel_layout()].concat()
}

/// Panics unless each fact, a C expression, holds.
pub fn check(headers: &[&str], facts: &[String]) {
    let includes = ["stddef.h", "sys/socket.h"].iter().chain(headers).map(|header| format!("#include <{header}>\n"));
    let source: String =
        includes.chain(facts.iter().map(|fact| format!("_Static_assert({fact}, {fact:?});\n"))).collect();
    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().expect("a C compiler");
    compiler.stdin.take().expect("a pipe").write_all(source.as_bytes()).expect("the compiler to read");
    assert!(compiler.wait().is_ok_and(|status| status.success()), "a structure differs from its header");
}
