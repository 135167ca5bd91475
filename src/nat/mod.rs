//! Source translation.

use std::net::IpAddr;

use crate::flow::TupleHasher;
use crate::model::{Tuple, protocol};
use crate::route::Routing;

const FIRST_PORT: u16 = 1024;
/// How many ports a new flow tries before it is refused.
const ATTEMPTS: usize = 512;

/// Whether masquerade applies to this source. `must_masquerade` in bpf/tc.h is its twin.
///
/// A global IPv6 address is meant to be routed, so only unique local ones are translated.
pub fn covers(source: IpAddr, routing: &Routing) -> bool {
    let private = match source {
        IpAddr::V4(ip) => !ip.is_unspecified(),
        IpAddr::V6(ip) => ip.is_unique_local(),
    };
    private && !routing.is_local(source)
}

/// The outside ports to try, in order. They depend on the inside end alone, so one socket keeps one port for
/// all its peers where it can, and on a secret, so nobody outside can guess them.
pub fn ports(
    hasher: &TupleHasher,
    tuple: &Tuple,
    is_busy: impl Fn(u16) -> bool,
) -> impl Iterator<Item = u16> {
    let has_port = tuple.is_icmp() || matches!(tuple.protocol, protocol::TCP | protocol::UDP);
    let secret = hasher.end(tuple.src, tuple.src_port);
    let (start, stride) = ((secret >> 48) as u16, (secret >> 32) as u16 | 1);
    let shuffled = (0..=u16::MAX)
        .map(move |step| start.wrapping_add(step.wrapping_mul(stride)))
        .filter(move |&port| port >= FIRST_PORT && !is_busy(port))
        .take(if has_port { ATTEMPTS } else { 0 });
    shuffled.chain((!has_port).then_some(tuple.src_port))
}
