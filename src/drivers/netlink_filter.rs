//! A socket filter for rtnetlink, so that a change which cannot concern us wakes nobody.
//!
//! It lets a little too much through: it knows only the start of each address that we rely on.

use std::collections::BTreeSet;
use std::net::IpAddr;

use libc::{
    BPF_ABS, BPF_ADD, BPF_ALU, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_LDX,
    BPF_MEM, BPF_MISC, BPF_NEG, BPF_RET, BPF_RSH, BPF_ST, BPF_TAX, BPF_W, BPF_X, BPF_XOR, sock_filter,
};

/// With more than this, the filter no longer looks at addresses. A filter and its replacement must both fit
/// `optmem_max`, which is 20 kB on older kernels.
pub const MOST_STEMS: usize = 64;
const KEEP: u32 = u32::MAX;
const DROP: u32 = 0;
const TYPE_AT: u32 = 4;
/// In each message's fixed part, which follows the netlink header.
const FAMILY_AT: u32 = 16;
const PREFIX_LENGTH_AT: u32 = 17;
const LINK_TYPE_AT: u32 = 18;
/// `NDA_DST`, `IFA_ADDRESS` and `RTA_DST` alike.
const ADDRESS: u32 = 1;
/// The filter's scratch words.
const LENGTH: u32 = 0;
const START: u32 = 1;

/// How many bits of an address are its stem.
pub const IPV4_STEM: u8 = 16;
pub const IPV6_STEM: u8 = 32;

pub fn stem(ip: IpAddr) -> u32 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits() & !(u32::MAX >> IPV4_STEM),
        IpAddr::V6(ip) => (ip.to_bits() >> (128 - IPV6_STEM)) as u32,
    }
}

type Code = Vec<sock_filter>;

fn step(code: u32, k: u32) -> Code {
    vec![sock_filter { code: code as u16, jt: 0, jf: 0, k }]
}

/// Runs `then` if the accumulator passes the test, and `otherwise` if not.
fn choose(test: u32, k: u32, then: Code, otherwise: Code) -> Code {
    let skip = step(BPF_JMP, otherwise.len() as u32);
    [
        vec![sock_filter { code: (BPF_JMP | test | BPF_K) as u16, jt: 0, jf: then.len() as u8 + 1, k }],
        then,
        skip,
        otherwise,
    ]
    .concat()
}

fn when(k: u32, then: Code) -> Code {
    choose(BPF_JEQ, k, then, Code::new())
}

/// The filter reads in network order, and netlink writes in the host's.
fn half(value: u16) -> u32 {
    value.to_be().into()
}

/// Leaves an attribute's offset in the accumulator, or zero. The accumulator says where they begin.
fn find(attribute: u32) -> Code {
    [
        step(BPF_LDX | BPF_IMM, attribute),
        step(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_NLATTR) as u32),
    ]
    .concat()
}

pub fn program(stems: &BTreeSet<u32>) -> Code {
    let (keep, drop) = (|| step(BPF_RET | BPF_K, KEEP), || step(BPF_RET | BPF_K, DROP));
    let (load, number) = (|size, at| step(BPF_LD | size | BPF_ABS, at), |k| step(BPF_LD | BPF_IMM, k));
    let (to_x, store, recall) =
        (|| step(BPF_MISC | BPF_TAX, 0), |at| step(BPF_ST, at), |at| step(BPF_LD | BPF_MEM, at));
    let either = |kinds: [u16; 2], then: Code| {
        kinds.map(|kind| [load(BPF_H, TYPE_AT), when(half(kind), then.clone())].concat()).concat()
    };

    let link = [load(BPF_H, LINK_TYPE_AT), when(half(libc::ARPHRD_INFINIBAND), keep()), drop()].concat();
    let prefix =
        |fixed: u32| [load(BPF_B, PREFIX_LENGTH_AT), store(LENGTH), number(FAMILY_AT + fixed), store(START)].concat();
    // An IPoIB address has 20 bytes, and a deleted entry none.
    let is_ipoib =
        [to_x(), step(BPF_LD | BPF_H | BPF_IND, 0), choose(BPF_JEQ, half(4 + 20), Code::new(), drop())].concat();
    let neighbour = [
        number(FAMILY_AT + 12),
        store(START),
        find(libc::NDA_LLADDR.into()),
        choose(BPF_JEQ, 0, Code::new(), is_ipoib),
        number(128),
        store(LENGTH),
    ];
    let cap = |bits| [recall(LENGTH), choose(BPF_JGE, bits, number(bits), Code::new())].concat();
    let matches = |&stem: &u32| {
        [recall(START), step(BPF_ALU | BPF_XOR | BPF_K, stem), step(BPF_ALU | BPF_RSH | BPF_X, 0), when(0, keep())]
            .concat()
    };
    [
        [number(0), store(LENGTH), store(START)].concat(),
        either([libc::RTM_NEWLINK, libc::RTM_DELLINK], link),
        either([libc::RTM_NEWADDR, libc::RTM_DELADDR], prefix(8)),
        either([libc::RTM_NEWROUTE, libc::RTM_DELROUTE], prefix(12)),
        either([libc::RTM_NEWNEIGH, libc::RTM_DELNEIGH], neighbour.concat()),
        either([libc::RTM_GETNEIGH; 2], drop()),
        // Rules and default routes may concern any address.
        [recall(LENGTH), when(0, keep())].concat(),
        [load(BPF_B, FAMILY_AT), choose(BPF_JEQ, libc::AF_INET as u32, cap(IPV4_STEM.into()), cap(IPV6_STEM.into()))]
            .concat(),
        [step(BPF_ALU | BPF_NEG, 0), step(BPF_ALU | BPF_ADD | BPF_K, 32), store(LENGTH)].concat(),
        [recall(START), find(ADDRESS), when(0, drop()), to_x(), step(BPF_LD | BPF_W | BPF_IND, 4), store(START)]
            .concat(),
        step(BPF_LDX | BPF_MEM, LENGTH),
        if stems.len() > MOST_STEMS { keep() } else { stems.iter().flat_map(matches).collect() },
        drop(),
    ]
    .concat()
}

/// The kernel runs the filter here, on a pair of local sockets.
#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixDatagram;

    use libc::{
        RTM_DELNEIGH, RTM_DELROUTE, RTM_GETNEIGH, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWNEIGH, RTM_NEWROUTE, RTM_NEWRULE,
    };

    use super::*;
    use crate::nldev::message;
    use crate::sys::descriptor::attach_filter;

    fn passes_with(stems: &BTreeSet<u32>, message: &[u8]) -> bool {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        attach_filter(receiver.as_fd(), &program(stems)).unwrap();
        receiver.set_nonblocking(true).unwrap();
        sender.send(message).unwrap();
        receiver.recv(&mut [0; 256]).is_ok()
    }

    fn passes(message: &[u8]) -> bool {
        passes_with(&["198.18.0.5", "fd00:1::5"].map(|ip| stem(ip.parse().unwrap())).into(), message)
    }

    /// A message about a prefix, whose fixed part begins with the family and the prefix's length.
    fn about(kind: u16, prefix: &str, more: &[(u16, &[u8])]) -> Vec<u8> {
        let (ip, length) = prefix.split_once('/').unwrap();
        let (family, address) = match ip.parse().unwrap() {
            IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
            IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
        };
        let mut fixed = vec![0; if kind == RTM_NEWADDR { 8 } else { 12 }];
        (fixed[0], fixed[1]) = (family as u8, length.parse().unwrap());
        message(kind, 0, 0, &fixed, &[&[(ADDRESS as u16, &address[..])], more].concat())
    }

    #[test]
    fn an_address_or_route_passes_only_if_it_may_cover_one_of_ours() {
        for kind in [RTM_NEWADDR, RTM_NEWROUTE, RTM_DELROUTE] {
            for ours in ["198.18.0.5/32", "198.18.7.0/24", "198.0.0.0/8", "0.0.0.0/0", "fd00:1::/64", "fc00::/7"] {
                assert!(passes(&about(kind, ours, &[])), "{ours}");
            }
            for other in ["198.19.0.5/32", "10.0.0.0/8", "fd00:2::/64", "2001::/16"] {
                assert!(!passes(&about(kind, other, &[])), "{other}");
            }
        }
    }

    #[test]
    fn a_neighbour_passes_only_if_it_is_ipoibs_or_has_no_address() {
        let neighbour = |kind, ip, address: &[u8]| passes(&about(kind, ip, &[(libc::NDA_LLADDR, address)]));
        assert!(neighbour(RTM_NEWNEIGH, "198.18.0.5/0", &[1; 20]) && passes(&about(RTM_DELNEIGH, "198.18.0.5/0", &[])));
        assert!(!neighbour(RTM_NEWNEIGH, "198.18.0.5/0", &[1; 6]) && !neighbour(RTM_NEWNEIGH, "10.0.0.5/0", &[1; 20]));
        assert!(!passes(&about(RTM_GETNEIGH, "198.18.0.5/0", &[])));
    }

    #[test]
    fn only_ipoib_links_pass_and_every_rule_does() {
        let link = |kind: u16| {
            passes(&message(RTM_NEWLINK, 0, 0, &[&[0, 0], &kind.to_ne_bytes()[..], &[0; 12]].concat(), &[]))
        };
        assert!(link(libc::ARPHRD_INFINIBAND) && !link(libc::ARPHRD_ETHER));
        assert!(passes(&about(RTM_NEWRULE, "10.0.0.0/8", &[])));
    }

    #[test]
    fn every_address_passes_once_there_are_too_many_to_list() {
        let passes = |count| passes_with(&(0..count as u32).collect(), &about(RTM_NEWADDR, "10.0.0.1/32", &[]));
        assert_eq!([passes(MOST_STEMS), passes(MOST_STEMS + 1)], [false, true]);
    }
}
