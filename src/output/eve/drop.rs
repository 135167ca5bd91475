//! The `drop` record.

use super::put_direction;
use crate::model::json::{Members, Word};
use crate::model::{DropReason, Event, PacketHead, protocol};
use crate::wire::tcp::{ACK, FIN, PSH, RST, SYN, URG};
use crate::wire::{be16, be32};

pub(super) fn put(record: &mut Members, event: &Event, reason: DropReason, head: &PacketHead) {
    put_direction(record, event.flow);
    record.nest("drop", |packet| {
        put_ip(packet, &head.ip, event.tuple.ipv6);
        match (&head.transport, event.tuple.protocol) {
            (Some(header), protocol::TCP) => put_tcp(packet, header),
            (Some(header), protocol::UDP) => packet.put("udplen", be16(header, 4)),
            (Some(header), _) if event.tuple.is_icmp() => {
                packet.put("icmp_id", be16(header, 4));
                packet.put("icmp_seq", be16(header, 6));
            }
            _ => {}
        }
        packet.put("reason", Word(name_of(reason)));
    });
}

fn put_ip(packet: &mut Members, header: &[u8], ipv6: bool) {
    if ipv6 {
        packet.put("len", be16(header, 4));
        packet.put("tc", (be16(header, 0) >> 4) as u8);
        packet.put("hoplimit", header[7]);
        packet.put("flowlbl", be32(header, 0) & 0xf_ffff);
    } else {
        packet.put("len", be16(header, 2));
        packet.put("tos", header[1]);
        packet.put("ttl", header[8]);
        packet.put("ipid", be16(header, 4));
    }
}

fn put_tcp(packet: &mut Members, header: &[u8]) {
    packet.put("tcpseq", be32(header, 4));
    packet.put("tcpack", be32(header, 8));
    packet.put("tcpwin", be16(header, 14));
    let has = |flag| header[13] & flag != 0;
    packet.put("syn", has(SYN));
    packet.put("ack", has(ACK));
    packet.put("psh", has(PSH));
    packet.put("rst", has(RST));
    packet.put("urg", has(URG));
    packet.put("fin", has(FIN));
    packet.put("tcpres", header[12] & 0x0f);
    packet.put("tcpurgp", be16(header, 18));
}

/// Suricata's words where it has the same reason, and those of `xskfw status` otherwise.
fn name_of(reason: DropReason) -> &'static str {
    match reason {
        DropReason::Rule => "rules",
        DropReason::DroppedFlow => "flow drop",
        DropReason::InvalidSegment => "stream error",
        DropReason::BadFragment => "defrag error",
        DropReason::FragmentLimit => "defrag memcap",
        DropReason::FlowTableFull => "flow memcap",
        other => other.into(),
    }
}
