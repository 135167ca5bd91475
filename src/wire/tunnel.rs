//! Finds the IP packet inside a tunnel or a shim header. Offsets stay those of the outer frame.

use super::ether_type::{IPV4, IPV6, QINQ, QINQ_OLD, VLAN};
use super::{Headers, Malformed, be16};
use crate::model::protocol::UDP;

pub const IP_IN_IP: u8 = 4;
pub const IPV6_IN_IP: u8 = 41;
pub const GRE: u8 = 47;
const MPLS_IN_IP: u8 = 137;

const TEREDO_PORT: u16 = 3544;
const VXLAN_PORT: u16 = 4789;
const GENEVE_PORT: u16 = 6081;

const ERSPAN_3: u16 = 0x22eb;
pub const BRIDGED: u16 = 0x6558;
pub const PPP: u16 = 0x880b;
pub const MPLS: u16 = 0x8847;
pub const MPLS_MULTICAST: u16 = 0x8848;
pub const PPPOE_SESSION: u16 = 0x8864;
pub const ERSPAN: u16 = 0x88be;
pub const BACKBONE: u16 = 0x88e7;
pub const FABRIC_PATH: u16 = 0x8903;
pub const VN_TAG: u16 = 0x8926;
pub const E_TAG: u16 = 0x893f;
pub const SERVICE_HEADER: u16 = 0x894f;

/// An EtherType, and where its payload starts.
type Layer = (u16, usize);

/// Whether packets with this tuple are looked inside.
#[inline]
pub fn may_carry(tuple: &crate::model::Tuple) -> bool {
    let is_tunnel = |port| matches!(port, TEREDO_PORT | VXLAN_PORT | GENEVE_PORT);
    match tuple.protocol {
        UDP => is_tunnel(tuple.src_port) || is_tunnel(tuple.dst_port),
        protocol => matches!(protocol, GRE | IP_IN_IP | IPV6_IN_IP | MPLS_IN_IP),
    }
}

/// The packet that this one carries, or `None` if it is no tunnel or carries no IP. The result may be
/// a tunnel or a fragment in turn, and keeps the outer VLANs unless it has tags of its own.
#[inline]
pub fn inner(frame: &[u8], outer: &Headers) -> Option<Result<Headers, Malformed>> {
    let (frame, at) = (&frame[..outer.end], outer.payload);
    let layer = match outer.tuple.protocol {
        _ if outer.fragment.is_some() => return None,
        UDP => over_udp(frame, outer)?,
        GRE => gre(frame, at)?,
        IP_IN_IP => (IPV4, at),
        IPV6_IN_IP => (IPV6, at),
        MPLS_IN_IP => (MPLS, at),
        _ => return None,
    };
    // Any datagram may use a tunnel's port by chance.
    unwrap(frame, layer.0, layer.1, outer.vlans).filter(|inner| inner.is_ok() || outer.tuple.protocol != UDP)
}

/// The IP packet behind MPLS, PPPoE or another shim. Takes the fields of `DecodeError::NotIp`.
pub fn unwrap(
    frame: &[u8],
    mut kind: u16,
    mut at: usize,
    mut vlans: [u16; 2],
) -> Option<Result<Headers, Malformed>> {
    let mut tags = 0;
    // Every turn moves on, so the frame's length bounds the work.
    while kind != IPV4 && kind != IPV6 {
        (kind, at) = match kind {
            VLAN | QINQ | QINQ_OLD => {
                let id = word(frame, at)? & 0x0fff;
                match tags {
                    0 => vlans = [id, 0],
                    1 => vlans[1] = id,
                    _ => {}
                }
                tags += 1;
                typed(frame, at + 2)?
            }
            BRIDGED => typed(frame, at + 12)?,
            VN_TAG => typed(frame, at + 4)?,
            E_TAG => typed(frame, at + 6)?,
            BACKBONE => (BRIDGED, at + 4),
            FABRIC_PATH => (BRIDGED, at + 2),
            ERSPAN => (BRIDGED, at + 8),
            ERSPAN_3 => (BRIDGED, at + if word(frame, at + 10)? & 1 == 0 { 12 } else { 20 }),
            PPPOE_SESSION => ppp(frame, at + 6)?,
            PPP => ppp(frame, at)?,
            MPLS | MPLS_MULTICAST => mpls(frame, at)?,
            SERVICE_HEADER => service_header(frame, at)?,
            _ => return None,
        };
    }
    Some(Headers::decode_ip(frame, at, kind == IPV6).map(|headers| Headers { vlans, ..headers }))
}

/// The EtherType of the IP packet that starts with this byte.
pub fn ip_ether_type(first: u8) -> Option<u16> {
    match first >> 4 {
        4 => Some(IPV4),
        6 => Some(IPV6),
        _ => None,
    }
}

/// The EtherType and start of what a PPP header carries.
pub fn ppp(frame: &[u8], at: usize) -> Option<Layer> {
    let at = if word(frame, at)? == 0xff03 { at + 2 } else { at };
    let compressed = frame.get(at)? & 1 == 1;
    let (protocol, start) = if compressed { (frame[at].into(), at + 1) } else { typed(frame, at)? };
    match protocol {
        0x21 => Some((IPV4, start)),
        0x57 => Some((IPV6, start)),
        0x281 | 0x283 => Some((MPLS, start)),
        _ => None,
    }
}

fn word(frame: &[u8], at: usize) -> Option<u16> {
    frame.get(at..at + 2).map(|bytes| be16(bytes, 0))
}

fn typed(frame: &[u8], at: usize) -> Option<Layer> {
    Some((word(frame, at)?, at + 2))
}

#[inline]
fn over_udp(frame: &[u8], outer: &Headers) -> Option<Layer> {
    let at = outer.payload;
    match (outer.tuple.src_port, outer.tuple.dst_port) {
        (_, VXLAN_PORT) => (frame.get(at)? & 0x08 != 0).then_some((BRIDGED, at + 8)),
        (_, GENEVE_PORT) => {
            let first = frame.get(at).filter(|&first| first >> 6 == 0)?;
            Some((word(frame, at + 2)?, at + 8 + usize::from(first & 0x3f) * 4))
        }
        (_, TEREDO_PORT) | (TEREDO_PORT, _) => teredo(frame, at),
        _ => None,
    }
}

/// Skips the authentication and origin indicators of RFC 4380.
fn teredo(frame: &[u8], mut at: usize) -> Option<Layer> {
    if word(frame, at)? == 1 {
        let [identifier, value] = word(frame, at + 2)?.to_be_bytes();
        at += 13 + usize::from(identifier) + usize::from(value);
    }
    Some((IPV6, if word(frame, at)? == 0 { at + 8 } else { at }))
}

fn gre(frame: &[u8], start: usize) -> Option<Layer> {
    let (flags, kind) = (word(frame, start)?, word(frame, start + 2)?);
    let (checksum_or_routing, routing, key, sequence, acknowledgement) =
        (0xc000, 0x4000, 0x2000, 0x1000, 0x0080);
    let enhanced = flags & 7 == 1;
    let fields = [checksum_or_routing, key, sequence, if enhanced { acknowledgement } else { 0 }];
    let mut at = start + 4 + 4 * fields.iter().filter(|&field| flags & field != 0).count();
    if flags & routing != 0 {
        at = after_source_routes(frame, at)?;
    }
    // The first ERSPAN has no header of its own, and no sequence number.
    Some((if kind == ERSPAN && flags & sequence == 0 { BRIDGED } else { kind }, at))
}

/// Where the list of GRE source route entries that starts at `at` ends.
pub fn after_source_routes(frame: &[u8], mut at: usize) -> Option<usize> {
    loop {
        let len = usize::from(*frame.get(at + 3)?);
        at += 4 + len;
        if len == 0 {
            return Some(at);
        }
    }
}

fn mpls(frame: &[u8], mut at: usize) -> Option<Layer> {
    while frame.get(at + 2)? & 1 == 0 {
        at += 4;
    }
    let (first, inner) = (*frame.get(at + 4)?, &frame[at + 4..]);
    let is_summed = |header: &[u8]| super::checksum::sum(header) == 0xffff || word(header, 10) == Some(0);
    // A pseudowire's control word starts with zero. Without one, its first address may look like a version of IP.
    Some(match first >> 4 {
        0 => (BRIDGED, at + 8),
        4 if inner.get(..usize::from(first & 0xf) * 4).is_some_and(is_summed) => (IPV4, at + 4),
        6 if usize::from(word(inner, 4)?) + super::IPV6_LEN <= inner.len() => (IPV6, at + 4),
        _ => (BRIDGED, at + 4),
    })
}

fn service_header(frame: &[u8], at: usize) -> Option<Layer> {
    let len = usize::from(word(frame, at)? & 0x3f).max(2) * 4;
    let kind = match frame.get(at + 3)? {
        1 => IPV4,
        2 => IPV6,
        3 => BRIDGED,
        5 => MPLS,
        _ => return None,
    };
    Some((kind, at + len))
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    fn packet(ipv6: bool) -> Vec<u8> {
        let builder = match ipv6 {
            true => PacketBuilder::ipv6([1; 16], [2; 16], 9),
            false => PacketBuilder::ipv4([1; 4], [2; 4], 9),
        };
        let mut bytes = Vec::new();
        builder.udp(7, 8).write(&mut bytes, b"inside").unwrap();
        bytes
    }

    /// Each is an outer IP protocol, its headers before the inner packet, and whether that is IPv6.
    fn tunnels() -> Vec<(u8, Vec<u8>, bool)> {
        let ethernet = [&[0; 12][..], &[8, 0]].concat();
        let udp = |port: u16| [&[0, 9][..], &port.to_be_bytes(), &[0, 8, 0, 0]].concat();
        vec![
            (IP_IN_IP, vec![], false),
            (IPV6_IN_IP, vec![], true),
            (GRE, vec![0xa0, 0, 0x86, 0xdd, 0, 0, 0, 0, 1, 2, 3, 4], true),
            (GRE, [&[0x30, 0x81, 0x88, 0x0b][..], &[0; 12], &[0xff, 3, 0, 0x21]].concat(), false),
            (GRE, [&[0, 0, 0x88, 0xbe][..], &ethernet].concat(), false),
            (GRE, [&[0x10, 0, 0x88, 0xbe][..], &[0; 12], &ethernet].concat(), false),
            (GRE, [&[0x10, 0, 0x22, 0xeb][..], &[0; 16], &ethernet].concat(), false),
            (GRE, vec![0, 0, 0x88, 0x47, 0, 1, 0, 9, 0, 1, 1, 9], true),
            (GRE, vec![0, 0, 0x88, 0x64, 0x11, 0, 0, 1, 0, 0, 0, 0x21], false),
            (UDP, [&udp(VXLAN_PORT)[..], &[8, 0, 0, 0, 0, 0, 1, 0], &ethernet].concat(), false),
            (UDP, [&udp(GENEVE_PORT)[..], &[1, 0, 0x65, 0x58], &[0; 8], &ethernet].concat(), false),
            (UDP, [&udp(TEREDO_PORT)[..], &[0; 8]].concat(), true),
        ]
    }

    fn look_inside(protocol: u8, carried: &[u8]) -> Option<Vec<u8>> {
        let mut frame = packet(false)[..20].to_vec();
        frame[9] = protocol;
        frame[3] = 20 + carried.len() as u8;
        frame.extend(carried);
        let outer = Headers::decode_ip(&frame, 0, false).ok()?;
        Some(inner(&frame, &outer)?.ok()?.payload(&frame).to_vec())
    }

    #[test]
    fn finds_the_inner_packet_and_refuses_every_truncation() {
        for (protocol, headers, ipv6) in tunnels() {
            let carried = [headers, packet(ipv6)].concat();
            assert_eq!(look_inside(protocol, &carried).unwrap(), b"inside", "{carried:x?}");
            assert!((0..carried.len()).all(|len| look_inside(protocol, &carried[..len]).is_none()));
        }
    }
}
