//! ICMP and ICMPv6 message types.

use super::be16;

/// Type, code, checksum and the four bytes that every message has.
pub const LEN: usize = 8;

pub fn is_error(kind: u8, ipv6: bool) -> bool {
    if ipv6 { (1..=4).contains(&kind) } else { matches!(kind, 3 | 4 | 5 | 11 | 12) }
}

/// For a query or its answer: the request's type, and whether this is the request.
pub fn query(kind: u8, ipv6: bool) -> Option<(u8, bool)> {
    match (ipv6, kind) {
        (false, 8 | 13 | 15 | 17) | (true, 128) => Some((kind, true)),
        (false, 0) => Some((8, false)),
        (false, 14 | 16 | 18) | (true, 129) => Some((kind - 1, false)),
        _ => None,
    }
}

/// The ports that stand for a message in its tuple.
pub(super) fn ports(message: &[u8], ipv6: bool) -> (u16, u16) {
    let identifier = be16(message, 4);
    match query(message[0], ipv6) {
        Some((request, true)) => (identifier, request.into()),
        Some((request, false)) => (request.into(), identifier),
        None => (0, 0),
    }
}
