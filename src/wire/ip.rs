//! IPv4 headers, and IPv6 headers with their extensions.

use super::{Fragment, Headers, IPV4_LEN, IPV6_LEN, Malformed, be16, be32};
use crate::model::{Address, Tuple};

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
pub(super) const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION: u8 = 60;

/// Leaves `end` as the header states it, which may be past the frame.
#[inline(always)]
pub(super) fn decode(frame: &[u8], start: usize, ipv6: bool) -> Result<Headers, Malformed> {
    if ipv6 { decode_v6(frame, start) } else { decode_v4(frame, start) }
}

#[inline(always)]
fn decode_v4(frame: &[u8], start: usize) -> Result<Headers, Malformed> {
    let header = frame.get(start..start + IPV4_LEN).ok_or(Malformed::Ipv4)?;
    let header_len = usize::from(header[0] & 0x0f) * 4;
    let total_len = usize::from(be16(header, 2));
    if header[0] >> 4 != 4
        || header_len < IPV4_LEN
        || total_len < header_len
        || frame.len() < start + header_len
    {
        return Err(Malformed::Ipv4);
    }
    let position = be16(header, 6);
    Ok(Headers {
        tuple: Tuple {
            src: Address::from_slice(&header[12..16]),
            dst: Address::from_slice(&header[16..20]),
            protocol: header[9],
            ..Tuple::default()
        },
        vlans: [0; 2],
        network: start,
        transport: start + header_len,
        payload: start + header_len,
        end: start + total_len,
        fragment: (position & 0x3fff != 0).then(|| Fragment {
            id: be16(header, 4).into(),
            offset: position << 3,
            more: position & 0x2000 != 0,
            named_at: 0,
        }),
    })
}

#[inline(always)]
fn decode_v6(frame: &[u8], start: usize) -> Result<Headers, Malformed> {
    let header = frame.get(start..start + IPV6_LEN).ok_or(Malformed::Ipv6)?;
    if header[0] >> 4 != 6 {
        return Err(Malformed::Ipv6);
    }
    let end = start + IPV6_LEN + usize::from(be16(header, 4));
    let packet = &frame[..end.min(frame.len())];
    let (mut named_at, mut at) = (start + 6, start + IPV6_LEN);
    let mut fragment = None;
    while fragment.is_none() {
        let kind = packet[named_at];
        if !matches!(kind, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION) {
            break;
        }
        let extension = packet.get(at..at + 8).ok_or(Malformed::Ipv6Extension)?;
        let position = be16(extension, 2);
        // An atomic fragment is a whole packet (RFC 6946).
        if kind == FRAGMENT && position & 0xfff9 != 0 {
            fragment = Some(Fragment {
                id: be32(extension, 4),
                offset: position & 0xfff8,
                more: position & 1 != 0,
                named_at: named_at as u32,
            });
        }
        named_at = at;
        at += match kind {
            FRAGMENT => 8,
            AUTHENTICATION => (usize::from(extension[1]) + 2) * 4,
            _ => (usize::from(extension[1]) + 1) * 8,
        };
        if at > packet.len() {
            return Err(Malformed::Ipv6Extension);
        }
    }
    Ok(Headers {
        tuple: Tuple {
            src: Address::from_slice(&header[8..24]),
            dst: Address::from_slice(&header[24..40]),
            protocol: packet[named_at],
            ipv6: true,
            ..Tuple::default()
        },
        vlans: [0; 2],
        network: start,
        transport: at,
        payload: at,
        end,
        fragment,
    })
}

/// For a decoded IPv6 packet: where the headers that routers read end, and the byte that names the next one.
pub(super) fn per_hop_part(frame: &[u8], start: usize) -> (usize, usize) {
    let mut part = (start + 6, start + IPV6_LEN);
    let (mut named_at, mut at) = part;
    while let kind @ (HOP_BY_HOP | ROUTING | DESTINATION) = frame[named_at] {
        (named_at, at) = (at, at + (usize::from(frame[at + 1]) + 1) * 8);
        if kind != DESTINATION {
            part = (named_at, at);
        }
    }
    part
}

/// For a decoded IPv6 packet: where its routing header ends its way, unless it is addressed to that by now.
#[cold]
pub(super) fn final_destination(frame: &[u8], start: usize) -> Option<Address> {
    const SOURCE_ROUTE: u8 = 0;
    const HOME_ADDRESS: u8 = 2;
    const SEGMENTS: u8 = 4;
    let (mut named_at, mut at) = (start + 6, start + IPV6_LEN);
    while let kind @ (HOP_BY_HOP | ROUTING | DESTINATION) = frame[named_at] {
        let header = &frame[at..][..(usize::from(frame[at + 1]) + 1) * 8];
        let address = match (kind, header[2], header[3]) {
            (ROUTING, SOURCE_ROUTE, 1..) => header[8..].last_chunk(),
            (ROUTING, HOME_ADDRESS | SEGMENTS, 1..) => header[8..].first_chunk(),
            _ => None,
        };
        if let Some(&address) = address {
            return Some(Address(address));
        }
        (named_at, at) = (at, at + header.len());
    }
    None
}
