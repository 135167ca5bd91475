//! What is wrong with an IP header and the transport header after it.

use super::Events;
use super::links::survey_gre;
use crate::model::protocol::{ICMP, ICMPV6, SCTP, TCP, UDP};
use crate::wire::tunnel::{GRE, IP_IN_IP, IPV6_IN_IP};
use crate::wire::{IPV4_LEN, IPV6_LEN, UDP_LEN, be16, tcp};

/// Raises the event and leaves the function if the condition holds.
macro_rules! stop_if {
    ($events:ident, $condition:expr, $layer:expr, $name:expr) => {
        if $events.raise_if($condition, $layer, $name) {
            return;
        }
    };
}

pub fn survey_ip(packet: &[u8], ipv6: bool, events: &mut Events) {
    if ipv6 { survey_ipv6(packet, events) } else { survey_ipv4(packet, events) }
}

fn survey_ipv4(packet: &[u8], events: &mut Events) {
    stop_if!(events, packet.len() < IPV4_LEN, "ipv4", "pkt_too_small");
    let (header_len, len) = (usize::from(packet[0] & 15) * 4, usize::from(be16(packet, 2)));
    stop_if!(events, packet[0] >> 4 != 4, "ipv4", "wrong_ip_version");
    stop_if!(events, header_len < IPV4_LEN, "ipv4", "hlen_too_small");
    stop_if!(events, len < header_len, "ipv4", "iplen_smaller_than_hlen");
    stop_if!(events, packet.len() < len, "ipv4", "trunc_pkt");
    survey_ipv4_options(&packet[IPV4_LEN..header_len], events);
    let position = be16(packet, 6);
    if position & 0x3fff != 0 {
        events.raise_if(usize::from(position << 3) + len > 0xffff, "ipv4", "frag_pkt_too_large");
    } else if !events.raise_if(packet[9] == ICMPV6, "ipv4", "icmpv6") {
        survey_transport(packet[9], &packet[header_len..len], events);
    }
}

fn survey_ipv4_options(mut options: &[u8], events: &mut Events) {
    events.raise_if(!options.len().is_multiple_of(8), "ipv4", "opt_pad_required");
    let mut seen = 0u32;
    while let [kind @ 1..=255, rest @ ..] = options {
        if *kind == 1 {
            options = rest;
            continue;
        }
        stop_if!(events, rest.is_empty(), "ipv4", "opt_eol_required");
        let len = usize::from(rest[0]);
        stop_if!(events, !(2..=options.len()).contains(&len), "ipv4", "opt_invalid_len");
        // Lengths, and for a list the pointer's first value.
        let (lengths, first_entry) = match kind {
            7 | 131 | 137 => (3..=40, Some(4)),
            68 => (5..=40, Some(5)),
            25 => (8..=40, None),
            130 | 133 => (3..=40, None),
            134 => (10..=40, None),
            136 | 148 => (4..=4, None),
            _ => (2..=40, None),
        };
        if *lengths.start() == 2 {
            events.raise("ipv4", if kind & 0x1f > 30 { "opt_unknown" } else { "opt_invalid" });
        } else if !events.raise_if(seen >> (kind & 0x1f) & 1 != 0, "ipv4", "opt_duplicate") {
            stop_if!(events, !lengths.contains(&len), "ipv4", "opt_invalid_len");
            let points_well = |first: usize| {
                (first..=len + 1).contains(&rest[1].into()) && usize::from(rest[1]) % 4 == first % 4
            };
            events.raise_if(!first_entry.is_none_or(points_well), "ipv4", "opt_malformed");
        }
        seen |= 1 << (kind & 0x1f);
        options = &options[len..];
    }
}

fn survey_ipv6(packet: &[u8], events: &mut Events) {
    stop_if!(events, packet.len() < IPV6_LEN, "ipv6", "pkt_too_small");
    let len = IPV6_LEN + usize::from(be16(packet, 4));
    stop_if!(events, packet[0] >> 4 != 6, "ipv6", "wrong_ip_version");
    stop_if!(events, packet.len() < len, "ipv6", "trunc_pkt");
    let (mut kind, mut rest, mut counts) = (packet[6], &packet[IPV6_LEN..len], [0u16; 61]);
    while let 0 | 43 | 44 | 51 | 60 = kind {
        stop_if!(events, rest.len() < 8, "ipv6", "trunc_exthdr");
        let (len, most, repeated) = match (kind, usize::from(rest[1])) {
            (0, units) => (units * 8 + 8, 1, "exthdr_dupl_hh"),
            (43, units) => (units * 8 + 8, 1, "exthdr_dupl_rh"),
            (44, _) => (8, 1, "exthdr_dupl_fh"),
            (51, units) => (units * 4 + 8, 1, "exthdr_dupl_ah"),
            (_, units) => (units * 8 + 8, 1 + counts[43].min(1), "exthdr_dupl_dh"),
        };
        stop_if!(events, rest.len() < len, "ipv6", "trunc_exthdr");
        let (header, after) = rest.split_at(len);
        counts[usize::from(kind)] += 1;
        events.raise_if(counts[usize::from(kind)] > most, "ipv6", repeated);
        events.raise_if(kind == 43 && header[2] == 0, "ipv6", "rh_type_0");
        events.raise_if(kind == 51 && be16(header, 2) != 0, "ipv6", "exthdr_ah_res_not_null");
        match kind {
            0 => survey_ipv6_options(&header[2..], ["hopopts_unknown_opt", "hopopts_only_padding"], events),
            60 => survey_ipv6_options(&header[2..], ["dstopts_unknown_opt", "dstopts_only_padding"], events),
            44 => {
                let position = be16(header, 2);
                events.raise_if(header[1] != 0, "ipv6", "fh_non_zero_reserved_field");
                if !events.raise_if(position & 0xfff9 == 0, "ipv6", "exthdr_useless_fh") {
                    events.raise_if(
                        position & 1 != 0 && !after.len().is_multiple_of(8),
                        "ipv6",
                        "frag_invalid_length",
                    );
                    events.raise_if(
                        usize::from(position & !7) + after.len() > 0xffff,
                        "ipv6",
                        "frag_pkt_too_large",
                    );
                    return;
                }
            }
            _ => {}
        }
        (kind, rest) = (header[0], after);
    }
    let is_listener_message = kind == ICMPV6 && matches!(rest.first(), Some(130..=132 | 143));
    events.raise_if(is_listener_message && packet[7] != 1, "icmpv6", "mld_message_with_invalid_hl");
    let version = rest.first().map(|first| first >> 4);
    let problem = match kind {
        ICMP => "icmpv4",
        59 if !rest.is_empty() => "data_after_none_header",
        IP_IN_IP if rest.len() < IPV4_LEN => "ipv4_in_ipv6_too_small",
        IP_IN_IP if version != Some(4) => "ipv4_in_ipv6_wrong_version",
        IPV6_IN_IP if rest.len() < IPV6_LEN => "ipv6_in_ipv6_too_small",
        IPV6_IN_IP if version != Some(6) => "ipv6_in_ipv6_wrong_version",
        TCP | UDP | ICMPV6 | SCTP | GRE | IP_IN_IP | IPV6_IN_IP | 50 | 59 | 135 | 139 | 140 => {
            return survey_transport(kind, rest, events);
        }
        _ => "unknown_next_header",
    };
    events.raise("ipv6", problem);
}

fn survey_ipv6_options(mut options: &[u8], [unknown, only_padding]: [&str; 2], events: &mut Events) {
    let mut has_content = false;
    while let [kind, rest @ ..] = options {
        let len = if *kind == 0 { 1 } else { 2 + usize::from(rest.first().copied().unwrap_or(0)) };
        stop_if!(events, len > options.len(), "ipv6", "exthdr_invalid_optlen");
        events.raise_if(*kind == 1 && len == 2, "ipv6", "zero_len_padn");
        // Padding, router alert, jumbo payload and home address.
        events.raise_if(!matches!(kind, 0 | 1 | 5 | 0xc2 | 0xc9), "ipv6", unknown);
        has_content |= *kind > 1;
        options = &options[len..];
    }
    events.raise_if(!has_content, "ipv6", only_padding);
}

fn survey_transport(protocol: u8, segment: &[u8], events: &mut Events) {
    match protocol {
        TCP => survey_tcp(segment, events),
        UDP => {
            stop_if!(events, segment.len() < UDP_LEN, "udp", "hlen_too_small");
            let stated = usize::from(be16(segment, 4));
            stop_if!(events, segment.len() < stated, "udp", "pkt_too_small");
            stop_if!(events, stated < UDP_LEN, "udp", "len_invalid");
        }
        SCTP => _ = events.raise_if(segment.len() < 12, "sctp", "pkt_too_small"),
        ICMP => survey_icmpv4(segment, events),
        ICMPV6 => survey_icmpv6(segment, events),
        GRE => survey_gre(segment, events),
        _ => {}
    }
}

fn survey_tcp(segment: &[u8], events: &mut Events) {
    stop_if!(events, segment.len() < tcp::MIN_LEN, "tcp", "pkt_too_small");
    let len = usize::from(segment[12] >> 4) * 4;
    stop_if!(events, len < tcp::MIN_LEN, "tcp", "invalid_optlen");
    stop_if!(events, segment.len() < len, "tcp", "hlen_too_small");
    let (mut options, mut seen) = (&segment[tcp::MIN_LEN..len], 0u64);
    while let [kind @ 1..=255, stated, ..] = *options {
        let len = if kind == 1 { 1 } else { usize::from(stated) };
        stop_if!(events, kind != 1 && !(2..=options.len()).contains(&len), "tcp", "opt_invalid_len");
        let is_sound = match kind {
            2 => Some(len == 4),
            3 => Some(len == 3),
            4 => Some(len == 2),
            5 => Some(len % 8 == 2),
            8 => Some(len == 10),
            19 => Some(len == 18),
            34 => Some(len == 2 || (6..=18).contains(&len) && len % 2 == 0),
            _ => None,
        };
        if is_sound.is_some_and(|sound| !events.raise_if(!sound, "tcp", "opt_invalid_len")) {
            events.raise_if(seen >> kind & 1 != 0, "tcp", "opt_duplicate");
            seen |= 1 << kind;
        }
        options = &options[len..];
    }
}

fn survey_icmpv4(message: &[u8], events: &mut Events) {
    stop_if!(events, message.len() < 8, "icmpv4", "pkt_too_small");
    let (last_code, quotes) = match message[0] {
        3 => (15, true),
        4 => (0, true),
        5 => (3, true),
        11 => (1, true),
        12 => (2, true),
        0 | 8 | 13..=18 => (0, false),
        9 | 10 => return,
        _ => return events.raise("icmpv4", "unknown_type"),
    };
    stop_if!(events, message[1] > last_code, "icmpv4", "unknown_code");
    stop_if!(events, quotes && (9..8 + IPV4_LEN).contains(&message.len()), "icmpv4", "ipv4_trunc_pkt");
    events.raise_if(
        quotes && message.get(8).is_some_and(|first| first >> 4 != 4),
        "icmpv4",
        "ipv4_unknown_ver",
    );
}

fn survey_icmpv6(message: &[u8], events: &mut Events) {
    stop_if!(events, message.len() < 8, "icmpv6", "pkt_too_small");
    let last_code = match message[0] {
        1 => 7,
        3 => 1,
        4 => 3,
        139 | 140 => 2,
        138 | 155 => u8::MAX,
        2 | 128..=159 => 0,
        100 | 101 | 200 | 201 => return events.raise("icmpv6", "experimentation_type"),
        0 | 127 | 255 => return events.raise("icmpv6", "unknown_type"),
        _ => return events.raise("icmpv6", "unassigned_type"),
    };
    stop_if!(events, message[1] > last_code, "icmpv6", "unknown_code");
    let quotes = message[0] < 128;
    stop_if!(events, quotes && message.len() < 8 + IPV6_LEN, "icmpv6", "ipv6_trunc_pkt");
    events.raise_if(quotes && message[8] >> 4 != 6, "icmpv6", "ipv6_unknown_version");
}
