//! What is wrong with the headers that carry IP: Ethernet, tags, PPP, MPLS and GRE.

use super::{Events, survey_ip};
use crate::wire::ether_type::{IPV4, IPV6, QINQ, QINQ_OLD, VLAN};
use crate::wire::tunnel::{
    BACKBONE, BRIDGED, E_TAG, ERSPAN, FABRIC_PATH, MPLS, MPLS_MULTICAST, PPP, PPPOE_SESSION, SERVICE_HEADER,
    VN_TAG, after_source_routes,
};
use crate::wire::{IPV4_LEN, IPV6_LEN, be16, be32};

const ARP: u16 = 0x0806;
const PPPOE_DISCOVERY: u16 = 0x8863;
/// As many as Suricata follows.
const MAX_VLANS: usize = 3;

/// Returns where the IP header starts and whether it is IPv6, if there is one.
pub fn survey_frame(frame: &[u8], events: &mut Events) -> Option<(usize, bool)> {
    let (mut kind, mut rest, mut vlans) = (BRIDGED, frame, 0);
    let mut previous = ("ethernet", "unknown_ethertype");
    while kind != IPV4 && kind != IPV6 {
        let (layer, too_small, len) = match kind {
            BRIDGED => ("ethernet", "pkt_too_small", 14),
            VLAN | QINQ | QINQ_OLD => ("vlan", "header_too_small", 4),
            VN_TAG => ("vntag", "header_too_small", 6),
            E_TAG => ("etag", "header_too_small", 8),
            BACKBONE => ("ieee8021ah", "header_too_small", 18),
            FABRIC_PATH => ("dce", "pkt_too_small", 16),
            PPPOE_SESSION | PPPOE_DISCOVERY | MPLS | MPLS_MULTICAST => {
                (kind, rest) =
                    if kind >> 4 == MPLS >> 4 { mpls(rest, events)? } else { pppoe(kind, rest, events)? };
                continue;
            }
            ARP | SERVICE_HEADER => return None,
            _ => {
                events.raise(previous.0, previous.1);
                return None;
            }
        };
        vlans += usize::from(layer == "vlan");
        if events.raise_if(rest.len() < len, layer, too_small)
            || events.raise_if(vlans > MAX_VLANS, "vlan", "too_many_layers")
        {
            return None;
        }
        previous =
            if matches!(layer, "vlan" | "vntag" | "etag") { (layer, "unknown_type") } else { previous };
        (kind, rest) = (be16(rest, len - 2), &rest[len..]);
    }
    survey_ip(rest, kind == IPV6, events);
    Some((frame.len() - rest.len(), kind == IPV6))
}

fn pppoe<'a>(kind: u16, header: &'a [u8], events: &mut Events) -> Option<(u16, &'a [u8])> {
    if events.raise_if(header.len() < 6 + usize::from(kind == PPPOE_SESSION), "pppoe", "pkt_too_small") {
        return None;
    }
    if kind == PPPOE_SESSION {
        return ppp(&header[6..], events);
    }
    events.raise_if(!matches!(header[1], 0x07 | 0x09 | 0x19 | 0x65 | 0xa7), "pppoe", "wrong_code");
    events.raise_if(usize::from(be16(header, 4)) > header.len() - 6, "pppoe", "malformed_tags");
    None
}

fn ppp<'a>(header: &'a [u8], events: &mut Events) -> Option<(u16, &'a [u8])> {
    let (protocol, rest) = match *header.trim_prefix(b"\xff\x03") {
        [short, ref rest @ ..] if short & 1 == 1 => (short.into(), rest),
        [high, low, ref rest @ ..] => (u16::from_be_bytes([high, low]), rest),
        _ => (0, header),
    };
    let (kind, least, too_small) = match protocol {
        0 => (0, usize::MAX, "pkt_too_small"),
        0x21 => (IPV4, IPV4_LEN, "ip4_pkt_too_small"),
        0x2f => (IPV4, IPV4_LEN, "vju_pkt_too_small"),
        0x57 => (IPV6, IPV6_LEN, "ip6_pkt_too_small"),
        // Control and authentication.
        0x8021 | 0x8057 | 0x80fd | 0xc021 | 0xc023 | 0xc029 | 0xc223 | 0xfd => return None,
        0x23..=0x35 | 0x201..=0x283 | 0x8023..=0x8035 | 0x8281 | 0xc025 => (0, usize::MAX, "unsup_proto"),
        _ => (0, usize::MAX, "wrong_type"),
    };
    (!events.raise_if(rest.len() < least, "ppp", too_small)).then_some((kind, rest))
}

fn mpls<'a>(mut rest: &'a [u8], events: &mut Events) -> Option<(u16, &'a [u8])> {
    let label = loop {
        if events.raise_if(rest.len() < 4, "mpls", "header_too_small") {
            return None;
        }
        let entry = be32(rest, 0);
        rest = &rest[4..];
        if entry & 0x100 != 0 {
            break entry >> 12;
        }
    };
    let problem = match (label, rest.first().map(|first| first >> 4)) {
        (1, _) => "bad_label_router_alert",
        (3, _) => "bad_label_implicit_null",
        (4..=15, _) => "bad_label_reserved",
        (0, _) | (16.., Some(4)) => return Some((IPV4, rest)),
        (2, _) | (_, Some(6)) => return Some((IPV6, rest)),
        (_, Some(0)) if rest.len() >= 4 => return Some((BRIDGED, &rest[4..])),
        (_, None | Some(0)) => "pkt_too_small",
        _ => "unknown_payload_type",
    };
    events.raise("mpls", problem);
    None
}

pub(super) fn survey_gre(header: &[u8], events: &mut Events) {
    if events.raise_if(header.len() < 4, "gre", "pkt_too_small") {
        return;
    }
    let (flags, kind) = (be16(header, 0), be16(header, 2));
    let optional = [0xc000, 0x2000, 0x1000, (flags & 1) << 7];
    let len = 4 + 4 * optional.iter().filter(|&field| flags & field != 0).count();
    if flags & 0x4000 != 0 && flags & 7 < 2 && header.len() >= len {
        let name = ["version0_malformed_sre_hdr", "version1_malformed_sre_hdr"][usize::from(flags & 1)];
        events.raise_if(after_source_routes(header, len).is_none(), "gre", name);
    }
    let problems: &[(bool, &str)] = match flags & 7 {
        0 => &[
            (flags & 0x0700 != 0, "version0_recur"),
            (flags & 0x00f8 != 0, "version0_flags"),
            (header.len() < len, "version0_hdr_too_big"),
        ],
        1 => &[
            (flags & 0x8000 != 0, "version1_chksum"),
            (flags & 0x4000 != 0, "version1_route"),
            (flags & 0x0800 != 0, "version1_ssr"),
            (flags & 0x0700 != 0, "version1_recur"),
            (flags & 0x0078 != 0, "version1_flags"),
            (kind != PPP, "version1_wrong_protocol"),
            (flags & 0x2000 == 0, "version1_no_key"),
            (header.len() < len, "version1_hdr_too_big"),
        ],
        _ => &[(true, "wrong_version")],
    };
    if problems.iter().any(|&(found, name)| events.raise_if(found, "gre", name)) {
        return;
    }
    let carried = &header[len..];
    if kind == PPP && !carried.is_empty() {
        ppp(carried, events);
    } else if kind == ERSPAN
        && flags & 0x1000 != 0
        && !events.raise_if(carried.len() < 8, "erspan", "header_too_small")
    {
        events.raise_if(carried[0] >> 4 != 1, "erspan", "unsupported_version");
        let tags = carried.get(8 + 12..).unwrap_or_default().as_chunks::<4>().0;
        let tags = tags.iter().take_while(|&tag| matches!(be16(tag, 0), VLAN | QINQ | QINQ_OLD));
        events.raise_if(tags.count() > MAX_VLANS, "erspan", "too_many_vlan_layers");
    }
}
