//! Every parser of outside input behind one function, which also suits a fuzzer.

use std::path::Path;

use engine::addresses::NetworkChange;
use engine::sa_client::{MadAddress, Packet, SaClient};
use rdmaresolve_drivers::hosts_file::Hosts;
use rdmaresolve_drivers::kernel_queries::KernelQuery;
use rdmaresolve_drivers::service_socket::ServiceRequest;
use rdmaresolve_drivers::settings::Settings;
use rdmaresolve_drivers::{nldev, rtnetlink};
use wire::Moment;
use wire::acm;
use wire::mad::{SaReply, SaRequest};
use wire::{Gid, PKey, SockAddr};

/// Returns how many parsers made sense of the bytes.
pub fn feed_all(bytes: &[u8]) -> usize {
    let (reply, text) = (SaReply(bytes.to_vec()), String::from_utf8_lossy(bytes));
    assert!(reply.paths().count() <= bytes.len() / 8);
    let _ = (reply.qos_is_on(), reply.top_lid(), reply.far_end_of_link(), reply.redirect(), acm::is_complete(bytes));

    let mut client = SaClient::new(MadAddress::default(), vec![PKey::DEFAULT], fastrand::Rng::with_seed(1));
    client.submit(SaRequest::ClassPortInfo, None);
    let (sent, _) = client.next_to_send(Moment::PAST).unwrap();
    let mut mad = bytes.to_vec();
    if let Some(transaction) = mad.get_mut(12..16) {
        transaction.copy_from_slice(&sent.mad[12..16]);
    }
    client.receive(Packet { address: sent.address, mad, timed_out: false }, Moment::PAST);

    let mut settings = Settings::default();
    settings.apply_text(Path::new("f"), &text);
    let understood = [
        reply.path().map(|path| (path.mtu_bytes(), path.rate_gbps(), path.lifetime_seconds())).is_some(),
        reply.notice().is_some(),
        KernelQuery::parse(bytes).is_some_and(|query| query.wanted.is_some()),
        matches!(rtnetlink::parse(bytes), Some(NetworkChange::Neighbour(..) | NetworkChange::Prefix(..))),
        !nldev::parse(bytes).is_empty(),
        acm::parse_resolved(bytes).is_some(),
        acm::parse_endpoint(bytes).is_some(),
        ServiceRequest::parse(bytes).is_some(),
        SockAddr::read(bytes).map(|address| address.to_string()).is_some(),
        Hosts::parse(Path::new("f"), &text).0.count() > 0,
        settings != Settings::default(),
    ];
    understood.into_iter().filter(|&yes| yes).count()
}

fn netlink(kind: u16, header: &[u8], attributes: &[(u16, &[u8])]) -> Vec<u8> {
    nldev::message(kind, 1, 0, header, attributes)
}

/// One well-formed input of each kind.
pub fn samples() -> Vec<Vec<u8>> {
    let with = |mut bytes: Vec<u8>, edits: &[(usize, u8)]| {
        edits.iter().for_each(|&(at, value)| bytes[at] = value);
        bytes
    };
    let table = SaRequest::AllPaths(Gid::ZERO, Some(PKey::DEFAULT)).encode(1);
    let path_query =
        [(0x2003, &[1; 8][..]), (0x2004, &[2; 16]), (0x2005, &[3; 16]), (0x2007, &[0xff; 2]), (0x2008, &[0; 2])];
    vec![
        with(table.clone(), &[(3, 0x92), (45, 8)]),
        with(table, &[(3, 0x06), (17, 2), (56, 0x83), (61, 65)]),
        netlink(4096, &with(vec![0; 68], &[(0, b'a'), (64, 1)]), &path_query),
        netlink(28, &with(vec![0; 12], &[(0, 2)]), &[(1, &[192, 0, 2, 1]), (2, &[7; 20]), (3, &[0; 16])]),
        netlink(24, &with(vec![0; 12], &[(0, 2), (1, 24)]), &[(1, &[192, 0, 2, 0])]),
        netlink(5121, &[], &[(2, b"opa0\0"), (67, b"opa\0")]),
        with(acm::resolve_address(None, [192, 0, 2, 1].into()), &[(20, 0x10), (24 + 54, 0x85)]),
        with([acm::first_endpoint(), vec![0; 144]].concat(), &[(96, b'n')]),
        b"node1 fe80::1\n192.0.2.1 fe80::1 # note\n".to_vec(),
        b"ttl 1min 30s\nroute_wait=5\nlog /x\nqos off\n".to_vec(),
    ]
}
