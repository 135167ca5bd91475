//! Version 1 of the Community ID (github.com/corelight/community-id-spec), by which tools match up a flow.

use base64::prelude::{BASE64_STANDARD, Engine};
use sha1::{Digest, Sha1};

use crate::model::Tuple;

/// ICMP types that answer each other.
const ICMP_PAIRS: &[[u8; 2]] = &[[8, 0], [13, 14], [15, 16], [10, 9], [17, 18]];
const ICMPV6_PAIRS: &[[u8; 2]] = &[[128, 129], [130, 131], [133, 134], [135, 136], [139, 140], [144, 145]];

pub(super) fn counterpart(kind: u8, ipv6: bool) -> Option<u8> {
    let pair = if ipv6 { ICMPV6_PAIRS } else { ICMP_PAIRS }.iter().find(|pair| pair.contains(&kind));
    pair.map(|[one, other]| one ^ other ^ kind)
}

/// The version, and a digest in Base64.
pub(super) type Id = [u8; 30];

/// `icmp` is the type and code.
pub(super) fn id(tuple: &Tuple, icmp: Option<(u8, u8)>, seed: u16) -> Id {
    let (mut ports, mut is_two_way) = ([tuple.src_port, tuple.dst_port], true);
    if let Some((kind, code)) = icmp {
        let other = counterpart(kind, tuple.ipv6);
        (ports, is_two_way) = ([kind, other.unwrap_or(code)].map(u16::from), other.is_some());
    }
    let mut ends = [(tuple.src, ports[0]), (tuple.dst, ports[1])];
    if is_two_way {
        ends.sort();
    }
    let mut hash = Sha1::new_with_prefix(seed.to_be_bytes());
    ends.iter().for_each(|(address, _)| hash.update(address.bytes(tuple.ipv6)));
    hash.update([tuple.protocol, 0]);
    if tuple.has_ports() || icmp.is_some() {
        ends.iter().for_each(|(_, port)| hash.update(port.to_be_bytes()));
    }
    let mut id = [0; _];
    id[..2].copy_from_slice(b"1:");
    BASE64_STANDARD.encode_slice(hash.finalize(), &mut id[2..]).expect("so long is a digest in Base64");
    id
}
