//! The `drop` record.

use serde::Serialize;

use super::direction_name;
use crate::model::{DropReason, Event, PacketHead, protocol};
use crate::wire::tcp::{ACK, FIN, PSH, RST, SYN, URG};
use crate::wire::{be16, be32};

#[derive(Serialize)]
pub(super) struct Body {
    #[serde(skip_serializing_if = "Option::is_none")]
    direction: Option<&'static str>,
    drop: Packet,
}

#[derive(Serialize)]
struct Packet {
    #[serde(flatten)]
    ip: Ip,
    #[serde(flatten)]
    transport: Option<Transport>,
    reason: &'static str,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Ip {
    V4 { len: u16, tos: u8, ttl: u8, ipid: u16 },
    V6 { len: u16, tc: u8, hoplimit: u8, flowlbl: u32 },
}

#[derive(Serialize)]
#[serde(untagged)]
enum Transport {
    Tcp {
        tcpseq: u32,
        tcpack: u32,
        tcpwin: u16,
        syn: bool,
        ack: bool,
        psh: bool,
        rst: bool,
        urg: bool,
        fin: bool,
        tcpres: u8,
        tcpurgp: u16,
    },
    Udp {
        udplen: u16,
    },
    Icmp {
        icmp_id: u16,
        icmp_seq: u16,
    },
}

fn tcp(header: &[u8]) -> Transport {
    let [syn, ack, psh, rst, urg, fin] = [SYN, ACK, PSH, RST, URG, FIN].map(|flag| header[13] & flag != 0);
    let (tcpseq, tcpack, tcpwin, tcpurgp) =
        (be32(header, 4), be32(header, 8), be16(header, 14), be16(header, 18));
    Transport::Tcp {
        tcpseq,
        tcpack,
        tcpwin,
        syn,
        ack,
        psh,
        rst,
        urg,
        fin,
        tcpres: header[12] & 0x0f,
        tcpurgp,
    }
}

pub(super) fn body(event: &Event, reason: DropReason, PacketHead { ip, transport }: &PacketHead) -> Body {
    let ip = if event.tuple.ipv6 {
        Ip::V6 {
            len: be16(ip, 4),
            tc: (be16(ip, 0) >> 4) as u8,
            hoplimit: ip[7],
            flowlbl: be32(ip, 0) & 0xf_ffff,
        }
    } else {
        Ip::V4 { len: be16(ip, 2), tos: ip[1], ttl: ip[8], ipid: be16(ip, 4) }
    };
    let transport = transport.as_ref().and_then(|header| match event.tuple.protocol {
        protocol::TCP => Some(tcp(header)),
        protocol::UDP => Some(Transport::Udp { udplen: be16(header, 4) }),
        _ => event
            .tuple
            .is_icmp()
            .then(|| Transport::Icmp { icmp_id: be16(header, 4), icmp_seq: be16(header, 6) }),
    });
    // Suricata's words where it has the same reason, and those of `xskfw status` otherwise.
    let reason = match reason {
        DropReason::Rule => "rules",
        DropReason::DroppedFlow => "flow drop",
        DropReason::InvalidSegment => "stream error",
        DropReason::BadFragment => "defrag error",
        DropReason::FragmentLimit => "defrag memcap",
        DropReason::FlowTableFull => "flow memcap",
        other => other.into(),
    };
    Body { direction: direction_name(event.flow), drop: Packet { ip, transport, reason } }
}
